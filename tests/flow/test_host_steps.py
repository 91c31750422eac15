"""A direct call does what eager Python does, and the array work of `work` stays compiled all the same."""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import gc
import logging
import math
import random
import threading
import time
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, python_calls, random_vectors, xla_compiles
from host_checks import assert_like_eager, observed

from jaxstable import ControlFlowError, cond_dispatch
from jaxstable.capture import walk

CASES = []
X = jnp.array([1.0, -2.0, 3.0])


def case(function):
    CASES.append(function)
    return function


def work(x):
    return jnp.tanh(x) * 2 - 0.25


# Values


@case
def conversions(x, log):
    y = work(x)
    return float(y.sum()), int(y.argmax()), bool(y[0] > 0), y[1].item(), (y > 0).tolist(), complex(y[2] > 0)


@case
def math_and_numpy(x, log):
    y = work(x)
    return work(y * math.floor(y.max() * 3)), np.sort(np.asarray(y)), np.argmax(np.asarray(y))


@case
def mask_and_slice(x, log):
    y = work(x)
    return y[y > 0], y[: (y > 0).sum()]


@case
def as_a_key(x, log):
    counts = collections.Counter()
    for y in (x, -x, x * 3):
        counts[int(work(y).argmax())] += 1
    return dict(counts), ["a", "b", "c"][work(x).argmin()]


@case
def recursion(x, log):
    return x if jnp.abs(work(x) - x).max() < 0.5 else recursion(work(x), log) + 1


@case
def numpy_changed_in_place(x, log):
    scale = np.ones(3, np.float32)
    for position in range(3):
        x = work(x * scale)
        scale[position] = float(x[0])
    return x, scale


@case
def numpy_filled_between_uses(x, log):
    def sums(dtype):
        mask, found = np.zeros(3, dtype), []
        for position in range(3):
            mask[position] = 1
            found.append((x * mask).sum())
        return found

    return sums(np.float32), sums(np.float64)


@case
def python_values_made_arrays(x, log):
    for _ in range(10):
        number, table = random.random(), np.random.rand(3)
        x = work(x * number * table)
        as_arrays = jnp.asarray(number), jnp.asarray(table)
        log.append(as_arrays)
        x = work(x)


@case
def large_python_integers(x, log):
    total = 1
    for _ in range(3):
        total *= 10**6 + int(work(x).argmax())
    return total


# Output


@case
def progress_lines(x, log):
    for step in range(3):
        x = work(x)
        print(f"{step}: {x.sum():.2f}", "%.1f" % x[0], end=";")  # noqa: UP031
    print("done")


@case
def text_from_a_helper(x, log):
    def describe(x):
        return "%s" % (jnp.round(jnp.sin(x)),)  # noqa: UP031

    return describe(x)


@case
def finalizer(x, log):
    return work(Noisy(x).x)


class Noisy:
    def __init__(self, x):
        self.x = x

    def __del__(self):
        print("gone")


@case
def warning_in_else(x, log):
    for _ in range(2):
        x = work(x)
        if x.min() > -1.5:
            break
    else:
        warnings.warn("no convergence", stacklevel=1)
    return x


@case
def output_before_the_first_host_step(x, log):
    print("start")
    log.append("start")
    return float(work(x).sum())


@case
def output_in_a_property(x, log):
    return Verbose(x).size + 1


class Verbose:
    def __init__(self, x):
        self.x = work(x)

    @property
    def size(self):
        print("negative" if self.x.sum() < 0 else "positive")
        return self.x.sum()


# Draws


@case
def coins(x, log):
    x = work(x) if random.random() < 0.5 else -x
    return work(x + np.random.rand()), random.choice("abc")


@case
def negative_constants(x, log):
    heads = random.random() < 0.5
    return 1.5 if heads else -1.5, heads and -2.5, -0.5 or heads, not -3


@case
def coin_in_a_generator(x, log):
    return sum(work(x) for _ in range(4) if random.random() < 0.5)


@case
def coin_behind_a_bare_except(x, log):
    def draws():
        try:
            yield work(x) * random.random()
        except BaseException:
            yield x

    return list(draws())


# Containers


@case
def history(x, log):
    sizes = []
    while (size := float(jnp.abs(work(x) - x).max())) > 0.1:
        sizes.append(size)
        x = work(x)
    log.append(len(sizes))
    return sizes


