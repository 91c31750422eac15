"""Where each operand of a program comes from."""

import collections
from collections.abc import Sequence
from typing import TypeAlias

import jax
import numpy as np

from jaxstable.capture import values
from jaxstable.capture.snapshot import Kind, Node
from jaxstable.compat import wide
from jaxstable.guards.plan import CopyOf, Operand, Stored
from jaxstable.programs.fingerprint import CapturedInput
from jaxstable.tracing import hoisting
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
    inputs = traced.recording.inputs
    untraced = {id(node.value): node for node in _untraced_arrays(traced)}
    suppliers: list[Supplier] = list(traced.recording.arguments)
    for extra in traced.fingerprint.extra_inputs:
        if isinstance(extra, CapturedInput):
            suppliers.append(inputs[extra.position])
        elif type(extra.value) is HostNumber:
            suppliers.append(extra.value.node)
        elif values.is_array(extra.value):
            suppliers.append(untraced.get(id(extra.value), extra.value))
        else:
            suppliers.append(wide.constant(extra.value, extra.aval.dtype))
    return suppliers


def current_value(supplier: Supplier) -> object:
    if not isinstance(supplier, Node):
        return supplier
    # On the CPU a NumPy argument is not copied, and the caller may write to it while the program runs.
    return supplier.value.copy() if supplier.kind is Kind.NUMPY else supplier.value


def for_guard(supplier: Supplier) -> Operand:
    if isinstance(supplier, Node):
        return CopyOf(supplier.source) if supplier.kind is Kind.NUMPY else supplier.source
    if values.is_array(supplier):
        return Stored(supplier)
    with jax.core.eval_context():
        return Stored(jax.device_put(supplier))


def swappable(traced: TracedCall, suppliers: Sequence[Supplier], history: TraceHistory) -> list[Node]:
    """Arrays that could not be replaced by tracers, but whose value is known to have reached only JAX."""
    if traced.fingerprint.has_sealed_arrays:
        return []
    untraced = _untraced_arrays(traced)
    supplying = {supplier for supplier in suppliers if isinstance(supplier, Node)}
    names = collections.Counter(id(node.value) for node in untraced)
    return [
        node
        for node in untraced
        if node in supplying
        and node.kind is Kind.ARRAY
        and names[id(node.value)] == 1  # or the const could have come from either
        and node.source not in history.needed
        and hoisting.may_swap_const(traced.request.snapshot, node)
    ]
