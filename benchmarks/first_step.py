"""Prints the seconds that the first train step takes in this process: `python first_step.py (jax | jaxstable)`."""

import pathlib
import runpy
import sys
import time

import jax
import optax
from flax.training.train_state import TrainState

import jaxstable

if __name__ == "__main__":
    example = runpy.run_path(str(pathlib.Path(__file__).parent.parent / "examples" / "linen_transformer.py"))
    model, (tokens,), key = example["Transformer"](), example["batches"](1), jax.random.key(0)
    params = jax.jit(model.init, static_argnames="train")(key, tokens[:, :-1], train=False)
    state = jax.block_until_ready(TrainState.create(apply_fn=model.apply, params=params, tx=optax.adamw(1e-3)))
    jit = {"jax": jax.jit, "jaxstable": jaxstable.stable_jit}[sys.argv[1]]
    start = time.perf_counter()
    jax.block_until_ready(jit(example["train_step"])(state, tokens, key))
    print(time.perf_counter() - start)
