import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.state import discharge

from jaxstable.compat import trace_caches

X = jnp.arange(3.0)
user_context = jax.make_user_context()


def growth(count, function):
    before = count()
    jax.make_jaxpr(function)(X)
    return count() - before


LISTED = {
    "jit": lambda f, x: jax.jit(f)(x),
    "scan": lambda f, x: lax.scan(lambda carry, _: (f(carry), None), x, length=2),
    "while_loop": lambda f, x: lax.while_loop(lambda _: False, f, x),
    "cond": lambda f, x: lax.cond(True, f, f, x),
    "switch": lambda f, x: lax.switch(0, [f, f], x),
}
UNLISTED = {
    "checkpoint": lambda x: jax.checkpoint(lambda x: lax.sin(x))(x),
    "closure_convert": lambda x: jax.closure_convert(lambda x: lax.sin(x), x)[1],
    "composite": lambda x: lax.composite(lambda x: lax.sin(x), "test.sin")(x),
    "run_state": lambda x: discharge.run_state(lambda ref: None)(x),
}
REDUCTIONS = {
    "at.apply": lambda x: x.at[0].apply(lambda x: lax.sin(x)),
    "reduce": lambda x: lax.reduce(x, 0.0, lambda a, b: lax.add(a, b), (0,)),
}


@pytest.mark.parametrize("name", LISTED)
def test_listed_traces_counts_the_main_cache(name):
    alone = growth(trace_caches.listed_traces, lambda x: x)
    assert growth(trace_caches.listed_traces, lambda x: LISTED[name](lambda x: lax.sin(x), x)) > alone


@pytest.mark.parametrize("name", UNLISTED)
def test_unlisted_traces_counts_each_cache(name):
    assert growth(trace_caches.unlisted_traces, UNLISTED[name]) == 1


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reduction_traces_counts_each_cache(name):
    assert growth(trace_caches.reduction_traces, REDUCTIONS[name]) == 1


def test_a_plain_trace_counts_once_in_the_main_cache_alone():
    counts = trace_caches.listed_traces, trace_caches.unlisted_traces, trace_caches.reduction_traces
    assert [growth(count, lambda x: lax.sin(x)) for count in counts] == [1, 0, 0]


def test_functions_traced_under_a_token_are_listed_without_the_others():
    inside, outside = (lambda x: x), (lambda x: x)
    token = object()
    with user_context(object()):
        jax.jit(outside).trace(X)
    with user_context(token):
        jax.jit(inside).trace(X)
        assert trace_caches.functions_traced_under(token) == [inside]


def test_the_main_cache_does_not_keep_a_function_alive():
    token = object()
    with user_context(token):
        jax.jit(lambda x: x).trace(X)
        gc.collect()
        assert set(trace_caches.functions_traced_under(token)) <= {None}


def test_clear_empties_the_main_cache():
    function, token = (lambda x: x), object()
    with user_context(token):
        jax.jit(function).trace(X)
        trace_caches.clear()
        assert trace_caches.functions_traced_under(token) == []


def test_after_refresh_narrowed_copy_a_trace_sees_what_was_written_to_a_float64_array():
    table = np.zeros(3)
    holds_the_copy = jax.make_jaxpr(lambda x: x + table)(X)
    table[:] = 5
    trace_caches.refresh_narrowed_copy(table)
    assert jax.jit(lambda x: x + table)(X).tolist() == [5, 6, 7]
    del holds_the_copy


def test_after_release_narrowed_copies_eager_operations_see_what_was_written():
    table = np.zeros(3)
    trace_caches.refresh_narrowed_copy(table)
    other = np.zeros(3)
    assert not trace_caches.may_be_held(other)
    cycle = [jax.make_jaxpr(lambda x: x + table + other)(X)]
    assert trace_caches.may_be_held(other)
    cycle.append(cycle)
    del cycle
    trace_caches.release_narrowed_copies()
    table[:] = 5
    assert (X + table).tolist() == [5, 6, 7]
