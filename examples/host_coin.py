"""Python's own `random` decides, inside `shard_map`, whether the devices average their activations.

`jax.jit` would toss the coin once and keep that side for ever, so plain `shard_map` runs one operation at a time.
"""

import random

import jax
import jax.numpy as jnp
import numpy as np
from comparison import compare, show
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxstable import stable_shard_map

TOSSES = 4  # in each call, so that the first already meets both sides


def sometimes_average(x, weights):
    hidden = jnp.tanh(x @ weights)
    if random.random() < 0.5:
        return (hidden + jax.lax.pmean(hidden, "batch")) / 2
    return 0.9 * hidden


def run():
    mesh, generator = Mesh(np.array(jax.devices()), ("batch",)), np.random.default_rng(0)
    batch = jax.device_put(generator.normal(size=(4 * mesh.size, 8)).astype("float32"), NamedSharding(mesh, P("batch")))
    weights = jax.device_put(generator.normal(size=(8, 8)).astype("float32"), NamedSharding(mesh, P()))

    def seeded(shard_map):
        layer = shard_map(sometimes_average, mesh=mesh, in_specs=(P("batch"), P()), out_specs=P("batch"))

        def call(n):
            random.seed(n)
            return [layer(batch, weights) for _ in range(TOSSES)]

        return call

    return compare("6. `random.random()` inside shard_map", seeded(jax.shard_map), seeded(stable_shard_map))


if __name__ == "__main__":
    show([run()])
