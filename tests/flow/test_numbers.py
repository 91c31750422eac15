"""Python's and NumPy's numbers keep their meaning when they depend on traced values."""

import collections.abc
import copy
import dataclasses
import decimal
import fractions
import functools
import json
import math
import numbers
import operator
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import python_calls, xla_compiles
from flow_checks import ARGUMENTS, Cases, assert_one_program, assert_right_or_refused, assert_same

from jaxstable import ControlFlowError, cond_dispatch, stable_scan

STAMPS = 1.7e9 + np.arange(10.0)
IDS = np.array([2**40, 5, -(2**35)])
GRID = np.arange(12.0).reshape(3, 4) + 1e9
whole, exact = Cases(), Cases()


@whole
def tenths(x, n):
    t, steps = 0.0, 0
    while t < 1 and x < 9:
        t, steps = t + 0.1, steps + 1
    return steps


@whole
def large_products(x, n):
    value = 1
    for i in range(n):
        value = (value * 1_000_003 + i) % 2_147_483_629
    return value % 1000, (value << 20 >> 25) ^ 5


@whole
def bools_add(x, n):
    total = 0
    for i in range(n):
        total += (i > 0) + (i > 1) - (not i) + ~(i % 2) + (True & (i > 2))
    return total, (x > 0) + (x > 1)


@whole
def divides_as_python_does(x, n):
    k = 3 if x > 0 else -7
    return k / 10 == 0.3, k // 2, k % -2, k * 0.1 + 0.2 == 0.5, divmod(k * 1.5, 2), 2.0**k, k**2, x * 2 ** -int(n)


@whole
def rounds(x, n):
    k = 2.675 if x > 0 else -0.125
    return round(k, 2) == 2.67, round(k, 2) == -0.12, round(k), round(k * 4), math.floor(k), math.ceil(k), int(k)


@whole
def reads(x, n):
    size = float(x) * 0.1 + n.item()
    return x * size, int(x) + 1, math.hypot(x, n), math.isclose(x, 1.5), math.ceil(math.log2(int(n) + 2)), round(x)


@whole
def timestamps(x, n):
    total = 0.0
    for i in range(n):
        total += STAMPS[i + 1] - STAMPS[i]
    return x * total, IDS[n % 3] > 2**33, (GRID[n % 3] - 1e9).sum(), GRID[n % 3, 1] - GRID[0, 0], np.sqrt(total)


@whole
def number_or_array(x, n):
    total = 0
    for i in range(n):
        total += x * i
    return total / 3 + 0.0 * x, jnp.sqrt(abs(total) + 1.0), total > 1


@whole
def largest_so_far(x, n):
    best, worst = -math.inf, sys.maxsize
    for i in range(n):
        best, worst = max(best, i * 0.1), min(worst, i)
    return best, worst > 10


@whole
def keeps_its_type(x, n):
    k = 1 if x > 0 else 2
    tests = isinstance(k, int), isinstance(k, jax.Array), type(k) is int, isinstance(k, numbers.Real), np.isscalar(k)
    return tests, hasattr(k, "shape"), hasattr(k, "__len__"), isinstance(k, collections.abc.Iterable), copy.copy(k)


@functools.singledispatch
def kind(value):
    return 0


@kind.register
def _(value: int):
    return 1


@whole
def dispatches(x, n):
    total = 0
    for i in range(n):
        total += kind(i) + kind(i / 2) * 10
    return total


@whole
def becomes_an_array(x, n):
    k = 0.1 if x > 0 else 0.2
    return jnp.asarray(k).astype(int), isinstance(jnp.asarray(k), jax.Array), jnp.ones(2, jnp.float16) * k, k * 1j


@whole
def is_given_a_dtype(x, n):
    seed, rate = (2**32 - 5, 16777217.0) if x > 0 else (3, -2.5)
    return jnp.uint32(seed), jnp.asarray(seed, jnp.uint32), jnp.array(seed, dtype=float), jnp.int32(rate)


