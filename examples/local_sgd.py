"""Data-parallel training in which devices keep their own weights, and sync gradients every k-th step."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxstable import stable_shard_map

SYNC_EVERY, RATE = 4, 0.05


def local_gradient(weights, x, y):
    return jax.value_and_grad(lambda w: jnp.mean((x @ w[0] - y) ** 2))(weights)


def train_step(step, weights, unsynced, x, y):
    """`unsynced` sums the gradients that only this device has applied so far."""
    loss, gradient = local_gradient(weights, x, y)
    weights, unsynced = weights - RATE * gradient, unsynced + gradient
    if step % SYNC_EVERY == SYNC_EVERY - 1:  # the same on all devices, so it may guard a collective
        weights = weights + RATE * (unsynced - lax.pmean(unsynced, "data"))
        unsynced = jnp.zeros_like(unsynced)
    return weights, unsynced, loss[None]


def train(shard_map=stable_shard_map, steps=60):
    """Returns the mean loss of each step, and the final weights of each device."""
    mesh = Mesh(np.array(jax.devices()), ("data",))
    generator, rows = np.random.default_rng(0), P("data")
    x = generator.normal(size=(32 * mesh.size, 8)).astype("float32")
    y = x @ generator.normal(size=8).astype("float32")
    zeros = np.zeros((mesh.size, 8), "float32")
    x, y, weights, unsynced = jax.device_put((x, y, zeros, zeros), NamedSharding(mesh, rows))
    update = shard_map(train_step, mesh=mesh, in_specs=(P(), rows, rows, rows, rows), out_specs=rows)
    losses = []
    for step in range(steps):
        weights, unsynced, loss = update(step, weights, unsynced, x, y)
        losses.append(float(np.mean(np.asarray(loss))))
    return losses, np.asarray(weights)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    losses, weights = train()
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.5f}; devices differ by {np.ptp(weights, axis=0).max():.1e}")
