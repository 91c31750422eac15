"""The methods of JAX that the hooks replace are called when we think they are."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxstable.compat import tracer_hooks

X = jnp.arange(3.0)


def seen_in_a_trace(look):
    seen = []
    jax.make_jaxpr(lambda x: seen.append(look(x)))(X)
    return seen[0]


@pytest.mark.parametrize("ask", [bool, float, range, np.asarray, lambda x: x.tolist(), lambda x: x.sharding])
def test_value_hooks_hear_of_each_error_about_a_tracer(ask):
    def is_heard(x):
        heard, scalar = [], x.sum().astype(int)
        with tracer_hooks.ValueHooks(heard.append, None), contextlib.suppress(TypeError, AttributeError):
            ask(scalar)
        return heard and all(each is scalar for each in heard)

    assert seen_in_a_trace(is_heard)


def test_value_hooks_hear_of_a_traced_mask():
    heard = []
    with tracer_hooks.ValueHooks(heard.append, lambda *_: None), pytest.raises(IndexError):
        seen_in_a_trace(lambda x: x[x > 0])
    assert heard == [None]


def test_value_hooks_give_the_frame_that_asks_for_text_until_their_block_ends():
    def describe(x):
        return f"{x}"

    callers = []
    with tracer_hooks.ValueHooks(None, lambda _, frame: callers.append(frame.f_code)):
        seen_in_a_trace(describe)
    seen_in_a_trace(describe)
    assert callers == [describe.__code__]


def test_the_origins_of_a_tracer_are_inputs_even_across_a_nested_trace():
    def outer(x, y, unused):
        def inner():
            assert {id(each) for each in tracer_hooks.origins_of(jnp.sin(x) + y * X + 1)} == {id(x), id(y)}

        jax.jit(inner)()

    jax.make_jaxpr(outer)(X, X, X)


def branch_taken():
    return seen_in_a_trace(lambda x: "then" if x.sum() > 0 else "else")


@pytest.mark.parametrize("answer, expected", [(True, "then"), (False, "else")])
def test_bool_hook_decides_the_truth_of_a_tracer(answer, expected):
    with tracer_hooks.BoolHook(lambda tracer: answer):
        assert branch_taken() == expected


def test_bool_hook_gets_the_tracer_and_no_concrete_array():
    asked = []
    with tracer_hooks.BoolHook(lambda tracer: asked.append(tracer) or True):
        assert not X[0]
        assert seen_in_a_trace(lambda x: bool(total := x.sum()) and len(asked) == 1 and asked[0] is total)


def test_bool_hook_leaves_a_tracer_to_jax_when_it_answers_none():
    with tracer_hooks.BoolHook(lambda tracer: None), pytest.raises(jax.errors.TracerBoolConversionError):
        branch_taken()


def test_bool_hook_stays_until_its_last_block_ends():
    hook = tracer_hooks.BoolHook(lambda tracer: True)
    with hook:
        with hook:
            pass
        assert branch_taken() == "then"
    with pytest.raises(jax.errors.TracerBoolConversionError):
        branch_taken()
