"""What stands, in another process, for an object that a guard compares by its identity.

The walk gives a node to whatever could change in one process. Here is the rest, which can change between two: all
that the statements which made a class or a function have put into it, and that the walk leaves out.
"""

import abc
import dataclasses
import enum
import functools
import operator
import re
import sys
import types
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxstable import origins
from jaxstable.capture import keys, kinds, members, values
from jaxstable.compat import pytrees
from jaxstable.compat.classes import JAXPR_CLASSES, Primitive

if TYPE_CHECKING:
    from jaxstable.cache.disk.encoding import Encoder

# They say where a class stands, or are filled in as it is used. Code that names one gets a node for it.
_INCIDENTAL = frozenset({
    "__annotations_cache__", "__doc__", "__firstlineno__", "__signature__", "__slotnames__", "__static_attributes__",
    "_hashable_values_", "_inverted_", "_value2member_map_",
})  # fmt: skip
_NATIVE_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType, types.MemberDescriptorType)
_SPELLED_BY_REPR = (*_NATIVE_METHODS, types.GetSetDescriptorType, type(sys.version_info), type(sys.float_info))


def has_a_name(value: object) -> bool:
    """Whether it is a library's, and the same in every process that has the same packages."""
    return issubclass(type(value), Primitive) or origins.is_library_export(value)


def of(value: Any, encoder: "Encoder") -> object:
    """Plainer values that tell it from any other definition."""
    cls = type(value)
    if issubclass(cls, type):
        return _of_class(value, encoder)
    if issubclass(cls, types.ModuleType):
        _refuse_patches(value.__name__, vars(value), encoder)
        return "module", value.__name__
    if issubclass(cls, enum.Enum):
        return cls, value._name_, _shallow(value._value_)
    if issubclass(cls, Primitive):
        return ("primitive", value.name) if _is_a_librarys(value) else encoder.refuse(value)
    if cls is types.FunctionType:
        return _of_function(value)
    if origins.is_library_export(value) or (cls is np.ufunc and values.is_inert(value)):
        return getattr(value, "__module__", None), getattr(value, "__qualname__", value.__name__)
    if cls in (operator.attrgetter, operator.itemgetter):
        return cls, value.__reduce__()[1]
    if cls in _SPELLED_BY_REPR or cls.__module__ == "typing" or cls in (types.GenericAlias, types.UnionType):
        return _without_addresses(value)
    if kinds.is_library_method(value):
        owner = value.__self__
        return value.__name__, owner if isinstance(owner, type) or has_a_name(owner) else type(owner)
    # A sentinel, a lock or a logger has nothing to it that a trace may use. The parts of the others have nodes.
    is_blank = values.is_inert(value) and not issubclass(cls, JAXPR_CLASSES)
    if is_blank or cls in (dict, tuple, dataclasses.Field) or value is jax.config:
        return (cls,)
    return encoder.refuse(value)


def _of_function(function: types.FunctionType) -> tuple:
    if origins.is_trusted_function(function):  # `packages` sees to its code
        return origins.module_name_of(function), function.__code__.co_qualname, function.__qualname__
    return function.__qualname__, function.__code__, _shallow(function.__defaults__), _shallow(function.__kwdefaults__)


def _of_class(cls: type, encoder: "Encoder") -> tuple:
    name = _shallow(cls.__module__), cls.__qualname__, cls.__name__
    registration = _shallow(pytrees.registration_of(cls))
    if origins.is_library_class(cls):
        for base in cls.__mro__:
            _refuse_patches(str(base.__module__), vars(base), encoder)
        return name, registration, _of_keyed(cls, encoder)
    unwalked = [
        (member_name, _of_member(member_name, member))
        for member_name, member in list(vars(cls).items())
        if _is_unwalked(cls, member_name, member)
    ]
    virtual = sorted(each().__qualname__ for each in abc._get_dump(cls)[0]) if isinstance(cls, abc.ABCMeta) else []  # type: ignore[attr-defined]
    return name, type(cls), cls.__bases__, registration, unwalked, virtual, _of_keyed(cls, encoder)


def _is_unwalked(cls: type, name: str, member: object) -> bool:
    if name in _INCIDENTAL or (name == "__annotations__" and not member):  # Python adds an empty one when asked
        return False
    return name in members.DESCRIPTIVE or members.is_machinery(cls, name, member) or members.is_generated(member)


def _of_member(name: str, member: Any) -> object:
    if name == "__dataclass_fields__":
        return [_of_field(field) for field in member.values()]
    if name in ("__annotations__", "__dataclass_params__", "__orig_bases__"):
        return _without_addresses(member)
    return _shallow(member)


def _of_field(field: dataclasses.Field) -> tuple:
    options = field.init, field.repr, field.hash, field.compare, _shallow(field.kw_only)
    factory = getattr(field.default_factory, "__name__", None)
    return field.name, _shallow(field.default), factory, options, _shallow(dict(field.metadata))


def _of_keyed(cls: type, encoder: "Encoder") -> object:
    """A key vouches for the data of its class, and for what `__init__` has done, but not for edits to those."""
    if not keys.is_keyed(cls):
        return None
    key = keys.function_for(cls)
    if key is id or (type(key) is types.FunctionType and "id" in key.__code__.co_names):
        encoder.note(f"a {cls.__name__} whose key is an address")
    own = [base for base in cls.__mro__ if not origins.is_library_class(base)]
    data = [(name, _shallow(member)) for base in own for name, member in vars(base).items() if name not in _INCIDENTAL]
    return _shallow(key), data


def _shallow(value: Any) -> object:
    """Constants and code. Any other object has a node if a trace can use it, and here only its type counts."""
    cls = type(value)
    if values.is_constant(value):
        return value
    if cls in (tuple, list):
        return [_shallow(item) for item in value]
    if cls is dict:
        return [(_shallow(key), _shallow(item)) for key, item in value.items()]
    if cls is types.FunctionType:
        return value.__code__.co_qualname if origins.is_library_function(value) else _of_function(value)
    return value.__qualname__ if issubclass(cls, type) else cls.__qualname__


def _without_addresses(value: object) -> str:
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def _refuse_patches(module_name: str, namespace: Any, encoder: "Encoder") -> None:
    """The walk trusts a stateless package, and so does not look at what the user has put into it."""
    if not origins.is_stateless_package(module_name) or origins.package_of(module_name) in sys.stdlib_module_names:
        return
    for name, member in list(namespace.items()):
        if type(member) is types.FunctionType and _is_users(member):
            encoder.note(f"a part of `{module_name}` in which `{name}` is patched")


def _is_users(function: types.FunctionType) -> bool:
    """Generated code has no file, so this goes by the module of its globals."""
    namespace = function.__globals__
    file = namespace.get("__file__") or "<frozen >"  # a module without one is built into Python
    return namespace.get("__name__") == "__main__" or not origins.is_library_file(file)


def _is_a_librarys(primitive: Primitive) -> bool:
    return id(primitive) in _library_primitives(len(sys.modules))


@functools.lru_cache(1)
def _library_primitives(_modules_loaded: int) -> frozenset[int]:
    """The rules of any other are the user's code, which the walk does not reach."""
    modules = [each for each in list(sys.modules.values()) if type(each) is types.ModuleType]
    namespaces = [vars(module) for module in modules if origins.is_library_module(module)]
    return frozenset(
        id(each) for found in namespaces for each in list(found.values()) if issubclass(type(each), Primitive)
    )
