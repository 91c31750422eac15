"""A long loop is one small program, and tracing grows in step with the source."""

import collections
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import count_primitives, python_calls
from flow_checks import Cases, assert_one_program, assert_same, equation_count
from random_programs import load

from jaxstable import cond_dispatch

X = jnp.array([0.3, -0.2, 0.1])
rolled, unrolled = Cases(), Cases()


@rolled
def over_a_range(x, steps):
    for n in range(steps):
        x = jnp.tanh(x + 0.01 * math.sin(n)) if n % 3 else x * 0.9 ** (n % 5)
    return x, n


@rolled
def over_arrays(x, steps):
    for n, (row, weight) in enumerate(zip(jnp.linspace(0, 1, steps)[:, None] * x, np.linspace(1, 2, steps))):
        x = jnp.sin(x + row * weight / (n + 1))
    return x


@rolled
def by_a_counter(x, steps):
    t, count = 0.0, 0
    while t < steps / 10:
        x, t, count = jnp.cos(x) * 0.5 + x * 0.1, t + 0.1, count + 1
    return x, jnp.zeros(count).size


@rolled
def collects(x, steps):
    path, sizes, times = [x], [], []
    for n in range(steps):
        path.append(jnp.sin(path[-1] + 0.1))
        sizes.append((path[-1].sum(), path[-2].max()))
        times.append(n * 0.5)
    return jnp.stack(path), jnp.array(sizes), jnp.array(times), sum(path), jnp.concatenate(path[::2]), sum(times)


@rolled
def collects_trees(x, steps):
    log = {"states": []}
    for _ in range(steps):
        x = jnp.cos(x)
        log["states"].append({"x": x, "size": x.sum()})
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *log["states"])["x"], log["states"][-3]["size"]


@rolled
def thins(x, steps):
    log, times = {"x": [], "size": []}, []
    for n in range(steps):
        x = jnp.cos(x)
        if n > 20 and n % 7 == 0:
            for name, value in {"x": x, "size": x.sum()}.items():
                log[name].append(value)
            times.append(n / 10)
    return jnp.stack(log["x"]), jnp.stack(log["size"]), jnp.asarray(np.array(times))


@rolled
def takes_batches(x, steps):
    data = jnp.arange(steps * 3.0) / steps
    for n in range(steps):
        x = jnp.sin(x + data[n * 3 : (n + 1) * 3])
    return x


@rolled
def steps_through_batches(x, steps):
    data = jnp.arange(steps * 3.0) / steps
    for start in range(0, len(data), 3):
        x = jnp.sin(x + data[start : start + 3])
    return x


@rolled
def looks_up_rates(x, steps):
    rates = [1 / (n + 1) for n in range(steps)]
    for n in range(steps):
        x = x - rates[n] * jnp.sin(x)
    return x


