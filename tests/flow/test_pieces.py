"""What is compiled when a function takes host steps, what is said about it, and where one program is demanded."""

import concurrent.futures
import gc
import inspect
import random
import sys
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, python_calls, xla_compiles
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from random_programs import load

from jaxstable import ControlFlowError, cond_dispatch, watch

X = jax.device_put(np.array([1.0, -2.0, 3.0], np.float32))


def work(x):
    return jnp.tanh(x) * 2 - 0.25


def place(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(n for n, line in enumerate(lines) if text in line)}:"


def fresh(function, **options):
    fast = cond_dispatch(function, **options)
    fast.clear_cache()
    return fast


def solver(x):
    history = []
    for _ in range(30):
        new = work(x)
        history.append(float(new.sum()))
        if jnp.abs(new - x).max() < 0.01:
            break
        x = (x + new) / 2
        if random.random() < 0:
            print(f"{x.sum():.2f}")
    return x, history


def test_an_iteration_with_a_history_and_an_exit_is_one_program():
    fast = fresh(solver)
    with xla_compiles() as compiled:
        result = fast(X)
    assert compiled == ["jit(solver)"]
    assert_close(result, solver(X))


def test_a_call_counts_once_however_many_pieces_it_has():
    fast = fresh(lambda x: work(work(x) * int(work(x).argmax())))
    for _ in range(3):
        fast(X)
    assert fast.cache_info() == (2, 0, 1)


def test_explain_says_what_changed_for_a_piece():
    @cond_dispatch
    def energy(x):
        return (x[x > 0] ** 2).sum()

    energy(jnp.array([1.0, -2.0, 3.0]))
    energy(jnp.array([1.0, 2.0, 3.0]))
    assert "compiled again: an intermediate value: float32[2] -> float32[3]" in energy.explain()


def test_explain_lists_each_line_with_its_reason_and_remedy():
    fast = fresh(solver)
    fast(X)
    lines = fast.explain().splitlines()
    for text, words in [("random.random", "jax.random"), ("if jnp.abs", "read on the host")]:
        assert [line for line in lines if place(solver, text) in line and words in line]
    assert place(solver, "x = (x + new)") not in fast.explain()
    assert "_jaxstable" not in fast.explain()


def test_calls_without_the_flag_that_needs_the_host_still_compile_whole():
    def function(x, verbose=False):
        x = work(x)
        if verbose:
            print(f"{x.sum():.2f}")
        return work(x)

    fast = fresh(function)
    for verbose in (True, False, True, False):
        with python_calls("function") as calls:
            assert_close(fast(X, verbose=verbose), function(X))
    assert len(calls) == 1  # the eager one


def test_a_bool_argument_is_not_explored():
    seen = []

    def function(x, keep):
        if keep:
            seen.append("kept")
        return work(x)

    fresh(function)(X, False)
    assert seen == []


def test_shapes_that_keep_changing_compile_no_more_than_eager_python():
    def function(x):
        random.random()
        return jnp.sin(x) + 1

    def compiles(function, sizes):
        inputs = [jax.device_put(np.ones(size, np.float32)) for size in sizes]
        with xla_compiles() as compiled:
            results = [function(x) for x in inputs]
        assert_close(results, [np.sin(np.ones(size)) + 1 for size in sizes])
        return len(compiled)

    assert compiles(fresh(function), range(101, 121)) <= compiles(function, range(121, 141))


def test_a_number_that_keeps_changing_stops_compiling():
    def function(x):
        count = random.randrange(10**6)
        return work(x) * len(str(count)) + count % 7

    fast = fresh(function)
    for _ in range(20):
        fast(X)
    with xla_compiles() as compiled:
        random.seed(3)
        results = [fast(X) for _ in range(10)]
    random.seed(3)
    assert compiled == []
    assert_close(results, [function(X) for _ in range(10)])


def test_a_function_without_source_runs_eagerly_and_says_so():
    function = load("exec('def program(x):\\n return float(x.sum()), x[x > 0]')")
    fast = fresh(function)
    assert_close(fast(X), function(X))
    assert "runs eagerly" in fast.explain()


def test_shardings_apply():
    sharding = NamedSharding(Mesh(np.array(jax.devices()), "d"), P("d"))
    fast = fresh(lambda x: work(x) * int(x.argmax()), in_shardings=sharding, out_shardings=sharding)
    result = fast(jnp.arange(8.0))
    assert result.sharding == sharding
    assert_close(result, work(jnp.arange(8.0)) * 7)


def test_threads_share_the_pieces():
    fast, starts = fresh(solver), [X * n for n in range(1, 9)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(fast, starts)), [solver(x) for x in starts], tolerance=1e-4)


