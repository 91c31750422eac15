"""Newton's method with a line search fits a logistic regression. It keeps a history and prints its progress.

`float`, `math` and the progress line run on the host. The array work between them runs as compiled pieces.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxstable import cond_dispatch, watch

PENALTY = 1e-2


def dataset(seed, rows=200, columns=6):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(rows, columns))
    y = np.sign(x @ generator.normal(size=columns) + generator.logistic(size=rows))
    return jax.device_put((x.astype("float32"), y.astype("float32")))


def objective(w, x, y):
    return jax.nn.softplus(-y * (x @ w)).mean() + PENALTY / 2 * (w @ w)


@cond_dispatch
def fit(x, y, tolerance=1e-3, max_steps=30):
    """Returns the weights, and a record of each step."""
    w, history = jnp.ones(x.shape[1]), []
    for step in range(max_steps):
        loss, gradient = jax.value_and_grad(objective)(w, x, y)
        norm = float(jnp.linalg.norm(gradient))
        if not math.isfinite(norm):
            raise FloatingPointError(f"the gradient is {norm} at step {step}")
        history.append({"loss": float(loss), "norm": norm})
        print(f"step {step:2}  loss {loss:.4f}  gradient {norm:.0e}")
        if norm < tolerance:
            break
        direction = jnp.linalg.solve(jax.hessian(objective)(w, x, y), gradient)
        size = 1.0
        while objective(w - size * direction, x, y) > loss - 0.1 * size * (gradient @ direction):
            size /= 2
        w = w - size * direction
    else:
        print(f"not converged after {max_steps} steps")
    return w, history


if __name__ == "__main__":
    for seed in range(4):
        with watch() as report:
            _, history = fit(*dataset(seed))
        print(f"data set {seed}: {len(history)} steps, {report.compiles} compiles\n")
    print(fit.explain())
