"""The cost of one call, against the best hand-written JAX, the code as people write it, and other wrappers."""

import functools
import random

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from timing import side_by_side

from jaxstable import cond_dispatch, stable_jit, stable_scan, stable_shard_map

VECTOR, WEIGHTS, ROWS = jnp.ones(8), jnp.linspace(0, 1, 8), jnp.ones((5, 8))


def neuron(w, x):
    return jnp.tanh(w * x)


def closure_over(w):
    return lambda x: jnp.tanh(w * x)


def rnn(scan, w):
    return scan(lambda h, x: (jnp.tanh(w * h + x), h.sum()), VECTOR, ROWS)


def bound(function, *args):
    return lambda: function(*args)


def blocking(function, *args):
    return lambda: function(*args).block_until_ready()


def sharded_vector():
    """The options of a `shard_map` over all devices, and an argument for it."""
    mesh = Mesh(np.array(jax.devices()), ("d",))
    specs = dict(mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    return specs, jax.device_put(jnp.ones(2 * mesh.size), NamedSharding(mesh, P("d")))


def functions():
    by_hand = bound(jax.jit(neuron), WEIGHTS, VECTOR)
    yield side_by_side("kept function", "jax.jit", bound(stable_jit(neuron), WEIGHTS, VECTOR), by_hand)

    def wrapped_anew(jit):
        return lambda: jit(closure_over(WEIGHTS))(VECTOR)

    yield side_by_side("new closure", "jax.jit, hoisted by hand", wrapped_anew(stable_jit), by_hand)
    yield side_by_side("new closure", "jax.jit, as written", wrapped_anew(stable_jit), wrapped_anew(jax.jit))
    ours = bound(rnn, stable_scan, WEIGHTS)
    yield side_by_side("scan", "jax.jit around lax.scan", ours, bound(jax.jit(lambda w: rnn(lax.scan, w)), WEIGHTS))
    yield side_by_side("scan", "lax.scan, as written", ours, bound(rnn, lax.scan, WEIGHTS))


class Learner:
    def __init__(self, params):
        self.params, self.history, self.step = params, [], 0
        self.tx = optax.adam(1e-3)
        self.opt_state = self.tx.init(params)

    @stable_jit
    def nudge(self, x):
        self.params = neuron(self.params, x)

    def anneal(self, x):
        return x * (1 - self.step / 1e9)

    def learn(self, x):
        self.params, self.opt_state, loss = self.pure_step(self.params, self.opt_state, x)
        self.history.append(loss)
        return loss

    def pure_step(self, params, opt_state, x):
        loss, grads = jax.value_and_grad(lambda p: sum(neuron(w, x).sum() for w in p.values()))(params)
        updates, opt_state = self.tx.update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state, loss


def state():
    against = "jax.jit, threaded by hand"
    ours, theirs, pure = Learner(WEIGHTS), Learner(WEIGHTS), jax.jit(neuron)

    def nudge_by_hand():
        theirs.params = pure(theirs.params, VECTOR)

    yield side_by_side("method that updates an array", against, lambda: ours.nudge(VECTOR), nudge_by_hand)

    def counting(learner, call):
        def count_and_call():
            learner.step += 1
            return call(learner)

        return count_and_call

    annealed, scaled = stable_jit(ours.anneal), jax.jit(lambda x, scale: x * scale)
    by_hand = counting(theirs, lambda learner: scaled(VECTOR, 1 - learner.step / 1e9))
    yield side_by_side("step count in arithmetic", against, counting(ours, lambda _: annealed(VECTOR)), by_hand)
    ours, theirs = (Learner({f"layer{n}": WEIGHTS for n in range(16)}) for _ in range(2))
    theirs.pure_step = jax.jit(theirs.pure_step)
    calls = bound(stable_jit(ours.learn), VECTOR), bound(theirs.learn, VECTOR)
    yield side_by_side("trainer with Adam and a history", against, *calls)


def branches():
    def python_if(w, x):
        return neuron(w, x) if x.sum() > 0 else -x

    def lax_cond(w, x):
        return lax.cond(x.sum() > 0, functools.partial(neuron, w), jnp.negative, x)

    ours, host = (bound(cond_dispatch(python_if, mode=mode), WEIGHTS, VECTOR) for mode in ("device", "host"))
    yield side_by_side("branch", "jax.jit around lax.cond", ours, bound(jax.jit(lax_cond), WEIGHTS, VECTOR))
    yield side_by_side("branch, host mode", "device mode", host, ours)
    specs, x = sharded_vector()
    ours, theirs = stable_shard_map(python_if, **specs), jax.jit(jax.shard_map(lax_cond, **specs))
    yield side_by_side("shard_map", "jit(shard_map(lax.cond))", blocking(ours, x, x), blocking(theirs, x, x))


def host_steps():
    def tanh_or_sin(x):
        return jnp.tanh(x) if random.random() < 0.5 else jnp.sin(x)

    def tossed_by_hand(x):
        return heads(x) if random.random() < 0.5 else tails(x)

    specs, x = sharded_vector()
    heads, tails = (jax.jit(jax.shard_map(arm, **specs)) for arm in (jnp.tanh, jnp.sin))
    calls = blocking(stable_shard_map(tanh_or_sin, **specs), x), blocking(tossed_by_hand, x)
    yield side_by_side("coin under shard_map", "a Python if between two jit(shard_map)", *calls)


class Stack(nn.Module):
    layers: int
    width: int = 8

    @nn.compact
    def __call__(self, x):
        for _ in range(self.layers):
            x = nn.relu(nn.Dense(self.width)(x))
        return x


def linen():
    for layers in (1, 100):
        model = Stack(layers)
        variables = model.init(jax.random.key(0), VECTOR)
        calls = (bound(jit(model.apply), variables, VECTOR) for jit in (stable_jit, jax.jit))
        yield side_by_side(f"linen apply, depth {layers}", "jax.jit(apply)", *calls)


def tables():
    """With random contents: XLA folds a table of equal numbers away, where JAX makes it part of the program."""
    on_host = np.random.default_rng(0).normal(size=(1_000_000, 4)).astype(np.float32)
    on_host.flags.writeable = False
    on_device, rows = jnp.asarray(on_host), jnp.arange(8)
    calls = (bound(jit(lambda rows: jnp.take(on_host, rows, axis=0)), rows) for jit in (stable_jit, jax.jit))
    yield side_by_side("16 MB read-only NumPy table", "jax.jit", *calls)
    split = jax.device_put(rows, sharded_vector()[1].sharding)
    calls = (blocking(jit(lambda rows: jnp.take(on_device, rows, axis=0)), split) for jit in (stable_jit, jax.jit))
    yield side_by_side("16 MB table, sharded argument", "jax.jit", *calls)


def other_wrappers():
    def nnx_trainer(jit):
        @jit
        def step(model, optimizer):
            optimizer.update(model, nnx.grad(lambda m: m(VECTOR).sum())(model))
            return optimizer.step[...]

        rngs = nnx.Rngs(0)
        model = nnx.Sequential(*(nnx.Linear(8, 8, rngs=rngs) for _ in range(16)))
        return bound(step, model, nnx.Optimizer(model, optax.adam(1e-4), wrt=nnx.Param))

    yield side_by_side("NNX train step, 16 layers", "nnx.jit", nnx_trainer(stable_jit), nnx_trainer(nnx.jit))
    mlp = eqx.nn.MLP(8, 8, width_size=8, depth=8, key=jax.random.key(0))
    calls = (bound(jit(lambda model, x: model(x)), mlp, VECTOR) for jit in (stable_jit, eqx.filter_jit))
    yield side_by_side("Equinox MLP, 9 layers", "eqx.filter_jit", *calls)


def whole_steps():
    def gradient_of(model, x):
        return jax.grad(lambda variables: model.apply(variables, x).sum())

    small = Stack(8)
    variables = small.init(jax.random.key(0), VECTOR)

    def cold(jit):
        jax.clear_caches()
        return jit(gradient_of(small, VECTOR))(variables)

    yield side_by_side("first call", "jax.jit, cold", bound(cold, stable_jit), bound(cold, jax.jit), 6)
    large, batch = Stack(4, width=512), jnp.ones((256, 512))
    weights = large.init(jax.random.key(0), batch)

    def step(variables, x):
        return gradient_of(large, x)(variables)

    calls = (bound(jit(step), weights, batch) for jit in (stable_jit, jax.jit))
    yield side_by_side("compute-heavy step", "jax.jit", *calls, 8)


def run():
    for group in (functions, state, branches, host_steps, linen, tables, other_wrappers, whole_steps):
        yield from group()