def steady_piece():
    """A function, and the state that it reads and writes, after enough calls for its piece to run in its frame."""
    state = types.SimpleNamespace(activation=jnp.tanh, total=X)

    def function(x):
        random.random()
        state.total = state.total + x
        scaled, shifted = state.activation(x) * 2, x + 1
        if x[0] > 100:
            raise OverflowError(f"{x[0]:.0f}")
        random.random()
        return scaled, shifted

    fast = fresh(function)
    for _ in range(4):
        fast(X)
    return fast, state


def test_a_steady_piece_reads_and_assigns_the_variables_of_its_frame():
    fast, state = steady_piece()
    with python_calls("in_frame") as calls:
        result = fast(X * 3)
    assert calls
    assert_close((result, state.total), ((jnp.tanh(X * 3) * 2, X * 3 + 1), X * 8))


def test_a_steady_piece_sees_a_change():
    fast, state = steady_piece()
    state.activation = jnp.sin
    assert_close(fast(X)[0], jnp.sin(X) * 2)


def test_a_steady_piece_raises_after_its_writes():
    fast, state = steady_piece()
    with pytest.raises(OverflowError, match="200"):
        fast(X * 200)
    assert_close(state.total, X * 205)


def test_a_steady_piece_is_then_differentiated():
    fast, _ = steady_piece()
    assert_close(jax.grad(lambda x: fast(x)[0].sum())(X), 2 / jnp.cosh(X) ** 2)


def test_a_steady_piece_can_be_evicted(monkeypatch):
    fast, _ = steady_piece()
    before = fast.cache_info()
    monkeypatch.setenv("JAXSTABLE_MAX_TOTAL", "1")
    for other in (lambda x: x - 7, lambda x: x / 7):  # a row that has served is spared once
        fresh(other)(X)
    assert_close(fast(X)[1], X + 1)
    assert fast.cache_info().hits == before.hits


def test_no_array_of_a_call_is_kept():
    def make(table):
        return cond_dispatch(lambda x: float(work(x * table).sum()))

    table, x = X * 5, X * 6
    references = weakref.ref(table), weakref.ref(x)
    make(table)(x), make(table)(x)
    del table, x
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_profiler_is_put_back_after_a_trace():
    with python_calls("work"):
        hook = sys.getprofile()
        fresh(lambda x: work(x) * random.random())(X)
        assert sys.getprofile() is hook


# One program


def converts(x):
    return x * x.sum().tolist()


def masks(x):
    return x[x > 0]


def slices(x):
    return x[: x.argmax()]


def formats(x):
    return x * len(f"{x.sum():.2f}")


def draws(x):
    return x * random.random()


def numpys(x):
    return np.sort(x)


STRICT = {
    "device": lambda f: cond_dispatch(f, mode="device")(X),
    "jit": lambda f: jax.jit(cond_dispatch(f))(X),
    "vmap": lambda f: jax.vmap(cond_dispatch(f))(X[None]),
    "scan": lambda f: jax.lax.map(cond_dispatch(f), X[None]),
    "lower": lambda f: cond_dispatch(f).lower(X),
}


@pytest.mark.parametrize("way", STRICT)
@pytest.mark.parametrize("function", [converts, masks, slices, formats, draws, numpys])
def test_where_there_is_no_host_the_line_is_refused(function, way):
    cond_dispatch(function)(X), cond_dispatch(function)(X)  # so that the route to the host is in place
    state = random.getstate()
    with pytest.raises(ControlFlowError, match=f"test_pieces.py:{function.__code__.co_firstlineno + 1}: "):
        STRICT[way](function)
    assert random.getstate() == state


# The budget


def search(x):
    visited = []
    for _ in range(60):
        x = x * 0.7
        visited.append(x.min())
        assert x.max() < 100
        if x.max() < 0.2:
            break
        while x.max() > 1:
            x = x - 0.5
    return x, visited


def test_past_the_budget_the_call_takes_host_steps():
    assert_close(fresh(search)(X), search(X))


def test_past_the_budget_one_program_is_refused_by_line():
    with pytest.raises(ControlFlowError, match=r"test_pieces.py:\d+: .*(budget|max_paths)"):
        fresh(search, mode="device")(X)


def test_a_long_python_loop_is_not_unrolled_in_a_piece():
    def function(x):
        scale = float(x[0])
        for _ in range(2000):
            x = work(x) * scale
        return x

    with python_calls("work") as calls:
        result = fresh(function)(X)
    assert len(calls) < 100
    assert_close(result, function(X))


# The report


def test_the_report_lists_the_lines_with_their_calls():
    fast = fresh(converts)
    with watch() as report:
        for _ in range(3):
            fast(X)
    line = converts.__code__.co_firstlineno + 1
    (step,) = report._as_json()["host_steps"]
    assert {**step, "reason": None} == {
        "file": __file__,
        "line": line,
        "function": "converts",
        "calls": 3,
        "reason": None,
    }
    assert "Use jax.numpy" in step["reason"]
    assert all(
        f"test_pieces.py:{line}" in text and "Use jax.numpy" in text for text in (str(report), report._repr_html_())
    )