@whole
def becomes_numpys(x, n):
    clipped = np.clip(float(x), 0, 1)
    is_nan = np.isnan(np.clip(float(jnp.log(-abs(x))), 0.0, 1.0))
    return jnp.full(2, clipped), is_nan, np.float64(float(x)) + 1e8 - 1e8, np.int64(int(x)) * 2**40 // 2**39


@whole
def passes_through_jax(x, n):
    count, tiny = (100_000, 1e-60) if x > 0 else (200_000, 0.0)
    return jax.lax.stop_gradient(count) * count % 7, jnp.asarray(tiny, bool)


@whole
def is_copied(x, n):
    return copy.deepcopy({"best": float(x)})["best"] + 1e8 - 1e8


@whole
def is_a_weak_array_of_ints_on_one_path(x, n):
    filled = jnp.full(2, 2**24 + 1) if x > 0 else jnp.full(2, x)
    return (filled - 2**24).astype(float)


@pytest.mark.parametrize("function", whole)
def test_it_is_exact_in_one_program(function):
    assert_one_program(function)


@exact
def factorial(x, n):
    result = 1
    for k in range(1, 4 * n + 2):
        result *= k
    return result


@exact
def divides_by_zero(x, n):
    return x * (6 // (2 if x > 0 else 0))


@exact
def catches_a_domain_error(x, n):
    try:
        return math.log(x)
    except ValueError:
        return -1.0


@exact
def complex_root(x, n):
    return (-4.0 if x > 0 else 4.0) ** 0.5


@exact
def small_dtype(x, n):
    level = 128
    if x > 0:
        level = jnp.uint8(200)
    return level * 2 + 1


@exact
def int_or_float(x, n):
    k = 3 if x > 0 else 2.5
    return jnp.array([7, 9]) // k, jnp.full(2, k), isinstance(k, int)


@exact
def too_large_for_jax(x, n):
    return x * (2**40 if x > 0 else 2)


@exact
def in_text(x, n):
    k = 1 if x > 0 else 22
    return "%d" % k + str([k]) + f"{k:>3}" + json.dumps(k), len(f"{k}")  # noqa: UP031


@exact
def meets_other_numbers(x, n):
    k = 1 if x > 0 else 2
    return k == fractions.Fraction(1), k == decimal.Decimal(1), k * "a", k < 10**30, operator.is_(k > 1, True)


@dataclasses.dataclass
class Setting:
    value: object

    @property
    def is_whole(self):
        return type(self.value) is int

    @property
    def root(self):
        try:
            return math.sqrt(self.value)
        except BaseException:
            return 0.0

    def flags(self):
        yield self.value is True


@exact
def in_a_property(x, n):
    setting = Setting(4 if x > 0 else 9)
    return setting.is_whole, setting.root


@exact
def in_a_generator(x, n):
    return list(Setting(not x > 0).flags())


class Quiet:
    def __enter__(self):
        return self

    def __exit__(self, *_):
        return True


@exact
def under_a_quiet_manager(x, n):
    with Quiet():
        x = x * np.asarray(x).size * 3
    return x


@exact
def logarithm_with_a_base(x, n):
    return int(math.log(1000 if x > 0 else 243, 10 if x > 0 else 3))


@exact
def writes_through_a_row(x, n):
    table = np.zeros((3, 2))
    row = table[n % 3]
    row += 1
    return row.sum()


@exact
def does_not_fit_its_dtype(x, n):
    return jnp.int8(int(n) * 40)


@exact
def goes_into_numpy(x, n):
    rate = 0.1 if x > 0 else 0.3
    return np.full(2, rate), np.cumsum([rate, rate]), np.asarray(rate).dtype == np.float64


@exact
def updates_numpy_by_another_name(x, n):
    weights = [np.ones(2) * float(x)]
    for weight in weights:
        weight -= 0.5
    return weights[0][0]


@exact
def updates_a_row(x, n):
    table = np.zeros((2, 2))
    row = table[0 if x > 0 else 1]
    row += 1
    return x + table.sum()


@exact
def changes_the_table_of_its_rows(x, n):
    table, rows = np.zeros((40, 2)), []
    for step in range(40):
        rows.append(table[step])
        x = x + 1
    table[20, 0] = 7
    return x + rows[20][0]


@pytest.mark.parametrize("function", exact)
def test_it_is_never_another_value(function):
    assert_right_or_refused(function)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: lambda x, *rest: jax.jit(lambda x: f(x, *rest))(x)])
