"""Truth values, and tracers that stand where eager Python has a bool, an int or a float."""

import operator
from typing import Any

import jax
import jax.numpy as jnp

from jaxstable import compat, origins
from jaxstable.capture import values
from jaxstable.errors import ControlFlowError
from jaxstable.flow import failures, iterables, paths, session
from jaxstable.flow.session import NeedsValue, Site


def truth(value: Any) -> Any:
    """A bool, or a traced scalar one."""
    if not values.is_tracer(value) or value.size != 1 or session.local.session is None:
        return bool(value)
    answer = paths.known_answer(value)
    return paths.as_condition(value) if answer is None else bool(answer)


def python_bool(value: Any) -> Any:
    """A traced condition where Python has a bool. If Python turns out to need that bool, it is replayed."""
    if not values.is_tracer(value):
        return value
    current, site = session.current(), Site(str(origins.user_site()), -1)
    if site in current.plan.keeps_numbers:
        return bool(value)
    value = value & True  # a tracer of its own, since the original may stand for an array
    current.python_numbers[id(value)] = value
    current.number_sites.setdefault(site, False)
    return value


def opposite(condition: Any) -> Any:
    return not condition if type(condition) is bool else ~condition


def not_(condition: Any) -> Any:
    return python_bool(opposite(condition))


def is_python_bool(value: Any) -> bool:
    current = session.local.session
    is_number = current is not None and id(value) in current.python_numbers
    return type(value) is bool or (is_number and value.dtype == bool and not value.shape)


def as_number(value: Any) -> Any:
    """Python's bools add and invert as integers; JAX's do not."""
    return iterables.as_python_int(value) if values.is_tracer(value) and is_python_bool(value) else value


def arithmetic(name: str, left: Any, right: Any) -> Any:
    if is_python_bool(left) and is_python_bool(right):
        left, right = as_number(left), as_number(right)
    return getattr(operator, name)(left, right)


def _may_be_python_int(value: Any) -> bool:
    if not values.is_tracer(value):
        return type(value) in (int, bool)
    return session.current().may_be_python_number(value) and not jnp.issubdtype(value.dtype, jnp.inexact)


def exponent(base: Any, value: Any, is_negation: bool = False) -> Any:
    """To Python, an int to a negative power is a float. JAX would make it 0."""
    is_traced = values.is_tracer(base) or values.is_tracer(value)
    if not (is_traced and session.is_active() and _may_be_python_int(base) and _may_be_python_int(value)):
        return value
    if not values.is_tracer(value):
        return float(value) if value < 0 else value
    if is_negation:
        return _weak(value, float)
    problem = f"{origins.user_site()}: an int is raised to a traced power that is negative. Make the base a float."
    failures.abort_if(value < 0, ControlFlowError(problem))
    return as_number(value)


def power(base: Any, value: Any, is_negation: bool = False) -> Any:
    return base ** exponent(base, value, is_negation)


def check_update(value: Any) -> None:
    """`+=` changes a NumPy array in place, but only rebinds a tracer that stands for one."""
    current = session.local.session
    if current is not None and values.is_tracer(value) and (stand_in := current.stand_ins.get(id(value))):
        stand_in.give_up()


def converted_number(cls: type, *args: Any, **kwargs: Any) -> Any:
    """`int` or `float`, with no need for the value where only the type of a number changes."""
    if len(args) != 1 or kwargs or not values.is_tracer(value := args[0]) or value.shape:
        return cls(*args, **kwargs)
    if value.dtype == bool:
        return cls(flag) if type(flag := python_bool(value)) is bool else _weak(flag, cls)
    is_exact = jnp.issubdtype(value.dtype, jnp.integer) or (cls is float and jnp.issubdtype(value.dtype, jnp.floating))
    return _weak(value, cls) if is_exact and session.current().may_be_python_number(value) else cls(value)


def _weak(value: Any, cls: type) -> Any:
    return compat.set_weak_type(jax.lax.stop_gradient(value), jnp.result_type(cls), True)


def concrete(value: Any) -> Any:
    """A value whose type or text Python is about to look at."""
    current = session.local.session
    for each in value if type(value) is tuple else (value,):
        if current is not None and current.may_be_python_number(each):
            raise NeedsValue(
                f"{origins.user_site()}: Python needs the type or text of a number that depends on a traced "
                "condition. Compute with it only through arithmetic and JAX functions."
            )
    return value


def subject(value: Any) -> Any:
    """What a `match` with class patterns looks at. They test types at any depth."""
    concrete(tuple(jax.tree.leaves(value)))
    return value
