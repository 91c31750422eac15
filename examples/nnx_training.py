"""An NNX training loop. The model, optimiser and metrics are updated in place, as under `nnx.jit`."""

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxstable import stable_jit


class Classifier(nnx.Module):
    def __init__(self, rngs):
        self.hidden, self.out = nnx.Linear(2, 32, rngs=rngs), nnx.Linear(32, 2, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(32, momentum=0.9, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return self.out(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


def points_in_a_circle(generator, count):
    x = generator.normal(size=(count, 2)).astype("float32")
    return x, (np.linalg.norm(x, axis=1) < 1.2).astype("int32")


def train_step(model, optimizer, x, labels):
    def loss_of(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()

    loss, grads = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, grads)
    return loss


def eval_step(model, accuracy, x, labels):
    accuracy.update(logits=model(x), labels=labels)


def train(jit=stable_jit, epochs=3):
    """Returns the loss of each step, and the accuracy after each epoch."""
    generator, model = np.random.default_rng(0), Classifier(nnx.Rngs(0))
    optimizer, accuracy = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param), nnx.metrics.Accuracy()
    fit, evaluate, losses, accuracies = jit(train_step), jit(eval_step), [], []
    for _ in range(epochs):
        model.train()
        losses += [fit(model, optimizer, *points_in_a_circle(generator, 64)) for _ in range(50)]
        model.eval()
        accuracy.reset()
        evaluate(model, accuracy, *points_in_a_circle(generator, 512))
        accuracies.append(float(accuracy.compute()))
    return jnp.stack(losses), accuracies


if __name__ == "__main__":
    losses, accuracies = train()
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}; accuracy by epoch {[round(a, 3) for a in accuracies]}")
    print(stable_jit(train_step).cache_info())
