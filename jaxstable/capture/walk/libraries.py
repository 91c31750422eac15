"""Follows what is known by its identity: installed modules, their functions and classes, and enums."""

import abc
import enum
import inspect
import sys
import types

import jax

from jaxstable import origins
from jaxstable.capture import kinds, objects, rules, values
from jaxstable.capture.bytecode import summarize
from jaxstable.capture.snapshot import Kind, Node
from jaxstable.capture.sources import ALL_ITEMS, ATTR, GLOBALS, READ, Step
from jaxstable.capture.usage import WHOLE, Use
from jaxstable.capture.walk import classes, functions, installed
from jaxstable.capture.walk.state import Demand, Walk

_REFLECTIVE_BUILTINS = (globals, locals, eval, exec, __import__)
# Each function with its module, by name, because pydoc is slow to import.
_FIND_BY_NAME = {
    "import_module": "importlib",
    "__import__": "importlib",
    "resolve_name": "pkgutil",
    "locate": "pydoc",
    "resolve": "pydoc",
    "safeimport": "pydoc",
}
_REFLECTIVE_FUNCTIONS = (sys._getframe, inspect.currentframe, inspect.stack, inspect.getmodule)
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
    if values.is_host_number(value):
        return
    node = walk.known(value)
    _note_builtin(walk, demand)
    if cls is abc.ABCMeta and found_at is not node and Use.WHOLE in usage.uses:  # as by `isinstance`
        walk.read_child(node, Step(READ, virtual_subclass_count), fixed=True)
    if issubclass(cls, type) and not origins.is_library_class(value):
        classes.use_class(walk, Demand(node, usage, user))
    elif issubclass(cls, enum.Enum):
        _read_enum_member(walk, node)
    elif issubclass(cls, types.ModuleType) and _is_installed(value):
        _use_installed_module(walk, demand)
    elif issubclass(cls, type | types.ModuleType) or value is jax.config:
        _use_attributes(walk, node, demand)
    elif not values.is_inert(value):
        _use_callable(walk, Demand(node, usage, user))


def _note_builtin(walk: Walk, demand: Demand) -> None:
    """Some functions show code more than its names lead to."""
    found_at, _, user = demand
    value, snapshot = found_at.value, walk.snapshot
    snapshot.evaluates_early |= value is jax.ensure_compile_time_eval or value is jax.core.eval_context
    caller = None if user is None else user.value.__code__.co_name
    snapshot.reads_types |= value is type and caller not in ("__repr__", "__str__")
    if user is not None and functions.is_installed(user):
        if value is globals or value is eval:
            installed.read_namespace(walk, user.value.__globals__)
        elif _finds_by_name(value):
            walk.refuse(user, "finds modules by their names")
        return
    is_reflective = id(value) in _REFLECTION_IDS or _finds_by_name(value)
    if is_reflective and not (value is locals and _is_librarys_locals_call(user)):
        walk.refuse(found_at, "gives access to variables that the code does not name")
        if value is globals and user is not None:
            walk.namespace(user, GLOBALS).whole = True  # so that any write to them is seen
    # In these methods an address only tells objects apart, and the keys of a dict or set are never copied.
    if (value is id or value is hash) and caller not in ("__hash__", "__eq__", "__repr__"):
        snapshot.sees_addresses = True


def _finds_by_name(value: object) -> bool:
    if type(value) is not types.FunctionType or value.__name__ not in _FIND_BY_NAME:
        return False
    module = sys.modules.get(_FIND_BY_NAME[value.__name__])
    return getattr(module, value.__name__, None) is value


