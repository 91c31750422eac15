"""Under `pmap` and `shard_map`, each device chooses between a costly and a cheap branch.

In plain JAX the `if` raises TracerBoolConversionError, and the usual cure, `jnp.where`, runs both everywhere.
"""

import jax
import jax.numpy as jnp
import numpy as np
from comparison import CALLS, compare, show
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxstable import cond_dispatch, stable_shard_map


def refine(x):
    return jax.lax.fori_loop(0, 300, lambda _, y: jnp.cos(y) + 0.1 * x, x)


def with_where(x):
    return jnp.where(x.mean() > 0, refine(x), -x)


def with_if(x):
    if x.mean() > 0:
        return refine(x)
    return -x


def run():
    mesh = Mesh(np.array(jax.devices()), ("batch",))
    specs = dict(mesh=mesh, in_specs=P("batch"), out_specs=P("batch"))
    inputs = []
    for n in range(CALLS):  # on each call, one device has the costly work
        rows = np.full((mesh.size, 2048), -1.0, "float32")
        rows[n % mesh.size] = 1.0
        inputs.append(jax.device_put(rows, NamedSharding(mesh, P("batch"))))
    plain = jax.pmap(with_where), jax.jit(jax.shard_map(with_where, **specs))
    stable = jax.pmap(cond_dispatch(with_if)), stable_shard_map(with_if, **specs)
    return compare(
        "4. A branch per device (pmap, shard_map)",
        lambda n: [jax.block_until_ready(mapped(inputs[n])) for mapped in plain],
        lambda n: [jax.block_until_ready(mapped(inputs[n])) for mapped in stable],
    )


if __name__ == "__main__":
    show([run()])
