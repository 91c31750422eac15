"""Follows the user's classes."""

import dataclasses
import types

from jaxstable import origins
from jaxstable.capture import kinds, members, objects, values
from jaxstable.capture.snapshot import Kind, Node
from jaxstable.capture.sources import ATTR, ITEM, MEMBER, Step
from jaxstable.capture.usage import CALLED, WHOLE
from jaxstable.capture.values import MISSING
from jaxstable.capture.walk import installed
from jaxstable.capture.walk.state import Demand, Walk
from jaxstable.compat import pytrees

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
        if step.how != ATTR:
            reads_all = True
        elif (read := walk.access(node, step, part)) is not None:
            member = objects.class_attribute(cls, step.key)
            if member is MISSING or kinds.is_custom_descriptor(member):
                reads_all = True
            else:
                walk.demand(walk.read_child(node, step, fixed=True), read, user)
    if reads_all:
        read_with_bases(walk, cls)


def read_with_bases(walk: Walk, cls: type) -> None:
    metaclass: type = type(cls)
    for base in (*cls.__mro__, *metaclass.__mro__):
        node = walk.known(base)
        if not walk.is_first_read(node):
            continue
        if origins.is_library_class(base):
            walk.snapshot.library_modules.add(str(base.__module__))
            if origins.is_installed_class(base):
                installed.read_members(walk, node)
        else:
            _read_members(walk, node)
        if not origins.is_stateless_package(str(base.__module__)):
            _read_pytree_rules(walk, base)


def _read_members(walk: Walk, node: Node) -> None:
    cls = node.value
    node.whole = True
    found = dict(vars(cls))
    walk.snapshot.overloads_operators |= not _OPERATORS.isdisjoint(found)
    for name in ("__name__", "__qualname__"):
        walk.read_if_named(node, Step(ATTR, name))
    for name, member in found.items():
        step = Step(MEMBER, name)
        if name in members.DESCRIPTIVE:
            walk.read_if_named(node, step)
        elif not members.is_machinery(cls, name, member):
            child = walk.child(node, step, member, fixed=True)
            if not members.is_generated(member):
                walk.demand(child, WHOLE)
            elif child.parent is node:
                child.kind = Kind.IDENTITY
    for field in found.get("__dataclass_fields__", {}).values():
        _read_field(walk, field)


def _read_field(walk: Walk, field: dataclasses.Field) -> None:
    """What the generated methods, and `dataclasses.fields`, give access to."""
    if field.default_factory not in (dataclasses.MISSING, list, dict, set):
        walk.demand(walk.read_child(walk.known(field), Step(ATTR, "default_factory"), fixed=True), CALLED)
    if field.default is not dataclasses.MISSING and not values.is_constant(field.default):
        if kinds.kind_of(field.default) is Kind.IDENTITY:
            walk.demand(walk.known(field.default), WHOLE)
        else:
            walk.demand(walk.read_child(walk.known(field), Step(ATTR, "default"), fixed=True), WHOLE)
    if isinstance(field.type, type) and not origins.is_library_class(field.type):
        walk.read_if_named(walk.known(field), Step(ATTR, "type"))
    walk.read_if_named(walk.known(field), Step(ATTR, "metadata"))


def _read_pytree_rules(walk: Walk, cls: type) -> None:
    """They run for each argument, and for each `jax.tree.map`. A class cannot be given others."""
    for rule in pytrees.rules_of(cls):
        for function in _untrusted_code_in(rule):
            if origins.is_library_function(function):
                installed.use_globals_of(walk, function)  # its closure only lists the fields
            else:
                walk.demand(walk.child(walk.known((function,)), Step(ITEM, 0), function, fixed=True), CALLED)


def _untrusted_code_in(rule: object) -> list[types.FunctionType]:
    """JAX wraps some rules in closures of its own."""
    if type(rule) is types.MethodType:
        rule = rule.__func__
    if type(rule) is not types.FunctionType:
        return installed.functions_in(rule)
    if not origins.is_trusted_function(rule):
        return [rule]
    return [function for function in installed.functions_in(rule) if not origins.is_trusted_function(function)]