@case
def history_in_one_piece(x, log):
    for _ in range(3):
        x = work(x)
        log.append(float(x.sum()))
        log.append(int(x.argmax()))
        x = x * 2
        print(log[-1])


@case
def aliases(x, log):
    same, table = log, {"z": work(x)}
    table["a"] = table["z"][0].tolist()
    same.append(table)
    table["m"] = work(table["z"])
    return same is log, log[-1] is table


@case
def comprehensions(x, log):
    sizes = [float(work(x * n).sum()) for n in range(3)]
    return sizes, {n: work(x)[n] for n in (2, 0) if x[n] > 0}, sorted({int(work(x * n).argmax()) for n in (1, -1)})


# Exits


@case
def exit_between_array_work(x, log):
    for step in range(6):
        new = work(x)
        log.append(float(new[0]))
        if jnp.abs(new - x).max() < 0.2:
            print("converged at", step)
            break
        x = (new + x) / 2 + 0.01
    return x, new


@case
def exit_that_guards_an_endless_loop(x, log):
    for _ in range(3):
        print(int(x.argmax()))
        size = jnp.maximum(work(x).max(), 0)
        if not size > 0:
            continue
        while size < 10:
            size = size * 2
        x = x - size
    return x


@case
def exit_before_a_new_shape(x, log):
    while True:
        print(len(x))
        if work(x).sum() > 3 or len(x) > 5:
            return x
        x = jnp.append(x, 5.0)


@case
def exit_before_a_count(x, log):
    count = 0
    while True:
        log.append(count)
        if jnp.abs(work(x) - x).max() < 0.1:
            return x, count
        x = work(x)
        count += 1


# Scopes


def stream(x, log):
    try:
        while True:
            x = work(x)
            yield float(x[0])
    finally:
        log.append("closed")


@case
def abandoned_generator(x, log):
    for position, value in enumerate(stream(x, log)):
        log.append(value)
        if position == 2:
            break
    log.append("after")


@case
def generator_dropped_within_a_statement(x, log):
    log.append(next(stream(x, log)))


@case
def variable_that_is_not_yet_bound(x, log):
    for step in range(3):
        x = work(x)
        if step:
            x = x - previous  # noqa: F821
        previous = x
        print(f"{x[0]:.2f}")
    for _ in range(2):
        last = work(previous)
    return last


@case
def variable_that_stays_unbound(x, log):
    print(int(work(x).argmax()))
    if x[0] > 0:
        y = jnp.sin(x) * 2
    return y + jnp.cos(x)


@case
def interrupt(x, log):
    try:
        for step in range(3):
            x = work(x)
            log.append(float(x[0]))
            if step == 1:
                raise KeyboardInterrupt
    except KeyboardInterrupt:
        return x


@case
def method_named_eval(x, log):
    types.SimpleNamespace(eval=print).eval(int(x.argmax()))
    return work(x)


@case
def closures(x, log):
    total = 0.0

    def add(y):
        nonlocal total
        total += float(work(y).sum())

    scaled = lambda: work(x) * total
    add(x)
    x = x + 1
    add(x)
    return scaled()


@contextlib.contextmanager
def section(name):
    print("enter", name)
    try:
        yield name
    finally:
        print("leave", name)


@case
def context_managers(x, log):
    with section("a") as name:
        x = work(x)
        if x.sum() > 0:
            return name
        with section(f"{x[0]:.1f}"):
            x = work(x)
    return x


@case
def handlers(x, log):
    try:
        x = work(x)
        if x[0] > 0:
            raise KeyError(round(float(x[0]), 2))
        x = work(x)
    except KeyError as error:
        log.append(error.args)
    finally:
        log.append(x)


@case
def exception_after_writes(x, log):
    log.append(work(x))
    print(int(x.argmax()))
    y = jnp.tanh(x) * 2
    log.append(y)
    assert y.sum() > 0, f"sum {y.sum():.2f}"
    log.append(-y)


@case
def shape_error_after_output(x, log):
    print(int(work(x).argmax()))
    return x + jnp.ones(2)


class Base:
    def step(self, x):
        self.last = float(work(x).sum())
        return work(x)


@dataclasses.dataclass
class Derived(Base):
    calls: int = 0

    def step(self, x, *, gain=2):
        self.calls += 1
        return super().step(x) * gain

    def __call__(self, x):
        return functools.partial(self.step, gain=3)(self.step(x))


