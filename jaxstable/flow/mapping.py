"""Puts the `shard_map` around a traced function whose outputs are not known until it has run."""

from collections.abc import Callable, Hashable, Sequence

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxstable import origins
from jaxstable.compat import jits, originals, traces
from jaxstable.compat.classes import INFER_SPECS, Aval
from jaxstable.flow.transform import Flow
from jaxstable.tracing.transform import Shardings

WHOLE = PartitionSpec()


def enclose(
    transform: Flow,
    body: Callable,
    inputs: Sequence[jax.Array],
    given: Sequence[Shardings],
    out_specs: Sequence[PartitionSpec],
    is_inferred: bool = False,
) -> list[jax.Array]:
    """The body sees the whole of an input whose spec is None. Each output has one of `out_specs`, or an input's."""
    inputs = [_replicated(array) if spec is None else array for array, spec in zip(inputs, given)]
    if is_inferred:
        specs = [traces.inferred_spec(jax.typeof(array), transform.map_options["axis_names"]) for array in inputs]
    else:
        specs = [WHOLE if spec is None else spec for spec in given]
    # shard_map wants its out_specs before the body has run, so outputs are returned in one list per spec.
    groups: list[Hashable] = list(dict.fromkeys([WHOLE, *specs, *out_specs]))
    group_of_output: list[int] = []

    def grouped(*local: jax.Array) -> tuple[list[jax.Array], ...]:
        outputs, found = body(*local)
        found = [specs[0] if spec is INFER_SPECS else spec for spec in found]
        if None in found:
            raise TypeError(f"{origins.user_site()}: out_specs must hold a PartitionSpec for each array, not None.")
        group_of_output[:] = map(groups.index, found)
        return tuple([x for x, group in zip(outputs, group_of_output) if group == n] for n in range(len(groups)))

    jits.copy_names(body, grouped)
    in_specs = INFER_SPECS if is_inferred else tuple(specs)
    mapped = originals.shard_map(grouped, in_specs=in_specs, out_specs=tuple(groups), **transform.map_options)
    results = [iter(group) for group in mapped(*inputs)]
    return [next(results[group]) for group in group_of_output]


def _replicated(array: jax.Array) -> jax.Array:
    """On an Explicit mesh, that must be asked for."""
    aval = jax.typeof(array)
    if not isinstance(aval, Aval) or not traces.is_split(aval.sharding.spec):
        return array
    return jax.reshard(array, NamedSharding(aval.sharding.mesh, WHOLE))
