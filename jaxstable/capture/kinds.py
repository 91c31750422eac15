"""What kind of thing a value or a member of a class is, as far as the walk is concerned."""

import dataclasses
import enum
import inspect
import types

import jax
import numpy as np

from jaxstable import origins
from jaxstable.capture import objects, rules, values
from jaxstable.capture.layouts import COMPOSITES
from jaxstable.capture.snapshot import Kind
from jaxstable.compat import pytrees

_PLAIN_DESCRIPTORS = (types.FunctionType, staticmethod, classmethod)
_MAX_PLAIN_ITEMS = 100


def kind_of(value: object) -> Kind:
    cls = type(value)
    if cls is types.CellType:
        return Kind.CELL
    if values.is_constant(value):
        return Kind.CONSTANT
    if values.is_array(value):
        return Kind.ARRAY
    if issubclass(cls, np.ndarray):
        return Kind.NUMPY if type(value) is np.ndarray and not value.dtype.hasobject else Kind.OPAQUE
    if issubclass(cls, types.ModuleType):
        is_users = type(value) is types.ModuleType and not origins.is_library_module(value)
        return Kind.MODULE if is_users else Kind.IDENTITY
    if issubclass(cls, type | enum.Enum) or values.is_inert(value) or value is jax.config:
        return Kind.IDENTITY
    if callable(value) and origins.is_library_export(value):
        return Kind.IDENTITY
    if cls is types.FunctionType:
        return Kind.FUNCTION
    return Kind.OBJECT if objects.can_take_apart(value) else Kind.OPAQUE


def is_builtin_tree_node(value: object) -> bool:
    if type(value) is dict:
        return all(type(key) is str for key in value)
    return type(value) is tuple or type(value) is list


def is_tree_node(value: object) -> bool:
    """Whether we take it apart as JAX would. A stateful object may be a pytree too, but has an identity."""
    return pytrees.is_node_class(type(value)) and not rules.is_stateful(value)


def has_plain_attributes(value: object) -> bool:
    """Whether reading one attribute runs no code, so that the others can be left alone."""
    cls = type(value)
    if cls in COMPOSITES or objects.overrides(cls, "__getattribute__"):
        return False
    return rules.for_class(cls).has_plain_attributes


def is_library_method(value: object) -> bool:
    """Such as `np.random.normal`, an impure read that is outside the promise as it is in JAX."""
    if type(value) is types.FunctionType:
        return origins.is_library_function(value) and not value.__closure__
    owner = getattr(value, "__self__", None)
    return owner is not None and origins.is_library_class(owner if isinstance(owner, type) else type(owner))


def is_plain_data(value: object) -> bool:
    if type(value) is dict or type(value) is list:
        items = value.values() if type(value) is dict else value
        is_small = len(value) <= _MAX_PLAIN_ITEMS
        return is_small and all(values.is_constant(item) or values.is_array(item) for item in items)
    is_record = type(value) is types.SimpleNamespace or dataclasses.is_dataclass(type(value))
    return is_record or values.is_jax_value(value) or type(value) is str


# Members of classes


def is_descriptor(member: object) -> bool:
    return hasattr(type(member), "__get__")


def is_custom_descriptor(member: object) -> bool:
    """Whether reading this member runs code that does more than bind a function."""
    return is_descriptor(member) and type(member) not in _PLAIN_DESCRIPTORS


def is_generated(member: object) -> bool:
    """Whether this method was written by `dataclasses`, and so reads only fields."""
    function = inspect.unwrap(member) if type(member) is types.FunctionType else None
    return type(function) is types.FunctionType and "__create_fn__" in function.__code__.co_qualname


def may_be_users_dunder(name: str, member: object) -> bool:
    is_data = not callable(member) and not is_descriptor(member)
    return is_data and name.startswith("__") and name not in ("__annotations__", "__dataclass_fields__")


def is_class_boilerplate(cls: type, name: str, member: object) -> bool:
    if values.is_inert(member) and type(member) is not object and not isinstance(member, enum.Enum):
        return True
    is_namedtuple = hasattr(cls, "_fields")
    if name.startswith("__") and name.endswith("__"):
        if name != "__firstlineno__" and values.is_jax_value(member) and type(member) is not bool:
            return False
        is_code = callable(member) or is_descriptor(member)
        is_namedtuple_method = is_namedtuple and name in ("__new__", "__repr__", "__getnewargs__")
        return not is_code or is_namedtuple_method or name in ("__replace__", "__annotate_func__")
    if is_namedtuple and name in ("_fields", "_make", "_replace", "_asdict"):
        return True
    if issubclass(cls, enum.Enum):
        return name.startswith("_") and (name.endswith("_") or name.startswith("_unhashable"))
    return rules.for_class(cls).is_class_bookkeeping(name)
