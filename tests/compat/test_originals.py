"""A user may put jaxstable's functions in place of JAX's own."""

import subprocess
import sys

import jax
import pytest

from jaxstable.compat import originals

# It runs in a new process, so that the modules that jaxstable imports at first use are imported after the swap.
SCRIPT = """
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxstable as js

jax.config.update("jax_num_cpu_devices", 2)
assert "jaxstable.flow.staging" not in sys.modules and "jaxstable.cache.compile" not in sys.modules
jax.jit = js.stable_jit
for name in ("scan", "while_loop", "fori_loop", "cond", "switch", "map"):
    setattr(lax, name, getattr(js, f"stable_{name}"))

x = jnp.arange(4.0)


def collatz(n):
    steps = 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


def sum_above_one(xs):
    total = 0.0
    for value in xs:
        if value > 1:
            total += value
    return total


def nested(x):
    return lax.fori_loop(0, 2, lambda i, x: lax.cond(i > 0, jax.jit(lambda x: x * 2), lambda x: x + 1, x), x)


def centred(x):
    return x - lax.pmean(x.mean(), "i")


specs = {"mesh": jax.sharding.Mesh(np.array(jax.devices()), ("i",)), "in_specs": jax.P("i"), "out_specs": jax.P("i")}
cases = {
    "jit": (jax.jit(lambda x: x * 2)(x), [0, 2, 4, 6]),
    "jit with options": (jax.jit(lambda x, n: x[:n], static_argnums=1)(x, 2), [0, 1]),
    "lower": (jax.jit(lambda x: x * 3).lower(x).compile()(x), [0, 3, 6, 9]),
    "scan": (lax.scan(lambda total, x: (total + x, total), 0.0, x)[1], [0, 0, 1, 3]),
    "while_loop": (lax.while_loop(lambda n: n < 9, lambda n: n * 2, 1), 16),
    "fori_loop": (lax.fori_loop(0, 4, lambda i, total: total + i, 0), 6),
    "cond": (lax.cond(False, lambda x: x, lambda x: x + 1, x), [1, 2, 3, 4]),
    "switch": (lax.switch(1, [lambda x: x, lambda x: x + 2], x), [2, 3, 4, 5]),
    "map": (lax.map(lambda x: x * x, x), [0, 1, 4, 9]),
    "nested": (jax.jit(nested)(x), [2, 4, 6, 8]),
    "grad": (jax.grad(lambda x: jax.jit(nested)(x).sum())(x), [2, 2, 2, 2]),
    "device mode": (js.cond_dispatch(collatz, mode="device")(6), collatz(6)),
    "host mode": (js.cond_dispatch(collatz, mode="host")(6), collatz(6)),
    "bounded loop": (js.cond_dispatch(collatz, max_iterations=20)(6), collatz(6)),
    "loop over an array": (js.cond_dispatch(sum_above_one)(x), 5),
    "two shapes": (js.cond_dispatch(lambda x: x[:2] if x.sum() > 0 else x)(x), [0, 1]),
    "shard_map": (jax.jit(jax.shard_map(centred, **specs))(x), [-1.5, -0.5, 0.5, 1.5]),
    "stable_shard_map": (js.stable_shard_map(centred, **specs)(x), [-1.5, -0.5, 0.5, 1.5]),
}
print("wrong:", [name for name, (result, expected) in cases.items() if result.tolist() != expected])
"""


@pytest.mark.parametrize("name", ["scan", "while_loop", "fori_loop", "cond", "switch", "map"])
def test_original_loop_or_branch_is_jaxs(name):
    assert getattr(originals, name) is getattr(jax.lax, name)


@pytest.mark.parametrize("name", ["jit", "shard_map", "eval_shape"])
def test_original_transform_is_jaxs(name):
    assert getattr(originals, name) is getattr(jax, name)


def test_calls_are_right_after_jaxs_functions_are_replaced_by_ours(tmp_path):
    script = tmp_path / "swapped.py"
    script.write_text(SCRIPT)
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout.strip()) == (0, "wrong: []"), done.stderr
