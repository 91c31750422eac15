"""Negative positions in `static_argnums` and `donate_argnums` mean what they mean to `jax.jit`."""

import jax
import jax.numpy as jnp
import pytest
from checks import assert_close, python_calls, xla_compiles

import jaxstable as js

X = jnp.arange(4.0)


@pytest.fixture(params=[js.stable_jit, js.cond_dispatch], ids=["stable_jit", "cond_dispatch"])
def wrap(request):
    return request.param


def scale(x, n, y):
    return x * n + y


def scale_by_last(*args):
    return sum(args[:-1]) * args[-1]


def scale_with_default(x, n, y=0):
    return scale(x, n, y)


def add(x, y):
    return x + y


def donated_by(run):
    """The result of a call on two new arrays, and which of them it has used up."""
    arrays = X + 1, X + 2
    return run(*arrays), [array.is_deleted() for array in arrays]


@pytest.mark.parametrize("static_argnums", [-2, (-2,), (1, -2)], ids=str)
def test_a_negative_static_position_counts_from_the_end(wrap, static_argnums):
    fast = wrap(scale, static_argnums=static_argnums)
    fast.clear_cache()
    for n in (2, 3):
        with python_calls("scale") as traced:
            result = fast(X, n, 1.0)
        assert len(traced) == 1  # as a static value that is new must be
        assert_close(result, scale(X, n, 1.0))


def test_the_other_arguments_stay_traced(wrap):
    fast = wrap(scale, static_argnums=-2)
    fast(X, 2, 1)
    with xla_compiles() as compiled:
        result = fast(X, 2, 5)
    assert compiled == []
    assert_close(result, scale(X, 2, 5))


def test_with_star_args_the_end_is_that_of_each_call(wrap):
    fast = wrap(scale_by_last, static_argnums=-1)
    for args in [(X, 2), (X, X, 3), (X, 4)]:
        assert_close(fast(*args), scale_by_last(*args))
        assert_close(fast.lower(*args).compile()(*args[:-1]), scale_by_last(*args))


@pytest.mark.parametrize("static_argnums", [-1, -2])
def test_with_a_default_left_out_the_end_is_where_jax_puts_it(wrap, static_argnums):
    ours, theirs = (jit(scale_with_default, static_argnums=static_argnums) for jit in (wrap, jax.jit))
    assert_close(ours(0.5, 2), theirs(0.5, 2))
    assert ours.lower(0.5, 2).in_avals == theirs.lower(0.5, 2).in_avals


def test_a_compiled_stage_is_called_without_the_negative_static_argument(wrap):
    ours, theirs = (jit(scale, static_argnums=-2).lower(X, 3, X).compile() for jit in (wrap, jax.jit))
    assert_close(ours(X + 1, X), theirs(X + 1, X))
    assert_close(ours(X + 1, X), scale(X + 1, 3, X))


def test_a_negative_static_position_of_a_method(wrap):
    class Scaler:
        @wrap(static_argnums=-2)
        def apply(self, x, n, y):
            return scale(x, n, y)

    assert_close(Scaler().apply(X, 3, 1.0), scale(X, 3, 1.0))
    assert_close(Scaler().apply.lower(X, 3, 1.0).compile()(X, 1.0), scale(X, 3, 1.0))


@pytest.mark.parametrize("position, expected", [(-1, [False, True]), (-2, [True, False])])
def test_a_negative_donated_position_counts_from_the_end(wrap, position, expected):
    fast = wrap(add, donate_argnums=position)
    for run in (fast, fast, fast.lower(X, X).compile()):
        assert_close(donated_by(run), (2 * X + 3, expected))


def test_negative_static_and_donated_positions_together(wrap):
    fast = wrap(scale, static_argnums=-2, donate_argnums=-1)
    expected = scale(X + 1, 3, X + 2), [False, True]
    assert_close(donated_by(lambda x, y: fast(x, 3, y)), expected)
    assert_close(donated_by(fast.lower(X, 3, X).compile()), expected)


@pytest.mark.parametrize("option", ["static_argnums", "donate_argnums"])
def test_a_position_before_the_first_is_refused_as_by_jax(wrap, option):
    with pytest.raises(ValueError) as theirs:
        jax.jit(add, **{option: -3})
    with pytest.raises(ValueError) as ours:
        wrap(add, **{option: -3})
    assert str(ours.value) == str(theirs.value)
