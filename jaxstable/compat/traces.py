"""The running transformations, their tracers, and the types of values."""

import contextlib
from collections.abc import Iterator

import jax
from jax._src import core, shard_map
from jax._src.interpreters import ad, batching, partial_eval
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxstable.compat.classes import ArrayImpl, Aval, KeyArray, Trace

# The attribute of a concrete array that holds its abstract value. JAX interns those, so they compare by identity.
AVAL_ATTRIBUTE = "aval"

_DIFFERENTIATING = (ad.JVPTrace, ad.LinearizeTrace)
_BATCHING = batching.BatchTrace


def is_top_level() -> bool:
    """`core.trace_state_clean`, which takes six Python frames to say yes."""
    is_plain = core.trace_state_strong_ref.value is core.eval_trace and core.axis_env_state.value is core.top_axis_env
    return is_plain or core.trace_state_clean()


def is_transformed() -> bool:
    return not is_top_level()


def current_trace() -> Trace:
    return core.trace_ctx.trace


def using(trace: Trace) -> contextlib.AbstractContextManager:
    """Makes one that is running the current trace again."""
    return core.set_current_trace(trace)


def is_differentiating(trace: Trace) -> bool:
    return isinstance(trace, _DIFFERENTIATING)


def is_evaluating(trace: Trace) -> bool:
    return trace is None or trace is core.eval_trace


def trace_stack() -> Iterator[Trace]:
    """The running transformations, innermost first, up to one that stages or evaluates."""
    trace = current_trace()
    yield trace
    while isinstance(trace, (*_DIFFERENTIATING, _BATCHING)):
        trace = trace.parent_trace
        yield trace


def has_concrete_values() -> bool:
    """Whether nothing but `grad` and its kin is running."""
    *inner, last = trace_stack()
    return is_evaluating(last) and all(map(is_differentiating, inner))


def executes() -> bool:
    """Whether a jitted call would run now, perhaps under `grad` or `vmap`, and not become part of another program."""
    if is_top_level():
        return True
    *_, last = trace_stack()
    return is_evaluating(last)


def is_under_derivative() -> bool:
    return not is_top_level() and any(map(is_differentiating, trace_stack()))


def equation_count(trace: Trace) -> int:
    """How many equations a trace that stages has recorded so far."""
    return len(trace.frame.tracing_eqns)  # type: ignore[attr-defined]


@contextlib.contextmanager
def releasing_on_error() -> Iterator[None]:
    """A trace that stages and is left by an exception keeps its constants for ever, through their finalizers."""
    trace = current_trace()
    try:
        yield
    except BaseException:
        if isinstance(trace, partial_eval.DynamicJaxprTrace):
            trace.frame.constvar_to_val.clear()
            trace.frame.tracing_eqns.clear()
        raise


def trace_of(tracer: jax.Array) -> Trace:
    return tracer._trace  # type: ignore[attr-defined]


def is_running(trace: Trace) -> bool:
    """Whether it is the current trace, or one around it."""
    each: object = current_trace()
    while each is not None and each is not trace:
        each = getattr(each, "parent_trace", None)
    return each is trace


def without_finished_derivatives(value: jax.Array) -> jax.Array:
    """The value that a tracer of a `grad` or `jvp` stood for, once that is over."""
    while isinstance(value, ad.JVPTracer | ad.LinearizeTracer) and not is_running(trace_of(value)):
        value = value.primal
    return value


def without_derivatives(value: jax.Array) -> jax.Array:
    """The same for any such tracer."""
    while isinstance(value, ad.JVPTracer | ad.LinearizeTracer):
        value = value.primal
    return value


def shape_struct(described: object) -> jax.ShapeDtypeStruct:
    """For an abstract array, or any other object with a shape and a dtype."""
    aval = core.shaped_abstractify(described)
    sharding = getattr(described, "sharding", None)
    if isinstance(sharding, jax.sharding.NamedSharding) and sharding.mesh.empty:
        sharding = None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def interned_aval(array: ArrayImpl) -> Aval:
    return array.aval


def key_data_type(key: KeyArray) -> tuple:
    """What decides a typed key's abstract value, which itself takes 15 µs to compute."""
    return key._impl, key._base_array.aval


def varying_axes_of_type(aval: object) -> frozenset:
    """The mesh axes on which values of this type may differ between devices."""
    return aval.mat.varying if isinstance(aval, Aval) else frozenset()


def is_split(spec: PartitionSpec) -> bool:
    """Whether it divides some dimension. JAX refuses to iterate over a spec with reduced or unreduced axes."""
    return any(entry is not None for entry in spec.partitions)


def inferred_spec(aval: Aval, manual: frozenset) -> PartitionSpec:
    """The part of an array's spec that `shard_map` takes for its own. With no `manual` axes named, all are."""
    mesh = aval.sharding.mesh
    return shard_map._manual_spec(manual or frozenset(mesh.axis_names), aval.sharding.spec, mesh)


def reduction_axes_of_type(aval: Aval) -> frozenset:
    """The mesh axes on which the sum of such a value, or of its gradient, is left to the user."""
    return aval.mat.reduced | aval.mat.unreduced


def with_varying_axes(aval: Aval, axes: frozenset) -> Aval:
    return aval.update(manual_axis_type=aval.mat.update(varying=axes))


def set_weak_type(value: ArrayLike, dtype: DTypeLike, weak_type: bool) -> jax.Array:
    return jax.lax.convert_element_type_p.bind(value, new_dtype=dtype, weak_type=weak_type, sharding=None)
