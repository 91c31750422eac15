"""Which values may become inputs of the program. To hoist a captured value is to make it one."""

import collections
from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstable.capture import rules, values
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.capture.sources import Source
from jaxstable.compat.classes import Aval, ExactTracer
from jaxstable.tracing.history import TraceHistory, is_float, is_number
from jaxstable.tracing.numbers import fits_int32
from jaxstable.tracing.request import Request

_MAX_HOST_NUMBERS = 32  # each that turns out to be needed costs an attempt


class Candidates(NamedTuple):
    """The captured values that the first attempt may replace."""

    inputs: list[Node]  # by tracers
    numbers: list[Node]  # by host numbers


def has_value(node: Node) -> bool:
    """Whether Python could use this input's value, were it not traced."""
    if node.kind is Kind.INPUT:
        return isinstance(node.value, np.generic)
    return not values.is_tracer(node.value) and type(node.value) is not jax.Ref


def is_integral(node: Node) -> bool:
    if values.is_python_scalar(node.value):
        return isinstance(node.value, int)
    return jnp.issubdtype(node.value.dtype, jnp.integer) or node.value.dtype == bool


def is_integer_scalar(node: Node) -> bool:
    if node.kind not in (Kind.SCALAR, Kind.ARRAY) or node.stateful or not has_value(node):
        return False
    return np.shape(node.value) == () and is_integral(node)


def can_stay_on_host(request: Request, node: Node) -> bool:
    """Whether it is a scalar argument for which a host number may stand in."""
    is_traced_by_contract = request.transform.carries_scalars or node in request.shardings or node.stateful
    return node.kind is Kind.SCALAR and type(node.value) in (int, float) and not is_traced_by_contract


def candidates(request: Request, history: TraceHistory, earlier: Collection[Source] | None) -> Candidates:
    """`earlier` has the inputs of a trace that is to be repeated, whatever the history has learned since."""
    snapshot = request.snapshot

    def is_free(node: Node) -> bool:
        is_needed = node.source in history.needed if earlier is None else node.source not in earlier
        return node not in request.pinned and not is_needed

    def flows_into_jax(node: Node) -> bool:
        may_meet_users_operator = node.is_operand and snapshot.overloads_operators
        return node.is_direct and is_free(node) and not may_meet_users_operator

    found = _jax_arrays(request)
    if jax.distributed.is_initialized():
        # What has varied so far may differ between processes, and their programs must not.
        return Candidates(found + [node for node in snapshot.nodes if is_float(node) and flows_into_jax(node)], [])
    for node in snapshot.of_kind(Kind.NUMPY):
        if node.value.ndim and values.is_numeric_numpy(node.value) and flows_into_jax(node):
            found.append(node)
    varying = [node for node in snapshot.nodes if is_number(node) and node.source in history.varying]
    can_compute = not snapshot.reads_types and len(varying) <= _MAX_HOST_NUMBERS
    floats: list[Node] = [
        node for node in varying if is_float(node) and flows_into_jax(node) and not (can_compute and node.is_operand)
    ]
    summands = _summands(request, history)
    numbers = [node for node in (*varying, *summands) if can_compute and is_free(node) and node not in floats]
    # If one float needs a retrace anyway, a single program with holes serves them all.
    if earlier is None and not all(node in floats or node in numbers for node in varying if is_float(node)):
        return Candidates(found, [node for node in numbers if not is_float(node)])
    return Candidates(found + floats, numbers)


def _summands(request: Request, history: TraceHistory) -> list[Node]:
    return [node for node in request.arguments if node.source in history.summands and can_stay_on_host(request, node)]


def _jax_arrays(request: Request) -> list[Node]:
    snapshot = request.snapshot
    found = [node for node in snapshot.of_kind(Kind.ARRAY) if node not in request.pinned]
    # As an input, an exact number would be narrowed.
    found = [node for node in found if not issubclass(type(node.value), ExactTracer)]
    if snapshot.tests_identity:  # two tracers for one array would make `a is b` false
        names = collections.Counter(id(node.value) for node in found if not node.is_direct)
        found = [node for node in found if names[id(node.value)] < 2 or node.stateful or values.is_tracer(node.value)]
    return found


def concrete_at_first(request: Request, captured: list[Node], history: TraceHistory) -> frozenset[Node]:
    """Of the arguments and the candidates, those that the first attempt leaves as they are."""
    snapshot = request.snapshot
    concrete = {
        node
        for node in (*request.arguments, *captured)
        if has_value(node) and (node.source in history.needed or _is_better_concrete(request, node))
    }
    # A summand for which no host number stands in must be the real number, as a tracer has only 32 bits.
    concrete.update(set(_summands(request, history)).difference(captured))
    for library in rules.libraries:
        concrete.update(node for node in library.scalars_to_keep(snapshot) if node not in request.pinned)
    if snapshot.obstacle or history.reads_back:
        concrete |= avoidable(request, captured)
    elif history.callbacks_capture(request.top_level):  # a lent place needs no copy of the object around it
        concrete |= avoidable(request, captured) - snapshot.only_in_lent_places()
    return frozenset(concrete)


def _is_better_concrete(request: Request, node: Node) -> bool:
    if node.kind is not Kind.SCALAR or node.stateful:
        return False
    transform = request.transform
    if transform.sees_scalars and type(node.value) is int and not fits_int32(node.value):
        return True
    # A second attempt would advance an iterator twice, so the first must be the one that works.
    if request.snapshot.consumable is not None and not transform.carries_scalars:
        return True
    if transform.is_mapped and request.shardings.get(node) is None:
        return True
    return transform.keeps_integers and not request.top_level and is_integral(node)


def avoidable(request: Request, captured: list[Node]) -> frozenset[Node]:
    """The candidates that need not be hoisted. Without them, the function runs on the user's own objects."""

    def is_on_explicit_mesh(node: Node) -> bool:
        return node.kind is Kind.ARRAY and bool(jax.typeof(node.value).sharding.mesh.explicit_axes)

    is_mapped = request.transform.is_mapped  # and `shard_map` refuses to capture such an array
    needed = {node for node in captured if is_mapped and is_on_explicit_mesh(node)}
    needed.update(request.transform.captured_shardings(request.snapshot))
    return frozenset(node for node in captured if not node.stateful and node not in needed)


def may_swap_const(snapshot: Snapshot, node: Node) -> bool:
    """Whether an array that was traced as a const can have had no other influence on the trace."""
    aval = jax.typeof(node.value)
    is_data = isinstance(aval, Aval) and aval.ndim > 0 and jnp.issubdtype(aval.dtype, jnp.inexact)
    return (
        is_data
        and node.is_direct
        and node.is_only_staged
        and not snapshot.evaluates_early
        and not snapshot.overloads_operators
    )
