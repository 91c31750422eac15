"""What sort of thing a value is, as far as the walk is concerned."""

import dataclasses
import enum
import inspect
import types
from typing import Any

import jax
import numpy as np

from jaxstable import origins
from jaxstable.capture import flax_rules, objects, values
from jaxstable.capture.bytecode import summarize
from jaxstable.capture.graph import Kind, Node

_ARRAY_MODULES = tuple(
    f"jax.{private}{name}" for name in ("numpy", "lax", "nn", "random", "scipy") for private in ("", "_src.")
)
_HANDS_BACK_TO_PYTHON = frozenset({"piecewise", "fromfunction", "apply_along_axis", "array_repr", "array_str"})
PLAIN_DESCRIPTORS = (types.FunctionType, staticmethod, classmethod)


def kind_of(value: Any) -> Kind:
    cls = type(value)
    if cls is types.CellType:
        return Kind.CELL
    if values.is_constant(value):
        return Kind.CONSTANT
    if values.is_array(value):
        return Kind.ARRAY
    if issubclass(cls, np.ndarray):
        return Kind.NUMPY if cls is np.ndarray and not value.dtype.hasobject else Kind.OPAQUE
    if issubclass(cls, types.ModuleType):
        return Kind.IDENTITY if origins.is_library_module(value) or cls is not types.ModuleType else Kind.MODULE
    if issubclass(cls, type | enum.Enum) or values.is_inert(value) or value is jax.config:
        return Kind.IDENTITY
    if callable(value) and origins.is_library_export(value):
        return Kind.IDENTITY
    if cls is types.FunctionType:
        return Kind.FUNCTION
    return Kind.OBJECT if objects.can_take_apart(value) else Kind.OPAQUE


def is_descriptor(member: Any) -> bool:
    return hasattr(type(member), "__get__")


def has_plain_attributes(value: Any) -> bool:
    """Whether reading one attribute runs no code, so that the others can be left alone."""
    cls = type(value)
    return not (
        cls in objects.WRAPPERS
        or type(objects.class_attribute(cls, "__getattribute__")) is types.FunctionType
        or flax_rules.is_nnx_node(value)
        or flax_rules.is_linen_module(value)
    )


def module_name(value: Any) -> str:
    if type(value) is types.FunctionType:
        return value.__globals__.get("__name__") or ""
    if issubclass(type(value), types.ModuleType):
        return value.__name__
    return (value if issubclass(type(value), type) else type(value)).__module__


def is_library_method(value: Any) -> bool:
    """Such as `np.random.normal`, an impure read that is outside the promise as it is in JAX."""
    if type(value) is types.FunctionType:
        return origins.is_library_function(value) and not value.__closure__
    owner = getattr(value, "__self__", None)
    return owner is not None and origins.is_library_class(owner if isinstance(owner, type) else type(owner))


def is_plain_data(value: Any) -> bool:
    if type(value) in (dict, list):
        items = value.values() if type(value) is dict else value
        return len(value) <= 100 and all(values.is_constant(item) or values.is_array(item) for item in items)
    is_record = type(value) is types.SimpleNamespace or dataclasses.is_dataclass(type(value))
    return value is not None and (is_record or values.is_jax_value(value) or type(value) is str)


def takes_arrays(callee: Node) -> bool:
    """Whether this is a JAX function that converts its arguments to arrays and computes with them."""
    function = callee.value
    return (
        callee.kind in (Kind.IDENTITY, Kind.TRUSTED)
        and str(getattr(function, "__module__", "")).startswith(_ARRAY_MODULES)
        and "initializers" not in function.__module__
        and getattr(function, "__name__", "") not in _HANDS_BACK_TO_PYTHON
    )


def parameter_name(callee: Any, slot: int | str) -> str | None:
    if isinstance(slot, str):
        return slot
    if type(callee) is types.FunctionType and 0 <= slot < callee.__code__.co_argcount:
        return callee.__code__.co_varnames[slot]
    return None


def has_pytests_locals(function: Node | None) -> bool:
    """Whether the only `locals()` in this function are those with which pytest words a failed assert."""
    names = summarize(function.value.__code__).globals if function else {}
    return "@pytest_ar" in names and "locals" not in names


def is_generated(member: Any) -> bool:
    """Whether this method was written by `dataclasses` or `namedtuple`, and so reads only fields."""
    function = inspect.unwrap(member) if type(member) is types.FunctionType else None
    return type(function) is types.FunctionType and "__create_fn__" in function.__code__.co_qualname


def may_be_users_dunder(name: str, member: Any) -> bool:
    is_data = not callable(member) and not is_descriptor(member)
    return is_data and name.startswith("__") and name not in ("__annotations__", "__dataclass_fields__")


def is_class_boilerplate(cls: type, name: str, member: Any) -> bool:
    if values.is_inert(member) and type(member) is not object and not isinstance(member, enum.Enum):
        return True
    if name.startswith("__") and name.endswith("__"):
        is_code = callable(member) or is_descriptor(member)
        if name != "__firstlineno__" and values.is_jax_value(member) and type(member) is not bool:
            return False
        is_namedtuple_method = hasattr(cls, "_fields") and name in ("__new__", "__repr__", "__getnewargs__")
        return not is_code or is_namedtuple_method or name in ("__replace__", "__annotate_func__")
    if hasattr(cls, "_fields") and name in ("_fields", "_make", "_replace", "_asdict"):
        return True
    if issubclass(cls, enum.Enum):
        return name.startswith("_") and (name.endswith("_") or name.startswith("_unhashable"))
    return flax_rules.is_class_bookkeeping(cls, name)
