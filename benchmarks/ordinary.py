"""Programs as researchers write them, each beside the form that an expert in JAX would give it.

A builder takes a decorator, and returns the ordinary program and the expert's. Neither takes an argument, and both give
the same result. With a decorator that does nothing, the ordinary program is eager Python.
"""

import contextlib
import io
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from decoding import decoding
from jax import lax


def gaussian(seed, *shape):
    return jax.device_put(np.random.default_rng(seed).standard_normal(shape, np.float32))


def curve_fit(decorate):
    """The README's program: a history, progress lines and a `break`."""

    def fit(w, x, y):
        losses = []
        for step in range(500):
            loss, grad = jax.value_and_grad(lambda w: jnp.mean((jnp.tanh(x @ w) - y) ** 2))(w)
            w = w - 0.5 * grad
            losses.append(float(loss))
            if step % 50 == 0:
                print(f"step {step}: loss {loss:.4f}")
            if loss < 1e-4:
                break
        return w, losses

    @jax.jit
    def descend(w, x, y):
        loss, grad = jax.value_and_grad(lambda w: jnp.mean((jnp.tanh(x @ w) - y) ** 2))(w)
        return w - 0.5 * grad, loss

    def by_hand(w, x, y):
        losses = []
        for step in range(500):
            w, loss = descend(w, x, y)
            losses.append(float(loss))
            if step % 50 == 0:
                print(f"step {step}: loss {losses[-1]:.4f}")
            if losses[-1] < 1e-4:
                break
        return w, losses

    def with_output(function):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            return function(start, x, y), output.getvalue()

    start, x, fast = jnp.zeros(4), jax.random.normal(jax.random.key(0), (64, 4)), decorate(fit)
    y = jnp.tanh(x.sum(1) / 2)
    return lambda: with_output(fast), lambda: with_output(by_hand)


def sinkhorn(decorate):
    """A loop that runs until `float(error)` is small."""

    def rescale(kernel, v):
        u = 1 / (kernel @ v)
        new = 1 / (kernel.T @ u)
        return new, jnp.abs(new / v - 1).max()

    @decorate
    def balance(cost):
        kernel, v, error = jnp.exp(-cost), jnp.ones(len(cost)), math.inf
        while error > 1e-4:
            v, change = rescale(kernel, v)
            error = float(change)
        return v

    @jax.jit
    def by_hand(cost):
        kernel, start = jnp.exp(-cost), (jnp.ones(len(cost)), jnp.inf)
        return lax.while_loop(lambda state: state[1] > 1e-4, lambda state: rescale(kernel, state[0]), start)[0]

    cost = 20 * gaussian(0, 64, 64) ** 2
    return lambda: balance(cost), lambda: by_hand(cost)


def k_means(decorate):
    """A loop that ends on what its own history shows."""

    def improve(points, centres):
        distances = ((points[:, None] - centres) ** 2).sum(-1)
        members = jax.nn.one_hot(distances.argmin(1), len(centres))
        return members.T @ points / members.sum(0)[:, None], distances.min(1).mean()

    def cluster(points, log, improve=improve):
        centres, spreads = points[:8], []
        for iteration in range(100):
            centres, spread = improve(points, centres)
            spreads.append(float(spread))
            if iteration % 5 == 0:
                log.append(f"iteration {iteration}: spread {spreads[-1]:.2f}")
            if len(spreads) > 1 and spreads[-2] - spreads[-1] < 1e-4:
                break
        return centres, spreads, log

    points, fast, jitted = gaussian(1, 512, 4), decorate(cluster), jax.jit(improve)
    return lambda: fast(points, []), lambda: cluster(points, [], jitted)


def annealing(decorate):
    """Moves that the standard library's generator proposes and accepts."""
    couplings = gaussian(2, 32, 32)

    def flip(spins, site):
        flipped = spins.at[site].multiply(-1)
        return flipped, flipped @ couplings @ flipped - spins @ couplings @ spins

    def anneal(spins, flip=flip):
        for step in range(60):
            flipped, rise = flip(spins, random.randrange(32))
            if random.random() < math.exp(min(0.0, -float(rise) * step / 100)):
                spins = flipped
        return spins

    def seeded(function, *args):
        random.seed(0)
        return function(*args)

    spins, fast, jitted = jnp.ones(32), decorate(anneal), jax.jit(flip)
    return lambda: seeded(fast, spins), lambda: seeded(anneal, spins, jitted)