@case
def methods(x, log):
    model = Derived()
    return model(x), model


@case
def order_of_evaluation(x, log):
    def noted(name, value):
        log.append(name)
        return value

    table = {noted("key", 1): noted("value", float(work(x)[0]))}
    table[noted("place", 1)] += noted("added", 2) * noted("factor", int(x.argmax()))
    return table, noted("left", x[0] > 0) and noted("right", x[1] > 0), f"{noted('a', 1)}{noted('b', 2)}"


@pytest.mark.parametrize("mode", ["auto", "host"])
@pytest.mark.parametrize("function", CASES)
def test_same_result_and_effects_as_eager_python(function, mode):
    assert_like_eager(function, lambda: ([],), cond_dispatch(mode=mode))


def test_log_records_follow_the_path_and_name_the_users_line(caplog):
    def function(x):
        if work(x).sum() > 0:
            logging.getLogger("solver").warning("size %.2f", x.sum())

    def records(function):
        caplog.clear()
        for x in random_vectors(6):
            function(x)
        return [(record.getMessage(), record.lineno, record.funcName) for record in caplog.records]

    assert records(cond_dispatch(function)) == records(function) != []


def test_clock_and_files_are_read_on_every_call(tmp_path):
    path = tmp_path / "gain"
    fast = cond_dispatch(lambda x: (work(x) * float(path.read_text()), time.perf_counter()))
    times = []
    for gain in (1, 2, 3):
        path.write_text(str(gain))
        y, now = fast(X)
        assert_close(y, work(X) * gain)
        times.append(now)
    assert times[0] < times[1] < times[2]


@pytest.mark.parametrize("make", [lambda: random.Random(0), lambda: np.random.default_rng(0)])
def test_a_generator_of_the_callers_advances_once_for_each_draw(make):
    def function(x, generator):
        return work(x) + generator.random()

    ours, eager = make(), make()
    for _ in range(4):
        assert_close(cond_dispatch(function)(X, ours), function(X, eager))
    assert ours.random() == eager.random()


def test_a_trial_neither_spawns_a_stream_nor_takes_a_lock():
    def function(x, seeds, lock):
        generator = np.random.default_rng(seeds.spawn(1)[0])
        assert lock.acquire(blocking=False)
        size = float(work(x).sum())
        lock.release()
        return size + generator.random()

    results = [each(X, np.random.SeedSequence(0), threading.Lock()) for each in (cond_dispatch(function), function)]
    assert_close(*results)


def test_an_array_is_loaded_on_every_call(tmp_path):
    path = str(tmp_path / "gain.npy")
    fast = cond_dispatch(lambda x: x * jnp.load(path))
    for gain in (1, 2):
        np.save(path, np.float32(gain))
        assert_close(fast(X), X * gain)


def test_a_list_that_shrinks_stops_being_traced():
    assert_like_eager(lambda x, stack: work(x) * stack.pop(), lambda: ([1.0, 2.0, 3.0, 4.0],))


def test_an_async_function_is_started_once():
    async def function(x):
        return float(x.sum())

    assert observed(lambda: asyncio.run(cond_dispatch(function)(X)))[:4] == observed(lambda: 2.0)[:4]


def test_an_iterator_gives_each_item_once():
    batches = iter(random_vectors(5))
    fast = cond_dispatch(lambda: work(next(batches)))
    assert_close([fast() for _ in range(4)], [work(x) for x in random_vectors(5)[:4]])
    assert len(list(batches)) == 1


def test_a_decorated_generator_is_lazy():
    ours, eager = [], []
    generators = cond_dispatch(stream)(X, ours), stream(X, eager)
    for _ in range(3):
        assert_close(*map(next, generators))
    with python_calls("work") as calls:
        next(generators[0])
    assert ours == calls == []
    generators[0].close()
    assert ours == ["closed"]


def test_state_that_changes_between_calls_is_seen_by_the_pieces():
    config = types.SimpleNamespace(gain=2.0, activation=jnp.sin, depth=1)

    def function(x):
        for _ in range(config.depth):
            x = config.activation(x * config.gain) + 1
        return float(x.sum())

    for name, value in [("gain", 2.0), ("gain", 3.0), ("activation", jnp.cos), ("depth", 3), ("gain", X)]:
        setattr(config, name, value)
        assert_close(cond_dispatch(function)(X), function(X))


