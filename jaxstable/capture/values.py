"""Immutable values, and comparing them more strictly than `==` does."""

import datetime
import decimal
import enum
import io
import logging
import math
import operator
import pathlib
import re
import sys
import threading
import types
import typing
import weakref
from collections.abc import Callable
from typing import Any, TypeGuard

import jax
import numpy as np
from jax.experimental import layout

from jaxstable import origins
from jaxstable.compat import traces, wide
from jaxstable.compat.classes import JAXPR_CLASSES, ArrayImpl, KeyArray, NumberTracer, Primitive, is_other_jax_type


class _Missing:
    """Stands for an attribute, item or variable that does not exist."""

    __slots__ = ()

    def __repr__(self) -> str:
        return "<not defined>"


MISSING: Any = _Missing()
# In bytes. A part of the first size stays in the processor's cache, and one of the second takes under a microsecond.
_COMPARED_AT_ONCE, _ALWAYS_COMPARED = 1 << 16, 1 << 13
PYTHON_SCALARS = (bool, int, float, complex)
_ATOMS = frozenset({*PYTHON_SCALARS, str, bytes, type(None), type(...), type(NotImplemented), range})
_ARRAYS: tuple[type, ...] = (ArrayImpl, jax.core.Tracer, KeyArray, jax.Ref)
# For these, `==` is known to be strict.
_COMPARED_BY_EQUALITY = (
    jax.sharding.Sharding,
    jax.sharding.PartitionSpec,
    jax.sharding.Mesh,
    jax.sharding.AbstractMesh,
    jax.ShapeDtypeStruct,
    jax.core.ShapedArray,
    jax.Device,
    layout.Format,
    layout.Layout,
    jax.tree_util.PyTreeDef,
    re.Pattern,
    types.CodeType,
)
_COMPARED_BY_VALUE = (
    *_COMPARED_BY_EQUALITY,
    np.generic,
    np.dtype,
    pathlib.PurePath,
    datetime.date,
    datetime.time,
    datetime.timedelta,
    datetime.timezone,
    decimal.Decimal,
)
# These are too, but go by name: to import their modules would add a tenth to the time of importing jaxstable.
_NAMES_COMPARED_BY_VALUE = {"Fraction": "fractions", "ZoneInfo": "zoneinfo"}
# Nothing that these hold can reach a trace except through an impure read.
_INERT = (
    logging.Logger,
    logging.LoggerAdapter,
    io.TextIOBase,
    io.BufferedWriter,
    operator.attrgetter,
    operator.itemgetter,
    type(threading.Lock()),
    type(threading.RLock()),
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.MemberDescriptorType,
    types.GetSetDescriptorType,
    Primitive,
    typing.TypeVar,
    *JAXPR_CLASSES,
    # Constants of the interpreter. They are tuples written in C, which the walk cannot take apart.
    type(sys.version_info),
    type(sys.float_info),
)


def is_constant(value: object, depth: int = 4) -> bool:
    """Whether a value can never change, and holds nothing that can. Tuples are followed only `depth` deep."""
    cls = type(value)
    if cls in _ATOMS or value is MISSING:
        return True
    if type(value) is tuple or type(value) is frozenset:
        if len(value) > 100 and _ATOMS.issuperset(map(type, value)):
            return True
        return depth > 0 and all(is_constant(item, depth - 1) for item in value)
    if type(value) is slice:
        return is_constant((value.start, value.stop, value.step), depth)
    if type(value) is jax.tree_util.PyTreeDef:
        return is_plain_tree(value)
    if (module := _NAMES_COMPARED_BY_VALUE.get(cls.__name__)) is not None:
        return cls is getattr(sys.modules.get(module), cls.__name__, None)
    if not issubclass(cls, _COMPARED_BY_VALUE) or issubclass(cls, np.void) or not origins.is_library_class(cls):
        return False
    if isinstance(value, datetime.datetime | datetime.time):
        return is_constant(value.tzinfo)
    return not isinstance(value, np.dtype) or value.metadata is None