def trainer(decorate):
    """A class that keeps its weights, momentum, key, step count and losses."""
    inputs, labels = gaussian(3, 256, 16), gaussian(4, 256)
    start = {"hidden": gaussian(5, 16, 32) / 4, "out": gaussian(6, 32) / 6}
    at_rest, first_key = jax.tree.map(jnp.zeros_like, start), jax.random.key(0)

    def loss_on_a_batch(weights, key):
        rows = jax.random.randint(key, (32,), 0, len(inputs))
        return jnp.mean((jnp.tanh(inputs[rows] @ weights["hidden"]) @ weights["out"] - labels[rows]) ** 2)

    class Trainer:
        def __init__(self):
            self.weights, self.momentum, self.key, self.steps, self.losses = start, at_rest, first_key, 0, []

        @decorate
        def step(self):
            self.key, batch_key = jax.random.split(self.key)
            loss, grads = jax.value_and_grad(loss_on_a_batch)(self.weights, batch_key)
            rate = 0.02 * math.cos(self.steps / 50)
            self.momentum = jax.tree.map(lambda m, g: 0.9 * m + g, self.momentum, grads)
            self.weights = jax.tree.map(lambda w, m: w - rate * m, self.weights, self.momentum)
            self.steps += 1
            self.losses.append(float(loss))

    def train():
        trainer = Trainer()
        for _ in range(40):
            trainer.step()
        return trainer.weights, trainer.losses

    @jax.jit
    def pure_step(weights, momentum, key, rate):
        key, batch_key = jax.random.split(key)
        loss, grads = jax.value_and_grad(loss_on_a_batch)(weights, batch_key)
        momentum = jax.tree.map(lambda m, g: 0.9 * m + g, momentum, grads)
        return jax.tree.map(lambda w, m: w - rate * m, weights, momentum), momentum, key, loss

    def by_hand():
        state, losses = (start, at_rest, first_key), []
        for steps in range(40):
            *state, loss = pure_step(*state, 0.02 * math.cos(steps / 50))
            losses.append(float(loss))
        return state[0], losses

    return train, by_hand


def simulation(decorate):
    """A loop of 500 steps that records a value from each."""

    def advance(phases, frequencies):
        pull = jnp.sin(phases[None] - phases[:, None]).mean(1)
        return phases + 0.02 * (frequencies + 2 * pull)

    @decorate
    def oscillate(phases, frequencies):
        coherence = []
        for _ in range(500):
            phases = advance(phases, frequencies)
            coherence.append(jnp.hypot(jnp.cos(phases).mean(), jnp.sin(phases).mean()))
        return jnp.stack(coherence)

    @jax.jit
    def by_hand(phases, frequencies):
        def step(phases, _):
            phases = advance(phases, frequencies)
            return phases, jnp.hypot(jnp.cos(phases).mean(), jnp.sin(phases).mean())

        return lax.scan(step, phases, length=500)[1]

    start = gaussian(7, 16), gaussian(8, 16) / 2
    return lambda: oscillate(*start), lambda: by_hand(*start)


def root_search(decorate):
    """Recursion that the values of arrays end."""
    weights = gaussian(9, 24)

    def changes_sign(low, high):
        grid = jnp.linspace(low, high, 16)
        signal = jnp.sin(grid[:, None] * jnp.arange(24)) @ weights
        return signal.min() * signal.max() < 0

    def brackets(low, high, changes_sign=changes_sign):
        if not changes_sign(low, high):
            return []
        if high - low < 0.05:
            return [(low, high)]
        middle = (low + high) / 2
        return brackets(low, middle, changes_sign) + brackets(middle, high, changes_sign)

    fast, jitted = decorate(brackets), jax.jit(changes_sign)
    return lambda: fast(0.1, 3.0), lambda: brackets(0.1, 3.0, jitted)


BUILDERS = {
    "Curve fit": curve_fit,
    "Sinkhorn solver": sinkhorn,
    "k-means with a history": k_means,
    "Annealing with random()": annealing,
    "Trainer class": trainer,
    "Long simulation": simulation,
    "Recursive root search": root_search,
    "Transformer decoding": decoding,
}
