"""Each call is counted once in `cache_info()`, and as a compile just when XLA compiled for it."""

import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, python_calls, xla_compiles
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxstable as js

MESH = Mesh(np.array(jax.devices()), ("i",))
X = jnp.arange(4.0)
SPLIT = jax.device_put(X, NamedSharding(MESH, P("i")))
ELSEWHERE = jax.device_put(X, jax.devices()[1])
HIT, RETRACE, COMPILE = (1, 0, 0), (0, 1, 0), (0, 0, 1)


def counted_as(fast, *args):
    """What one call adds to the counts, whose compiles must be XLA's."""
    before = fast.cache_info()
    with xla_compiles() as compiled:
        result = fast(*args)
    added = tuple(new - old for new, old in zip(fast.cache_info(), before))
    # JAX compiles a helper of its own when it first splits an array among devices.
    assert len([name for name in compiled if name != "jit(_multi_slice)"]) == added[2]
    assert_close(result, fast.__wrapped__(*args))
    return added


@pytest.mark.parametrize("moved", [SPLIT, ELSEWHERE], ids=["split", "another device"])
@pytest.mark.parametrize("earlier_hits", [0, 3])
def test_a_new_sharding_is_a_compile_and_not_a_hit(wrap, moved, earlier_hits):
    fast = wrap(lambda x: x * 2)
    for _ in range(1 + earlier_hits):
        fast(X)
    assert [counted_as(fast, x) for x in (moved, moved, X)] == [COMPILE, HIT, HIT]
    assert "sharding" in fast.explain()


def test_another_spec_on_the_same_mesh_is_a_compile_that_needs_no_trace(wrap):
    def triple(x):
        return x * 3

    fast, whole = wrap(triple), jax.device_put(X, NamedSharding(MESH, P()))
    fast(SPLIT)
    with python_calls("triple") as runs, xla_compiles() as compiled:
        fast(whole)
    assert (runs, len(compiled), fast.cache_info()) == ([], 1, (0, 0, 2))


def test_a_new_sharding_of_a_captured_array_is_a_compile(wrap):
    state = types.SimpleNamespace(weights=X)
    fast = wrap(lambda x: x * state.weights)
    fast(X)
    state.weights = SPLIT
    assert [counted_as(fast, X), counted_as(fast, X)] == [COMPILE, HIT]
    assert "state.weights" in fast.explain()


def test_a_retrace_that_finds_its_program_is_a_compile_only_with_a_new_sharding(wrap):
    fast = wrap(lambda x, name: x * len(name))
    calls = [(X, "ab"), (X, "cd"), (ELSEWHERE, "ef"), (ELSEWHERE, "gh"), (ELSEWHERE, "ab")]
    assert [counted_as(fast, *call) for call in calls] == [COMPILE, RETRACE, COMPILE, RETRACE, HIT]


def test_a_new_program_for_a_new_sharding_is_one_compile(wrap):
    fast = wrap(lambda x, n: x[:n])
    assert [counted_as(fast, X, 2), counted_as(fast, ELSEWHERE, 3)] == [COMPILE, COMPILE]


def test_a_compile_by_plain_jax_or_another_wrapper_is_not_counted(wrap):
    fast, other = wrap(lambda x: x * 2), wrap(lambda x: x * 3)
    fast(X)
    explanation = fast.explain()
    with xla_compiles() as compiled:
        jax.jit(fast.__wrapped__)(SPLIT)
        other(X)
        other(SPLIT)
    assert len(compiled) == 3
    assert (fast.cache_info(), fast.explain(), other.cache_info()) == ((0, 0, 1), explanation, (0, 0, 2))


def test_a_compile_after_a_call_has_failed_is_not_taken_for_the_wrappers(wrap):
    fast = wrap(lambda x, y: x + y)
    fast(X, X)
    with pytest.raises(ValueError, match="incompatible devices"):
        fast(SPLIT, ELSEWHERE)
    before = fast.cache_info()
    with xla_compiles() as compiled:
        jax.jit(lambda x: x * 2)(X)
    assert (len(compiled), fast.cache_info()) == (1, before)


def test_a_compile_on_another_thread_in_the_middle_of_ours_is_not_taken_for_the_wrappers(wrap):
    def plain(x):
        return x * 5

    def ours(x):
        return x * 2

    def once_ours_is_lowered(event, duration_secs, **details):
        if event.endswith("/jaxpr_to_mlir_module_duration") and details["fun_name"] == "jit(ours)":
            worker.start()
            worker.join()

    fast, worker = wrap(ours), threading.Thread(target=jax.jit(plain), args=(X,))
    fast(X)
    jax.monitoring.register_event_duration_secs_listener(once_ours_is_lowered)
    try:
        with xla_compiles() as compiled, js.watch() as report:
            fast(ELSEWHERE)
    finally:
        jax.monitoring.unregister_event_duration_listener(once_ours_is_lowered)
    assert compiled == ["jit(plain)", "jit(ours)"]
    assert "plain" in str(report)
    assert fast.cache_info() == (0, 0, 2)


def test_the_wrappers_own_compile_on_another_thread_is_counted(wrap):
    fast = wrap(lambda x: x * 2)
    fast(X)
    worker = threading.Thread(target=fast, args=(SPLIT,))
    worker.start()
    worker.join()
    assert fast.cache_info() == (0, 0, 2)


@pytest.mark.filterwarnings("ignore::jaxstable.RecompileWarning")
@pytest.mark.parametrize("limit", ["256", "2"], ids=["roomy", "evicting"])
def test_the_counts_only_grow_and_sum_to_the_number_of_calls(wrap, limit, monkeypatch):
    monkeypatch.setenv("JAXSTABLE_MAX_PER_FUNCTION", limit)
    fast = wrap(lambda x, name: x * len(name))
    arrays, names = [X, SPLIT, ELSEWHERE, X.astype("int32")], ["ab", "cd", "ef"]
    generator = np.random.default_rng(3)
    for _ in range(30):
        assert counted_as(fast, arrays[generator.integers(4)], names[generator.integers(3)]) in (HIT, RETRACE, COMPILE)
    assert sum(fast.cache_info()) == 30


def test_calls_under_transformations_are_counted_once_each(wrap):
    fast = wrap(lambda x: (x * x).sum())
    callers = [fast, jax.grad(fast), jax.vmap(fast), fast, jax.grad(fast), jax.vmap(fast)]
    for calls, (caller, x) in enumerate(zip(callers, [X, X, X, SPLIT, SPLIT, SPLIT]), start=1):
        caller(x)
        assert sum(fast.cache_info()) == calls
        assert min(fast.cache_info()) >= 0


def test_in_host_mode_a_new_sharding_is_a_compile_and_not_a_hit():
    fast = js.cond_dispatch(lambda x: x * 2 if x.sum() > 0 else x - 1, mode="host")
    fast(X)
    with xla_compiles() as compiled:
        fast(SPLIT)
    assert compiled
    assert fast.cache_info() == (0, 0, 2)
