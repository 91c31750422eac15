"""`while`, `for`, and generator expressions that are summed or tested."""

import functools
import gc
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jaxstable import origins
from jaxstable.capture import objects, values
from jaxstable.flow.regions import loops
from jaxstable.flow.regions.branching import Block
from jaxstable.flow.regions.choices import Choice, Ending
from jaxstable.flow.regions.loop import Condition, Loop
from jaxstable.flow.runtime import iterables
from jaxstable.flow.runtime.branches import Thunk, both, choose, either, nothing
from jaxstable.flow.runtime.calls import callee
from jaxstable.flow.runtime.iterables import Indexed, Integer
from jaxstable.flow.runtime.scalars import opposite, python_bool, truth
from jaxstable.flow.session import At, Construct

_DICT_VIEWS: tuple[type, ...] = type({}.keys()), type({}.values()), type({}.items())


def while_loop(
    at: At, inside: At, test: Thunk, body: Block, orelse: Block | None, isolates_body: bool, is_endless: bool
) -> Ending:
    """`at` and `inside` differ in which variables are dead: after the statement, and between its iterations."""
    loop = Loop(Construct(*inside), test, body, [test, body], isolates_body, orelse is not None, is_endless)
    return loops.finish(Construct(*at), loops.run(loop), orelse)


def for_loop(
    at: At, inside: At, items: Iterable, body: Callable[[object], Ending], orelse: Block | None, isolates_body: bool
) -> Ending:
    loop = Loop(Construct(*inside), lambda: True, nothing, [body], isolates_body, orelse is not None)
    if (source := iterables.indexed(items)) is not None:
        ending = loops.run(_by_position(loop, source, body))
    else:
        may_look_ahead = functools.partial(_may_look_ahead, iterables.underlying(items))
        ending = loops.run_unrolled(loop, iter(items), body, may_look_ahead)
    return loops.finish(Construct(*at), ending, orelse)


def _by_position(loop: Loop, source: Indexed, body: Callable[[object], Ending]) -> Loop:
    """The position is a variable like the user's own, so a rolled loop carries it."""
    position: Integer = 0

    def test() -> Condition:
        return True if source.length is None else truth(position < source.length)

    def step() -> Ending:
        nonlocal position
        item = source.item(position)
        position += 1
        return body(item)

    length = source.length if type(source.length) is int else None
    return loop._replace(
        test=test, body=step, reaches=[body, test, step], is_endless=source.length is None, length=length
    )


def _may_look_ahead(sources: Sequence[object], pending: Choice) -> bool:
    """Whether the next item of these can be taken before it is settled how the last iteration ended."""
    written = {id(record.target) for option in pending.options for record in option.merge.records}
    for source in sources:
        if isinstance(source, _DICT_VIEWS):
            source = gc.get_referents(source)[0]
        method = objects.class_attribute(type(source), "__iter__")
        is_users_method = type(method) is types.FunctionType and not origins.is_library_function(method)
        if isinstance(source, Iterator) or id(source) in written or is_users_method or method is values.MISSING:
            return False
    return True


def fold(
    at: At,
    function: Callable,
    items: Iterable,
    pairs: Callable[[Iterable], Iterable[tuple[Thunk, Thunk]]],
    has_filter: bool,
) -> Any:
    """`function(element() for ... if keep())`, with one branch for each item instead of one path."""
    if isinstance(items, Iterator) or not (function is sum or function is any or function is all):
        return callee(at, function)(element() for keep, element in pairs(items) if keep())
    if function is sum and not has_filter:
        return callee(at, sum)([element() for _, element in pairs(items)])
    if function is sum:
        total = 0
        for keep, element in pairs(items):
            total = _add_if(at, total, keep, element)
        return total
    if_empty = function is all
    result: Condition = if_empty
    for keep, element in pairs(items):
        test = functools.partial(_truth_if, at, keep, element, if_empty)
        result = both(at, result, test) if function is all else either(at, result, test)
        if result is (not if_empty):  # which no later item can change
            break
    return python_bool(result)


def _add_if(at: At, total: Any, keep: Thunk, element: Thunk) -> Any:
    return choose(at, keep(), lambda: total + element(), lambda: total)


def _truth_if(at: At, keep: Thunk, element: Thunk, otherwise: bool) -> Condition:
    is_kept, test = keep(), lambda: truth(element())
    return either(at, opposite(is_kept), test) if otherwise else both(at, is_kept, test)
