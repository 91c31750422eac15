"""What rewritten code calls. With concrete values, each function here does just what Python would."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax

from jaxstable.capture import values
from jaxstable.flow import failures, iterables, loops, session
from jaxstable.flow.branches import (
    Thunk,
    and_,
    as_index,
    assert_,
    branch,
    chain,
    choose,
    compare,
    finish,
    item,
    nothing,
    or_,
    sequence,
)
from jaxstable.flow.calls import callee, callee_item, converted_form, format_with
from jaxstable.flow.iterables import Indexed
from jaxstable.flow.loops import Loop
from jaxstable.flow.paths import NEXT, Exit
from jaxstable.flow.regions import Result, resolve
from jaxstable.flow.scalars import (
    arithmetic,
    as_number,
    check_update,
    concrete,
    exponent,
    not_,
    opposite,
    power,
    python_bool,
    subject,
    truth,
)
from jaxstable.flow.session import Signal, Site

__all__ = [
    "BREAK", "CONTINUE", "NEXT", "Exit", "and_", "arithmetic", "as_index", "as_number", "assert_", "assign", "branch",
    "callee", "callee_item", "chain", "check_caught", "check_update", "choose", "compare", "concrete", "context",
    "converted_form", "exception", "exponent", "finish", "fold", "for_loop", "format_with", "item", "iterable",
    "not_", "nothing", "opposite", "or_", "power", "resolve", "sequence", "shown", "subject", "truth", "while_loop",
]  # fmt: skip

BREAK, CONTINUE = Exit("break"), Exit("continue")


def assign(variable: Any, value: Any) -> Any:
    variable.__closure__[0].cell_contents = value
    return value


# Loops


def while_loop(
    site: tuple, loop_site: tuple, test: Thunk, body: Thunk, orelse: Thunk | None, guarded: bool, endless: bool
) -> Result:
    loop = Loop(Site(*loop_site), test, body, [test, body], None, guarded, orelse is not None, endless)
    return loops.finish(Site(*site), loops.run(loop), orelse)


class _Reiterable:
    """An iterator that the `for` itself made, so nothing else can see how far it has got."""

    def __init__(self, items: Iterable[Any], sources: Sequence[Any]) -> None:
        self.items, self.sources = items, [leaf for source in sources for leaf in _sources(source)]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)


def _sources(items: Any) -> Sequence[Any]:
    return items.sources if type(items) is _Reiterable else [items]


def iterable(function: Any, *args: Any) -> Any:
    if function is range and any(map(values.is_tracer, args)) and 1 <= len(args) <= 3:
        start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
        if truth(step == 0):
            raise ValueError("range() arg 3 must not be zero")
        return iterables.traced_range(start, stop, step)
    if function is itertools.count and len(args) <= 2 and all(type(arg) is int for arg in args):
        start, step = args[0] if args else 0, args[1] if len(args) > 1 else 1
        return Indexed(None, lambda n: start + n * step)
    if function is enumerate or function is zip or function is reversed:
        sources, extra = (args[:1], args[1:]) if function is enumerate else (args, ())
        if (combined := iterables.combine(function, [iterables.indexed(each) for each in sources], *extra)) is not None:
            return combined
        return _Reiterable(function(*args), sources)
    return function(*args)


def for_loop(site: tuple, loop_site: tuple, items: Any, body: Callable, orelse: Thunk | None, guarded: bool) -> Result:
    source, position = iterables.indexed(items), 0

    def test() -> Any:
        return True if source.length is None else truth(position < source.length)  # type: ignore[union-attr]

    def step() -> Result:
        nonlocal position
        position += 1
        return body(source.item(position - 1))  # type: ignore[union-attr]

    loop = Loop(Site(*loop_site), test, step, [body], None, guarded, orelse is not None)
    if source is None:
        result = loops.run_unrolled(loop, iter(items), body, functools.partial(loops.can_look_ahead, _sources(items)))
    else:
        loop.reaches, loop.length = [body, test, step], source.length if type(source.length) is int else None
        loop.is_endless = source.length is None
        result = loops.run(loop)
    return loops.finish(Site(*site), result, orelse)


def fold(site: tuple, function: Any, items: Any, pairs: Callable) -> Any:
    """`function(element() for ... if keep())`, with one branch for each item instead of one path."""
    if isinstance(items, Iterator) or not (function is sum or function is any or function is all):
        return callee(site, function)(element() for keep, element in pairs(items) if keep())
    total: Any = 0 if function is sum else function is all
    for keep, element in pairs(items):
        total = _fold_one(site, function, total, keep, element)
        if total is (function is any) and function is not sum:
            break
    return total if function is sum else python_bool(total)


def _fold_one(site: tuple, function: Any, total: Any, keep: Thunk, element: Thunk) -> Any:
    if function is sum:
        return choose(site, keep(), lambda: total + element(), lambda: total)
    default = function is all
    return (and_ if default else or_)(
        site, total, lambda: choose(site, keep(), lambda: truth(element()), lambda: default)
    )


# Exceptions


class _Placeholder:
    def __format__(self, _: str) -> str:
        return failures.TRACED

    def __repr__(self) -> str:
        return failures.TRACED


def shown(value: Thunk, is_text: bool = True) -> Any:
    """A value in the message of an exception. Its path may never run, so tracing it must not fail."""
    try:
        result = value()
    except jax.errors.JAXTypeError:
        return _Placeholder()
    return _Placeholder() if is_text and values.is_tracer(result) else result


def exception(cls: Any, make: Thunk) -> Any:
    """What a `raise` raises. If making it needs traced values, a direct call makes it again with the real ones."""
    try:
        return make()
    except Exception as error:
        is_class = isinstance(cls, type) and issubclass(cls, BaseException)
        if not (is_class and session.is_active() and failures.is_tracing_mistake(error)) or failures.may_be_caught():
            raise
    return failures.new_exception(cls, (failures.TRACED,), {})


def check_caught() -> None:
    """A handler must not swallow an error that only the trace has."""
    error = sys.exception()
    if isinstance(error, Signal) or (
        isinstance(error, Exception) and session.is_active() and failures.is_tracing_mistake(error)
    ):
        raise error


def context(manager: Any) -> Any:
    return _suppressing(manager) if type(manager) is contextlib.suppress else manager


@contextlib.contextmanager
def _suppressing(manager: Any) -> Iterator[None]:
    caught = None
    with manager:
        try:
            yield
        except BaseException as error:
            caught = error
            raise
    if isinstance(caught, Signal) or (isinstance(caught, Exception) and failures.is_tracing_mistake(caught)):
        raise caught
