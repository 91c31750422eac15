"""Follows the user's classes."""

import dataclasses

from jaxstable import origins
from jaxstable.capture import kinds, objects
from jaxstable.capture.snapshot import Kind, Node
from jaxstable.capture.sources import ATTR, MEMBER, Step
from jaxstable.capture.usage import CALLED, WHOLE
from jaxstable.capture.values import MISSING
from jaxstable.capture.walk.state import Demand, Walk

_OPERATORS = frozenset(
    f"__{side}{name}__"
    for name in ("add", "sub", "mul", "truediv", "floordiv", "pow", "matmul", "lt", "le", "gt", "ge")
    for side in ("", "r", "i")
)


def use_class(walk: Walk, demand: Demand) -> None:
    node, usage, user = demand
    cls = node.value
    reads_all = bool(usage.reading_uses)
    for step, part in usage.parts.items():
        if part.is_written:
            node.note_write(step)
        if not part.is_read:
            continue
        member = objects.class_attribute(cls, step.key) if step.how == ATTR else MISSING
        if member is MISSING or kinds.is_custom_descriptor(member):
            reads_all = True
        else:
            walk.demand(walk.read_child(node, step, fixed=True), part, user)
    if reads_all:
        for base in (*cls.__mro__, type(cls)):
            _read_members(walk, walk.known(base))


def _read_members(walk: Walk, node: Node) -> None:
    cls = node.value
    if node.whole:
        return
    if origins.is_library_class(cls):
        walk.snapshot.library_modules.add(str(cls.__module__))
        return
    node.whole = True
    members = dict(vars(cls))
    walk.snapshot.overloads_operators |= not _OPERATORS.isdisjoint(members)
    for name, member in members.items():
        if not kinds.is_class_boilerplate(cls, name, member):
            _read_member(walk, node, name, member)
        elif kinds.may_be_users_dunder(name, member):
            walk.class_dunders.append((node, name, member))
    for field in members.get("__dataclass_fields__", {}).values():
        if field.default_factory not in (dataclasses.MISSING, list, dict, set):
            walk.demand(walk.read_child(walk.known(field), Step(ATTR, "default_factory"), fixed=True), CALLED)


def _read_member(walk: Walk, cls: Node, name: str, member: object) -> None:
    child = walk.child(cls, Step(MEMBER, name), member, fixed=True)
    if not kinds.is_generated(member):
        walk.demand(child, WHOLE)
    elif child.parent is cls:
        child.kind = Kind.IDENTITY


def read_named_dunders(walk: Walk) -> None:
    for cls, name, member in walk.class_dunders:
        if name in walk.named_dunders:
            _read_member(walk, cls, name, member)
