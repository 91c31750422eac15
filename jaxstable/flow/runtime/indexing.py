"""Traced indices into Python's sequences and NumPy's arrays."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxstable.capture import values
from jaxstable.flow import rows, session
from jaxstable.flow.numbers import cases, number, numpy_data
from jaxstable.flow.numbers.bounds import Bounds
from jaxstable.flow.regions import stand_ins
from jaxstable.flow.runtime import selections
from jaxstable.flow.runtime.branches import Thunk, require, switch
from jaxstable.flow.runtime.scalars import as_python_int, bounds_of, is_integer, truth, within
from jaxstable.flow.session import At, Construct

_MAX_ARMS_IN_A_LONG_LOOP = 8  # with more, the loop is no larger unrolled


def _checked(at: At, index: object, size: int, name: str) -> Any:
    """As a Python int that is in range."""
    position, allowed = as_python_int(index), Bounds(-size, size - 1)
    if not size or not bounds_of(position).is_within(allowed):
        is_in_range = truth((position >= -size) & (position < size)) if size else False
        require(at, is_in_range, lambda: IndexError(f"{name} index out of range"))
    return within(position, allowed)


def _is_traced_index(sequence: object, index: object) -> bool:
    return type(sequence) in (list, tuple, range, str) and is_integer(index) and session.is_active()


def position_in(at: At, sequence: Any, index: Any) -> jax.Array | None:
    """A traced index into a Python sequence, checked and wrapped around as Python would. Else None."""
    if not _is_traced_index(sequence, index):
        return None
    is_in_long_loop = any(session.current().long_loops.values())
    if is_in_long_loop and number.is_number(index) and len(sequence) > _MAX_ARMS_IN_A_LONG_LOOP:
        index.need()
    return (_checked(at, index, len(sequence), type(sequence).__name__) % len(sequence)).narrowed()


def item(at: At, container: Any, key: Any) -> object:
    if not session.is_active():
        return container[key]
    stand_ins.require_no_copies(key)
    if (window := selections.take_window(container, key)) is not None:
        container, key = window
    parts = key if type(key) is tuple else (key,)
    is_numpy = type(container) is number.NumpyArray or (type(container) is np.ndarray and cases.is_real(container))
    if is_numpy and any(map(values.is_tracer, parts)):
        return _numpy_item(at, container, parts)
    if _is_traced_index(container, key) and (found := _table_item(at, container, key)) is not None:
        return found
    position = position_in(at, container, key)
    return container[key] if position is None else switch(at, position, [_constant(each) for each in container])


def _numpy_item(at: At, array: Any, parts: Sequence[Any]) -> object:
    axes = numpy_data.axes_of(parts, array.ndim)
    checked = [
        _checked(at, part, array.shape[axis], "ndarray")
        if is_integer(part) and part.dtype != bool and axis < array.ndim
        else part
        for part, axis in zip(parts, axes)
    ]
    return number.item(array, tuple(checked))


def _table_item(at: At, items: Sequence, index: object) -> object:
    """For Python numbers of one type, and for the rows of a rolled loop. None for others, which need a switch."""
    if len(items) <= _MAX_ARMS_IN_A_LONG_LOOP:
        return None
    cls, name = type(items[0]), type(items).__name__
    if cls in cases.DTYPES and all(type(each) is cls for each in items) and np.array(items).dtype == cases.DTYPES[cls]:
        if Construct(*at) in session.current().precautions.keeps_numbers:
            return None
        found = number.item(np.array(items), _checked(at, index, len(items), name))
        session.current().tracing_numbers.setdefault(Construct(*at), False)
        return number.made_of([case._replace(cls=cls) for case in found.cases], found.origin)
    are_arrays = all(values.is_array(each) and not number.is_number(each) for each in items)
    if type(items[-1]) is rows.RowTracer and are_arrays and len(set(map(jax.typeof, items))) == 1:
        return rows.stacked(items)[_checked(at, index, len(items), name).narrowed()]
    return None


def _constant(value: object) -> Thunk:
    return lambda: value