def test_arguments_keep_all_their_bits(wrap):
    def count(x, step, stamps):
        t, steps = 0.0, 0
        while t < 1 and x < 9:
            t, steps = t + step, steps + 1
        return steps, x * (stamps[1:] - stamps[:-1]).sum()

    for step in (0.1, 0.2, 0.05):
        assert_same(wrap(cond_dispatch(count))(jnp.float32(1), step, STAMPS), count(jnp.float32(1), step, STAMPS))


def test_new_values_of_an_exact_argument_need_no_trace():
    def scale(x, rate, stamps):
        return x * (1 - rate) if rate + stamps[1] - stamps[0] > 1.25 else x

    fast, x = cond_dispatch(scale), jnp.float32(2)
    fast(x, 0.1, STAMPS)
    with xla_compiles() as compiled, python_calls("scale") as calls:
        found = [fast(x, rate, STAMPS + rate) for rate in (0.2, 0.3)]
    assert (compiled, calls) == ([], [])
    assert_same(found, [x, x * 0.7])


def test_an_entry_for_a_jax_array_does_not_serve_64_bit_data():
    fast = cond_dispatch(lambda stamps: stamps[1] - stamps[0])
    for _ in range(3):
        assert fast(jnp.arange(10.0)) == 1
    assert fast(STAMPS) == 1


def test_an_argument_past_32_bits():
    fast = cond_dispatch(lambda x, seed: x * (seed % 7))
    assert [fast(jnp.float32(1), seed) for seed in (8, 9, 2**40, 10)] == [1, 2, 2**40 % 7, 3]


def test_a_swept_constant_keeps_its_bits_in_a_shared_program():
    def make(step):
        @cond_dispatch
        def count(x):
            t, steps = 0.0, 0
            while t < 1 and x < 9:
                t, steps = t + float(str(step)), steps + 1
            return steps

        return count

    assert [make(step)(jnp.float32(1)) for step in (0.5, 0.25, 0.2, 0.1)] == [2, 4, 5, 11]


def test_what_comes_back():
    @cond_dispatch
    def measure(x, n):
        return (1 if x > 0 else 2), float(x) * 0.1, int(n), n.item() > 1, 3 ** (n.item() * 9)

    count, *read = measure(*ARGUMENTS[0])
    assert (count.dtype, count.weak_type) == (jnp.int32, True)
    assert [(type(each), each) for each in read] == [(float, 1.5 * 0.1), (int, 3), (bool, True), (int, 3**27)]
    assert jax.tree.map(lambda leaf: leaf.dtype.kind, measure.eval_shape(*ARGUMENTS[0])) == tuple("ifibi")


def test_a_stored_number_stays_pythons():
    class Clock:
        def __init__(self):
            self.t, self.ticks = 0.0, 2**31 - 5

        def tick(self, x):
            if x > 0:
                self.t += 0.1
                self.ticks += 1

    fast, eager, tick = Clock(), Clock(), cond_dispatch(Clock.tick)
    for step in range(12):
        with xla_compiles() as compiled:
            tick(fast, ARGUMENTS[step % 3][0])
        eager.tick(ARGUMENTS[step % 3][0])
        assert repr(vars(fast)) == repr(vars(eager))
        assert step == 0 or not compiled


def test_a_captured_number_is_exact_inside_another_wrapper():
    def run(x, n):
        k = 100_000 if x > 0 else 3
        return stable_scan(lambda total, _: (total + k * k % 7, None), x, length=2)[0]

    assert_one_program(run)


