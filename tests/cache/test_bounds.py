"""The cache keeps nothing of the user's alive, stays within its limits, and is safe under threads."""

import concurrent.futures
import functools
import gc
import logging
import tracemalloc
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, assert_settles, python_calls, xla_compiles

from jaxstable import RecompileWarning, stable_jit, stable_scan

X = np.arange(1.0, 4.0, dtype=np.float32)


class Holder:
    def __init__(self, w):
        self.w = w

    @stable_jit
    def apply(self, x):
        return x * self.w


def of_local_class(w):
    class Local:
        weights = w

        def __call__(self, x):
            return x * self.weights

    return stable_jit(Local())(X)


def in_new_globals(w):
    namespace = {"w": w}
    exec("f = lambda x: x * w", namespace)
    return stable_jit(namespace["f"])(X)


def with_rule(w):
    f = jax.custom_jvp(lambda x: x * w)
    f.defjvp(lambda xs, ts: (xs[0] * w, ts[0] * w))
    return stable_jit(f)(X)


USES = {
    "closure": lambda w: stable_jit(lambda x: x * w)(X),
    "method": lambda w: Holder(w).apply(X),
    "scan": lambda w: stable_scan(lambda c, x: (c + w * x, None), X, X),
    "inner jit": lambda w: stable_jit(jax.jit(lambda x: x * w))(X),
    "needed in Python": lambda w: stable_jit(lambda x: x * w * np.asarray(w)[0])(X),
    "rung 2": lambda w: stable_jit(lambda x: x * w * eval("1"))(X),
    "returned": lambda w: stable_jit(lambda x: (types.SimpleNamespace(w=w), "tag"))(X),
    "argument object": lambda w: stable_jit(lambda holder: holder.w * 2)(Holder(w)),
    "under grad": lambda w: jax.grad(lambda v: stable_jit(lambda x: (x * v * w).sum())(X))(w),
    "local class": of_local_class,
    "globals": in_new_globals,
    "derivative rule": with_rule,
}


@pytest.mark.parametrize("name", USES)
def test_no_captured_array_is_kept_alive(name):
    references = []
    for _ in range(2):
        w = jnp.ones(3) * 2
        jax.block_until_ready(USES[name](w))
        references.append(weakref.ref(w))
    del w
    gc.collect(), gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_limit_per_function_drops_the_least_recently_used(monkeypatch):
    monkeypatch.setenv("JAXSTABLE_MAX_PER_FUNCTION", "2")

    def limited(x):
        return x + 1

    fast = stable_jit(limited)
    for size in (1, 2, 1, 3):
        fast(X[:size])
    with python_calls("limited") as traced:
        fast(X[:1]), fast(X[:3])
        assert not traced
        fast(X[:2])
        assert traced


def test_total_limit(monkeypatch):
    monkeypatch.setenv("JAXSTABLE_MAX_TOTAL", "2")
    functions = [stable_jit(f) for f in (lambda x: x + 1, lambda x: x - 1, lambda x: x * 5)]
    for fast in functions:
        fast(X)
    with xla_compiles() as compiled:
        functions[2](X)
        assert not compiled
        assert_close(functions[0](X), X + 1)
        assert len(compiled) == 1


def test_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv("JAXSTABLE_MAX_WALK", "lots")
    with pytest.raises(ValueError, match="JAXSTABLE_MAX_WALK"):
        stable_jit(lambda x: x)(X)


def test_many_compiles_warn_once():
    fast = stable_jit(lambda x: x)
    with pytest.warns(RecompileWarning) as warned:
        for size in range(10):
            fast(np.ones(size))
    assert len(warned) == 1


def nested(wrap, depth):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), None)


def cyclic():
    items = [{}]
    items[0]["items"] = items
    return items


