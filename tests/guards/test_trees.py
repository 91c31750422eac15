"""A large tree that is checked from a table is checked as strictly as by lines of code."""

import collections
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, python_calls

import jaxstable as js
from jaxstable.guards import trees

X = jnp.arange(3.0)
Pair = collections.namedtuple("Pair", "first second")


def large_tree():
    layers = {f"layer{n}": {"w": X, "pair": (X, [X])} for n in range(trees.MIN_CHECKS // 8)}
    return {"layers": layers, "name": "small", "head": X + 1}


def summary(tree):
    """Depends on every type, key and length in the tree, and takes two of its arrays."""
    layer = tree["layers"]["layer7"]
    shapes = [(leaf.shape, leaf.dtype.name) for leaf in jax.tree.leaves(tree["layers"])]
    signature = sum(f"{jax.tree.structure(tree)}{shapes}{tree['name']}".encode())
    return tree["head"] * layer["pair"][0] + signature


CHANGES = {
    "a shape": lambda layer: layer.update(w=jnp.ones(4)),
    "a dtype": lambda layer: layer.update(w=jnp.arange(3)),
    "another key": lambda layer: layer.update(v=layer.pop("w")),
    "one more key": lambda layer: layer.update(b=X),
    "one key fewer": lambda layer: layer.pop("w"),
    "a longer list": lambda layer: layer["pair"][1].append(X),
    "a list for a tuple": lambda layer: layer.update(pair=list(layer["pair"])),
    "a subclass for a tuple": lambda layer: layer.update(pair=Pair(*layer["pair"])),
    "a tree for an array": lambda layer: layer.update(w=[X]),
    "None for an array": lambda layer: layer.update(w=None),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen(wrap, change):
    fast, tree = wrap(summary), large_tree()
    for _ in range(3):
        assert_close(fast(tree), summary(tree))
    CHANGES[change](tree["layers"]["layer20"])
    assert_close(fast(tree), summary(tree), 1e-7)


def test_new_values_are_a_hit_and_the_rest_of_the_tree_keeps_its_checks():
    fast, tree = js.stable_jit(summary), large_tree()
    fast.clear_cache()
    fast(tree)
    (row,) = fast._self_runner.table.rows
    assert len(inspect.getsourcelines(row.check)[0]) < 40
    tree["layers"]["layer7"]["pair"] = X * 5, [np.ones(3, np.float32)]
    with python_calls("summary") as traced:
        result = fast(tree)
    assert traced == []
    assert_close(result, summary(tree), 1e-7)
    tree["name"] = "large"
    assert_close(fast(tree), summary(tree), 1e-7)