def is_plain_value(value: object) -> bool:
    """Whether it is a constant or a member of an enum, which every call that assigns it can share."""
    return is_constant(value) or issubclass(type(value), enum.Enum)


def is_plain_tree(treedef: jax.tree_util.PyTreeDef) -> bool:
    """Whether a tree has only built-in nodes and string keys."""
    pending = [treedef]
    while pending:
        treedef = pending.pop()
        cls, keys = treedef.node_data() or (tuple, ())
        if cls not in (tuple, list, dict, type(None)) or (cls is dict and any(type(k) is not str for k in keys)):
            return False
        pending += treedef.children()
    return True


def is_inert(value: object) -> bool:
    """Whether its identity is all that a trace can learn from it."""
    cls = type(value)
    if issubclass(cls, enum.Enum):
        return origins.is_library_class(cls)
    if type(value) is np.ufunc:
        return not value.__name__.endswith("(vectorized)")  # `np.frompyfunc` hides a Python function
    if cls.__module__ == "typing":  # an alias, such as `Annotated[float, unit]`, holds other objects
        return not hasattr(value, "__args__")
    return cls is object or is_class_bookkeeping(value) or (issubclass(cls, _INERT) and origins.is_library_class(cls))


def is_class_bookkeeping(value: object) -> bool:
    """Whether `abc` or `namedtuple` put this in a class for its own use."""
    return type(value).__name__ in ("_abc_data", "_tuplegetter")


def differs(a: Any, b: Any) -> bool:
    """Compare with the constant `b`, telling apart `1`, `1.0` and `True`, and `0.0` and `-0.0`."""
    cls = type(b)
    if type(a) is not cls:
        return True
    if cls is float:
        if a == b and a:
            return False
        is_same_size = a == b or (a != a and b != b)
        return not is_same_size or math.copysign(1, a) != math.copysign(1, b)
    if cls is int or cls is str:
        return a != b
    if cls is tuple:
        return len(a) != len(b) or any(x is not y and differs(x, y) for x, y in zip(a, b))
    if cls is frozenset:
        return differs(tuple(a), tuple(b))
    if cls in (complex, slice, range, decimal.Decimal):
        return repr(a) != repr(b)
    if issubclass(cls, np.generic):
        return a.dtype != b.dtype or a.tobytes() != b.tobytes()
    if cls in _ATOMS or issubclass(cls, _COMPARED_BY_EQUALITY):
        return bool(a != b)
    # One instant in two time zones is equal, as are two spellings of a Windows path.
    return bool(a != b) or repr(a) != repr(b)


def is_same(a: object, b: object) -> bool:
    """Whether they are one object, or constants that no code can tell apart."""
    return a is b or (is_constant(b) and not differs(a, b))


_without_lines: weakref.WeakKeyDictionary[types.CodeType, types.CodeType] = weakref.WeakKeyDictionary()


def without_lines(code: types.CodeType) -> types.CodeType:
    """Equal for code that has only moved, as when a comment is added above it."""
    found = _without_lines.get(code)
    if found is None:
        constants = tuple(without_lines(each) if type(each) is types.CodeType else each for each in code.co_consts)
        found = _without_lines[code] = code.replace(co_firstlineno=1, co_linetable=b"", co_consts=constants)
    return found


def code_differs(a: types.CodeType, b: types.CodeType) -> bool:
    return a != b and (a.co_name != b.co_name or without_lines(a) != without_lines(b))


def is_array(value: object) -> TypeGuard[jax.Array]:
    """Whether this is a JAX array, a tracer or a Ref. `isinstance` would trust a proxy's `__class__`."""
    return issubclass(type(value), _ARRAYS) and not issubclass(type(value), NumberTracer)


def is_concrete_array(value: object) -> TypeGuard[jax.Array]:
    """Whether this is a JAX array of numbers that exists on its devices."""
    return type(value) is ArrayImpl


