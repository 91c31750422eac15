"""A branch is compiled wherever it stands."""

import functools
import importlib
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, count_primitives

from jaxstable import cond_dispatch

POINTS = [jax.device_put(np.float32(x)) for x in (-2, 0.5, 3)]
BATCHES = [sign * np.arange(1.0, 7, dtype=np.float32).reshape(3, 2) for sign in (1, -1)]


def halve(x, limit=1):
    while x > limit:
        x = x / 2
    return x


class Base:
    def scale(self, x):
        return x * 2 if x > 0 else x


class Child(Base):
    __limit = 1

    def scale(self, x):
        while x > self.__limit:
            x = x - 1
        return super().scale(x)

    __call__ = scale

    @staticmethod
    def static(x):
        return halve(x)

    @classmethod
    def of_class(cls, x):
        return halve(x, cls.__limit)


class Clipped:
    def __init__(self, x):
        self.x = halve(x)

    @property
    def size(self):
        return self.x if self.x > 0 else -self.x


def decorated(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args) + 1

    return wrapper


PLACES = {
    "method": Child().scale,
    "callable": Child(),
    "static method": Child.static,
    "class method": Child.of_class,
    "constructor and property": lambda x: Clipped(x).size,
    "partial": functools.partial(halve, limit=0.25),
    "decorator": decorated(halve),
    "two lambdas on a line": (lambda x: x if x > 0 else 0.0, lambda x: -x if x > 1 else 1.0)[1],
    "no source": eval("lambda x: x * 2 if x > 0 and x < 1 else -x"),
    "map": lambda x: sum(map(halve, [x, x * 3])),
    "tree map": lambda x: jax.tree.map(halve, {"a": x, "b": [x * 3]}),
    "nested wrapper": lambda x: cond_dispatch(halve)(x) if x > 0 else x,
}


@pytest.mark.parametrize("name", PLACES)
def test_agrees_with_eager_python(name):
    function = PLACES[name]
    assert_close([cond_dispatch(function)(x) for x in POINTS], [function(jnp.asarray(x)) for x in POINTS])


def test_a_decorated_method():
    class Model:
        limit = 1

        @cond_dispatch
        def __call__(self, x):
            return halve(x, self.limit)

    model = Model()
    assert model(POINTS[2]) == 0.75
    model.limit = 2
    assert model(POINTS[2]) == 1.5


