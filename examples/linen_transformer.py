"""A small linen transformer learns to count up to a stop token.

The learning-rate sweep builds a new optimiser and TrainState each time, and decoding is a plain Python loop.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

from jaxstable import cond_dispatch, stable_jit, watch

STOP, LENGTH = 11, 12


class Transformer(nn.Module):
    width: int = 32

    @nn.compact
    def __call__(self, tokens, train):
        x = nn.Embed(STOP + 1, self.width)(tokens) + nn.Embed(LENGTH, self.width)(jnp.arange(tokens.shape[-1]))
        x = x + nn.MultiHeadAttention(num_heads=2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
        hidden = nn.gelu(nn.Dense(2 * self.width)(nn.LayerNorm()(x)))
        x = x + nn.Dropout(0.1, deterministic=not train)(nn.Dense(self.width)(hidden))
        return nn.Dense(STOP + 1)(x)


def batches(count):
    starts = np.random.default_rng(0).integers(0, STOP, size=(count, 16, 1))
    return np.minimum(starts + np.arange(LENGTH + 1), STOP).astype("int32")


def train_step(state, tokens, key):
    def loss_of(params):
        rngs = {"dropout": jax.random.fold_in(key, state.step)}
        logits = state.apply_fn(params, tokens[:, :-1], train=True, rngs=rngs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads), loss


def train(rate, jit=stable_jit, steps=60):
    data, key = batches(steps), jax.random.key(0)
    params = stable_jit(Transformer().init)(key, data[0, :, :-1], train=False)
    state = TrainState.create(apply_fn=Transformer().apply, params=params, tx=optax.adamw(rate))
    step, losses = jit(train_step), []
    for tokens in data:
        state, loss = step(state, tokens, key)
        losses.append(float(loss))
    return state.params, losses


@cond_dispatch
def decode(params, first):
    """Returns the tokens, padded with zeros, and how many there are."""
    tokens = jnp.zeros(LENGTH, "int32").at[0].set(first)
    for position in range(1, LENGTH):
        token = Transformer().apply(params, tokens[None], train=False)[0, position - 1].argmax()
        tokens = tokens.at[position].set(token)
        if token == STOP:
            return tokens, position + 1
    return tokens, LENGTH


if __name__ == "__main__":
    runs = {}
    for rate in (1e-4, 1e-3, 3e-3, 1e-2):
        with watch() as report:
            runs[rate] = train(rate)
        print(f"rate {rate:<7} final loss {runs[rate][1][-1]:.3f}   {report.compiles} compiles")
    best, _ = min(runs.values(), key=lambda run: run[1][-1])
    for first in (3, 8):
        tokens, length = decode(best, first)
        print(f"from {first}:", tokens.tolist()[:length])
