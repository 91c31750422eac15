"""Follows what is known by its identity: installed modules, their functions and classes, and enums."""

import abc
import enum
import importlib
import inspect
import sys
import types

import jax

from jaxstable import origins
from jaxstable.capture import kinds, objects, rules, values
from jaxstable.capture.bytecode import summarize
from jaxstable.capture.snapshot import Kind, Node
from jaxstable.capture.sources import ATTR, ITEM, READ, Step
from jaxstable.capture.usage import CALLED, WHOLE, Use
from jaxstable.capture.walk import classes
from jaxstable.capture.walk.state import Demand, Walk

_REFLECTIVE_BUILTINS = (globals, locals, eval, exec, __import__)
_REFLECTIVE_FUNCTIONS = (importlib.import_module, sys._getframe, inspect.currentframe, inspect.stack)
_REFLECTION_IDS = frozenset(map(id, (*_REFLECTIVE_BUILTINS, *_REFLECTIVE_FUNCTIONS)))
_ENUM_BOOKKEEPING = frozenset({"_name_", "__objclass__", "_sort_order_", "_inverted_"})


def attribute_count(value: object) -> int:
    return len(vars(value))


def virtual_subclass_count(cls: type) -> int:
    """How many classes have been passed to `cls.register`."""
    return len(abc._get_dump(cls)[0])  # type: ignore[attr-defined]


def use_known(walk: Walk, demand: Demand) -> None:
    found_at, usage, user = demand
    value, cls = found_at.value, type(found_at.value)
    node = walk.known(value)
    if id(value) in _REFLECTION_IDS and not (value is locals and _is_librarys_locals_call(user)):
        walk.refuse(found_at, "gives access to variables that the code does not name")
    walk.snapshot.evaluates_early |= value is jax.ensure_compile_time_eval or value is jax.core.eval_context
    if cls is abc.ABCMeta and found_at is not node and Use.WHOLE in usage.uses:  # as by `isinstance`
        walk.read_child(node, Step(READ, virtual_subclass_count), fixed=True)
    if issubclass(cls, type) and not origins.is_library_class(value):
        classes.use_class(walk, Demand(node, usage, user))
    elif issubclass(cls, enum.Enum):
        _read_enum_member(walk, node)
    elif issubclass(cls, type | types.ModuleType) or value is jax.config:
        _use_attributes(walk, node, demand)
    elif not values.is_inert(value):
        walk.snapshot.library_modules.add(str(getattr(value, "__module__", None)))
        if cls is types.FunctionType:
            read_globals(walk, value)


def _is_librarys_locals_call(function: Node | None) -> bool:
    names = summarize(function.value.__code__).globals if function else {}
    return any(library.owns_locals_call(names) for library in rules.libraries)


def _read_enum_member(walk: Walk, node: Node) -> None:
    walk.demand_class_of(node.value)
    walk.read_child(node, Step(READ, attribute_count), fixed=True)
    for name, item in list(vars(node.value).items()):
        if name not in _ENUM_BOOKKEEPING:
            walk.demand(walk.child(node, Step(ATTR, name), item, fixed=True), WHOLE)


def _use_attributes(walk: Walk, node: Node, demand: Demand) -> None:
    """Of a library's module or class, or of `jax.config`."""
    found_at, usage, user = demand
    value = node.value
    walk.snapshot.library_modules.add(str(origins.module_name_of(value)))
    if issubclass(type(value), types.ModuleType) and usage.reading_uses and not origins.is_library_module(value):
        walk.refuse(found_at, "is a module of a custom type")
    for step, part in usage.parts.items():
        if part.is_written:
            node.note_write(step)
        if step.how != ATTR or not part.is_read:
            continue
        if value is jax.config and callable(objects.read(value, step)):
            walk.refuse(found_at, "is read or changed through a method")
        else:
            walk.demand(attribute(walk, node, step.key), part, user)


def attribute(walk: Walk, holder: Node, name: str) -> Node:
    """An attribute of a library's module or class. The code of a stateless package is trusted to stay in place."""
    step = Step(ATTR, name)
    value = objects.read(holder.value, step)
    is_code = issubclass(type(value), types.ModuleType) or callable(value)
    is_librarys = kinds.kind_of(value) is Kind.IDENTITY or kinds.is_library_method(value)
    if is_code and is_librarys and origins.is_stateless_package(origins.module_name_of(holder.value)):
        return walk.known(value)
    return walk.child(holder, step, value, fixed=True)


def read_globals(walk: Walk, function: types.FunctionType) -> None:
    """Guard the plain data in the globals of an unfamiliar library, such as the user's own package."""
    package = origins.package_of(origins.module_name_of(function))
    if origins.is_stateless_package(package):
        return
    namespace = walk.known(function.__globals__)
    for name, usage in summarize(function.__code__).globals.items():
        value = function.__globals__.get(name)
        if type(value) is types.FunctionType and origins.package_of(origins.module_name_of(value)) == package:
            walk.demand(walk.known(value), CALLED)
        elif kinds.is_plain_data(value):
            walk.demand(walk.child(namespace, Step(ITEM, name), value, name, fixed=True), usage)
