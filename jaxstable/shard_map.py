"""`stable_shard_map`."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, overload

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxstable import compat, origins
from jaxstable.cache import places
from jaxstable.dispatch import Mode
from jaxstable.flow.transform import Flow
from jaxstable.options import require_callable
from jaxstable.wrapper import P, R, Wrapped, wrap_with

_REQUIRED: Any = type("Required", (), {"__repr__": lambda _: "<required>"})()
_WHOLE = PartitionSpec()


class ShardMap(Flow):
    name = "stable_shard_map"
    places_name = "specs"
    is_mapped = True

    def __init__(self, in_specs: Any, out_specs: Any, options: dict[str, Any], *flow_options: Any) -> None:
        self.in_places, self.out_places, self._options = in_specs, out_specs, options
        self.key = (places.key_of(in_specs), places.key_of(out_specs), tuple(options.items()))
        self.configure(*flow_options)

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "in_specs": self.in_places, "out_specs": self.out_places, **self._options}

    def _map(self, body: Callable, in_specs: Any, out_specs: Any) -> Callable:
        return jax.shard_map(body, in_specs=in_specs, out_specs=out_specs, **self._options)

    def call(self, fun: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        return self._map(lambda *args: self.inline(fun, args, {}), self.in_places, self.out_places)(*args, **kwargs)

    def enclose(self, body: Callable, inputs: Sequence[Any], in_specs: Sequence[Any], arguments: int) -> list[Any]:
        specs = [_WHOLE if spec is None or n >= arguments else spec for n, spec in enumerate(in_specs)]
        inputs = [_replicated(x) if n >= arguments or in_specs[n] is None else x for n, x in enumerate(inputs)]
        if self.in_places is compat.Infer:
            specs = [jax.typeof(x).sharding.spec for x in inputs]
        # shard_map wants its out_specs before the body has run, so outputs are returned in one list per spec.
        groups: list[Hashable] = list(dict.fromkeys([_WHOLE, *specs, *jax.tree.leaves(self.out_places)]))
        order: list[int] = []

        def grouped(*local: Any) -> tuple[list[Any], ...]:
            outputs, out_specs = body(*local)
            out_specs = [specs[0] if spec is compat.Infer else spec for spec in out_specs]
            if None in out_specs:
                raise TypeError(f"{origins.user_site()}: out_specs must hold a PartitionSpec for each array, not None.")
            order[:] = map(groups.index, out_specs)
            return tuple([x for x, group in zip(outputs, order) if group == n] for n in range(len(groups)))

        grouped.__name__ = grouped.__qualname__ = self.name
        given = compat.Infer if self.in_places is compat.Infer else tuple(specs)
        results = [iter(group) for group in self._map(grouped, given, tuple(groups))(*inputs)]
        return [next(results[group]) for group in order]


def _replicated(array: Any) -> Any:
    """A body sees the whole of a captured array. On an Explicit mesh that must be asked for."""
    aval = jax.typeof(array)
    if not isinstance(aval, jax.core.ShapedArray) or all(axis is None for axis in aval.sharding.spec):
        return array
    return jax.reshard(array, NamedSharding(aval.sharding.mesh, _WHOLE))


@overload
def stable_shard_map(
    f: Callable[P, R], /, mesh: Any = ..., in_specs: Any = ..., out_specs: Any = ..., *args: Any, **options: Any
) -> Wrapped[P, R]: ...
@overload
def stable_shard_map(
    f: None = None, /, mesh: Any = ..., in_specs: Any = ..., out_specs: Any = ..., **options: Any
) -> Callable[[Callable[P, R]], Wrapped[P, R]]: ...
def stable_shard_map(  # type: ignore[misc]
    f: Any = None,
    /,
    mesh: Any = None,
    in_specs: Any = compat.Infer,
    out_specs: Any = _REQUIRED,
    check_rep: bool | None = None,
    *,
    axis_names: Collection[Hashable] = frozenset(),
    check_vma: bool | None = None,
    mode: Mode = "auto",
    max_iterations: int | None = None,
    max_paths: int = 64,
) -> Any:
    """`jax.jit(jax.shard_map(f))` with the cache of `stable_jit` and the control flow of `cond_dispatch`.

    A condition that all devices share may guard collectives. Under one that differs, each device runs only
    its own branch, and a collective inside it raises `ControlFlowError` instead of hanging.

    Args:
        f: The per-device function. Without it, the result is a decorator.
        mesh, in_specs, out_specs, axis_names, check_vma: As for `jax.shard_map`.
        check_rep: The older name of `check_vma`.
        mode, max_iterations, max_paths: As for `cond_dispatch`.
    """
    if out_specs is _REQUIRED:
        raise TypeError(f"{origins.user_site()}: stable_shard_map needs out_specs, a PartitionSpec for each result.")
    if check_rep is not None and check_vma is not None and check_rep != check_vma:
        raise TypeError(f"{origins.user_site()}: check_rep is the older name of check_vma. Pass only one of them.")
    for name, specs in (("in_specs", in_specs), ("out_specs", out_specs)):
        for spec in jax.tree.leaves(specs):
            if not isinstance(spec, PartitionSpec) and (name, spec) != ("in_specs", compat.Infer):
                raise TypeError(
                    f"{origins.user_site()}: {name} must be a pytree of PartitionSpecs, but holds {spec!r}."
                )
    check = check_vma if check_vma is not None else check_rep is None or check_rep
    options = {"mesh": mesh, "axis_names": frozenset(axis_names), "check_vma": check}
    transform = ShardMap(in_specs, out_specs, options, mode, max_paths, max_iterations)

    def decorate(f: Any) -> Any:
        require_callable(f, "stable_shard_map")
        return wrap_with(f, transform)

    return decorate if f is None else decorate(f)
