"""Loops mean what they mean in eager Python, and are not unrolled when their exit is traced."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, assert_settles, count_primitives

from jaxstable import ControlFlowError, cond_dispatch

XS, NS = np.array([-2.0, 0.5, 1.0, 3.0, 20.0], np.float32), np.array([3, 0, 1, 5, 2], np.int32)
ROLLED, OTHERS = [], []


def rolled(function):
    ROLLED.append(function)
    return function


def other(function):
    OTHERS.append(function)
    return function


class State(NamedTuple):
    value: object
    params: dict
    steps: int = 0


class Found(Exception):
    pass


@rolled
def halving_steps(x, n):
    k = 0
    while x * 2**-k > 0.3:
        k += 1
    return k + (k + 1) ** -1 + pow(2, k) + (bool(x > 0) + True)


@rolled
def two_axis_table(x, n):
    table, k = np.arange(1.0, 21.0).reshape(10, 2), 0
    while x < 9:
        x, k = x + table[k, -1], k + 1
    return x


def attempt(x):
    return x * 2 if x > 8 else None


def verdict(x):
    return "stop" if x > 8 else "go"


def bump(x):
    if x > 8:
        raise Found
    return x + 1


class Episode:
    def __init__(self, x):
        self.x = x

    @property
    def is_done(self):
        return bool(self.x > 8)


@other
def until_not_none(x, n):
    while (found := attempt(x)) is None:
        x = x + 1
    return found


@other
def until_a_word(x, n):
    while True:
        x = x + 1
        if verdict(x) == "stop":
            return x


@other
def until_a_helper_raises(x, n):
    try:
        while True:
            x = bump(x)
    except Found:
        return x


@other
def until_a_property(x, n):
    episode = Episode(x)
    while not episode.is_done:
        episode.x = episode.x + 1
    return episode.x


@other
def replayed_with_a_growing_list(x, n):
    seen = []
    while len(seen) < 14 and verdict(x) == "go":
        seen.append(x)
        x = x + 1
    return sum(seen, x)


@rolled
def guarded(x, n):
    if x > 0:
        while x < 10:  # endless for the lanes that did not come here
            x = x * 2
    return x


@rolled
def guarded_by_a_return(x, n):
    if x <= 0:
        return x
    while x < 10:
        x = x * 2
    return x


@rolled
def break_continue_else(x, n):
    for i in range(n):
        if i == 1:
            continue
        if x > 4:
            break
        x = x + i
    else:
        x = -x
    return x


@rolled
def returns_what_it_carries(x, n):
    items = [x, x]
    for i in range(1000):
        if items[0] > 8:
            return x, i
        items[0] = abs(items[0]) * 2
        x = x + 1
    return items[0], -1


@rolled
def nested(x, n):
    total = 0
    for i in range(n):
        for j in range(i, n):
            if j > x:
                break
            total += i * j
    return total


@rolled
def state_in_a_dict(x, n):
    state = {"x": abs(x), "steps": 0}
    while state["x"] < 30:
        state["x"] *= 2
        state["steps"] += 1
    return state


@rolled
def state_in_a_named_tuple(x, n):
    state = State(x, {"w": jnp.ones(2)})
    while state.steps < n:
        state = state._replace(params=jax.tree.map(lambda w: w * x, state.params), steps=state.steps + 1)
    return state


@rolled
def keys(x, n):
    key = jax.random.key(1)
    while x < 4:
        key, sub = jax.random.split(key)
        x = x + jax.random.uniform(sub)
    return x, jax.random.key_data(key)


@rolled
def first_set_inside(x, n):
    previous = None
    while True:
        step = abs(x) / 2
        if previous is not None and previous - step < 0.1:
            break
        previous, x = step, step
    return step


@rolled
def walrus_test(x, n):
    while (half := x / 2) > 1:
        x = half
    return x, half


@rolled
def counted(x, n):
    for i in itertools.count(1):
        if i * i > x:
            return i


@rolled
def left_only_by_a_return(x, n):
    while True:
        x = x / 2
        if x < 1:
            return x


@rolled
def left_only_by_an_exception(x, n):
    try:
        while True:
            x = x - 1
            if x < 1:
                raise Found
    except Found:
        return x


@rolled
def over_an_array(x, n):
    for i, (a, b) in enumerate(zip(jnp.arange(50.0), np.arange(50.0) * 2)):
        if a + b > x:
            break
    return i


@rolled
def index_as_a_float(x, n):
    for i in range(1, n + 1):
        x = x + 1 / float(i) + int(i) + 0.5**i
    return x


@rolled
def left_by_an_exception(x, n):
    try:
        for i in range(n):
            x = x + 1
            if x > 3:
                raise Found(x * i)
    except Found as found:
        return found.args[0]
    return x


@rolled
def handler_inside(x, n):
    for i in range(n):
        try:
            if x > i:
                raise ValueError("skip")
            x = x + 2
        except ValueError:
            continue
        finally:
            x = x - 0.5
    return x


@other
def over_functions(x, n):
    for layer in (jnp.abs, jnp.sqrt, jnp.exp):
        if x > 2:
            break
        x = layer(x)
    return x


@other
def list_written_ahead(x, n):
    items, total = [1.0, 2.0, 3.0], 0.0
    for item in items:
        if item > x + 4:
            break
        total += item
        items[2] = x
        items[1] = x * 2
    return total


@other
def zip_with_a_list(x, n):
    for i, scale in zip(itertools.count(), [2.0, 3.0, 4.0]):
        if x > 5:
            break
        x = x * scale + i
    return x


@other
def collects_until_a_break(x, n):
    history = []
    for _ in range(5):
        if x > 4:
            break
        x = x + 2
        history.append(x)
    return len(history), sum(history) + 0.0


@other
def over_a_generator(x, n):
    made = []

    def numbers():
        for k in range(4):
            made.append(k)
            yield k

    for k in numbers():
        if k > x:
            break
    return len(made)


@pytest.mark.parametrize("function", ROLLED + OTHERS, ids=lambda function: function.__name__)
def test_agrees_with_eager_python(function):
    inputs = [jax.device_put(pair) for pair in zip(XS, NS)]
    fast, expected = cond_dispatch(function), [function(*args) for args in inputs]
    assert_close([fast(*args) for args in inputs], expected)
    assert_close(jax.vmap(fast)(XS, NS), jax.tree.map(lambda *lanes: np.array(lanes), *expected))
    if function in ROLLED:
        jaxpr = jax.make_jaxpr(fast)(*inputs[0]).jaxpr
        assert count_primitives(jaxpr, "while") and count_primitives(jaxpr, "cond") < 16


def test_a_python_int_bound_compiles_once():
    def power(n):
        total = jnp.float32(1)
        for i in range(n):
            total = total * 1.5 + i
        return total

    assert_settles(cond_dispatch(power), power, [2, 5, 0, 9])


def root(a):
    x = a
    while abs(x * x - a) > 1e-4:
        x = (x + a / x) / 2
    return x


def test_gradients_through_a_convergence_loop():
    points = jnp.array([1.0, 2.0, 9.0])
    expected = [jax.grad(root)(a) for a in points]
    assert_close([jax.grad(cond_dispatch(root))(a) for a in points], expected)
    assert_close(jax.jit(jax.jacfwd(cond_dispatch(root)))(points[1]), expected[1])
    bounded = jax.grad(cond_dispatch(root, max_iterations=10))
    assert_close([jax.jit(bounded)(a) for a in points], expected)
    assert_close(list(jax.vmap(bounded)(points)), expected)
    assert_close(jax.jit(jax.grad(bounded))(points[1]), jax.grad(jax.grad(root))(points[1]), 1e-4)


def test_a_gradient_inside_goes_through_a_bounded_loop():
    def slope(a):
        return jax.grad(root)(a)

    assert_close(cond_dispatch(slope, max_iterations=10)(jnp.float32(2)), slope(jnp.float32(2)))


def test_a_range_bounds_its_own_gradient():
    def function(x):
        for _ in range(30):
            if x > 10:
                break
            x = x * x + 1
        return x

    x = jnp.float32(0.5)
    assert_close(jax.jit(jax.grad(cond_dispatch(function)))(x), jax.grad(function)(x))


def test_max_iterations_is_exact_and_never_truncates():
    @cond_dispatch(max_iterations=3)
    def count(n):
        i = 0
        while i < n:
            i += 1
        return i

    assert count(jnp.int32(3)) == 3
    with pytest.raises(ControlFlowError, match="max_iterations=3"):
        count(jnp.int32(4))
    with pytest.raises(Exception, match="max_iterations=2"):
        jax.jit(jax.grad(cond_dispatch(root, max_iterations=2)))(jnp.float32(900)).block_until_ready()


def test_negative_power_of_an_int_is_never_zero():
    @cond_dispatch
    def scale(x):
        exponent = 2 if x > 0 else -1
        return 10**exponent

    assert scale(jnp.float32(1)) == 100
    assert scale(jnp.float32(-1)) == 0.1
    with pytest.raises(ControlFlowError, match="Make the base a float"):
        cond_dispatch(scale.__wrapped__, mode="device")(jnp.float32(-1))


def test_negative_power_of_an_item_or_attribute():
    def scale(x):
        k, table, episode, keys = 1 if x > 0 else 3, {"s": 10}, Episode(2), ["s"]
        table[keys.pop()] **= -k
        episode.x **= -k
        return x * table["s"] + episode.x

    for x in (jnp.float32(1), jnp.float32(-1)):
        assert_close(cond_dispatch(scale)(x), scale(x))
