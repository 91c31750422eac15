"""Comparisons."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxstable.capture import values
from jaxstable.flow import session
from jaxstable.flow.numbers import number
from jaxstable.flow.regions import stand_ins
from jaxstable.flow.runtime.branches import Thunk, and_
from jaxstable.flow.runtime.scalars import not_, python_bool, truth
from jaxstable.flow.session import At
from jaxstable.flow.text import TextTracer


def _contains(item: Any, container: Any) -> object:
    stand_ins.require_no_copies(item, container)
    is_traced = values.is_tracer(item) and type(item) is not TextTracer
    if is_traced and type(container) is range and container:
        position, remainder = divmod(item - container.start, container.step)
        return python_bool(truth((remainder == 0) & (position >= 0) & (position < len(container))))
    holds_tracers = type(container) in (tuple, list) and any(map(values.is_tracer, container))
    if holds_tracers or (is_traced and type(container) in (tuple, list, set, frozenset, range)):
        matches = [True if each is item else truth(item == each) for each in container]
        return python_bool(functools.reduce(operator.or_, matches, False))
    is_array = values.is_tracer(container) and type(container) is not TextTracer
    if is_array or (is_traced and values.is_jax_value(container) and np.ndim(container) == 1):
        return python_bool(truth((container == item).any() if number.is_number(item) else jnp.any(container == item)))
    return item in container


def is_(left: Any, right: Any) -> object:
    if left is right or left is None or right is None or session.local.session is None:
        return left is right
    for one, other in ((left, right), (right, left)):
        if number.is_number(one) and type(other) is bool and all(case.cls is bool for case in one.cases):
            return one == other
        if (number.is_number(one) or type(one) is TextTracer) and (values.is_jax_value(other) or type(other) is str):
            one.need()
        stand_ins.require_known_identity(one, other)
    questions = session.current().questions
    if questions is not None and questions.is_input(left) and questions.is_input(right):
        session.current().monitor.note_host_step("`is` compares two arrays that a trace gets apart. Pass a flag.")
    return False


def identity(value: Any) -> int:
    """`id`."""
    if number.is_number(value):
        value.need()
    stand_ins.require_known_identity(value)
    return id(value)


def _equality(compare: Callable, left: object, right: object) -> object:
    stand_ins.require_no_copies(left, right)
    return compare(left, right)


def _negation(result: Any) -> object:
    return not_(truth(result))


_COMPARISONS: dict[str, Callable[[Any, Any], object]] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    **{name: functools.partial(_equality, getattr(operator, name)) for name in ("eq", "ne")},
    "is": is_,
    "is not": lambda left, right: _negation(is_(left, right)),
    "in": _contains,
    "not in": lambda item, container: _negation(_contains(item, container)),
}


def compare(at: At, names: tuple[str, ...], left: object, *operands: Thunk) -> object:
    """`a < b <= c`, in which each operand is evaluated at most once."""
    right = operands[0]()
    result = _COMPARISONS[names[0]](left, right)
    return result if len(names) == 1 else and_(at, result, lambda: compare(at, names[1:], right, *operands[1:]))
