"""A Python number that keeps changing is computed with on the host, and needs no retrace."""

import dataclasses
import functools
import itertools
import math
import numbers
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checks import assert_close, assert_settles

import jaxstable as js

pytestmark = pytest.mark.filterwarnings("ignore::jaxstable.RecompileWarning")
X = jnp.arange(1.0, 4.0)


def at(step, function):
    """A new closure, in which `function` gets the number from an object."""
    state = types.SimpleNamespace(step=step)

    def body(x):
        return function(x, state.step)

    return body


@pytest.fixture(autouse=True)
def forget_what_other_tests_needed():
    js.stable_jit(at(0, None)).clear_cache()


ARITHMETIC = {
    "decay": lambda x, n: x * (1 - n / 100),
    "power": lambda x, n: x / (1 - 0.999 ** (n + 1)),
    "beyond 32 bits": lambda x, n: x * (((1 + n * 1e-10) - 1) * 1e10 + (n * 10**12 + 1) % 7),
    "into jax.numpy": lambda x, n: x * jnp.exp(-n / 10) + jnp.where(x > 1, n, -n),
    "number first": lambda x, n: (n / 3) * x + n % 3 - abs(-n) + round(n / 7),
    "warm-up": lambda x, n: x * min(1.0, n / 1000),
    "comparison": lambda x, n: x * n if 0 <= n < 1000 else -x,
    "half precision": lambda x, n: (x.astype(jnp.bfloat16) * (n / 8)).astype(float),
    "in a scan": lambda x, n: jax.lax.scan(lambda c, y: (c * (n / 10) + y, None), 0.0, x)[0],
    "under grad": lambda x, n: jax.grad(lambda y: (y**2 * (n / 10)).sum())(x),
    "learning rate": lambda x, n: optax.sgd(0.1 * 0.9**n).update(x, optax.sgd(1).init(x))[0],
    "returned": lambda x, n: (x, n / 2),
}


@pytest.mark.parametrize("kind", [int, float, np.float64])
@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_needs_no_retrace(name, kind):
    function = ARITHMETIC[name]
    fast, reference = (lambda n: js.stable_jit(at(n, function))(X)), (lambda n: jax.jit(at(n, function))(X))
    assert_settles(fast, reference, map(kind, range(1, 8)), warm_up=2, untraced="body")


def test_arithmetic_beside_a_traced_branch():
    def clipped(x, n):
        if x.sum() > n / 2:
            return x * (1 - n / 100)
        return x + n

    steps = [0, 1, 20, 3, 30]
    fast = lambda n: js.cond_dispatch(at(n, clipped))(X)
    assert_settles(fast, lambda n: clipped(X, n), steps, warm_up=2, untraced="clipped")


def test_a_comparison_gives_one_entry_for_each_answer():
    function = lambda x, n: x * n if n % 3 else -x
    fast = lambda n: js.stable_jit(at(n, function))(X)
    assert_settles(fast, lambda n: function(X, n), range(12), warm_up=4, untraced="body")


def swallowing(x, n):
    try:
        return x * math.sqrt(n + 1)
    except Exception:
        return x


NEEDS_THE_NUMBER = {
    "math": lambda x, n: x * math.log(n + 2),
    "numpy": lambda x, n: x * np.float32(np.cos(n / 2)) + np.ones(3) * (n + 1),
    "shape": lambda x, n: jnp.ones(n + 1).sum() * x,
    "index": lambda x, n: x * [3, 1, 4, 1, 5, 9, 2][n + 1],
    "key": lambda x, n: x * {2: 5}.get(n + 1, 1),
    "text": lambda x, n: x * len(f"{10**n}") + len(str(n / 4)),
    "isinstance": lambda x, n: x * isinstance(n / 2, float) + isinstance(n + 1, numbers.Integral),
    "no array": lambda x, n: x * isinstance(n / 2, jax.Array) + eqx.is_array(n / 2) + hasattr(n / 2, "shape"),
    "type": lambda x, n: x * (type(n / 2) is float),
    "type as a function": lambda x, n: x * (list(map(type, [n + 1])) == [int]),
    "method": lambda x, n: x * (n + 1).bit_length(),
    "try": swallowing,
    "exponent": lambda x, n: jax.grad(lambda y: (y ** (n + 2)).sum())(-x),
    "loop bound": lambda x, n: jax.grad(lambda y: jax.lax.fori_loop(0, n + 1, lambda _, c: c * 2, y).sum())(x),
    "rounded by JAX": lambda x, n: x * (jnp.asarray(1 + n * 1e-9) - 1) * 1e9,
    "converted by JAX": lambda x, n: x * jnp.asarray(1 - (n + 1) * 1e-9, int),
    "too large": lambda x, n: x * jax.random.uniform(jax.random.key(n * 2**30)),
    "cached": lambda x, n: x * functools.cache(lambda k: k)(n + 1),
    "inner wrapper": lambda x, n: js.stable_jit(lambda y: y * ((1 + n * 1e-9) - 1) * 1e9)(x),
    "callback": lambda x, n: jax.pure_callback(lambda y: np.asarray(y) * (n + 1), x, x),
    "long loop": lambda x, n: x * sum(1 for k in range(500) if k < n),
}


