"""What rewritten code calls. With concrete values, each function here does just what Python would."""

import contextlib
import functools
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstable import origins
from jaxstable.capture import values
from jaxstable.flow import convert, failures, loops, paths, regions, session
from jaxstable.flow.loops import Indexed, Loop
from jaxstable.flow.paths import NEXT, Choice, Exit, Scope
from jaxstable.flow.regions import Result
from jaxstable.flow.regions import resolve as resolve
from jaxstable.flow.session import NeedsValue, Signal, Site

BREAK, CONTINUE = Exit("break"), Exit("continue")
Thunk = Callable[[], Any]

# Truth


def truth(value: Any) -> Any:
    """A bool, or a traced scalar one."""
    if not values.is_tracer(value) or value.size != 1 or session.local.session is None:
        return bool(value)
    answer = paths.known_answer(value)
    return paths.as_condition(value) if answer is None else bool(answer)


def _python_bool(value: Any) -> Any:
    if values.is_tracer(value):
        value = value & True  # a tracer of its own, since the original may stand for an array
        session.current().python_numbers[id(value)] = value
    return value


def not_(condition: Any) -> Any:
    return not condition if type(condition) is bool else _python_bool(~condition)


def _is_python_bool(value: Any) -> bool:
    current = session.local.session
    return type(value) is bool or (current is not None and id(value) in current.python_numbers and value.dtype == bool)


def as_number(value: Any) -> Any:
    """Python's bools add and invert as integers; JAX's do not."""
    return loops.as_python_int(value) if values.is_tracer(value) and _is_python_bool(value) else value


def add(left: Any, right: Any) -> Any:
    return as_number(left) + as_number(right) if _is_python_bool(left) and _is_python_bool(right) else left + right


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


def assign(variable: Any, value: Any) -> Any:
    variable.__closure__[0].cell_contents = value
    return value


# Branches


def nothing() -> Exit:
    return NEXT


def branch(site: tuple, condition: Any, if_true: Thunk, if_false: Thunk) -> Result:
    if type(condition) is bool:
        return if_true() if condition else if_false()
    return regions.branch(Site(*site), condition, [if_false, if_true])


def _switch(site: Site, index: Any, thunks: Sequence[Thunk]) -> Any:
    arms = [lambda thunk=thunk: Exit("return", thunk()) for thunk in thunks]
    return resolve(regions.branch(site, index, arms, Scope(thunks))).value  # type: ignore[arg-type]


def choose(site: tuple, condition: Any, if_true: Thunk, if_false: Thunk) -> Any:
    if type(condition) is bool:
        return if_true() if condition else if_false()
    return _switch(Site(*site[:2]), condition, [if_false, if_true])


def and_(site: tuple, left: Any, right: Thunk) -> Any:
    return choose(site, truth(left), right, lambda: left)


def or_(site: tuple, left: Any, right: Thunk) -> Any:
    return choose(site, truth(left), lambda: left, right)


def chain(site: tuple, tests: Sequence[Thunk], arms: Sequence[Thunk]) -> Result:
    """`if`, `elif` and `else` as one switch. A test is evaluated only where none before it has held."""
    undecided: Any = True
    conditions, reachable = [], []
    for test, arm in zip(tests, arms):
        holds = choose(site, undecided, test, lambda: False)
        if holds is True:
            reachable.append(arm)
            break
        if holds is not False:
            conditions.append(holds)
            reachable.append(arm)
            undecided = undecided & ~holds
    else:
        reachable.append(arms[-1])
    if len(conditions) < 2:
        return branch(site, conditions[0], *reachable) if conditions else reachable[0]()
    index: Any = np.int32(len(conditions))
    for position, holds in enumerate(conditions):
        index = jnp.where(holds, np.int32(position), index)
    return regions.branch(Site(*site), index, reachable)


def sequence(result: Result, *steps: tuple[tuple, Thunk]) -> Result:
    for site, step in steps:
        if type(result) is Choice:
            result = regions.then(Site(*site), result, {"next": lambda _, step=step: step()}, [step])  # type: ignore[misc]
        elif result.kind == "next":  # type: ignore[union-attr]
            result = step()
    return result


def finish(site: tuple, result: Result) -> Any:
    """The value that a function returns."""
    if type(result) is Choice and {"next", "return"} <= {option.merge.kind for option in result.options}:
        result = regions.then(Site(*site), result, {"next": lambda _: Exit("return")})
    return resolve(result).value


