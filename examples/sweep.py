"""A learning-rate sweep with cross-validation, in plain JAX. It does not import jaxstable.

python -m jaxstable examples/sweep.py          # where does it compile?
python -m jaxstable --fix examples/sweep.py    # the same results, without the repeats
"""

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState

RATES, FOLDS, STEPS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3), 5, 100


class Mlp(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(3):
            x = nn.gelu(nn.Dense(32)(x))
        return nn.Dense(1)(x)[:, 0]


@jax.jit
def train_step(state, x, y):
    grads = jax.grad(lambda params: ((state.apply_fn(params, x) - y) ** 2).mean())(state.params)
    return state.apply_gradients(grads=grads)


def validation_loss(rate, train, held_out):
    model = Mlp()
    params = jax.jit(model.init)(jax.random.key(0), train[0])
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(rate))
    for _ in range(STEPS):
        state = train_step(state, *train)
    x, y = held_out
    return float(jax.jit(lambda params: ((model.apply(params, x) - y) ** 2).mean())(state.params))


def sweep(rates=RATES, folds=FOLDS):
    x = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
    y = np.sin(x.sum(axis=1))
    held_out = [np.arange(len(x)) % folds == fold for fold in range(folds)]
    return {
        rate: np.mean([validation_loss(rate, (x[~rows], y[~rows]), (x[rows], y[rows])) for rows in held_out])
        for rate in rates
    }


if __name__ == "__main__":
    for rate, loss in sweep().items():
        print(f"rate {rate:<6} validation loss {loss:.3f}")
