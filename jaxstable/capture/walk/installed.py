"""Follows installed packages other than the stateless ones. The user's own project may be among them.

Their definitions are trusted to stay in place, so those get no checks. The data that their code names does.
"""

import functools
import types

import numpy as np

from jaxstable import origins
from jaxstable.capture import kinds, members, objects, values
from jaxstable.capture.bytecode import summarize
from jaxstable.capture.snapshot import Kind, Node
from jaxstable.capture.sources import ATTR, CONTENTS, ITEM, Step
from jaxstable.capture.usage import CALLED, WHOLE, Usage
from jaxstable.capture.values import MISSING
from jaxstable.capture.walk.state import Walk

_MAX_LAYERS = 4  # of decorators around a function
# Python and the stateless packages call these without any code that the walk reads having named them.
_HOOKS = frozenset({"apply", "init", "setup", "update", "get", "items", "keys", "values", "_missing_"})
# These run when a class is defined, or serve tools. A trace gets there only through code that names them.
_ONLY_WHEN_NAMED = frozenset({"__init_subclass__", "__set_name__", "__prepare__", "__del__", "__dir__", "__repr__"})
_PYTHONS_OWN = frozenset(
    name for cls in (type, dict, list, set, int, complex, property, np.ndarray) for name in dir(cls) if name[:2] == "__"
) | {
    "__check_init__",
    "__copy__",
    "__enter__",
    "__exit__",
    "__getattr__",
    "__jax_array__",
    "__missing__",
    "__next__",
    "__post_init__",
}


def any_name_in(module: str) -> str:
    """Counts as named once code of this module has computed the name of an attribute."""
    return f"{module}.*"


def is_definition(name: str, value: object) -> bool:
    """Whether `def`, `class` or `import` bound this name. `activation = relu` is a setting, and may be changed."""
    if issubclass(type(value), types.ModuleType):
        return kinds.kind_of(value) is Kind.IDENTITY
    if type(value).__module__ == "typing" or type(value) in (types.GenericAlias, types.UnionType):
        return not hasattr(value, "__metadata__")  # an alias for annotations
    if not callable(value) or getattr(value, "__name__", None) != name:
        return False
    if issubclass(type(value), type):
        return origins.is_library_class(value)  # type: ignore[arg-type]
    is_librarys = type(value) is types.FunctionType and origins.is_library_function(value)
    return is_librarys or kinds.kind_of(value) is Kind.IDENTITY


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
        walk.demand(global_variable(walk, namespace, name, trusts_definitions), read, user)


def use_globals_of(walk: Walk, function: types.FunctionType) -> None:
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


def read_members(walk: Walk, node: Node) -> None:
    """Those of an installed class that the code can get at. To follow all would be to read whole libraries."""
    cls = node.value
    for name, member in list(vars(cls).items()):
        if name in members.DESCRIPTIVE or members.is_machinery(cls, name, member):
            continue
        read = functools.partial(_read_member, walk, node, name, member)
        if issubclass(cls, type) and name in ("__new__", "__init__"):
            continue  # they define classes
        if name in _HOOKS or (name in _PYTHONS_OWN and name not in _ONLY_WHEN_NAMED):
            read()
        else:
            walk.when_named(name, read)
            if not name.startswith("__"):
                walk.when_named(any_name_in(cls.__module__), read)


def _read_member(walk: Walk, cls: Node, name: str, member: object) -> None:
    if kinds.is_descriptor(member):
        _read_method(walk, cls, name, member)
    elif is_definition(name, member):
        walk.demand(walk.known(member), WHOLE)
    else:
        walk.demand(walk.read_child(cls, Step(ATTR, name), fixed=True), WHOLE)


def _read_method(walk: Walk, cls: Node, name: str, member: object) -> None:
    function = member.__func__ if type(member) is staticmethod else member
    if type(function) is types.FunctionType and function.__name__ != name and not name.startswith("__"):
        walk.demand(walk.read_child(cls, Step(ATTR, name), fixed=True), WHOLE)  # a setting that is a function
    elif type(member) is types.FunctionType:
        walk.demand(walk.known(member), CALLED)
    else:
        look_inside(walk, member)


def look_inside(walk: Walk, decorated: object) -> None:
    """Follow the functions in a definition that is a decorator's result, such as a jitted function or a property."""
    for function in functions_in(decorated):
        if not origins.is_trusted_function(function):
            walk.demand(walk.known(function), CALLED)


def functions_in(decorated: object) -> list[types.FunctionType]:
    found: list[types.FunctionType] = []
    layer = [decorated]
    for _ in range(_MAX_LAYERS):
        parts = [part for holder in layer for part in _parts_of_decorator(holder)]
        found += [part for part in parts if type(part) is types.FunctionType]
        layer = [part for part in parts if callable(part) and not _is_read_by_itself(part)]
    return found


def _is_read_by_itself(value: object) -> bool:
    return type(value) is types.FunctionType and not origins.is_trusted_function(value)


def _parts_of_decorator(holder: object) -> list[object]:
    if type(holder) is types.FunctionType:
        return [objects.read(cell, CONTENTS) for cell in holder.__closure__ or ()]
    if issubclass(type(holder), type) or values.is_inert(holder):
        return []
    if objects.can_take_apart(holder):
        return list(objects.contents(holder).values())
    return [getattr(holder, "__wrapped__", None)]
