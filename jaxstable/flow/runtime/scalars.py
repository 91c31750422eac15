"""Truth values, and tracers that stand where eager Python has a bool, an int or a float."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstable import origins
from jaxstable.capture import values
from jaxstable.compat import trace_caches, traces
from jaxstable.errors import ControlFlowError
from jaxstable.flow import failures, session
from jaxstable.flow.regions import decisions, stand_ins
from jaxstable.flow.regions.loop import Condition
from jaxstable.flow.session import Construct, NeedsValue
from jaxstable.tracing import numbers

_WHOLE_LINE = -1  # in place of a column, which the rewriter has not passed on


def truth(value: object) -> Condition:
    if not values.is_tracer(value) or value.size != 1 or session.local.session is None:
        return bool(value)
    answer = decisions.known_answer(value)
    return decisions.as_condition(value) if answer is None else bool(answer)


def python_bool(condition: Condition) -> Condition:
    """A traced condition where Python has a bool. If Python turns out to need that bool, it is replayed."""
    if not values.is_tracer(condition):
        return condition
    current, construct = session.current(), Construct(str(origins.user_site()), _WHOLE_LINE)
    if construct in current.precautions.keeps_numbers:
        return bool(condition)
    own = condition & True  # a tracer of its own, since the original may stand for an array
    current.python_numbers[id(own)] = own
    current.tracing_numbers.setdefault(construct, False)
    return own


def opposite(condition: Condition) -> Condition:
    return not condition if isinstance(condition, bool) else ~condition


def not_(condition: Condition) -> Condition:
    return python_bool(opposite(condition))


def is_python_bool(value: object) -> bool:
    current = session.local.session
    if current is None or id(value) not in current.python_numbers:
        return type(value) is bool
    tracer = current.python_numbers[id(value)]
    return tracer.dtype == bool and not tracer.shape


def as_python_int(value: jax.Array) -> jax.Array:
    return traces.set_weak_type(jnp.reshape(value, ()), jnp.result_type(int), True)


def look_up(table: Any, position: object) -> jax.Array:
    """An item of an array, at a traced position. Of a NumPy array, eager Python would get a NumPy value."""
    session.current().has_narrowed |= values.is_numeric_numpy(table)
    return jnp.asarray(table)[position]


def as_number(value: object) -> object:
    """Python's bools add and invert as integers; JAX's do not."""
    return as_python_int(value) if values.is_tracer(value) and is_python_bool(value) else value


def arithmetic(name: str, left: object, right: object) -> object:
    if is_python_bool(left) and is_python_bool(right):
        left, right = as_number(left), as_number(right)
    return getattr(operator, name)(left, right)


def _may_be_python_int(value: object) -> bool:
    if not values.is_tracer(value):
        return type(value) in (int, bool)
    return session.current().may_be_python_number(value) and not jnp.issubdtype(value.dtype, jnp.inexact)


def exponent(base: object, value: Any, is_negation: bool = False) -> object:
    """To Python, an int to a negative power is a float. JAX would make it 0."""
    is_traced = values.is_tracer(base) or values.is_tracer(value)
    if not (is_traced and session.is_active() and _may_be_python_int(base) and _may_be_python_int(value)):
        return value
    if not values.is_tracer(value):
        return float(value) if value < 0 else value
    if is_negation:
        return _as_weak(value, float)
    problem = f"{origins.user_site()}: an int is raised to a traced power that is negative. Make the base a float."
    failures.abort_if(value < 0, ControlFlowError(problem))
    return as_number(value)


def power(base: Any, value: object, is_negation: bool = False) -> object:
    return base ** exponent(base, value, is_negation)


def check_update(value: object) -> None:
    """`+=` or `sort` changes a NumPy array in place, but only rebinds a tracer that stands for one."""
    if not values.is_tracer(value):
        store_into(value)
        return
    if stand_in := stand_ins.find(value):
        stand_ins.give_up(stand_in)
    current = session.local.session
    if current is not None and current.questions is not None and (node := current.questions.numpy_argument(value)):
        current.monitor.note_write_in_place(f"`{node.label}`")


def store_into(container: object) -> object:
    """The program reads a NumPy array when it is compiled, and not when the line that uses it has its turn."""
    current = session.local.session
    if current is not None and type(container) is np.ndarray and trace_caches.may_be_held(container):
        current.monitor.note_write_in_place("that JAX has already used")
    return container


def converted_number(cls: type, *args: object, **kwargs: object) -> object:
    """`int` or `float`, with no need for the value where only the type of a number changes."""
    if len(args) != 1 or kwargs:
        return cls(*args, **kwargs)
    if not values.is_tracer(value := args[0]) or value.shape:
        return numbers.apply(cls, value)
    if value.dtype == bool:
        flag = python_bool(value)
        return cls(flag) if isinstance(flag, bool) else _as_weak(flag, cls)
    is_exact = jnp.issubdtype(value.dtype, jnp.integer) or (cls is float and jnp.issubdtype(value.dtype, jnp.floating))
    return _as_weak(value, cls) if is_exact and session.current().may_be_python_number(value) else cls(value)


def _as_weak(value: jax.Array, cls: type) -> jax.Array:
    return traces.set_weak_type(jax.lax.stop_gradient(value), jnp.result_type(cls), True)


def concrete(value: Any) -> object:
    """A value, or a tuple of values, whose type or text Python is about to look at."""
    current = session.local.session
    for each in value if type(value) is tuple else (value,):
        if current is not None and current.may_be_python_number(each):
            raise NeedsValue(
                f"{origins.user_site()}: Python needs the type or text of a number that depends on a traced "
                "condition. Compute with it only through arithmetic and JAX functions."
            )
    return value


def subject(value: object) -> object:
    """What a `match` with class patterns looks at. They test types at any depth."""
    concrete(tuple(jax.tree.leaves(value)))
    return value
