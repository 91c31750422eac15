"""Follows the demands of a walk until there are no more."""

import array
import queue
import random
from collections.abc import Iterator

import numpy as np

from jaxstable.capture.snapshot import Kind, Node
from jaxstable.capture.sources import ALL_ITEMS, ATTR, CONTENTS, Step
from jaxstable.capture.usage import WHOLE, Usage, Use
from jaxstable.capture.walk import classes, functions, instances, libraries
from jaxstable.capture.walk.state import Demand, Walk

_CONSUMABLE = (
    Iterator,
    queue.SimpleQueue,
    array.array,
    bytearray,
    np.random.Generator,
    np.random.RandomState,
    random.Random,
)
_ARRAY_METADATA = frozenset({"shape", "ndim", "size"})
_STAGED_ATTRIBUTES = _ARRAY_METADATA | {"T", "astype", "at", "dot", "dtype", "max", "mean", "reshape", "sum"}
_CONVERTING_METHODS = (Step(ATTR, "item"), Step(ATTR, "tolist"))


def finish(walk: Walk) -> None:
    while walk.queue:
        demand = walk.queue.popleft()
        # Stateful objects are followed whatever they cost, or their updates would be lost.
        if not walk.is_over_budget or demand.node.stateful or not demand.node.is_counted:
            _follow(walk, demand)
        if walk.named_dunders and not walk.queue:
            classes.read_named_dunders(walk)
    if walk.is_over_budget:
        walk.snapshot.over_budget = True
        walk.refuse(None, f"it can reach more than {walk.max_objects:,} objects")


def _follow(walk: Walk, demand: Demand) -> None:
    node, usage, user = demand
    walk.snapshot.may_write |= usage.in_place and node.kind not in (Kind.CONSTANT, Kind.ARRAY)
    for alias in usage.aliases:
        walk.demand(node, alias, user)
    for name, key in usage.passed_to:
        functions.pass_argument(walk, functions.resolve(walk, user, name), key, node)
    if not usage.parts and not usage.reading_uses:
        return
    kind = node.kind
    if kind in (Kind.CONSTANT, Kind.ARRAY, Kind.NUMPY):
        _use_leaf(node, usage)
    elif kind is Kind.OPAQUE:
        _use_opaque(walk, node)
    elif kind in (Kind.IDENTITY, Kind.KNOWN):
        libraries.use_known(walk, demand)
    elif kind is Kind.MODULE:
        functions.use_module(walk, demand)
    elif kind is Kind.FUNCTION:
        functions.use_function(walk, demand)
    elif kind is Kind.METHOD:
        functions.use_method(walk, demand)
    elif kind is Kind.OBJECT:
        instances.use_object(walk, demand)
    elif kind is Kind.CELL:
        walk.demand(walk.read_child(node, CONTENTS), WHOLE)


def _use_leaf(node: Node, usage: Usage) -> None:
    """Note whether a tracer could stand for this number or array."""
    uses = usage.reading_uses
    node.is_operand |= Use.OPERAND in uses
    node.is_converted |= any(method in usage.parts for method in _CONVERTING_METHODS)
    node.is_direct &= uses <= {Use.OPERAND} and all(_is_staged(node, step) for step in usage.parts)
    # A variable that holds a constant now may hold a container by the time that it is written to.
    if node.kind is not Kind.CONSTANT and any(part.is_written for part in usage.parts.values()):
        node.note_write(ALL_ITEMS)


def _is_staged(node: Node, step: Step) -> bool:
    """Whether reading this part gives Python none of the array's data."""
    if node.kind is Kind.ARRAY:
        return step.how != ATTR or step.key in _STAGED_ATTRIBUTES
    return step.how == ATTR and step.key in _ARRAY_METADATA


def _use_opaque(walk: Walk, node: Node) -> None:
    cls = type(node.value)
    if issubclass(cls, _CONSUMABLE):
        walk.snapshot.consumable = node
        walk.refuse(node, f"is a {cls.__name__}, which changes when it is used")
    else:
        walk.refuse(node, f"is a {cls.__name__}, whose state is hidden from Python")
