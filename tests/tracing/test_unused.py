"""Many unused arguments stay out of a program, which no caller can tell."""

import jax
import jax.numpy as jnp
import pytest
from checks import assert_close, xla_compiles

import jaxstable as js
from jaxstable.tracing import unused

X = jnp.arange(3.0)


def state(scale=1.0, size=3):
    moments = [jnp.full(size, float(n)) for n in range(unused.MIN_COUNT)]
    return {"moments": moments, "w": X * scale, "z_bias": X + scale}


def evaluate(state, x):
    return jnp.sin(state["w"] * x).sum() + state["z_bias"]


def test_the_program_takes_only_what_it_uses(wrap):
    fast, states = wrap(evaluate), [state(1.0), state(2.0), state(3.0, size=5)]
    with xla_compiles() as compiled:
        results = [fast(each, X) for each in states]
    assert_close(results, [evaluate(each, X) for each in states])
    assert len(compiled) == 1  # where jax.jit compiles again for the other shapes


def test_the_type_of_an_unused_argument_is_still_guarded(wrap):
    fast = wrap(lambda state: state["w"] * state["moments"][4].shape[0])
    for size in (3, 3, 3, 5, 3):
        assert_close(fast(state(size=size)), X * size)


def test_an_argument_that_is_only_returned_comes_back(wrap):
    def last(state, x):
        return state["moments"][-1], x + 1

    assert_close(wrap(last)(state(), X), last(state(), X))


def test_transformations_and_stages_see_every_argument(wrap):
    fast, one = wrap(evaluate), state()
    fast(one, X)
    gradients = [jax.grad(lambda state: each(state, X).sum())(one) for each in (fast, evaluate)]
    assert_close(*gradients)
    axes, stacked = {"moments": 0, "w": None, "z_bias": None}, state(size=5)
    assert_close(*(jax.vmap(each, (axes, None))(stacked, X) for each in (fast, evaluate)))
    assert_close(fast.lower(one, X).compile()(state(2.0), X), evaluate(state(2.0), X))
    assert fast.lower(one, X).in_tree == jax.jit(evaluate).lower(one, X).in_tree


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize("options", [{"donate_argnums": 0}, {"donate_argnums": 1}, {"keep_unused": True}])
def test_options_mean_what_they_mean_to_jax(options):
    def run(jit):
        given, x = jax.device_put(state(), jax.devices()[-1]), X + 0
        given["w"], given["z_bias"] = X + 0, X + 1
        result = jit(evaluate, **options)(given, x)
        return result.tolist(), result.devices(), [leaf.is_deleted() for leaf in jax.tree.leaves((given, x))]

    assert run(js.stable_jit) == run(jax.jit)