def test_a_trainer_keeps_its_state():
    class Trainer:
        def __init__(self):
            self.weights, self.step, self.losses = X, 0, []

        def update(self, x):
            loss, gradient = jax.value_and_grad(lambda w: (work(w * x) ** 2).sum())(self.weights)
            self.step += 1
            self.weights -= gradient / math.sqrt(self.step)
            self.losses.append(float(loss))

    assert_like_eager(lambda x, trainer: trainer.update(x), lambda: (Trainer(),))


# Lists and dicts, in a function that compiles whole


def test_a_list_argument_is_the_callers_own():
    def function(x, items):
        items.append(work(x))
        items[0] = items[0] + 1
        return items

    items = [X]
    assert cond_dispatch(function)(X, items) is items
    assert_close(items, [X + 1, work(X)])


def adds_in_place(x, table):
    table += 1
    return work(x) * table


def sorts_in_place(x, table):
    table.sort()
    return work(x) * table


@pytest.mark.parametrize(
    "function",
    [adds_in_place, sorts_in_place, lambda x, table: in_an_object(x, types.SimpleNamespace(mean=table))],
)
def test_a_numpy_argument_is_changed_in_place(function):
    assert_like_eager(function, lambda: (np.array([3.0, 1.0, 2.0]),))


def in_an_object(x, state):
    state.mean += 1
    return work(x) * state.mean


def test_eager_operations_see_later_writes_to_a_float64_array_that_a_failed_trial_used():
    state = types.SimpleNamespace(table=np.zeros(3))

    def function(x):
        size = float((x * state.table * len(state.table.tolist())).sum())
        state.table[:] += 1
        return size, x * state.table

    gc.disable()
    try:
        assert_close([cond_dispatch(function)(X)[1] for _ in range(3)], [X, 2 * X, 3 * X])
    finally:
        gc.enable()


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class State:
    x: jax.Array


def test_a_pytree_argument_is_changed_in_place():
    def function(x, state):
        state.x = work(state.x + x)

    assert_like_eager(function, lambda: (State(X),))


def test_a_dict_whose_keys_cannot_be_sorted():
    assert_like_eager(lambda x, table: work(x) + table[1] - table["b"], lambda: ({1: X, "b": -X},))


def test_dicts_keep_their_order():
    def function(table):
        total = jnp.zeros(3)
        for value in table.values():
            total = 2 * total + value
        return {"z": total, "a": -total}

    for table in ({"b": X, "a": -X}, {"a": -X, "b": X}):
        assert observed(cond_dispatch(function), table)[0] == observed(function, table)[0]


# Gradients


def shrink(x):
    sizes = []
    while (x**2).sum() > 0.1:
        x = work(x) / 4 + 0.06
        sizes.append(x.sum() * random.random())
    return sum(sizes) / math.sqrt(len(sizes))


def with_an_exit(x):
    for _ in range(4):
        new = work(x) * random.random()
        if new.max() < 0.5:
            break
        x = jnp.sqrt(new.max() - 0.5) * new
    return x.sum()


@pytest.mark.parametrize("function", [shrink, with_an_exit, lambda x: work(x)[x > 0].sum(), lambda x: float(x[0] * 2)])
def test_eager_gradient(function):
    assert_like_eager(jax.grad(function), wrap=lambda _: jax.grad(cond_dispatch(function)))


def test_under_eager_grad_a_stored_array_carries_its_gradient():
    def remember(x, state):
        state.last = work(x)

    def gradient(remember):
        def loss(x):
            remember(x, state := types.SimpleNamespace())
            return state.last.sum()

        return jax.grad(loss)(X)

    assert_close(gradient(cond_dispatch(remember)), gradient(remember))
    with pytest.raises(ControlFlowError, match="would stay behind"):
        jax.jit(lambda x: cond_dispatch(remember)(x, types.SimpleNamespace()))(X)


def test_a_new_wrapper_of_a_new_closure_compiles_nothing():
    def make(gain):
        return cond_dispatch(lambda x: float(work(x * gain).sum()))

    make(X)(X)
    doubled = X * 2
    with xla_compiles() as compiled:
        result = make(doubled)(X)
    assert compiled == []
    assert_close(result, work(X * doubled).sum())