@pytest.mark.parametrize("name", NEEDS_THE_NUMBER)
def test_any_other_use_gets_the_real_number(name):
    function = NEEDS_THE_NUMBER[name]
    for n in range(5):
        assert_close(js.stable_jit(at(n, function))(X), jax.jit(at(n, function))(X))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Window:
    values: jax.Array
    position: int = dataclasses.field(metadata={"static": True})


def test_a_number_in_a_static_field_does_not_spoil_the_cache_of_an_inner_jit():
    attend = jax.jit(lambda window: window.values * window.position)
    for n in range(5):
        assert_close(js.stable_jit(at(n, lambda x, n: attend(Window(x, n + 1))))(X), X * (n + 1))


def test_an_error_in_the_arithmetic_is_raised_even_if_nothing_uses_it():
    function = lambda x, n: (1 / n, x)[1]
    for n in (3, 2, 1):
        js.stable_jit(at(n, function))(X)
    with pytest.raises(ZeroDivisionError):
        js.stable_jit(at(0, function))(X)


def test_a_result_of_another_type_is_noticed():
    function = lambda x, n: jnp.arange(3) * 2**n
    for n in (3, 2, 1, -1):
        assert_close(js.stable_jit(at(n, function))(X), function(X, n))


def test_explain_names_the_values_and_the_comparison():
    function = lambda x, n: x * n if n < 5 else x
    texts = []
    for n in (0, 1, 7):
        fast = js.stable_jit(at(n, function))
        fast(X)
        texts.append(fast.explain())
    assert "state.step: 0 -> 1." in texts[1] and "(state.step < 5): True -> False." in texts[2]


class Meter:
    def __init__(self):
        self.tokens, self.time = 0, 1e9

    def advance(self, x, tokens, dt):
        self.tokens += 2 * tokens
        self.time = self.time + dt
        return x * dt + tokens % 7


@pytest.mark.parametrize("wrap", [js.stable_jit, js.cond_dispatch])
def test_a_total_of_scalar_arguments_stays_a_python_number(wrap):
    ours, eager = Meter(), Meter()

    def advancing(meter, advance):
        return lambda n: advance(meter, X, 2**29 + n, 0.001 * n)

    fast, reference = advancing(ours, wrap(Meter.advance)), advancing(eager, Meter.advance)
    assert_settles(fast, reference, range(1, 8), warm_up=1, untraced="advance")
    assert repr(vars(ours)) == repr(vars(eager))


@pytest.mark.parametrize("name", NEEDS_THE_NUMBER)
def test_a_total_is_exact_whatever_else_is_done_with_the_argument(name):
    function, meter = NEEDS_THE_NUMBER[name], types.SimpleNamespace(total=10**6)

    @js.stable_jit
    def add(x, n):
        meter.total += n * 10**9
        return function(x, n)

    add.clear_cache()
    for n in range(4):
        assert_close(add(X, n), jax.jit(at(n, function))(X))
    assert meter.total == 10**6 + 6 * 10**9


def test_a_total_is_exact_in_a_wrapper_inside_another():
    ours, eager = Meter(), Meter()
    inner = js.stable_jit(ours.advance)
    outer = js.stable_jit(lambda x, n: inner(x, n, 0.5) + 1)
    for n in range(2**29, 2**29 + 4):
        assert_close(outer(X, n), eager.advance(X, n, 0.5) + 1)
    assert repr(vars(ours)) == repr(vars(eager))


def test_an_argument_that_is_added_to_a_total_may_still_be_used_as_an_array():
    meter = types.SimpleNamespace(total=0)

    @js.stable_jit
    def add(n):
        meter.total += n
        return n.astype(float)

    assert [add(n) for n in range(4)] == [0, 1, 2, 3]
    assert meter.total == 6


# How a total starts, and the next total.
TOTALS = {
    "new key": ({}, lambda total, n: {"n": total.get("n", 0) + n}),
    "tuple": ((0,), lambda total, n: (total[0] + n,)),
    "object": (types.SimpleNamespace(n=0), lambda total, n: types.SimpleNamespace(n=total.n + n)),
    "NumPy scalar": (np.int64(0), lambda total, n: total + n),
}


