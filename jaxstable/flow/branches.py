"""The statements and expressions that choose: `if`, `and`, `or`, comparisons and indexing."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxstable import jaxprs, origins
from jaxstable.capture import values
from jaxstable.flow import devices, failures, iterables, regions, session
from jaxstable.flow.paths import NEXT, Choice, Exit, Scope
from jaxstable.flow.regions import Result, resolve
from jaxstable.flow.scalars import concrete, is_python_bool, not_, python_bool, truth
from jaxstable.flow.session import Site

Thunk = Callable[[], Any]
_MAX_NESTED_TESTS = 8  # a longer chain is most likely a test of one value against many


def nothing() -> Exit:
    return NEXT


def branch(site: tuple, condition: Any, if_true: Thunk, if_false: Thunk) -> Result:
    if type(condition) is bool:
        return if_true() if condition else if_false()
    return regions.branch(Site(*site), condition, [if_false, if_true])


def switch(site: Site, index: Any, thunks: Sequence[Thunk]) -> Any:
    arms = [lambda thunk=thunk: Exit("return", thunk()) for thunk in thunks]
    return resolve(regions.branch(site, index, arms, Scope(thunks))).value  # type: ignore[arg-type]


def choose(site: tuple, condition: Any, if_true: Thunk, if_false: Thunk) -> Any:
    if type(condition) is bool:
        return if_true() if condition else if_false()
    return switch(Site(*site[:2]), condition, [if_false, if_true])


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
    return _first_that_holds(Site(*site), conditions, reachable)


def _first_that_holds(site: Site, conditions: Sequence[Any], arms: Sequence[Thunk]) -> Result:
    if not conditions:
        return arms[0]()
    count, scope = _alike(conditions), None
    if count < len(conditions):
        later, scope = functools.partial(_first_that_holds, site, conditions[count:], arms[count:]), Scope(arms)
        arms = [*arms[:count], later]
    if count == 1:
        return regions.branch(site, conditions[0], arms[::-1], scope)
    index: Any = np.int32(count)
    for position, holds in enumerate(conditions[:count]):
        index = jnp.where(holds, np.int32(position), index)
    return regions.branch(site, index, arms, scope)


def _alike(conditions: Sequence[Any]) -> int:
    """How many of these, from the first, can be one switch. A shared one must not join one that varies by device."""
    if devices.untyped_axes() and len(conditions) <= _MAX_NESTED_TESTS:
        return 1
    axes = [jaxprs.varying_axes(condition) for condition in conditions]
    return next((n for n, each in enumerate(axes) if each != axes[0]), len(axes))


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
        return python_bool(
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
        return python_bool(functools.reduce(operator.or_, found, False))
    if values.is_tracer(container) or (
        values.is_tracer(item) and values.is_jax_value(container) and np.ndim(container) == 1
    ):
        return python_bool(jnp.any(container == item))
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


def as_index(function: Any, value: Any) -> Any:
    return iterables.as_python_int(value) if function is int and values.is_tracer(value) else function(value)


def position_in(site: tuple, sequence: Any, index: Any) -> Any:
    """A traced index into a Python sequence, checked and wrapped around as Python would. Else None."""
    is_sequence = type(sequence) in (list, tuple, range, str) or (type(sequence) is np.ndarray and sequence.ndim > 0)
    if not is_sequence or not values.is_tracer(index) or index.shape or not session.is_active():
        return None
    if not jnp.issubdtype(index.dtype, jnp.integer) and not is_python_bool(index):
        return None
    size, position, here = len(sequence), iterables.as_python_int(index), origins.user_site()

    def fail() -> Exit:
        raise IndexError(f"{type(sequence).__name__} index out of range").with_traceback(failures.frame_at(here, None))

    resolve(branch(site, (position >= -size) & (position < size) if size else False, nothing, fail))
    return position % size


def _is_traced_index(value: Any) -> bool:
    return values.is_tracer(value) and not value.shape and jnp.issubdtype(value.dtype, jnp.integer)


def item(site: tuple, container: Any, key: Any) -> Any:
    is_lookup = type(container) is np.ndarray and type(key) is tuple and any(map(values.is_tracer, key))
    if is_lookup and len(key) <= container.ndim and all(type(part) is int or _is_traced_index(part) for part in key):
        positions = [item(site, np.arange(size), part) for size, part in zip(container.shape, key)]
        return jnp.asarray(container)[tuple(positions)]
    position = position_in(site, container, key)
    if position is None:
        return container[key]
    if type(container) is np.ndarray:
        return jnp.asarray(container)[position]
    return switch(Site(*site[:2]), position, [lambda each=each: each for each in container])  # type: ignore[misc]
