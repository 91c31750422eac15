"""Follows installed packages other than the stateless ones. The user's own project may be among them.

Their definitions are trusted to stay in place, so those get no checks. The data that their code names does.
"""

import inspect
import types
from typing import Any

from jaxstable import origins
from jaxstable.capture import kinds, members, objects
from jaxstable.capture.bytecode import summarize
from jaxstable.capture.snapshot import Kind, Node
from jaxstable.capture.sources import ATTR, ITEM, Step
from jaxstable.capture.usage import CALLED, WHOLE, Usage
from jaxstable.capture.values import MISSING
from jaxstable.capture.walk.state import Walk
from jaxstable.compat import jits

# These run when a class is defined, and would lead through most of a library.
_DEFINE_CLASSES = ("__init_subclass__", "__set_name__", "__prepare__")
_DESCRIPTIVE = {*members.DESCRIPTIVE, *jits.DESCRIPTIVE_ATTRIBUTES, "__name__"}


def is_definition(name: str, value: object) -> bool:
    """Whether `def`, `class` or `import` bound this name. `activation = relu` is a setting, and may be changed."""
    if issubclass(type(value), types.ModuleType):
        return kinds.kind_of(value) is Kind.IDENTITY and origins.module_name_of(value).rpartition(".")[2] == name
    if type(value).__module__ == "typing" or type(value) in (types.GenericAlias, types.UnionType):
        return not hasattr(value, "__metadata__")  # an alias for annotations
    if isinstance(value, type):
        return value.__name__ == name and origins.is_library_class(value)
    if type(value) is types.FunctionType and origins.is_library_function(value):
        return value.__name__ == name
    return callable(value) and kinds.kind_of(value) is Kind.IDENTITY and getattr(value, "__name__", None) == name


def global_variable(walk: Walk, namespace: dict[str, object], name: str, trusts_definitions: bool = True) -> Node:
    value = namespace.get(name, MISSING)
    if trusts_definitions and is_definition(name, value):
        return walk.known(value)
    return walk.child(walk.known(namespace), Step(ITEM, name), value, f"{namespace.get('__name__')}.{name}", fixed=True)


def use_global(
    walk: Walk,
    namespace: dict[str, object],
    name: str,
    usage: Usage,
    user: Node | None,
    trusts_definitions: bool = True,
) -> None:
    if (read := walk.access(walk.known(namespace), Step(ITEM, name), usage)) is not None:
        walk.demand(global_variable(walk, namespace, name, trusts_definitions and not usage.is_written), read, user)


def use_globals_of(walk: Walk, function: types.FunctionType) -> None:
    if "__file__" not in function.__globals__:  # it was generated, with globals of its own that nobody else can reach
        return
    for name, usage in summarize(function.__code__).globals.items():
        if name in function.__globals__:
            use_global(walk, function.__globals__, name, usage, walk.known(function))


def read_namespace(walk: Walk, namespace: dict[str, object]) -> None:
    """For code that may read any global of a module, as `getattr(module, name)` does."""
    node = walk.known(namespace)
    if walk.is_first_read(node):
        node.whole = True
        for name in list(namespace):
            if not name.startswith("__"):
                use_global(walk, namespace, name, WHOLE, None)


def follow_if_definition(walk: Walk, cls: type, name: str, member: object) -> bool:
    """Follow a member of an installed class, if it needs no check. Returns whether it did."""
    if name in _DEFINE_CLASSES or (issubclass(cls, type) and name in ("__new__", "__init__")):
        return True
    parts = [part for part in _code_of(member) if not members.is_generated(part) and not _is_native_code(part)]
    if not issubclass(type(member), property) and not all(is_definition(name, part) for part in parts):
        return False
    for part in parts:
        walk.demand(walk.known(part), WHOLE if isinstance(part, type) else CALLED)
    return True


def _code_of(member: Any) -> list[object]:
    if issubclass(type(member), property):
        return [part for part in (member.fget, member.fset, member.fdel) if part is not None]
    return [member.__func__ if type(member) in (staticmethod, classmethod) else member]


def _is_native_code(value: object) -> bool:
    if issubclass(type(value), type) or hasattr(type(value), "cache_info"):
        return False
    is_method_in_c = kinds.is_descriptor(value) and not objects.can_take_apart(value)
    return is_method_in_c or type(value) is types.BuiltinFunctionType


def read_decorated(walk: Walk, node: Node) -> None:
    """A definition that a decorator has made into some object, such as a jitted function."""
    value = node.value
    if not objects.can_take_apart(value):  # such as a `functools.cache`, whose results never change
        parts = {Step(ATTR, "__wrapped__"): getattr(value, "__wrapped__", None)}
    else:
        parts = objects.contents(value)
        walk.demand_class_of(value)
    for step, part in parts.items():
        if type(part) is types.FunctionType and origins.is_library_function(part):
            walk.demand(walk.known(part), CALLED)
        elif part is not None and step.key not in _DESCRIPTIVE and type(part) is not inspect.Signature:
            walk.demand(walk.child(node, step, part, fixed=True), WHOLE)
