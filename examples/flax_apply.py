"""A small Flax model's `apply`, jitted where it is called."""

import flax.linen as nn
import jax
from comparison import CALLS, compare, show

from jaxstable import stable_jit


class Classifier(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.classes)(nn.relu(nn.Dense(32)(x)))


def run():
    inputs = list(jax.random.normal(jax.random.key(0), (CALLS, 16)))
    variables = Classifier(10).init(jax.random.key(1), inputs[0])
    return compare(
        "3. Flax apply jitted at the call site",
        lambda n: jax.jit(Classifier(10).apply)(variables, inputs[n]),
        lambda n: stable_jit(Classifier(10).apply)(variables, inputs[n]),
    )


if __name__ == "__main__":
    show([run()])