AWKWARD = {
    "cycle": cyclic,
    "deep lists": lambda: nested(lambda inner: [inner], 5_000),
    "deep tuples": lambda: nested(lambda inner: (inner,), 5_000),
    "deep closures": lambda: nested(lambda inner: lambda: inner, 2_000),
    "tuples within the limit": lambda: nested(lambda inner: (inner, jnp.zeros(())), 190),
    "shared tuples": lambda: nested(lambda inner: (inner, inner), 60),
    "million keys": lambda: dict.fromkeys(range(1_000_000)),
    "million items": lambda: tuple(range(1_000_000)),
    "many objects": lambda: [Holder(n) for n in range(20_000)],
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_capture_is_right_and_compiles_once(name):
    box = [AWKWARD[name](), X]

    def run(scale):
        box[-1] = X * scale
        return stable_jit(lambda x: x * box[-1])(X)

    assert_settles(run, lambda scale: X * X * scale, [1, 2, 3])


def test_deeply_nested_argument():
    deep = functools.reduce(lambda inner, _: [inner], range(150), X)
    assert_close(stable_jit(lambda tree: tree)(deep), deep)
    with pytest.raises(ValueError, match="contains itself"):
        stable_jit(lambda tree: 0)(cyclic())


def test_one_key_of_a_huge_table_is_a_hit():
    table = dict.fromkeys(range(100_000), 2)

    def look_up(x):
        return x * table[7]

    assert_settles(stable_jit(look_up), look_up, [X, X + 1], untraced="look_up")


def test_threads_see_only_their_own_captures(monkeypatch):
    monkeypatch.setenv("JAXSTABLE_MAX_PER_FUNCTION", "3")

    def work(n):
        w, config = jnp.asarray(X * n), types.SimpleNamespace(shift=n % 5)
        return stable_jit(lambda x: x * w + config.shift)(X)

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert_close(list(pool.map(work, range(120))), [X * X * n + n % 5 for n in range(120)])


def test_other_threads_never_see_a_tracer_in_a_shared_object():
    holder = Holder(jnp.ones(3))
    outside = weakref.ref(holder)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        seen = []

        def peek(x):
            seen.append(pool.submit(lambda: outside().w).result())
            return x * holder.w

        stable_jit(peek)(X)
    assert seen[0] is holder.w


def test_change_by_another_thread_during_a_trace_is_kept_and_seen():
    scale, w, notes = 2, jnp.ones(3), {}

    def change():
        nonlocal scale
        scale = 3

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()

        def slow(x):
            notes["traced"] = True
            y = x * scale * w
            logging.getLogger("test_bounds").warning("tracing")
            return y

        handler, pending = logging.Handler(), [change]
        handler.emit = lambda _: pool.submit(pending.pop()).result() if pending else None
        logging.getLogger("test_bounds").addHandler(handler)
        stable_jit(slow)(X)
        logging.getLogger("test_bounds").removeHandler(handler)
    assert scale == 3
    assert_close(stable_jit(slow)(X), X * 3)


def large_table(seed=0):
    return np.random.default_rng(seed).standard_normal((40_000, 8), np.float32)


def sliced(table):
    table.flags.writeable = False
    return lambda x: x + table[: len(x), 0]


def built_inside(_):
    return lambda x: x + jnp.take(np.arange(300_000 + len(x), dtype=np.float32), x.astype(int))


@pytest.mark.filterwarnings("ignore::jaxstable.RecompileWarning")
@pytest.mark.parametrize("make", [sliced, built_inside])
def test_many_shapes_with_a_large_constant_settle(wrap, make):
    function, xs = make(large_table()), [jnp.ones(size) for size in range(1, 9)]
    fast = wrap(function)
    for x in xs * 3:
        fast(x)
    with python_calls("<lambda>") as traces:
        results = [fast(x) for x in xs]
    assert traces == []
    assert_close(results, [function(x) for x in xs])


def kept_bytes(action):
    gc.collect()
    tracemalloc.start()
    action()
    gc.collect()
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return kept


@pytest.mark.filterwarnings("ignore")
def test_entries_share_one_copy_of_a_table_and_few_keep_its_old_contents():
    table = large_table()
    table = np.tile(table, (10, 1))
    fast = stable_jit(lambda x: x + table[: len(x), 0])
    fast(jnp.ones(1))

    def new_contents():
        for _ in range(10):
            table[0] += 1
            assert_close(fast(jnp.ones(1)), 1 + table[:1, 0])

    assert kept_bytes(lambda: [fast(jnp.ones(size)) for size in (2, 3, 4)]) < table.nbytes
    assert kept_bytes(new_contents) < 5 * table.nbytes
