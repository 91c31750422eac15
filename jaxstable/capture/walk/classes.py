"""Follows classes: the user's, and those of installed packages."""

import dataclasses
import functools
import operator
import sys
import types
from typing import Any

from jaxstable import origins
from jaxstable.capture import kinds, members, objects, values
from jaxstable.capture.snapshot import Kind, Node
from jaxstable.capture.sources import ATTR, CONTENTS, ITEM, MEMBER, READ, Step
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
        if node.is_remote or not (origins.is_library_class(base) or _only_annotates(base)):
            _read_members(walk, node)
            _read_pytree_rules(walk, base)


def _only_annotates(cls: type) -> bool:
    """Whether a stateless package made it at run time, and put no code into it, as for `Float[Array, "n"]`."""
    if not origins.is_stateless_package(str(cls.__module__)) or cls.__module__ in sys.stdlib_module_names:
        return False
    return all(members.is_machinery(cls, *item) or not kinds.is_descriptor(item[1]) for item in vars(cls).items())


def subclasses(cls: type) -> tuple[type, ...]:
    return tuple(type.__subclasses__(cls))


def _read_members(walk: Walk, node: Node) -> None:
    cls = node.value
    node.whole = True
    found = dict(vars(cls))
    if not node.is_remote:
        walk.snapshot.overloads_operators |= not _OPERATORS.isdisjoint(found)
        for name in ("__name__", "__qualname__", "__bases__"):
            walk.read_if_named(node, Step(ATTR, name))
        walk.when_named(
            "__subclasses__", lambda: walk.demand(walk.read_child(node, Step(READ, subclasses), fixed=True), WHOLE)
        )
    for name, member in found.items():
        step = Step(MEMBER, name)
        if name in members.DESCRIPTIVE:
            if not node.is_remote:
                walk.read_if_named(node, step)
        elif members.is_machinery(cls, name, member):
            continue
        elif node.is_remote and name.startswith("__") and values.is_constant(member):
            walk.read_if_named(node, step)
        elif not (node.is_remote and installed.follow_if_definition(walk, cls, name, member)):
            child = walk.child(node, step, member, fixed=True)
            if not members.is_generated(member):
                walk.demand(child, WHOLE)
            elif child.parent is node:
                child.kind = Kind.IDENTITY
    for field in found.get("__dataclass_fields__", {}).values():
        _read_field(walk, field, node.is_remote)


def _read_field(walk: Walk, field: dataclasses.Field, is_installed: bool) -> None:
    """What the generated methods, and `dataclasses.fields`, give access to."""
    if is_installed:
        walk.known(field).is_remote = True
    if field.default_factory not in (dataclasses.MISSING, list, dict, set):
        walk.demand(walk.read_child(walk.known(field), Step(ATTR, "default_factory"), fixed=True), CALLED)
    if field.default is not dataclasses.MISSING and not values.is_constant(field.default):
        if kinds.kind_of(field.default) is Kind.IDENTITY:
            walk.demand(walk.known(field.default), WHOLE)
        else:
            walk.demand(walk.read_child(walk.known(field), Step(ATTR, "default"), fixed=True), WHOLE)
    if not values.is_constant(tuple(field.metadata.values())):  # a library may keep a converter there
        walk.demand(walk.read_child(walk.known(field), Step(ATTR, "metadata"), fixed=True), WHOLE)
    elif not is_installed:
        walk.read_if_named(walk.known(field), Step(ATTR, "metadata"))
    if not is_installed and isinstance(field.type, type) and not origins.is_library_class(field.type):
        walk.read_if_named(walk.known(field), Step(ATTR, "type"))


def _read_pytree_rules(walk: Walk, cls: type) -> None:
    """They run for each argument, and for each `jax.tree.map`. A class cannot be given others."""
    for rule in pytrees.rules_of(cls):
        for code in _code_behind(rule, cls):
            if not origins.is_library_class(cls):
                walk.demand(walk.child(walk.known((code,)), Step(ITEM, 0), code, fixed=True), CALLED)
            elif type(function := code.func if type(code) is functools.partial else code) is types.FunctionType:
                installed.use_globals_of(walk, function)  # its closure only lists the fields


def _code_behind(rule: Any, cls: type) -> list[Any]:
    """The rule, or what JAX has wrapped in it. The methods of the class are read as its members."""
    if type(rule) is operator.methodcaller or (type(rule) is types.MethodType and rule.__self__ is cls):
        return []
    if type(rule) is not types.FunctionType or not origins.is_trusted_function(rule):
        return [rule]
    held = [objects.read(cell, CONTENTS) for cell in rule.__closure__ or ()]
    return [code for each in held if callable(each) and not isinstance(each, type) for code in _code_behind(each, cls)]
