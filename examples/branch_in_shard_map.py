"""A Python `if` on a random key chooses between jitted Flax calls inside `shard_map`.

The `if` rules out `jax.jit`, so plain `shard_map` runs the body one operation at a time.
"""

import flax.linen as nn
import jax
import numpy as np
from comparison import CALLS, compare, show
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxstable import stable_shard_map


def run():
    mesh = Mesh(np.array(jax.devices()), ("batch",))
    images = np.random.default_rng(0).normal(size=(4 * mesh.size, 16)).astype("float32")
    model = nn.Dense(4)
    variables = model.init(jax.random.key(0), images)
    predict = jax.jit(lambda x: model.apply(variables, x))

    def augment_and_predict(x, key):
        if jax.random.bernoulli(key):
            return predict(x[:, ::-1])
        return predict(x)

    specs = dict(mesh=mesh, in_specs=(P("batch"), P()), out_specs=P("batch"))
    plain, stable = jax.shard_map(augment_and_predict, **specs), stable_shard_map(augment_and_predict, **specs)
    batch = jax.device_put(images, NamedSharding(mesh, P("batch")))
    keys = [jax.device_put(jax.random.PRNGKey(n), NamedSharding(mesh, P())) for n in range(CALLS)]
    return compare(
        "1. Python `if` inside shard_map",
        lambda n: plain(batch, keys[n]),
        lambda n: stable(batch, keys[n]),
    )


if __name__ == "__main__":
    show([run()])
