"""Settles, once a walk is over, which objects a trace must not copy and which it must."""

import types
from collections.abc import Collection

from jaxstable.capture import objects, values
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.capture.sources import ATTR, DICT, GLOBALS, MEMBER, READ, Source
from jaxstable.capture.walk.state import Walk

_HAVE_ADDRESSES = (Kind.OBJECT, Kind.FLAT, Kind.FUNCTION, Kind.MODULE, Kind.ARRAY, Kind.NUMPY)


def settle(walk: Walk, lent: Collection[Source]) -> None:
    snapshot = walk.snapshot
    if snapshot.sees_addresses:
        _keep_addresses(snapshot)
    rebound = _link_writers(walk)
    if rebound:
        _share_globals(snapshot, rebound, lent)
    for node in snapshot.nodes if lent else ():
        if node.source in lent and not node.is_detached and node.target not in snapshot.addressed:
            _lend(snapshot, node)


def _keep_addresses(snapshot: Snapshot) -> None:
    """Code that calls `id` or `hash` gets the user's own objects, but for those that only a copy can update."""
    must_be_copied = snapshot.holders(node for node in snapshot.nodes if node.stateful or values.is_tracer(node.value))
    for node in snapshot.of_kind(*_HAVE_ADDRESSES):
        if node.escapes and node not in must_be_copied:
            node.fixed = True
            is_made_by_reading = (
                type(node.value) in (tuple, types.MethodType) or node.step == DICT or node.step.how == READ
            )
            if not is_made_by_reading:
                snapshot.addressed.add(node)


def _link_writers(walk: Walk) -> set[Node]:
    """A function that rebinds a global holds it just as its readers do. Returns those globals."""
    rebound = set()
    for writer, namespace, step in walk.global_writes:
        if (entry := namespace.children.get(step)) is not None:
            writer.globals.append(entry)
            rebound.add(entry)
    return rebound


def _share_globals(snapshot: Snapshot, rebound: set[Node], lent: Collection[Source]) -> None:
    """All who name a rebound global must see one dict: one copy, or if any of them cannot be copied, the original."""
    users = [node for node in snapshot.of_kind(Kind.FUNCTION, Kind.MODULE) if not rebound.isdisjoint(node.globals)]
    pinned = snapshot.pinned()
    # A copied module has a dict of its own, apart from that of its functions.
    on_original = {
        _namespace_of(user)
        for user in users
        if user.kind is Kind.MODULE or any(each in pinned or each.source in lent for each in rebound & {*user.globals})
    }
    for user in users:
        if _namespace_of(user) in on_original:
            for entry in user.globals:
                entry.fixed = True
    snapshot.rebound_globals = {entry for entry in rebound if entry.parent not in on_original}


def _namespace_of(user: Node) -> Node:
    return user.children[DICT if user.kind is Kind.MODULE else GLOBALS].target


def _lend(snapshot: Snapshot, node: Node) -> None:
    assert node.parent is not None
    if node.kind in (Kind.KEYED, Kind.METHOD) or (node.kind is Kind.OBJECT and not objects.can_copy(node.value)):
        return
    # An attribute of a class can also be read through its subclasses and instances.
    is_of_class = isinstance(node.parent.value, type)
    first, *others = [each for each in snapshot.nodes if _is_view(each, node)] if is_of_class else [node]
    for each in (first, *others):
        each.fixed, each.is_detached = False, True
    if first.kind in (Kind.ARRAY, Kind.CONSTANT):  # objects are aliases already
        for other in others:
            other.kind, other.target = Kind.ALIAS, first
    snapshot.lent.append(node)


def _is_view(other: Node, attribute: Node) -> bool:
    assert attribute.parent is not None
    if other.parent is None or other.value is not attribute.value or not other.fixed:
        return other is attribute
    holder = other.parent.value
    cls = holder if isinstance(holder, type) else type(holder)
    is_same_name = other.step.how in (ATTR, MEMBER) and other.step.key == attribute.step.key
    return is_same_name and attribute.parent.value in cls.__mro__