def test_a_number_that_is_an_array_on_another_path_stays_pythons():
    def clipped(total):
        for _ in jnp.arange(2):
            if total < 0:
                return 0.1
            total = total - 1
        return total

    def function(x):
        random.random()
        return clipped(x.sum()) * 3

    assert_like_eager(function)


def test_writes_before_an_exception_stand_beside_a_callback():
    def function(x, state):
        jax.debug.callback(lambda _: None, x)
        state.total = state.total + x
        if x.sum() > 0:
            raise KeyError
        return x

    assert_like_eager(function, lambda: [types.SimpleNamespace(total=jnp.zeros(()))])


def test_a_loop_past_its_bound_is_not_run_again_for_its_writes():
    state = types.SimpleNamespace(last=None)

    def function(x):
        while x < 10:
            x = x + 1
        state.last = x

    with pytest.raises(ControlFlowError, match="max_iterations"):
        cond_dispatch(function, max_iterations=3)(jnp.zeros(()))
    assert state.last is None


def writes_only_before_raising(x, state):
    if x.sum() > 0:
        state.last = x
        state.failures += 1
        raise KeyError
    return x


def writes_and_always_raises(x, state):
    state.last = x if x.sum() > 0 else -x
    if x[0] > 0:
        raise KeyError
    raise IndexError


def calls_back_and_writes_before_raising(x, state):
    jax.debug.callback(lambda _: None, x)
    return writes_only_before_raising(x, state)


@pytest.mark.parametrize(
    "function", [writes_only_before_raising, writes_and_always_raises, calls_back_and_writes_before_raising]
)
def test_writes_on_a_path_that_raises_are_made(function):
    assert_like_eager(function, lambda: [types.SimpleNamespace(last=None, failures=0)])


def test_a_count_of_traces_beside_an_assertion_still_compiles_whole():
    traces = []

    def function(x):
        traces.append("traced")
        assert x > 0
        return x

    fast = cond_dispatch(function)
    assert [fast(jnp.float32(n)) for n in (1, 2, 3)] == [1, 2, 3]
    assert "on the host" not in fast.explain()


def test_writes_before_an_exception_are_made_under_eager_grad():
    state = types.SimpleNamespace(positives=0, stage="new")

    def function(x):
        if x > 0:
            state.positives += 1
        if x > 1:
            state.stage = "failed"
            raise KeyError
        return x

    with pytest.raises(KeyError):
        jax.grad(cond_dispatch(function))(2.0)
    assert vars(state) == {"positives": 1, "stage": "failed"}


def test_a_number_that_meets_a_numpy_scalar_is_numpys():
    def sign(total):
        return -1.0 if total < 0 else 1.0

    def function(x):
        draw = np.floor(np.random.rand() * 8)
        return sign(x.sum()) + draw

    assert_like_eager(function)


def test_the_else_of_an_endless_loop_writes_nothing():
    def function(x, state):
        while True:
            x = x * 2
            if abs(x).sum() > 9:
                break
        else:
            state.total = x
        return x, random.random()

    assert_like_eager(function, lambda: [types.SimpleNamespace(total=0.0)])


def test_a_callback_of_the_collector_is_not_taken_for_the_functions_own():
    def function(x):
        [[] for _ in range(5000)]  # enough to start a collection
        return Verbose(x).size

    gc.callbacks.append(lambda *_: time.perf_counter())
    try:
        assert_like_eager(function)
    finally:
        gc.callbacks.pop()
    assert gc.isenabled()


def test_the_walk_of_a_function_that_was_made_on_the_host_stays_out_of_the_cache(monkeypatch):
    def learn(w):
        actions = np.array([random.randrange(3) for _ in range(4)])
        return jax.grad(lambda w: (w[np.arange(4), actions] ** 2).mean())(w)

    def run(function):
        random.seed(0)
        return [function(jnp.ones((4, 3))) for _ in range(8)]

    def measured(*args):
        snapshot = take_snapshot(*args)
        sizes.append(len(snapshot.nodes))
        return snapshot

    sizes, take_snapshot = [], walk.snapshot_of_call
    monkeypatch.setattr(walk, "snapshot_of_call", measured)
    assert_close(run(cond_dispatch(learn)), run(learn))
    assert max(sizes) < 200