def is_tracer(value: object) -> TypeGuard[jax.Array]:
    return issubclass(type(value), jax.core.Tracer) and not issubclass(type(value), NumberTracer)


def is_finished_tracer(value: object) -> bool:
    """Whether it is a tracer of neither the current trace nor one around it."""
    return is_tracer(value) and not traces.is_running(traces.trace_of(value))


def is_host_number(value: object) -> TypeGuard[NumberTracer]:
    """Whether this stands for a Python number during a trace. Only JAX takes it for a tracer."""
    return issubclass(type(value), NumberTracer)


def _is_numpy(value: object) -> TypeGuard[np.ndarray]:
    return issubclass(type(value), (np.ndarray, np.generic))


def is_numeric_numpy(value: object) -> TypeGuard[np.ndarray]:
    if not _is_numpy(value) or type(value).__name__ == "MaskedArray":
        return False
    return value.dtype.kind in "biufc" or value.dtype.type.__module__.startswith("ml_dtypes")


def is_wide_numpy(value: object) -> bool:
    """Whether it is NumPy's, and holds real numbers that JAX would narrow."""
    is_plain = type(value) is np.ndarray or issubclass(type(value), np.generic)
    return is_plain and _is_numpy(value) and value.dtype.kind in "iuf" and wide.is_wide(value.dtype)


def is_jax_value(value: object) -> bool:
    """Whether `jax.jit` would trace this as an argument, or return it as an array."""
    return is_array(value) or is_numeric_numpy(value) or is_python_scalar(value) or is_host_number(value)


def is_traceable(value: object) -> bool:
    """The same, or a token or hijax value, or a description of an array that can be traced in its place."""
    return is_jax_value(value) or type(value) is jax.ShapeDtypeStruct or is_other_jax_type(type(value))


def is_python_scalar(value: object) -> bool:
    cls = type(value)
    return cls in PYTHON_SCALARS or (cls.__module__.startswith("jax.") and issubclass(cls, PYTHON_SCALARS))


def numpy_differs(array: np.ndarray, saved: np.ndarray) -> bool:
    if type(array) is not type(saved) or array.dtype != saved.dtype or array.shape != saved.shape:
        return True
    if saved.nbytes <= _COMPARED_AT_ONCE:
        return array.tobytes() != saved.tobytes()
    flat, before = (np.ascontiguousarray(each).reshape(-1).view(np.uint8) for each in (array, saved))
    parts = (slice(start, start + _COMPARED_AT_ONCE) for start in range(0, saved.nbytes, _COMPARED_AT_ONCE))
    return any(flat[part].tobytes() != before[part].tobytes() for part in parts)


def is_frozen_table(array: np.ndarray) -> bool:
    """Whether it is read-only, as is whatever owns its data, and large enough that identity should stand for that."""
    if array.nbytes <= _ALWAYS_COMPARED:
        return False
    owner: object = array
    while type(owner) is np.ndarray and not owner.flags.writeable:
        owner = owner.base
    if type(owner) is memoryview:
        owner = owner.obj
    return owner is None or type(owner) in (bytes, ArrayImpl)


_POLLS = range(200)  # some tens of microseconds


def read_scalar(array: Any) -> Any:
    """The value of a concrete scalar. On the CPU, `np.asarray` reads it five times as fast as `float` and its kin do.

    A small program ends sooner than a sleeping thread wakes, so this polls for a moment before it waits.
    """
    is_ready = array.is_ready
    for _ in _POLLS:
        if is_ready():
            break
    return np.asarray(array).item()


def read_integer(array: jax.Array) -> int:
    """`int(array)`, which on the CPU takes six times as long."""
    return int(np.asarray(array))


def type_text(dtype: object, shape: tuple[int, ...]) -> str:
    """Such as `float32[2,3]`."""
    return f"{dtype}[{','.join(map(str, shape))}]"


def reference(value: object) -> Callable[[], object]:
    """A weak reference where the type allows one."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value
