"""The comparisons that generated guards call once their quick, inline test has failed."""

import operator
import weakref
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxstable.capture import values
from jaxstable.compat import traces
from jaxstable.compat.classes import ArrayImpl, Aval

_SMALL_ARRAY_BYTES = 256
_copies: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()  # by the id of the original


def saved_copy(array: np.ndarray) -> np.ndarray:
    """A copy that must never be written to. All guards that save the same contents of one array share it."""
    copy = _copies.get(id(array))
    if copy is None or values.numpy_differs(array, copy):
        copy = _copies[id(array)] = array.copy()
    return copy


def argument_differs(value: object, aval: Aval, refuses_wide: bool = False) -> bool:
    if type(value) is ArrayImpl and traces.interned_aval(value).shape != aval.shape:
        return True  # the usual way to fail, and quick to see
    is_input = values.is_traceable(value) and not values.is_python_scalar(value) and not values.is_host_number(value)
    return not is_input or jax.typeof(value) != aval or (refuses_wide and values.is_wide_numpy(value))


def array_differs(value: object, aval: Aval) -> bool:
    return not values.is_array(value) or jax.typeof(value) != aval


class SmallArray(NamedTuple):
    """All that code can learn from a concrete array, beyond its type."""

    data: bytes
    sharding: jax.sharding.Sharding
    is_committed: bool


def small_contents(array: object) -> SmallArray | None:
    if not values.is_concrete_array(array) or not array.is_fully_addressable or array.is_deleted():
        return None
    if array.nbytes > _SMALL_ARRAY_BYTES:
        return None
    return SmallArray(jax.device_get(array).tobytes(), array.sharding, array.committed)


def contents_differ(array: object, aval: Aval, contents: SmallArray | None) -> bool:
    return contents is None or array_differs(array, aval) or small_contents(array) != contents


def is_still_frozen(array: Any, frozen: weakref.ref, saved: np.ndarray) -> bool:
    if type(array) is not np.ndarray or id(array) != id(frozen()):
        return False
    return not array.flags.writeable and array.shape == saved.shape and array.dtype == saved.dtype


def items_differ(found: Collection, items: tuple) -> bool:
    if len(found) != len(items):
        return True
    return not all(map(operator.is_, found, items)) and values.differs(tuple(found), items)


def dict_differs(found: dict[Any, object], keys: tuple, items: tuple) -> bool:
    return items_differ(found.keys(), keys) or items_differ(found.values(), items)
