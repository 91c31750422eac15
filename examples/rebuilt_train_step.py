"""A sharded, donating Optax step whose function is made again on each step, and `eval_shape` of a new partial."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from comparison import compare, show
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxstable import stable_jit


def predict(params, x, *, activation):
    return activation(x @ params["hidden"]) @ params["out"]


def make_step(optimizer):
    def train_step(state, batch):
        params, moments = state
        loss, grads = jax.value_and_grad(lambda p: jnp.mean(predict(p, batch, activation=jnp.tanh) ** 2))(params)
        updates, moments = optimizer.update(grads, moments)
        return (optax.apply_updates(params, updates), moments), loss

    return train_step


def trainer(jit):
    mesh = Mesh(np.array(jax.devices()), ("batch",))
    whole, split = NamedSharding(mesh, P()), NamedSharding(mesh, P("batch"))
    generator, optimizer = np.random.default_rng(0), optax.adam(1e-2)
    params = {"hidden": generator.normal(size=(8, 16)), "out": generator.normal(size=(16, 1))}
    params = jax.tree.map(jnp.float32, params)
    state = jax.device_put((params, optimizer.init(params)), whole)
    batch = jax.device_put(generator.normal(size=(4 * mesh.size, 8)).astype("float32"), split)

    def one_step(_):
        nonlocal state
        output = jit(functools.partial(predict, activation=jnp.tanh)).eval_shape(state[0], batch)
        step = jit(make_step(optimizer), in_shardings=(whole, split), out_shardings=whole, donate_argnums=0)
        state, loss = step(state, batch)
        return loss, output.shape

    return one_step


def run():
    return compare("2. Train step made again on each step", trainer(jax.jit), trainer(stable_jit))


if __name__ == "__main__":
    show([run()])
