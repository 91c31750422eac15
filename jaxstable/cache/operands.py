"""Where each operand of a program comes from."""

import collections
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from jaxstable.cache import store
from jaxstable.capture import values
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.capture.sources import ARGS, FUN, KWARGS, SELF
from jaxstable.compat import devices, wide
from jaxstable.compat.classes import Aval
from jaxstable.guards.plan import CopyOf, Operand, Stored
from jaxstable.programs.fingerprint import CapturedInput, Fingerprint
from jaxstable.tracing import hoisting, shardings
from jaxstable.tracing.call import TracedCall
from jaxstable.tracing.history import TraceHistory
from jaxstable.tracing.numbers import HostNumber

# The node from which each call reads an operand, or else the array that the entry must keep.
Supplier: TypeAlias = Node | jax.Array | np.ndarray


def _untraced_arrays(traced: TracedCall) -> list[Node]:
    inputs = set(traced.recording.inputs)
    return [node for node in traced.request.snapshot.of_kind(Kind.ARRAY, Kind.INPUT) if node not in inputs]


def suppliers_of(traced: TracedCall) -> list[Supplier]:
    """For each argument and extra input of the program."""
    recording = traced.recording
    return [*recording.arguments, *suppliers_of_extras(traced.fingerprint, recording.inputs, _untraced_arrays(traced))]


def suppliers_of_extras(found: Fingerprint, inputs: Sequence[Node], untraced: Sequence[Node]) -> list[Supplier]:
    """`inputs` are those of the jaxpr. A const may be one of the `untraced` arrays."""
    by_id = {id(node.value): node for node in untraced}
    suppliers: list[Supplier] = []
    for extra in found.extra_inputs:
        if isinstance(extra, CapturedInput):
            suppliers.append(inputs[extra.position])
        elif type(extra.value) is HostNumber:
            suppliers.append(extra.value.node)
        elif values.is_array(extra.value) or not isinstance(extra.aval, Aval):
            suppliers.append(by_id.get(id(extra.value), extra.value))
        else:
            suppliers.append(wide.constant(extra.value, extra.aval.dtype))
    return suppliers


def label_of(supplier: Supplier) -> str | None:
    return supplier.label if isinstance(supplier, Node) else None


def current_value(supplier: Supplier) -> object:
    if not isinstance(supplier, Node):
        return on_device(supplier)
    # The CPU would share the caller's NumPy array, which may be written to while the program runs.
    return on_device(supplier.value.copy()) if supplier.kind is Kind.NUMPY else supplier.value


def for_guard(supplier: Supplier) -> Operand:
    if isinstance(supplier, Node):
        return CopyOf(supplier.source, jax.typeof(supplier.value)) if supplier.kind is Kind.NUMPY else supplier.source
    return Stored(on_device(supplier))


def on_device(constant: Any) -> jax.Array:
    return devices.upload(constant, jax.typeof(constant)) if values.is_numeric_numpy(constant) else constant


def embedded(traced: TracedCall, suppliers: Sequence[Supplier]) -> frozenset[int]:
    """The positions of the operands that would be constants to `jax.jit`. It has nothing like written state."""
    request, count = traced.request, len(traced.recording.arguments)
    if not request.transform.embeds_constants or traced.recording.results.updated:
        return frozenset()
    passed = [node for root in (ARGS, KWARGS) for node in request.snapshot.roots[root].branches()]
    passed = [node for node in passed if node not in request.static]
    if request.transform.takes_self and SELF in request.snapshot.roots[FUN].children:
        passed.append(request.snapshot.roots[FUN].children[SELF])
    is_held = set().union(*map(shardings.below, passed)) if len(suppliers) > count else set()
    return frozenset(
        position
        for position, supplier in enumerate(suppliers[count:], count)
        if not isinstance(supplier, Node) or supplier not in is_held
    )


def large_writable_table(snapshot: Snapshot) -> Node | None:
    """One that each hit has to compare from end to end, though the function only reads it."""
    for node in snapshot.of_kind(Kind.NUMPY):
        if node.value.nbytes > store.HEAVY_BYTES and not node.written and not values.is_frozen_table(node.value):
            return node
    return None


def swappable(traced: TracedCall, suppliers: Sequence[Supplier], history: TraceHistory) -> list[Node]:
    found = swappable_among(_untraced_arrays(traced), traced.request.snapshot, traced.fingerprint, suppliers)
    return [node for node in found if node.source not in history.needed]


def swappable_among(
    untraced: Sequence[Node], snapshot: Snapshot, found: Fingerprint, suppliers: Sequence[Supplier]
) -> list[Node]:
    """Arrays that were not replaced by tracers, but whose value is known to have reached only JAX."""
    if found.has_sealed_arrays:
        return []
    supplying = {supplier for supplier in suppliers if isinstance(supplier, Node)}
    names = collections.Counter(id(node.value) for node in untraced)
    return [
        node
        for node in untraced
        if node in supplying
        and node.kind is Kind.ARRAY
        and names[id(node.value)] == 1  # or the const could have come from either
        and hoisting.may_swap_const(snapshot, node)
    ]