def counts(x, n):
    steps = bad = 0
    while x < 100:
        x, steps = x + 1 / (steps + 1) + 1 / math.sqrt(2 * steps + 1) + 9, steps + 1
        bad = 0 if x > 50 else bad + 1
    for i in range(n):
        x = x * (i + 1) + 0.9**i + STAMPS[i % 10] / max(i, 1)
    return x, steps, bad, math.sqrt(float((x * x).sum()))


def test_a_check_that_cannot_fire_is_left_out():
    assert not jax.make_jaxpr(cond_dispatch(counts))(*ARGUMENTS[0]).effects
    assert jax.make_jaxpr(cond_dispatch(factorial))(*ARGUMENTS[0]).effects
    assert_one_program(counts)


def test_with_no_host_a_check_names_the_line():
    with pytest.raises(ControlFlowError, match=rf"test_numbers.py:{factorial.__code__.co_firstlineno + 4}: .*64 bits"):
        cond_dispatch(factorial, mode="device")(*ARGUMENTS[2])
    with pytest.raises(ZeroDivisionError):
        cond_dispatch(divides_by_zero, mode="device")(*ARGUMENTS[1])


def test_higher_derivatives_of_a_power_at_zero():
    def polynomial(x, n):
        total = 0.0
        for i in range(n):
            total += x**i + jnp.power(x, i)
        return total

    third = lambda f: jax.grad(jax.grad(jax.grad(f)))(jnp.float32(0), jnp.int32(5))
    assert third(cond_dispatch(polynomial, max_iterations=6)) == third(polynomial) == 12


def test_float_is_not_differentiated():
    def scaled(x):
        return x * float(x) if x > 0 else x * x.item()

    fast = cond_dispatch(scaled)
    assert fast(jnp.float32(3)) == 9
    assert jax.grad(fast)(jnp.float32(-3)) == jax.grad(scaled)(jnp.float32(-3))
    with pytest.raises(jax.errors.ConcretizationTypeError):
        jax.grad(fast)(jnp.float32(3))
    with pytest.raises(ControlFlowError, match="differentiated"):
        jax.jit(jax.grad(fast))(jnp.float32(3))


@pytest.mark.parametrize(
    "setting", [jax.enable_x64, lambda: jax.numpy_dtype_promotion("strict"), lambda: jax.numpy_rank_promotion("raise")]
)
def test_under_jaxs_settings(setting):
    with setting(True) if setting is jax.enable_x64 else setting():
        for function in (tenths, large_products, rounds):
            assert_one_program(function)


INTS = [0, 1, -1, 2, -3, 7, 63, 64, 10**6, -(10**9), 2**31, 2**53 + 1, -(2**62)]
FLOATS = [0.0, -0.0, 0.1, -0.3, 1.0, 2.5, -7.0, 1e-9, 1e17, 1e300, math.inf, -math.inf, math.nan]


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and_", "xor", "lt", "eq"]
)
@pytest.mark.parametrize("left", [INTS, FLOATS], ids=["int", "float"])
@pytest.mark.parametrize("right", [INTS, FLOATS], ids=["int", "float"])
def test_each_operator_gives_pythons_bits_or_a_flag(name, left, right):
    operate, box = getattr(operator, name), []
    fast = cond_dispatch(lambda i, j: box.append(operate(left[i], right[j])), mode="device")
    answered = 0
    for i, a in enumerate(left):
        for j, b in enumerate(right):
            try:
                fast(np.int32(i), np.int32(j))
            except (ControlFlowError, ArithmeticError, ValueError, TypeError):
                continue
            answered += 1
            got, want = box.pop(), operate(a, b)
            if name == "pow" and type(got) is type(want) is float and 0 < abs(got - want) <= math.ulp(want):
                continue  # from jax 0.12.2 on, XLA has a power of its own
            assert repr(got) == repr(want) or (got == 0 and 0 < abs(want) < sys.float_info.min), (a, b)
    assert answered > 40 or FLOATS in (left, right)
