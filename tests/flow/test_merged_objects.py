"""No code can tell a merged value from the originals."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from flow_checks import ARGUMENTS, Cases, assert_one_program, assert_right_or_refused

from jaxstable import cond_dispatch


class Arm:
    def __init__(self, value):
        self.value = value

    @property
    def is_first(self):
        return self == FIRST


@dataclasses.dataclass
class Point:
    x: object


def scaler(factor):
    return lambda x: x * factor


FIRST, SECOND = Arm(1.0), Arm(2.0)
ARMS = [Arm(float(value)) for value in (3, -1, 4, 1, -5, 9, 2, 6, 5, 3)]
DOUBLE, TRIPLE = scaler(2), scaler(3)
PAIRS = (1.0, 2.0), (3.0, 4.0)
whole = Cases()


@whole
def compares(x, n):
    chosen = FIRST if x > 0 else SECOND
    return chosen == FIRST, chosen in [SECOND], chosen in {FIRST}, {FIRST: 1, SECOND: 2}[chosen], chosen.is_first


@whole
def takes_the_best(x, n):
    return ARMS.index(max(ARMS, key=lambda arm: arm.value * x))


@whole
def compares_functions(x, n):
    function = DOUBLE if x > 0 else TRIPLE
    return function(x), function == DOUBLE


@whole
def asks_about_an_array(x, n):
    other = x + 1
    chosen = x if x > 0 else other
    return chosen is x, chosen is not other, id(chosen) == id(x)


@whole
def asks_about_a_tuple(x, n):
    return (PAIRS[0] if x > 0 else PAIRS[1]) is PAIRS[0]


@whole
def orders_attributes(x, n):
    point = Point(0)
    if x > 0:
        point.a, point.b = 1, 2
    else:
        point.b, point.a = 3, 4
    return list(vars(point).values())


@whole
def replaces_an_object_in_a_loop(x, n):
    arm = FIRST
    for _ in range(n):
        arm = Arm(arm.value + x)
    return arm.value + 0 * x, arm == FIRST


@whole
def compares_by_value(x, n):
    return (Point(1) if x > 0 else Point(2)) == Point(1)


@whole
def keeps_the_best_of_many(x, n):
    best = ARMS[0]
    for arm in ARMS + ARMS[::-1] + [Arm(float(value)) for value in range(20)]:
        if arm.value * x > best.value * x:
            best = arm
    return best.value


@pytest.mark.parametrize("function", whole)
def test_one_program(function):
    assert_one_program(function)


def keeps_what_it_had(x, n):
    pair = (SECOND, 1)
    for step in range(n // 3):
        if step > 0:
            pair = (Arm(2.0), 1)
    return pair[0] is SECOND


def changes_what_it_had(x, n):
    latest = log = [0]
    for step in range(n // 3):
        if step > 0:
            latest = [1]
    latest[0] = 5
    return log[0]


@pytest.mark.parametrize("function", [keeps_what_it_had, changes_what_it_had])
def test_a_variable_that_a_loop_only_assigns(function):
    assert_right_or_refused(function)


def test_the_caller_gets_its_own_object():
    fast = cond_dispatch(lambda x: FIRST if x > 0 else SECOND)
    assert [fast(x) for x, _ in ARGUMENTS] == [FIRST, SECOND, FIRST]
    assert jax.jit(lambda x: fast(x).value)(jnp.float32(-1)) == 2


def test_a_copy_that_had_to_be_made_is_still_not_compared():
    def count_others(x, n):
        best = ARMS[0]
        for arm in ARMS + ARMS[::-1]:
            if arm.value * x > best.value * x:
                best = arm
        return sum(arm != best for arm in ARMS)

    assert_right_or_refused(count_others, ARGUMENTS[:2])


def test_one_array_passed_twice():
    fast, x = cond_dispatch(lambda a, b: a if a is b else a + b), jnp.float32(2)
    assert (fast(x, x), fast(x, x + 0)) == (2, 4)
