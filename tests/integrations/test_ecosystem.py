"""Libraries that have little or no rule of their own stay right, and stay on hits."""

import beartype
import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import jaxtyping
import numpyro
import pydantic
import pytest
from checks import assert_close, assert_settles, random_vectors
from flax import nnx
from jaxtyping import Array, Float

from jaxstable import cond_dispatch, stable_jit

X = jnp.arange(1.0, 4.0)
Vector, OfWidth = Float[Array, "n"], Float[Array, "{self.width}"]
CHECKERS = {"beartype": beartype.beartype, "jaxtyped": jaxtyping.jaxtyped(typechecker=beartype.beartype)}


@pytest.mark.parametrize("name", CHECKERS)
def test_a_type_checker_does_not_widen_the_guard(name):
    class Trainer:
        def __init__(self):
            self.history, self.scale = [], 2.0

        @CHECKERS[name]
        def loss(self, p: Vector):
            return (p**2).sum() * self.scale

        @CHECKERS[name]
        def update(self, p: Vector) -> Vector:
            return p - jax.grad(self.loss)(p)

    trainer = Trainer()

    def step(p):
        trainer.history.append("step")
        return stable_jit(trainer.update)(p)

    assert_settles(step, trainer.update, random_vectors(), untraced="loss")
    trainer.scale = 3.0
    assert_close(step(X), trainer.update(X))


def test_a_shape_that_names_an_attribute_is_checked_again_when_that_changes():
    class Layer:
        width = 3

        @CHECKERS["jaxtyped"]
        def apply(self, x: OfWidth):
            return x

    layer = Layer()
    stable_jit(layer.apply)(X)
    layer.width = 4
    with pytest.raises(jaxtyping.TypeCheckError):
        stable_jit(layer.apply)(X)


def test_grad_around_a_diffrax_solve_is_a_hit():
    def solve(rate):
        term = diffrax.ODETerm(lambda t, y, _: -rate * y)
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1.0, 0.25, 1.0, max_steps=4).ys[0]

    slope = lambda rate: -((1 - rate / 4) ** 3)
    assert_settles(jax.grad(stable_jit(solve)), slope, map(jnp.float32, (1, 2, 3)), untraced="solve")


def model(scale):
    return numpyro.sample("z", numpyro.distributions.Normal(0, scale))


def test_numpyros_handlers_reach_a_wrapped_model(wrap):
    def runs(model):
        seeded = [numpyro.handlers.seed(model, seed)(2.0) for seed in (0, 1)]
        density = jax.jit(jax.grad(lambda z: numpyro.infer.util.log_density(model, (2.0,), {}, {"z": z})[0]))
        return seeded, density(1.0), numpyro.handlers.substitute(model, {"z": X})(2.0)

    assert_close(runs(wrap(model)), runs(model))


def test_an_entry_from_outside_any_handler_does_not_serve_inside_one():
    def seeded(key):
        return numpyro.handlers.seed(model, key)(2.0)

    fast = stable_jit(seeded)
    assert_settles(fast, seeded, map(jax.random.key, range(3)), untraced="model")
    assert_close(numpyro.handlers.substitute(fast, {"z": X})(jax.random.key(0)), X)


def test_pydantic_keeps_state_in_slots():
    class Options(pydantic.BaseModel, extra="allow"):
        rate: float = 1.0

    def scaled(x, options):
        return x * sum(options.model_dump(exclude_unset=True).values())

    made = [Options(), Options(rate=1.0), Options(extra=3.0), Options(extra=4.0)]
    fast = lambda options: stable_jit(scaled)(X, options.model_copy())
    assert_settles(fast, lambda options: scaled(X, options), made * 2, warm_up=4, untraced="scaled")


def test_equinox_does_not_take_a_traced_python_number_for_a_parameter():
    def descend(x):
        for step in range(40):
            slopes = eqx.filter_grad(lambda pair: pair[0] * pair[1])((x, 1 / (step + 1)))
            x = x + sum(jax.tree.leaves(slopes))
        return x + eqx.is_array(0.5 if x > 0 else 2.0)

    x = jnp.float32(1.5)
    assert_close(jax.jit(cond_dispatch(descend))(x), descend(x))


def test_a_module_that_is_made_beside_a_branch_draws_the_same_keys():
    def drop(x):
        rate = 0.2 if x > 0 else 0.5
        return [nnx.Dropout(rate, rngs=nnx.Rngs(seed))(jnp.ones(16)) for seed in range(2)]

    x = jnp.float32(1.5)
    assert_close(cond_dispatch(drop)(x), drop(x))
