"""Comparisons, and indexing into Python's sequences."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstable.capture import values
from jaxstable.flow import session
from jaxstable.flow.regions import stand_ins
from jaxstable.flow.regions.loop import Condition
from jaxstable.flow.runtime.branches import Thunk, and_, require, switch
from jaxstable.flow.runtime.scalars import as_python_int, concrete, is_python_bool, look_up, not_, python_bool, truth
from jaxstable.flow.session import At


def _contains(item: object, container: Any) -> Condition:
    is_traced = values.is_tracer(item)
    if values.is_tracer(item) and type(container) is range and container:
        position, remainder = divmod(item - container.start, container.step)
        return python_bool(truth((remainder == 0) & (position >= 0) & (position < len(container))))
    holds_tracers = type(container) in (tuple, list) and any(map(values.is_tracer, container))
    if holds_tracers or (is_traced and type(container) in (tuple, list, set, frozenset, range)):
        matches = [True if each is item else truth(item == each) for each in container]
        return python_bool(functools.reduce(operator.or_, matches, False))
    if values.is_tracer(container) or (is_traced and values.is_jax_value(container) and np.ndim(container) == 1):
        return python_bool(jnp.any(container == item))
    return item in container


def _is(left: object, right: object) -> bool:
    for one, other in ((left, right), (right, left)):
        if values.is_python_scalar(other):
            concrete(one)
        if other is not None and (stand_in := stand_ins.find(one)):
            stand_ins.give_up(stand_in)
    return left is right


_COMPARISONS: dict[str, Callable[[Any, Any], object]] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "is": _is,
    "is not": lambda left, right: not _is(left, right),
    "in": _contains,
    "not in": lambda item, container: not_(_contains(item, container)),
}


def compare(at: At, names: tuple[str, ...], left: object, *operands: Thunk) -> object:
    """`a < b <= c`, in which each operand is evaluated at most once."""
    right = operands[0]()
    result = _COMPARISONS[names[0]](left, right)
    return result if len(names) == 1 else and_(at, result, lambda: compare(at, names[1:], right, *operands[1:]))


def as_index(function: Callable, value: object) -> object:
    """`int(value)` where only an index is wanted, so that it can stay traced."""
    return as_python_int(value) if function is int and values.is_tracer(value) else function(value)


def _is_traced_integer(value: object) -> bool:
    return values.is_tracer(value) and not value.shape and jnp.issubdtype(value.dtype, jnp.integer)


def position_in(at: At, sequence: Any, index: object) -> jax.Array | None:
    """A traced index into a Python sequence, checked and wrapped around as Python would. Else None."""
    is_sequence = type(sequence) in (list, tuple, range, str) or (type(sequence) is np.ndarray and sequence.ndim > 0)
    if not is_sequence or not values.is_tracer(index) or not session.is_active():
        return None
    if not _is_traced_integer(index) and not is_python_bool(index):
        return None
    size, position, name = len(sequence), as_python_int(index), type(sequence).__name__
    is_in_range = (position >= -size) & (position < size) if size else False
    require(at, is_in_range, lambda: IndexError(f"{name} index out of range"))
    return position % size


def _is_table_lookup(container: object, key: object) -> bool:
    """Such as `table[i, 2]`, for a NumPy array and a traced `i`."""
    if type(container) is not np.ndarray or type(key) is not tuple or len(key) > container.ndim:
        return False
    return any(map(values.is_tracer, key)) and all(type(part) is int or _is_traced_integer(part) for part in key)


def item(at: At, container: Any, key: Any) -> object:
    if _is_table_lookup(container, key):
        positions = [item(at, np.arange(size), part) for size, part in zip(container.shape, key)]
        return look_up(container, tuple(positions))
    position = position_in(at, container, key)
    if position is None:
        return container[key]
    if type(container) is np.ndarray:
        return look_up(container, position)
    return switch(at, position, [_constant(each) for each in container])


def _constant(value: object) -> Thunk:
    return lambda: value