def _use_callable(walk: Walk, demand: Demand) -> None:
    node, usage, user = demand
    value = node.value
    # A built-in method, such as `random.random`, has no module of its own.
    module = str(getattr(value, "__module__", None) or origins.module_name_of(getattr(value, "__self__", value)))
    walk.snapshot.library_modules.add(module)
    if origins.is_stateless_package(module) and (type(value) is not types.FunctionType or not _is_wrapper(value)):
        return
    if type(value) is types.FunctionType:
        functions.read_function(walk, node)
    elif callable(value) and walk.is_first_read(node):
        node.is_remote = True
        installed.read_decorated(walk, node)
    if type(value) is types.FunctionType:
        # Only attributes that the code names: libraries keep caches of compiled functions in the others.
        for step, part in usage.parts.items():
            if step.how == ATTR and not step.key.startswith("__") and (read := walk.access(node, step, part)):
                walk.demand(walk.read_child(node, step, fixed=True), read, user)


def _is_wrapper(function: types.FunctionType) -> bool:
    """Whether a function that is named as a stateless package's may run other code than that package's."""
    return not origins.is_trusted_function(function) or (
        bool(function.__closure__) and not origins.is_library_export(function)
    )


def _is_installed(module: types.ModuleType) -> bool:
    return origins.is_library_module(module) and not origins.is_stateless_package(module.__name__)


def _use_installed_module(walk: Walk, demand: Demand) -> None:
    found_at, usage, user = demand
    module, namespace = found_at.value, vars(found_at.value)
    walk.snapshot.library_modules.add(module.__name__)
    is_from_library = user is not None and functions.is_installed(user)
    for step, part in usage.parts.items():
        if step.how != ATTR or step.key == "__dict__":
            installed.read_namespace(walk, namespace)
        elif step.key in namespace or part.is_written:
            installed.use_global(walk, namespace, step.key, part, user, trusts_definitions=is_from_library)
        else:  # a submodule that is yet to be imported, or what the module's `__getattr__` makes
            walk.snapshot.note_import(f"{module.__name__}.{step.key}")
            walk.demand(attribute(walk, walk.known(module), step.key), part, user)
    if usage.reading_uses:
        installed.read_namespace(walk, namespace)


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
    if (
        user is not None
        and functions.is_installed(user)
        and origins.is_stateless_package(origins.module_name_of(value))
    ):
        # What a library reads of `sys` or `os` is outside the promise, as is what JAX reads there.
        for step, part in usage.parts.items():
            found = vars(value).get(step.key)
            if isinstance(found, types.ModuleType) or _finds_by_name(found):
                walk.demand(walk.known(found), part, user)
            elif found is sys.modules and ALL_ITEMS in part.parts:
                walk.refuse(user, "finds modules by their names")
        return
    for step, part in usage.parts.items():
        if step.how != ATTR or (read := walk.access(node, step, part)) is None:
            continue
        if value is jax.config and callable(objects.read(value, step)):
            walk.refuse(found_at, "is read or changed through a method")
        else:
            walk.demand(attribute(walk, node, step.key), read, user)
    is_used_whole = usage.reading_uses or any(step.how != ATTR for step in usage.parts)
    if is_used_whole and isinstance(value, type) and origins.is_installed_class(value):
        classes.read_with_bases(walk, value)


def attribute(walk: Walk, holder: Node, name: str) -> Node:
    """An attribute of a library's module or class. The code of a stateless package is trusted to stay in place."""
    step = Step(ATTR, name)
    if isinstance(holder.value, types.ModuleType) and name in vars(holder.value) and _is_installed(holder.value):
        return installed.global_variable(walk, vars(holder.value), name)
    value = objects.read(holder.value, step)
    is_code = issubclass(type(value), types.ModuleType) or callable(value)
    is_librarys = kinds.kind_of(value) is Kind.IDENTITY or kinds.is_library_method(value)
    if is_code and is_librarys and origins.is_stateless_package(origins.module_name_of(holder.value)):
        if isinstance(holder.value, types.ModuleType) and name in vars(holder.value):
            walk.snapshot.trusted_names[holder.source.then(step)] = value
        return walk.known(value)
    return walk.child(holder, step, value, fixed=True)
