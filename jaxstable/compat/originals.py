"""JAX's own transforms, bound once, so that `jax.jit = stable_jit` does not make jaxstable call itself."""

import jax
from jax import lax

jit = jax.jit
shard_map = jax.shard_map
eval_shape = jax.eval_shape

scan = lax.scan
while_loop = lax.while_loop
fori_loop = lax.fori_loop
cond = lax.cond
switch = lax.switch
map = lax.map
