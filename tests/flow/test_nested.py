"""A branch inside a transformation, or inside a library, needs no decorator of its own."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from checks import assert_close, assert_settles, random_vectors
from flow_checks import Cases
from jax import lax

from jaxstable import cond_dispatch, stable_jit, stable_scan


def leaky(a):
    if a > 0:
        return a
    return 0.1 * a


def halves(a):
    for _ in range((abs(a) * 3).astype(int)):
        a = a / 2
    return a


def by_hand(function):
    if function is leaky:
        return lambda a: jnp.where(a > 0, a, 0.1 * a)
    return lambda a: a / 2 ** jnp.floor(abs(a) * 3)


class Layer:
    def __init__(self, function):
        self.function = function

    def __call__(self, a):
        return self.function(a)

    def step(self, total, a):
        return total + self(a), a


class Field(eqx.Module):
    function: object

    def __call__(self, a):
        return self.function(a)


class Cell(nn.Module):
    function: object

    @nn.compact
    def __call__(self, total, a):
        return total + self.function(a), a


nested = Cases()
nested(lambda x, f: lax.scan(lambda total, a: (total + f(a), total), 0.0, x))
nested(lambda x, f: stable_scan(lambda total, a: (total + f(a), total), 0.0, x))
nested(lambda x, f: lax.scan(Layer(f).step, 0.0, x))
nested(lambda x, f: lax.fori_loop(0, 3, lambda i, total: total + f(x[i]), 0.0))
nested(lambda x, f: lax.cond(x[0] > 0, f, jnp.sin, x[1]))
nested(lambda x, f: jax.vmap(f)(x))
nested(lambda x, f: jax.vmap(Layer(f))(x))
nested(lambda x, f: eqx.filter_vmap(Field(f))(x))
nested(lambda x, f: jax.vmap(functools.partial(lambda scale, a: scale * f(a), 2))(x))
nested(lambda x, f: jax.vmap(lambda a: jax.vmap(lambda b: f(a * b))(x))(x))
nested(lambda x, f: jnp.vectorize(f)(x))
nested(lambda x, f: jax.jit(f)(x[0]) + jax.checkpoint(f)(x[1]) + stable_jit(f)(x[2]))
nested(lambda x, f: nn.scan(Cell)(f).apply({}, 0.0, x))


@pytest.mark.parametrize("function", [leaky, halves])
@pytest.mark.parametrize("outer", nested, ids=range(len(nested)))
def test_one_decorator_is_enough(outer, function):
    fast = cond_dispatch(lambda x: outer(x, function), mode="device")
    assert_settles(fast, lambda x: outer(x, by_hand(function)), random_vectors(3))


JITTED, BATCHED = jax.jit(leaky), jax.jit(jax.vmap(jax.grad(leaky)))


def test_a_function_that_was_transformed_outside():
    x = jnp.array([1.0, -2.0])
    fast = cond_dispatch(lambda x: (JITTED(x[1]), BATCHED(x), jax.vmap(jax.grad(leaky))(x)))
    assert_close(fast(x), (-0.2, jnp.array([1, 0.1]), jnp.array([1, 0.1])))
    for plain in (lambda: JITTED(x[1]), lambda: BATCHED(x), lambda: stable_scan(lambda c, a: (c, leaky(a)), 0, x)):
        with pytest.raises(jax.errors.TracerBoolConversionError):
            plain()


def test_gradient_through_a_nested_branch():
    def total(x, f):
        return lax.scan(lambda total, a: (total + f(a * total), None), 1.0, x)[0]

    x = jnp.array([1.0, -2.0, 3.0])
    assert_close(jax.jit(jax.grad(cond_dispatch(lambda x: total(x, leaky))))(x), jax.grad(total)(x, by_hand(leaky)))


def test_beside_a_host_step(capsys):
    @cond_dispatch
    def report(x):
        y = jax.vmap(leaky)(x)
        print(f"{y.sum():.1f}")
        return y

    report(jnp.array([1.0, -2.0]))
    assert capsys.readouterr().out == "0.8\n"


def test_a_changed_helper_is_seen():
    slope = 0.1

    def sloped(a):
        return a if a > 0 else slope * a

    fast = cond_dispatch(lambda x: stable_scan(lambda _, a: (None, sloped(a)), None, x)[1])
    for slope in (0.1, 0.2, 0.3):
        assert_close(fast(jnp.array([-1.0])), jnp.array([-slope]))


def test_the_functions_own_error_comes_after_a_nested_branch():
    @cond_dispatch
    def fails(x):
        x = jax.jit(lambda a: a if a > 0 else -a)(x)
        raise KeyError("its own")

    with pytest.raises(KeyError, match="its own"):
        fails(jnp.float32(1))