def test_an_edited_file_is_not_trusted(tmp_path, monkeypatch):
    path = tmp_path / "edited_module.py"
    path.write_text("def f(x):\n    return x * 2 if x > 0 else x\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    module = importlib.import_module("edited_module")
    path.write_text("def f(x):\n    return x * 30 if x > 0 else x\n")
    assert cond_dispatch(module.f)(POINTS[2]) == 6
    assert cond_dispatch(importlib.reload(module).f)(POINTS[2]) == 90


def test_an_ipython_cell():
    pytest.importorskip("IPython")
    cell = (
        "%config Completer.greedy = True\nimport jax.numpy as jnp\nfrom jaxstable import cond_dispatch\n"
        "@cond_dispatch\ndef f(x):\n    while jnp.abs(x) > 1:\n        x = x / 2\n    return x\n"
        "print('got', f(jnp.float32(3)))"
    )
    script = (
        "from IPython.core.interactiveshell import InteractiveShell as Shell; from traitlets.config import Config\n"
        f"Shell.instance(config=Config(HistoryManager=Config(enabled=False))).run_cell({cell!r})"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120, check=True)
    assert "got 0.75" in done.stdout


class Gated(nn.Module):
    @nn.compact
    def __call__(self, x):
        norm, drop = nn.BatchNorm(use_running_average=False), nn.Dropout(0.5, deterministic=False)
        dense = nn.Dense(2)
        if self.is_initializing() or x.sum() > 0:
            x = drop(norm(dense(x)))
        return drop(x) + jax.random.normal(self.make_rng("dropout"))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(nn.Dense(3)(x))


class Iterated(nn.Module):
    def setup(self):
        self.dense = Block()

    def __call__(self, x):
        y = self.dense(x)
        while jnp.abs(y).max() > 0.5:
            y = (y + jnp.tanh(self.dense(y)) / 8) / 2
        return y


class FirstCalledInALoop(nn.Module):
    @nn.compact
    def __call__(self, x):
        block = Block()
        while jnp.abs(x).max() > 0.5:
            x = (x + jnp.tanh(block(x)) / 8) / 2
        return x


class Counting(nn.Module):
    @nn.compact
    def __call__(self, x):
        steps = self.variable("batch_stats", "steps", lambda: jnp.int32(0))
        while x.sum() > 1:
            x = x / 2
            steps.value += 1
        return x


@pytest.mark.parametrize(
    "model", [Gated(), Iterated(), FirstCalledInALoop(), Counting()], ids=lambda model: type(model).__name__
)
def test_linen_statistics_and_keys_are_those_of_eager_apply(model):
    key = jax.random.key(0)
    variables = model.init({"params": key, "dropout": key}, BATCHES[0])
    for x in BATCHES:
        options = {"rngs": {"dropout": key}, "mutable": ["batch_stats"]}
        assert_close(cond_dispatch(model.apply)(variables, x, **options), model.apply(variables, x, **options))


def test_linen_branches_in_a_row_are_merged():
    class Deep(nn.Module):
        @nn.compact
        def __call__(self, x):
            for _ in range(8):
                x = nn.Dense(2)(x)
                if x.sum() > 0:
                    x = jnp.tanh(x)
            return x

    variables = Deep().init(jax.random.key(0), BATCHES[0])
    fast = cond_dispatch(Deep().apply)
    assert_close(fast(variables, BATCHES[1]), Deep().apply(variables, BATCHES[1]))
    assert count_primitives(jax.make_jaxpr(fast)(variables, BATCHES[1]).jaxpr, "cond") == 8


@pytest.mark.parametrize("is_argument", [True, False])
def test_nnx_state_follows_branches_and_loops(is_argument, nnx):
    class Stateful(nnx.Module):
        def __init__(self):
            self.norm = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
            self.drop = nnx.Dropout(0.5, rngs=nnx.Rngs(1))
            self.steps = nnx.Variable(jnp.int32(0))

        def __call__(self, x):
            if x.sum() > 0:
                x = self.drop(self.norm(x))
            while jnp.abs(x).max() > 1:
                x = self.drop(x) / 4
                self.steps[...] += 1
            return x

    model, reference = Stateful(), Stateful()
    fast = functools.partial(cond_dispatch(lambda m, x: m(x)), model) if is_argument else cond_dispatch(model)
    for x in BATCHES * 2:
        assert_close(fast(x), reference(jnp.asarray(x)))
        assert_close(*([m.steps[...], m.norm.mean[...], m.drop.rngs.count[...]] for m in (model, reference)))


def test_an_equinox_module():
    eqx = pytest.importorskip("equinox")

    class Model(eqx.Module):
        linear: eqx.nn.Linear

        def __call__(self, x):
            return self.shrink(self.linear(x)) if x.sum() > 0 else x

        def shrink(self, x):
            while jnp.abs(x).max() > 0.1:
                x = x / 2
            return x

    model = Model(eqx.nn.Linear(2, 2, key=jax.random.key(0)))
    for x in (BATCHES[0][0], BATCHES[1][0]):
        assert_close([cond_dispatch(model)(x), cond_dispatch(lambda m, v: m(v))(model, x)], [model(x)] * 2)


def test_container_that_an_arm_makes_and_fills():
    def doubled_if_positive(x):
        if x[0] > 0:
            parts = {}
            parts["x"] = x
            x = parts["x"] * 2
        return x

    fast = cond_dispatch(doubled_if_positive)
    for x in (jnp.ones(2), -jnp.ones(2)):
        assert_close(fast(x), doubled_if_positive(x))
