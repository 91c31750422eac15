"""The statements and expressions that choose: `if`, `and`, `or` and `assert`."""

import functools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxstable import origins
from jaxstable.flow import failures
from jaxstable.flow.lowering import devices
from jaxstable.flow.paths import NEXT, Exit, ExitKind
from jaxstable.flow.regions import branching
from jaxstable.flow.regions.branching import Block, resolve
from jaxstable.flow.regions.choices import Choice, Ending, kinds_of
from jaxstable.flow.regions.loop import Condition
from jaxstable.flow.regions.scope import Scope
from jaxstable.flow.runtime.scalars import truth
from jaxstable.flow.session import At, Construct
from jaxstable.programs import jaxprs

Thunk: TypeAlias = Callable[[], Any]  # an expression of the user's that is yet to be evaluated
_MAX_NESTED_TESTS = 8  # a longer chain is most likely a test of one value against many


def nothing() -> Exit:
    return NEXT


def assign(variable: FunctionType, value: object) -> object:
    """`name := value`, where `variable` is `lambda: name`."""
    (cell,) = variable.__closure__ or ()
    cell.cell_contents = value
    return value


def branch(at: At, condition: Condition, if_true: Block, if_false: Block) -> Ending:
    if isinstance(condition, bool):
        return if_true() if condition else if_false()
    return branching.users_branch(Construct(*at), condition, [if_false, if_true])


def _ending_in(kind: ExitKind, thunk: Thunk) -> Exit:
    return Exit(kind, thunk())


def switch(at: At, index: jax.Array, thunks: Sequence[Thunk], kind: ExitKind = "return") -> Any:
    """The value of `thunks[index]`."""
    where, column, _ = at  # inside an expression, any variable may still be read
    arms = [functools.partial(_ending_in, kind, thunk) for thunk in thunks]
    return resolve(branching.users_branch(Construct(where, column), index, arms, Scope(thunks))).value


def choose(at: At, condition: Condition, if_true: Thunk, if_false: Thunk) -> Any:
    if isinstance(condition, bool):
        return if_true() if condition else if_false()
    return switch(at, condition, [if_false, if_true])


def both(at: At, left: Condition, right: Callable[[], Condition]) -> Condition:
    """`and` where only the truth matters."""
    return left and right() if isinstance(left, bool) else switch(at, left, [lambda: False, right], "test")


def either(at: At, left: Condition, right: Callable[[], Condition]) -> Condition:
    return left or right() if isinstance(left, bool) else switch(at, left, [right, lambda: True], "test")


def and_(at: At, left: object, right: Thunk) -> Any:
    return choose(at, truth(left), right, lambda: left)


def or_(at: At, left: object, right: Thunk) -> Any:
    return choose(at, truth(left), lambda: left, right)


def chain(at: At, tests: Sequence[Thunk], arms: Sequence[Block]) -> Ending:
    """`if`, `elif` and `else` as one switch. A test is evaluated only where none before it has held."""
    none_has_held: Condition = True
    conditions, reachable = [], []
    for test, arm in zip(tests, arms):
        holds = both(at, none_has_held, test)
        if holds is True:
            reachable.append(arm)
            break
        if holds is not False:
            conditions.append(holds)
            reachable.append(arm)
            none_has_held = none_has_held & ~holds
    else:
        reachable.append(arms[-1])
    return _first_that_holds(Construct(*at), conditions, reachable)


def _first_that_holds(construct: Construct, conditions: Sequence[jax.Array], arms: Sequence[Block]) -> Ending:
    """At most one condition holds. The last arm is for none."""
    if not conditions:
        return arms[0]()
    count, scope = _count_alike(conditions), None
    if count < len(conditions):
        scope = Scope(arms)
        arms = [*arms[:count], functools.partial(_first_that_holds, construct, conditions[count:], arms[count:])]
    if count == 1:
        return branching.users_branch(construct, conditions[0], arms[::-1], scope)
    index = jnp.where(conditions[0], np.int32(0), np.int32(count))
    for position in range(1, count):
        index = jnp.where(conditions[position], np.int32(position), index)
    return branching.users_branch(construct, index, arms, scope)


def _count_alike(conditions: Sequence[jax.Array]) -> int:
    """How many of these, from the first, can be one switch. A shared one must not join one that varies by device."""
    if devices.untyped_axes() and len(conditions) <= _MAX_NESTED_TESTS:
        return 1
    axes = [jaxprs.varying_axes(condition) for condition in conditions]
    return next((position for position, each in enumerate(axes) if each != axes[0]), len(axes))


def sequence(ending: Ending, *steps: tuple[At, Block]) -> Ending:
    """Run each block wherever those before it have not left."""
    for at, block in steps:
        if isinstance(ending, Choice):
            construct = Construct(*at)
            go_on = functools.partial(branching.after_an_exit, construct, block)
            ending = branching.then(construct, ending, {"next": lambda _: go_on()}, [block])
        elif ending.kind == "next":
            ending = block()
    return ending


def finish(at: At, ending: Ending) -> object:
    """The value that a function returns."""
    if {"next", "return"} <= kinds_of(ending):
        ending = branching.then(Construct(*at), ending, {"next": lambda _: Exit("return")})
    return resolve(ending).value


def require(at: At, condition: Condition, make_error: Callable[[], Exception]) -> None:
    """Raise where the condition does not hold, as if from the user's line."""

    def fail() -> Exit:
        error = make_error()
        # On a path of its own, the error is recorded before it has passed through the user's frame.
        raise error if isinstance(condition, bool) else error.with_traceback(failures.traceback_at(here))

    here = origins.user_site()
    resolve(branch(at, condition, nothing, fail))


def assert_(at: At, condition: Condition, message: Thunk | None = None) -> None:
    require(at, condition, lambda: AssertionError(message()) if message else AssertionError())
