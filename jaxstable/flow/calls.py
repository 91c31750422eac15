"""Calls from rewritten code: the user's functions are rewritten in turn, and some builtins get traced forms."""

import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxstable.capture import values
from jaxstable.flow import convert, failures, regions, session
from jaxstable.flow.branches import choose, position_in, switch
from jaxstable.flow.paths import Exit, Scope
from jaxstable.flow.regions import resolve
from jaxstable.flow.scalars import concrete, converted_number, power, python_bool, truth
from jaxstable.flow.session import Site


def _extremum(site: tuple, function: Any, *args: Any, **options: Any) -> Any:
    items = list(args[0]) if len(args) == 1 else list(args)
    key = options.get("key")
    if not items or options.keys() - {"key", "default"} or (key is None and not any(map(values.is_tracer, items))):
        return function(*([items] if len(args) == 1 else args), **options)
    is_better = operator.gt if function is max else operator.lt
    ranked = [(callee(site, key)(each) if key else each, each) for each in items]
    best = ranked[0]
    for candidate in ranked[1:]:
        best = choose(site, truth(is_better(candidate[0], best[0])), lambda: candidate, lambda: best)
    return best[1]


def _quantifier(function: Any, items: Any) -> Any:
    if values.is_tracer(items) and items.ndim == 1:
        return python_bool(jnp.any(items) if function is any else jnp.all(items))
    if type(items) not in (list, tuple) or not any(map(values.is_tracer, items)):
        return function(items)
    return python_bool(functools.reduce(operator.or_ if function is any else operator.and_, map(truth, items)))


def _inspecting(function: Callable, *args: Any, **kwargs: Any) -> Any:
    if args and not (function is isinstance and len(args) == 2 and _means_the_same_for_numbers(*args)):
        concrete((args[0],))
    return function(*args, **kwargs)


def _means_the_same_for_numbers(value: Any, classes: Any) -> bool:
    return values.is_tracer(value) and all(
        isinstance(number, classes) == isinstance(value, classes) for number in (1, 1.0, True)
    )


def _with_rewritten(transform: Callable, site: tuple, /, *args: Any, **kwargs: Any) -> Any:
    if args and callable(args[0]):
        args = callee(site, args[0]), *args[1:]
    return transform(*args, **kwargs)


def _is_item_of_condition(method: Any) -> bool:
    array = method.__self__
    return values.is_tracer(array) and method == array.item and array.dtype == bool and not array.shape


_INSPECTORS = frozenset(map(id, (isinstance, type, str, repr, format, hash)))
_DERIVATIVES = jax.grad, jax.value_and_grad, jax.jvp, jax.vjp
_TREE_MAPS = (
    jax.tree.map,
    jax.tree.map_with_path,
    jax.tree.reduce,
    jax.tree_util.tree_map,
    jax.tree_util.tree_map_with_path,
)
_TAKE_A_FUNCTION = frozenset(map(id, (*_DERIVATIVES, *_TREE_MAPS, map, filter, functools.reduce)))


def callee(site: tuple, function: Any, is_message: bool = False) -> Callable:
    if not session.is_active():
        return function
    if function is min or function is max:
        return functools.partial(_extremum, site, function)
    if function is any or function is all:
        return functools.partial(_quantifier, function)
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
    if id(function) in _TAKE_A_FUNCTION:
        return functools.partial(_with_rewritten, function, site)
    if type(function) is types.BuiltinMethodType and function.__name__ == "format" and type(function.__self__) is str:
        return functools.partial(format_with, function, is_message)
    converted = converted_form(function)
    if site[0] in session.current().plan.isolated_calls and not str(getattr(function, "__module__", "")).startswith(
        "jax."
    ):
        return functools.partial(_isolated_call, Site(*site[:2]), function, converted)
    return converted


def converted_form(function: Any) -> Callable:
    return convert.convert(function, sys.modules[f"{__package__}.runtime"])


def _isolated_call(site: Site, function: Any, converted: Callable, /, *args: Any, **kwargs: Any) -> Any:
    scope = Scope([function], (args, kwargs))
    return resolve(regions.isolate(site, lambda: Exit("return", converted(*args, **kwargs)), scope)).value


def callee_item(site: tuple, container: Any, key: Any) -> Callable:
    """`functions[i](x)` as one switch."""
    position = position_in(site, container, key)
    if position is None:
        return callee(site, container[key])

    def call(*args: Any, **kwargs: Any) -> Any:
        thunks = [lambda each=each: callee(site, each)(*args, **kwargs) for each in container]
        return switch(Site(*site[:2]), position, thunks)  # type: ignore[arg-type]

    return call


def format_with(method: Callable, is_message: bool, *args: Any, **kwargs: Any) -> str:
    """`text % args` or `text.format(args)`."""
    if not is_message:
        concrete((*args, *kwargs.values()) if len(args) != 1 else args[0])
    elif any(map(values.is_tracer, jax.tree.leaves((args, kwargs)))):
        return f"{method.__self__} with {failures.TRACED}"  # type: ignore[attr-defined]
    return method(*args, **kwargs)