@rolled
def nests(x, steps):
    for _ in range(steps // 10):
        for _ in range(8):
            for n in range(5):
                x = jnp.sin(x + n)
    return x


@rolled
def stops_where_python_knows(x, steps):
    for n in range(steps):
        if n == steps // 2:
            break
        x = jnp.cos(x)
    return x


@rolled
def checks_each_step(x, steps):
    for _ in range(steps):
        x = jnp.cos(x)
        assert jnp.isfinite(x).all()
    return x


@pytest.mark.parametrize("function", rolled)
def test_it_is_rolled(function):
    def of(steps):
        return cond_dispatch(lambda x: function(x, steps), mode="device")

    short, long = (equation_count(jax.make_jaxpr(of(steps))(X)) for steps in (100, 1000))
    assert long <= short < 300
    assert_same(of(100)(X), function(X, 100))
    slope = jax.grad(lambda x, f: jax.tree.leaves(f(x))[0].sum())
    assert_same(jax.jit(lambda x: slope(x, of(100)))(X), slope(X, lambda x: function(x, 100)))


@unrolled
def names_its_layers(x):
    layers = {f"layer{n}": n / 40 for n in range(40)}
    for n in range(40):
        x = jnp.sin(x + layers[f"layer{n}"])
    return x


@unrolled
def calls_its_layers(x):
    layers = [jnp.sin, jnp.cos] * 20
    for n in range(40):
        x = layers[n](x)
    return x


@unrolled
def changes_shape(x):
    for n in range(40):
        x = jnp.append(x, n)
    return x


@unrolled
def needs_large_ints(x):
    for n in range(70):
        x = x + 1 / 2**n
    return x


@unrolled
def reads_its_list(x):
    kept = []
    for _ in range(40):
        x = jnp.cos(x) + len(kept)
        kept.append(x)
    return kept


@unrolled
def completes_its_last_item(x):
    transitions = [{"next": x}]
    for _ in range(40):
        x = jnp.cos(x)
        transitions[-1]["next"] = x
        transitions.append({"next": 0 * x})
    return transitions


@unrolled
def appends_new_lists(x):
    groups = []
    for _ in range(40):
        x = jnp.cos(x)
        groups.append([])
    groups[5].append(x)
    return [len(group) for group in groups]


@unrolled
def changes_the_last_item(x):
    states = []
    for _ in range(40):
        state = {"x": (x := jnp.cos(x))}
        states.append(state)
    states[-1]["x"] = x * 0
    return state["x"]


@unrolled
def needs_a_number_afterwards(x):
    count = 0
    for n in range(40):
        x = jnp.cos(x)
        if n % 4 == 0:
            count += 1
    return jnp.tile(x, count)


@pytest.mark.parametrize("function", unrolled)
def test_what_cannot_be_rolled_is_unrolled(function):
    assert_same(jax.jit(cond_dispatch(function))(X), function(X))


def test_a_short_loop_stays_unrolled():
    jaxpr = jax.make_jaxpr(cond_dispatch(lambda x: stops_where_python_knows(x, 20)))(X)
    assert (count_primitives(jaxpr, "cos"), count_primitives(jaxpr, "scan")) == (10, 0)


def test_the_caller_gets_a_real_list():
    def simulate(x, history):
        path = []
        for _ in range(150):
            x = jnp.cos(x)
            path.append(x)
            history.append(float(x.sum()))
        return path

    fast, got, want = cond_dispatch(simulate, mode="device"), [], []
    for _ in range(2):
        assert_same(fast(X, got), simulate(X, want))
    assert_same(got, want)
    assert {type(each) for each in got} == {float}
    assert equation_count(fast.trace(X, []).jaxpr) < 60


def test_a_trainer_keeps_its_history_and_its_step_count():
    class Trainer:
        def __init__(self):
            self.w, self.step, self.losses = X, 0, []

        def update(self):
            self.w, self.step = self.w - jnp.sin(self.w) / (self.step + 9), self.step + 1
            return (self.w**2).sum()

        def fit(self):
            for _ in range(100):
                self.losses.append(self.update())

    fast, eager = Trainer(), Trainer()
    for _ in range(3):
        with python_calls("update") as calls:
            cond_dispatch(fast.fit)()
        eager.fit()
        assert_same(vars(fast), vars(eager))
        assert type(fast.step) is int
    assert not calls


@pytest.mark.parametrize("size", [14, 200])
@pytest.mark.parametrize("start", [0.0, jnp.float32(0)])
def test_a_window_of_any_size(size, start):
    def slides(x, n):
        recent, queue = [start] * size, collections.deque([start] * size, maxlen=size)
        while x < 20:
            recent, x = [*recent[1:], x], x + 1
            queue.appendleft(x)
        return recent[0] + recent[-1] + queue[-1] + x

    assert_one_program(slides)


def nest(depth):
    heads = [f"{'    ' * (level + 1)}for _ in range(9):" for level in range(depth)]
    exits = [f"{'    ' * (level + 2)}if x > {level}: break" for level in reversed(range(depth))]
    body = f"{'    ' * (depth + 1)}x = work(x)"
    return load(
        "\n".join(["def work(x): return jnp.cos(x) + x", "def program(x):", *heads, body, *exits, "    return x"])
    )


@pytest.mark.parametrize("depth", [3, 6])
def test_each_level_of_a_nest_adds_little(depth):
    function = nest(depth)
    with python_calls("work") as calls:
        jaxpr = jax.make_jaxpr(cond_dispatch(function))(X[0])
    assert len(calls) <= 2 * depth + 1
    assert count_primitives(jaxpr, "cos") <= depth + 1
    assert_same(cond_dispatch(function)(X[0]), function(X[0]))


def test_hundreds_of_early_returns():
    lines = [f"    x = x - 1\n    if x < 0: return {n}" for n in range(150)]
    function = load("\n".join(["def program(x):", *lines, "    return -1"]))
    assert jax.eval_shape(cond_dispatch(function), X[0]).dtype == jnp.int32


def test_a_first_iteration_that_python_starts_is_not_compiled_twice():
    def solve(x):
        change = math.inf
        while change > 1e-5:
            change, x = abs(jnp.tan(0.1) * x - x).sum(), x / 2
        return x

    assert count_primitives(jax.make_jaxpr(cond_dispatch(solve))(X), "tan") == 1
    assert_same(cond_dispatch(solve)(X), solve(X))


@pytest.mark.parametrize("order", ["grad of vmap", "grad of vmap of vmap", "vmap of grad"])
def test_gradient_of_a_batch_of_bounded_loops(order):
    def shrink(w, x):
        for _ in range(5):
            if x <= 0:
                break
            x = jnp.sqrt(x) * w - 1 if x < 9 else jnp.log(x - 9) * w
        return x * w

    w, xs, batched = jnp.float32(1), jnp.array([0.0, 1.0, -1.0, 30.0]), jax.vmap(cond_dispatch(shrink), (None, 0))
    slopes = {
        "grad of vmap": lambda: jax.grad(lambda w: batched(w, xs).sum())(w),
        "grad of vmap of vmap": lambda: jax.grad(lambda w: jax.vmap(batched, (None, 0))(w, xs.reshape(2, 2)).sum())(w),
        "vmap of grad": lambda: jax.vmap(jax.grad(cond_dispatch(shrink)), (None, 0))(w, xs).sum(),
    }
    assert_same(slopes[order](), jax.grad(lambda w: sum(shrink(w, x) for x in xs))(w))
