"""Calls from rewritten code: the user's functions are rewritten in turn, and some builtins get traced forms."""

import functools
import math
import operator
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxstable.capture import values
from jaxstable.flow import failures, readings, session
from jaxstable.flow.paths import Exit
from jaxstable.flow.regions import branching
from jaxstable.flow.regions.loop import Condition
from jaxstable.flow.regions.scope import Scope
from jaxstable.flow.rewrite import convert
from jaxstable.flow.runtime.branches import choose, switch
from jaxstable.flow.runtime.operators import position_in
from jaxstable.flow.runtime.scalars import concrete, converted_number, power, python_bool, truth
from jaxstable.flow.session import At, Construct
from jaxstable.tracing import numbers, swallowed

_INSPECTORS = frozenset(map(id, (isinstance, type, str, repr, format, hash)))
_DERIVATIVES = jax.grad, jax.value_and_grad, jax.jvp, jax.vjp
_TREE_MAPS = (
    jax.tree.map,
    jax.tree.map_with_path,
    jax.tree.reduce,
    jax.tree_util.tree_map,
    jax.tree_util.tree_map_with_path,
)
TAKE_A_FUNCTION = frozenset(map(id, (*_DERIVATIVES, *_TREE_MAPS, map, filter, functools.reduce)))


def rewritten(function: Callable) -> Callable:
    return convert.convert(function, sys.modules["jaxstable.flow.runtime"])


def callee(at: At, function: Callable, is_message: bool = False) -> Callable:
    """What to call in place of `function`. `is_message` is for text for people, which may show a placeholder."""
    if not session.is_active():
        return function
    if (traced_form := _traced_form(at, function, is_message)) is not None:
        return traced_form
    if (replacement := session.current().monitor.replacement(function)) is not None:
        return replacement
    where, column, _ = at
    is_jaxs = str(getattr(function, "__module__", "")).startswith("jax.")
    if where in session.current().precautions.isolated_calls and not is_jaxs:
        return functools.partial(_isolated_call, Construct(where, column), function)
    return rewritten(function)


def _traced_form(at: At, function: Callable, is_message: bool) -> Callable | None:
    if function is min or function is max:
        return functools.partial(_extremum, at, function)
    if function is any or function is all:
        return functools.partial(_quantifier, function)
    if type(function) is types.BuiltinFunctionType and function.__self__ is math:
        return lambda *args, **kwargs: function(*args, **kwargs) if kwargs else numbers.apply(function, *args)
    if function is pow:
        return lambda *args, **kwargs: power(*args) if len(args) == 2 and not kwargs else pow(*args, **kwargs)
    if function is bool:
        return lambda value=False: python_bool(truth(value))
    if (function is int or function is float) and not is_message:
        return functools.partial(converted_number, function)
    if type(function) is types.MethodType and _is_item_of_condition(function):
        return lambda: python_bool(truth(function.__self__))
    if id(function) in _INSPECTORS and not is_message and session.current().python_numbers:
        return functools.partial(_inspecting, function)
    if id(function) in TAKE_A_FUNCTION:
        return functools.partial(_with_rewritten_argument, at, function)
    if type(function) is types.BuiltinMethodType and function.__name__ == "format" and type(function.__self__) is str:
        return functools.partial(format_with, function, is_message)
    return None


def _extremum(at: At, function: Callable, *args: Any, **options: Any) -> object:
    """`min` or `max`."""
    if len(args) > 1 and not options and all(map(numbers.is_number, args)):
        return numbers.apply(function, *args)  # and so neither order needs an entry of its own
    if len(args) == 1:
        args = (list(args[0]),)  # it may be an iterator, and is read twice
    items, key = args[0] if len(args) == 1 else args, options.get("key")
    may_branch = key is not None or any(map(values.is_tracer, items))
    if not items or not may_branch or options.keys() - {"key", "default"}:
        return function(*args, **options)
    is_better = operator.gt if function is max else operator.lt
    best, *others = [(callee(at, key)(each) if key else each, each) for each in items]
    for candidate in others:
        best = choose(at, truth(is_better(candidate[0], best[0])), lambda: candidate, lambda: best)
    return best[1]


def _quantifier(function: Callable, items: Iterable) -> Condition:
    """`any` or `all`."""
    if values.is_tracer(items) and items.ndim == 1:
        return python_bool(jnp.any(items) if function is any else jnp.all(items))
    if type(items) not in (list, tuple) or not any(map(values.is_tracer, items)):
        return function(items)
    return python_bool(functools.reduce(operator.or_ if function is any else operator.and_, map(truth, items)))


def _inspecting(function: Callable, *args: Any, **kwargs: object) -> object:
    if args and not (function is isinstance and len(args) == 2 and _means_the_same_for_numbers(*args)):
        concrete((args[0],))
    return function(*args, **kwargs)


def _means_the_same_for_numbers(value: object, classes: type | tuple) -> bool:
    return values.is_tracer(value) and all(
        isinstance(number, classes) == isinstance(value, classes) for number in (1, 1.0, True)
    )


def _with_rewritten_argument(at: At, transform: Callable, /, *args: object, **kwargs: object) -> object:
    if args and callable(args[0]):
        args = callee(at, args[0]), *args[1:]
    return transform(*args, **kwargs)


def _is_item_of_condition(method: types.MethodType) -> bool:
    array = method.__self__
    return values.is_tracer(array) and method == array.item and array.dtype == bool and not array.shape


def _isolated_call(construct: Construct, function: Callable, /, *args: object, **kwargs: object) -> object:
    def run() -> Exit:
        return Exit("return", rewritten(function)(*args, **kwargs))

    return branching.resolve(branching.isolate(construct, run, Scope([function], (args, kwargs)))).value


def append_converted(at: At, append: Callable, convert: Callable, value: object) -> object:
    """`items.append(float(value))`."""
    if not readings.can_wait(append, convert, value):
        return callee(at, append)(callee(at, convert)(value))
    session.current().monitor.has_readings = True
    return append(readings.Reading(convert, value))  # type: ignore[arg-type]


def callee_item(at: At, container: Any, key: object) -> Callable:
    """`functions[i](x)` as one switch."""
    position = position_in(at, container, key)
    if position is None:
        return callee(at, container[key])

    def call(*args: object, **kwargs: object) -> object:
        def calling(function: Callable) -> Callable[[], object]:
            return lambda: callee(at, function)(*args, **kwargs)

        return switch(at, position, [calling(function) for function in container])

    return call


def format_with(method: types.BuiltinMethodType, is_message: bool, *args: object, **kwargs: object) -> str:
    """`text % args` or `text.format(args)`."""
    if not is_message:
        concrete((*args, *kwargs.values()) if len(args) != 1 else args[0])
    elif any(map(values.is_tracer, jax.tree.leaves((args, kwargs)))):
        swallowed.note_unanswered()
        return f"{method.__self__} with {failures.TRACED}"
    return method(*args, **kwargs)
