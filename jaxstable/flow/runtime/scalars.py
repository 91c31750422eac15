"""Truth values, and the conversions that give Python a number."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxstable import origins
from jaxstable.capture import values
from jaxstable.compat import trace_caches
from jaxstable.flow import session
from jaxstable.flow.lowering import devices
from jaxstable.flow.numbers import cases, maths, number
from jaxstable.flow.numbers.bounds import Bounds
from jaxstable.flow.numbers.cases import Case, Condition
from jaxstable.flow.regions import decisions, stand_ins
from jaxstable.flow.session import Construct
from jaxstable.flow.text import TextTracer
from jaxstable.tracing import numbers

_WHOLE_LINE = -1  # in place of a column, which the rewriter has not passed on
_CONVERSIONS: dict[object, Callable[[Case], Case]] = {int: maths.as_int, float: maths.as_float}


def truth(value: Any) -> Condition:
    if number.is_number(value) and value.size == 1:
        value = value.truth()
    if not values.is_tracer(value) or value.size != 1 or session.local.session is None:
        return bool(value)
    answer = decisions.known_answer(value)
    return decisions.as_condition(value) if answer is None else bool(answer)


def python_bool(condition: Condition) -> Any:
    """A traced condition where Python has a bool. If Python turns out to need that bool, it is replayed."""
    if not values.is_tracer(condition):
        return condition
    current, construct = session.current(), Construct(str(origins.user_site()), _WHOLE_LINE)
    if construct in current.precautions.keeps_numbers or not session.is_active():
        return bool(condition)
    current.tracing_numbers.setdefault(construct, False)
    return number.made_of([Case(bool, condition, Bounds(0, 1))])


def opposite(condition: Condition) -> Condition:
    return not condition if isinstance(condition, bool) else ~condition


def not_(condition: Condition) -> Any:
    return python_bool(opposite(condition))


def is_integer(value: object) -> bool:
    """Whether it is traced, and Python would take it as an index."""
    if not values.is_tracer(value) or value.shape:
        return False
    found = number.cases_of(value)
    return found is not None and all(case.cls is bool or case.sort.dtype.kind in "iu" for case in found)


def as_python_int(value: object) -> Any:
    """`operator.index(value)`, for one that `is_integer`."""
    return number.compute(lambda case: [maths.as_int(case)], None, value) if values.is_tracer(value) else value


def within(value: Any, known: Bounds) -> Any:
    """The same int, which is known to have these bounds here."""
    if not number.is_number(value):
        return value
    return number.made_of([case._replace(bounds=case.bounds.clipped(known)) for case in value.cases], value.origin)


def bounds_of(integer: Any) -> Bounds:
    return integer.cases[0].bounds.plain if number.is_number(integer) else Bounds.of(integer)


def extremum(function: Callable, left: object, right: object) -> Any:
    """`min` or `max` of two Python numbers of one type, with its bounds. None for any others."""
    found = [case for each in (left, right) for case in number.cases_of(each) or ()]
    if len(found) != 2 or found[0].cls is not found[1].cls or found[0].cls not in (int, float):
        return None

    def exactly(first: Case, second: Case) -> list[Case]:
        is_better = cases.ufunc("greater" if function is max else "less", first.sort.dtype, second, first)
        low, high = (function(ends) for ends in zip(first.bounds[:2], second.bounds[:2]))
        known = Bounds(low, high) if first.bounds.is_finite or not Bounds(low, high).is_finite else Bounds(low)
        return [first.giving(first.cls, jax.lax.select_n(is_better, first.value, second.value), known)]

    return number.compute(exactly, None, left, right)


# Conversions


def _can_read(value: Any, is_as_float: bool) -> bool:
    """Whether a program can convert this scalar as Python would."""
    if not values.is_tracer(value):
        return not np.ndim(value) and number.cases_of(value) is not None
    found = None if type(value) is TextTracer else number.cases_of(value)
    arrays = [case for case in found or () if case.sort.is_array]
    if found is None or (arrays and devices.may_differ(value)):
        return False
    if is_as_float and any(case.is_float for case in arrays):
        current = session.current()
        current.reads_floats = True
        return current.monitor.may_read_floats
    return True


def convert(cls: type, *args: Any, **kwargs: object) -> object:
    """`int` or `float`."""
    if len(args) != 1 or kwargs:
        return cls(*args, **kwargs)
    if not values.is_tracer(value := args[0]):
        return numbers.apply(cls, value)
    return (
        number.converted(_CONVERSIONS[cls], value) if not value.shape and _can_read(value, cls is float) else cls(value)
    )


def item_of(array: Any, *args: object) -> object:
    can_read = not args and array.size == 1 and _can_read(array, is_as_float=False)
    return number.converted(maths.item, array) if can_read else array.item(*args)


def apply_math(function: Callable, *args: Any, **kwargs: Any) -> object:
    """A function of `math`."""
    name = function.__name__
    if not any(map(values.is_tracer, args)):
        return function(*args, **kwargs) if kwargs else numbers.apply(function, *args)
    if function is math.isclose and len(args) == 2:
        return _is_close(*(convert(float, each) for each in args), **kwargs)
    are_scalars = all(
        values.is_jax_value(each) and not jax.typeof(0 if type(each) is int else each).shape for each in args
    )
    if kwargs or not are_scalars or not maths.can_apply(name, len(args)) or not all(_can_read(x, True) for x in args):
        return function(*args, **kwargs)

    def exactly(*operands: Case) -> Case:
        return maths.apply(name, *operands)

    has_array = any(case.sort.is_array for each in args for case in number.cases_of(each) or ())
    return number.converted(exactly, *args) if has_array else number.compute(lambda *x: [exactly(*x)], None, *args)


def _is_close(a: Any, b: Any, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> object:
    gap = abs(a - b)
    is_near = (gap <= abs(rel_tol * a)) | (gap <= abs(rel_tol * b)) | (gap <= abs_tol)
    return (a == b) | (is_near & (abs(a) != math.inf) & (abs(b) != math.inf))


# Being looked at


def check_update(value: object) -> None:
    """`+=` or `sort` changes a NumPy array in place, but only rebinds a tracer that stands for one."""
    if not values.is_tracer(value):
        store_into(value)
        return
    if stand_in := stand_ins.find(value):
        stand_ins.give_up(stand_in)
    current, given = session.local.session, value.input if number.is_number(value) else value
    if current is not None and current.questions is not None and (node := current.questions.numpy_argument(given)):
        current.monitor.note_write_in_place(f"`{node.label}`")
    elif current is not None and type(value) is number.NumpyArray:
        current.monitor.note_write_in_place("that a traced value has chosen or computed")


def store_into(container: object) -> object:
    """The program reads a NumPy array when it is compiled, and not when the line that uses it has its turn."""
    current = session.local.session
    if current is not None and type(container) is np.ndarray and trace_caches.may_be_held(container):
        current.monitor.note_write_in_place("that JAX has already used")
    return container


def subject(value: object) -> object:
    """What a `match` with patterns for types, `True` or `False` looks at. They test those at any depth."""
    for leaf in jax.tree.leaves(value):
        if number.is_number(leaf) or type(leaf) is TextTracer:
            leaf.need()
    return value
