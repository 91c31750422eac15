"""All that an entry is made from, whether a trace has just shown it or it was stored on disk."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxstable.cache.operands import Supplier
from jaxstable.capture import kinds
from jaxstable.capture.snapshot import Kind
from jaxstable.capture.sources import ARGS, KWARGS
from jaxstable.guards.build import Requirements
from jaxstable.tracing.call import TracedCall
from jaxstable.tracing.results import Results


class Outcome(NamedTuple):
    """What a trace has shown, in terms of the nodes of one snapshot."""

    results: Results
    requirements: Requirements
    suppliers: Sequence[Supplier]  # of all the operands of the program
    concrete_leaves: frozenset[int]  # see `Entry`
    has_standing_writes: bool


def concrete_leaves(traced: TracedCall) -> frozenset[int]:
    roots, static = traced.request.snapshot.roots, traced.request.static
    inputs = set(traced.recording.inputs)
    concrete, position = set(), 0
    pending = [roots[KWARGS], roots[ARGS]]
    while pending:
        node = pending.pop()
        if node.kind is Kind.TREE:
            pending += [branch for branch in reversed(node.branches()) if branch not in static]
        elif node.kind in (Kind.SCALAR, Kind.INPUT):
            if node not in inputs:
                concrete.add(position)
            position += 1
        elif kinds.sorts(node.value):  # or else it has no place among JAX's leaves
            position += len(kinds.leaves(node.value))
    return frozenset(concrete)