def assert_(site: tuple, condition: Any, message: Thunk | None = None) -> None:
    def fail() -> Exit:
        error = AssertionError(message()) if message else AssertionError()
        raise error.with_traceback(failures.frame_at(here, None)) if type(condition) is not bool else error

    here = origins.user_site()
    resolve(branch(site, condition, nothing, fail))


_OPERATORS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def _contains(item: Any, container: Any) -> Any:
    is_collection = type(container) in (tuple, list, set, frozenset, range)
    if values.is_tracer(item) and type(container) is range and container:
        offset = item - container.start
        return _python_bool(
            truth(
                (offset % container.step == 0)
                & (offset // container.step >= 0)
                & (offset // container.step < len(container))
            )
        )
    if is_collection and (
        values.is_tracer(item) or (type(container) in (tuple, list) and any(map(values.is_tracer, container)))
    ):
        found = [True if each is item else truth(item == each) for each in container]
        return _python_bool(functools.reduce(operator.or_, found, False))
    if values.is_tracer(container) or (
        values.is_tracer(item) and values.is_jax_value(container) and np.ndim(container) == 1
    ):
        return _python_bool(jnp.any(container == item))
    return item in container


def _is(left: Any, right: Any) -> bool:
    current = session.local.session
    for one, other in ((left, right), (right, left)):
        if values.is_python_scalar(other):
            concrete(one)
        if current is not None and other is not None and (stand_in := current.stand_ins.get(id(one))):
            stand_in.give_up()
    return left is right


def _compare_once(name: str, left: Any, right: Any) -> Any:
    if name in _OPERATORS:
        return _OPERATORS[name](left, right)
    result = _is(left, right) if name.startswith("is") else _contains(left, right)
    return not_(result) if "not" in name else result


def compare(site: tuple, names: tuple[str, ...], left: Any, *operands: Thunk) -> Any:
    right = operands[0]()
    result = _compare_once(names[0], left, right)
    return result if len(names) == 1 else and_(site, result, lambda: compare(site, names[1:], right, *operands[1:]))


# Indexing


def as_index(function: Any, value: Any) -> Any:
    return loops.as_python_int(value) if function is int and values.is_tracer(value) else function(value)


def _position(site: tuple, sequence: Any, index: Any) -> Any:
    """A traced index into a Python sequence, checked and wrapped around as Python would. Else None."""
    is_sequence = type(sequence) in (list, tuple, range, str) or (type(sequence) is np.ndarray and sequence.ndim > 0)
    if not is_sequence or not values.is_tracer(index) or index.shape or not session.is_active():
        return None
    if not jnp.issubdtype(index.dtype, jnp.integer) and not _is_python_bool(index):
        return None
    size, position, here = len(sequence), loops.as_python_int(index), origins.user_site()

    def fail() -> Exit:
        raise IndexError(f"{type(sequence).__name__} index out of range").with_traceback(failures.frame_at(here, None))

    resolve(branch(site, (position >= -size) & (position < size) if size else False, nothing, fail))
    return position % size


def item(site: tuple, container: Any, key: Any) -> Any:
    position = _position(site, container, key)
    if position is None:
        return container[key]
    if type(container) is np.ndarray:
        return jnp.asarray(container)[position]
    return _switch(Site(*site[:2]), position, [lambda each=each: each for each in container])  # type: ignore[misc]


def callee_item(site: tuple, container: Any, key: Any) -> Callable:
    """`functions[i](x)` as one switch."""
    position = _position(site, container, key)
    if position is None:
        return callee(site, container[key])

    def call(*args: Any, **kwargs: Any) -> Any:
        thunks = [lambda each=each: callee(site, each)(*args, **kwargs) for each in container]
        return _switch(Site(*site[:2]), position, thunks)  # type: ignore[arg-type]

    return call


# Loops


def while_loop(site: tuple, loop_site: tuple, test: Thunk, body: Thunk, orelse: Thunk | None, guarded: bool) -> Result:
    loop = Loop(Site(*loop_site), test, body, [test, body], None, guarded, orelse is not None)
    return loops.finish(Site(*site), loops.run(loop), orelse)


class _Reiterable:
    """An iterator that the `for` itself made, so nothing else can see how far it has got."""

    def __init__(self, items: Iterable[Any]) -> None:
        self.items = items

    def __iter__(self) -> Iterator[Any]:
        return iter(self.items)


def iterable(function: Any, *args: Any) -> Any:
    if function is range and any(map(values.is_tracer, args)) and 1 <= len(args) <= 3:
        start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
        if truth(step == 0):
            raise ValueError("range() arg 3 must not be zero")
        return loops.traced_range(start, stop, step)
    if function is itertools.count and len(args) <= 2 and all(type(arg) is int for arg in args):
        start, step = [*args, *[0, 1][len(args) :]]
        return Indexed(None, lambda n: start + n * step)
    if function is enumerate or function is zip or function is reversed:
        sources, extra = (args[:1], args[1:]) if function is enumerate else (args, ())
        if (combined := loops.combine(function, [loops.indexed(each) for each in sources], *extra)) is not None:
            return combined
        if not any(isinstance(each, Iterator) for each in sources):
            return _Reiterable(function(*args))
    return function(*args)


def for_loop(site: tuple, loop_site: tuple, items: Any, body: Callable, orelse: Thunk | None, guarded: bool) -> Result:
    source, position = loops.indexed(items), 0

    def test() -> Any:
        return True if source.length is None else truth(position < source.length)  # type: ignore[union-attr]

    def step() -> Result:
        nonlocal position
        position += 1
        return body(source.item(position - 1))  # type: ignore[union-attr]

    loop = Loop(Site(*loop_site), test, step, [body], None, guarded, orelse is not None)
    if source is None:
        result = loops.run_unrolled(loop, iter(items), body, not isinstance(items, Iterator))
    else:
        loop.reaches, loop.length = [body, test, step], source.length if type(source.length) is int else None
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
    return total if function is sum else _python_bool(total)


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


def shown(value: Thunk) -> Any:
    """A value in the message of an exception. Its path may never run, so tracing it must not fail."""
    try:
        result = value()
    except jax.errors.JAXTypeError:
        return _Placeholder()
    return _Placeholder() if values.is_tracer(result) else result


def format_with(method: Callable, is_message: bool, *args: Any, **kwargs: Any) -> str:
    """`text % args` or `text.format(args)`."""
    if not is_message:
        concrete((*args, *kwargs.values()) if len(args) != 1 else args[0])
    elif any(map(values.is_tracer, jax.tree.leaves((args, kwargs)))):
        return f"{method.__self__} with {failures.TRACED}"  # type: ignore[attr-defined]
    return method(*args, **kwargs)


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


# Calls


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
        return _python_bool(jnp.any(items) if function is any else jnp.all(items))
    if type(items) not in (list, tuple) or not any(map(values.is_tracer, items)):
        return function(items)
    return _python_bool(functools.reduce(operator.or_ if function is any else operator.and_, map(truth, items)))


def _inspecting(function: Callable, *args: Any, **kwargs: Any) -> Any:
    if args and not (function is isinstance and len(args) == 2 and _means_the_same_for_numbers(*args)):
        concrete((args[0],))
    return function(*args, **kwargs)


def _means_the_same_for_numbers(value: Any, classes: Any) -> bool:
    return values.is_tracer(value) and all(
        isinstance(number, classes) == isinstance(value, classes) for number in (1, 1.0, True)
    )


def _differentiating(transform: Callable, site: tuple, fun: Any = None, /, *args: Any, **kwargs: Any) -> Any:
    return transform(*([callee(site, fun)] if fun else []), *args, **kwargs)


_INSPECTORS = frozenset(map(id, (isinstance, type, str, repr, format, hash)))
_DIFFERENTIATORS = frozenset(map(id, (jax.grad, jax.value_and_grad, jax.jvp, jax.vjp)))


def callee(site: tuple, function: Any, is_message: bool = False) -> Callable:
    if not session.is_active():
        return function
    if function is min or function is max:
        return functools.partial(_extremum, site, function)
    if function is any or function is all:
        return functools.partial(_quantifier, function)
    if function is bool:
        return lambda value=False: _python_bool(truth(value))
    if id(function) in _INSPECTORS and not is_message and session.current().python_numbers:
        return functools.partial(_inspecting, function)
    if id(function) in _DIFFERENTIATORS:
        return functools.partial(_differentiating, function, site)
    if type(function) is types.BuiltinMethodType and function.__name__ == "format" and type(function.__self__) is str:
        return functools.partial(format_with, function, is_message)
    converted = converted_form(function)
    if site[0] in session.current().plan.isolated_calls and not str(getattr(function, "__module__", "")).startswith(
        "jax."
    ):
        return functools.partial(_isolated_call, Site(*site[:2]), function, converted)
    return converted


def converted_form(function: Any) -> Callable:
    return convert.convert(function, sys.modules[__name__])


def _isolated_call(site: Site, function: Any, converted: Callable, /, *args: Any, **kwargs: Any) -> Any:
    scope = Scope([function], (args, kwargs))
    return resolve(regions.isolate(site, lambda: Exit("return", converted(*args, **kwargs)), scope)).value