@pytest.mark.parametrize("name", TOTALS)
def test_a_total_is_exact_wherever_it_is_kept(name):
    expected, add = TOTALS[name]
    meter = types.SimpleNamespace(total=expected)

    @js.stable_jit
    def feed(n):
        meter.total = add(meter.total, n)

    feed.clear_cache()
    for n in range(10**9, 10**9 + 5):
        feed(n)
        expected = add(expected, n)
    assert repr(meter.total) == repr(expected)


# What is added to the total.
SUMMANDS = {
    "floor division": lambda n: n // 2,
    "remainder": lambda n: n % (2**30),
    "power": lambda n: n**2,
    "root": lambda n: n**0.5,
    "shift": lambda n: n << 1,
    "abs": abs,
    "round": lambda n: round(n / 3),
    "comparison": lambda n: n * (n > 0),
    "max": lambda n: max(n, 0),
    "choice": lambda n: n if n > 0 else 1,
}


@pytest.mark.parametrize("transform", [js.stable_jit, js.cond_dispatch])
@pytest.mark.parametrize("name", SUMMANDS)
def test_a_total_is_exact_whatever_python_computes_it_with(name, transform):
    summand, numbers = SUMMANDS[name], range(10**9, 10**9 + 5)
    meter = types.SimpleNamespace(total=0, totals=(0,))

    def add(n):
        meter.total += summand(n)

    def add_in_a_tuple(n):
        meter.totals = (meter.totals[0] + summand(n),)

    for function in map(transform, (add, add_in_a_tuple)):
        function.clear_cache()
        for n in numbers:
            function(n)
    expected = list(itertools.accumulate(map(summand, numbers)))[-1]
    assert repr((meter.total, meter.totals)) == repr((expected, (expected,)))


@pytest.mark.parametrize("is_added_first", [False, True])
def test_a_total_is_exact_beside_arms_that_cannot_be_merged(is_added_first):
    def record(meter, x, n):
        if is_added_first:
            meter.total += n
        if x > 0:
            meter.log.append(x)
        if not is_added_first:
            meter.total += n

    ours, eager = (types.SimpleNamespace(total=0, log=[]) for _ in range(2))
    fast = js.cond_dispatch(record)
    fast.clear_cache()
    for n in range(10**9, 10**9 + 6):
        x = jnp.float32((-1) ** n)
        fast(ours, x, n)
        record(eager, x, n)
    assert repr(ours) == repr(eager)


def test_a_counter_and_a_total_are_exact_beside_results_that_cannot_be_merged():
    def judge(meter, x, n):
        meter.calls += 1
        meter.total += n * meter.calls
        if x > 0:
            return x
        return "skipped"

    ours, eager = (types.SimpleNamespace(calls=0, total=0) for _ in range(2))
    for n in range(10**8, 10**8 + 8):
        x = jnp.float32((-1) ** n)
        assert_close(js.cond_dispatch(judge)(ours, x, n), judge(eager, x, n))
    assert repr(ours) == repr(eager)


def test_a_clock_that_decides_a_branch_keeps_its_precision():
    def run(wrap):
        env = types.SimpleNamespace(time=0.0, x=X)

        @wrap
        def step(dt):
            env.time += dt
            if env.time >= 1.0:  # ten tenths fall just short of it, but not in 32 bits
                env.time, env.x = 0.0, env.x * 0

        return [(step(0.1), env.time, env.x.tolist()) for _ in range(12)]

    assert run(js.cond_dispatch) == run(lambda function: function)


@pytest.mark.parametrize("placeholder", [None, 0.0])
def test_storing_the_rate_of_a_schedule_leaves_the_step_traced(placeholder):
    schedule, log = optax.warmup_cosine_decay_schedule(0.0, 1.0, 3, 10), types.SimpleNamespace(rate=placeholder)

    def scale(x, step):
        log.rate = schedule(step)
        return x * log.rate

    js.stable_jit(scale).clear_cache()
    fast = lambda step: js.stable_jit(scale)(X, step)
    assert_settles(fast, lambda step: X * schedule(step), range(8), warm_up=2, untraced="scale")


def test_verification_accepts_an_entry_from_before_another_float_was_needed(monkeypatch):
    monkeypatch.setenv("JAXSTABLE_VERIFY", "1")
    state = types.SimpleNamespace()
    function = lambda x: (x + np.array_equal(state.compared, 1)) * state.factor
    for state.compared, state.factor in [(2.0, 0.0), (2.0, 1.0), (0.5, 0.0), (2.0, 1.0)]:
        assert_close(js.stable_jit(function)(X), function(X))
