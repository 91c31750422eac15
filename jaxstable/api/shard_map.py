"""`stable_shard_map`."""

import functools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeAlias, overload

import jax
from jax.sharding import PartitionSpec

from jaxstable import origins
from jaxstable.api.options import require_callable
from jaxstable.api.wrapper import P, R, Wrapped, wrap_with
from jaxstable.capture.calls import Call, Keywords
from jaxstable.compat import originals, traces
from jaxstable.compat.classes import INFER_SPECS
from jaxstable.flow import mapping
from jaxstable.flow.transform import Flow, FlowOptions, Mode
from jaxstable.tracing import shardings
from jaxstable.tracing.transform import Shardings

AnyMesh: TypeAlias = jax.sharding.Mesh | jax.sharding.AbstractMesh | None


class _Required:
    """The default of `out_specs`, which follows parameters that have real ones."""

    def __repr__(self) -> str:
        return "<required>"


_REQUIRED = _Required()


class ShardMap(Flow):
    """`stable_shard_map` with some options. The `shard_map` is the outermost equation of its programs."""

    name = "stable_shard_map"
    shardings_word = "specs"
    is_mapped = True

    def __init__(self, in_specs: Shardings, out_specs: Shardings, options: Keywords, flow_options: FlowOptions) -> None:
        self.in_shardings, self.out_shardings = in_specs, out_specs
        self.map_options = options
        self.key = (shardings.key_of(in_specs), shardings.key_of(out_specs), tuple(options.items()))
        self.configure(flow_options)

    def _all_options(self) -> Keywords:
        return {"in_specs": self.in_shardings, "out_specs": self.out_shardings, **self.map_options}

    def describe(self) -> dict[str, object]:
        return {**super().describe(), **self._all_options()}

    def decorator(self) -> Callable[[Callable], Callable]:
        return functools.partial(stable_shard_map, **self._all_options(), **self.flow_options._asdict())

    def call(self, call: Call) -> Any:
        mapped = originals.shard_map(lambda *args: self.inline(Call(call.fun, args, {})), **self._all_options())
        return mapped(*call.args, **call.kwargs)

    def why_not_stored(self, tracer: jax.Array) -> str:
        if not self.map_options.get("check_vma", True):
            return "with check_vma=False it is not known to be the same on all devices"
        return "each device has its own" if traces.varying_axes_of_type(jax.typeof(tracer)) else ""

    def enclose(
        self, body: Callable, inputs: Sequence[jax.Array], shardings: Sequence[Shardings], argument_count: int
    ) -> list[jax.Array]:
        given = [spec if position < argument_count else None for position, spec in enumerate(shardings)]
        out_specs = jax.tree.leaves(self.out_shardings)
        return mapping.enclose(self, body, inputs, given, out_specs, is_inferred=self.in_shardings is INFER_SPECS)


@overload
def stable_shard_map(
    f: Callable[P, R],
    /,
    mesh: AnyMesh = ...,
    in_specs: Shardings = ...,
    out_specs: Shardings = ...,
    *args: object,
    **options: object,
) -> Wrapped[P, R]: ...
@overload
def stable_shard_map(
    f: None = None, /, mesh: AnyMesh = ..., in_specs: Shardings = ..., out_specs: Shardings = ..., **options: object
) -> Callable[[Callable[P, R]], Wrapped[P, R]]: ...
def stable_shard_map(  # type: ignore[misc]
    f: Callable | None = None,
    /,
    mesh: AnyMesh = None,
    in_specs: Shardings = INFER_SPECS,
    out_specs: Shardings = _REQUIRED,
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

    Between host steps, each piece is a `shard_map` executable, and live values stay on their devices. A host step
    may read only values that all devices share, and all processes must take the same path.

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
            if not isinstance(spec, PartitionSpec) and (name, spec) != ("in_specs", INFER_SPECS):
                raise TypeError(
                    f"{origins.user_site()}: {name} must be a pytree of PartitionSpecs, but holds {spec!r}."
                )
    if check_vma is None:
        check_vma = True if check_rep is None else check_rep
    options = {"mesh": mesh, "axis_names": frozenset(axis_names), "check_vma": check_vma}
    transform = ShardMap(in_specs, out_specs, options, FlowOptions(mode, max_paths, max_iterations))

    def decorate(f: Callable) -> Any:
        require_callable(f, "stable_shard_map")
        return wrap_with(f, transform)

    return decorate if f is None else decorate(f)
