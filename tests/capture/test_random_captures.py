"""Random capture graphs, changed at random, give what eager Python gives."""

import collections
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jaxstable import stable_jit, stable_scan

pytestmark = pytest.mark.filterwarnings("ignore::jaxstable.RecompileWarning")
X = np.arange(1.0, 4.0, dtype=np.float32)

LEAVES = {
    "int": int,
    "float": lambda n: n / 4,
    "bool": lambda n: n > 0,
    "numpy": lambda n: X * n,
    "numpy scalar": np.float32,
    "jax": lambda n: jax.device_put(X * n),
    "jax scalar": lambda n: jax.device_put(np.int32(n)),
}
USES = (
    "x * {}",
    "jnp.maximum(x, {})",
    "x + (1 - {}) / 3",
    "x + float(np.asarray({}).sum())",
    "x + isinstance({}, float)",
    "scale({}, x)",
    "jax.lax.scan(lambda c, y: (c + y * {}, None), x, x)[0]",
)


class Plain:
    def __init__(self, value):
        self.value = value

    def get(self):
        return self.value

    held = property(get)


class Slotted:
    __slots__ = ("value",)
    __init__ = Plain.__init__


def set_value(holder, value):
    holder.value = value


def set_item(key):
    return lambda holder, value: holder.__setitem__(key, value)


def set_cell(function, value):
    function.__closure__[0].cell_contents = value


def with_globals(value):
    return eval("lambda: value", {"value": value})


# How to hold a value, the source text that reads it, and how to replace it.
HOLDERS = {
    "list": (lambda v: [v, 0], "[0]", set_item(0)),
    "end of a list": (lambda v: [0, v], "[-1]", set_item(1)),
    "dict": (lambda v: {"k": v}, "['k']", set_item("k")),
    "dict.get": (lambda v: {"k": v}, ".get('k')", set_item("k")),
    "deque": (lambda v: collections.deque([v]), "[0]", set_item(0)),
    "tuple": (lambda v: (v, 1), "[0]", None),
    "namespace": (lambda v: types.SimpleNamespace(value=v), ".value", set_value),
    "method": (Plain, ".get()", set_value),
    "property": (Plain, ".held", set_value),
    "slots": (Slotted, ".value", set_value),
    "class": (lambda v: type("Made", (), {"value": v}), ".value", set_value),
    "cell": (lambda v: lambda: v, "()", set_cell),
    "default": (lambda v: lambda v=v: v, "()", lambda f, v: setattr(f, "__defaults__", (v,))),
    "global": (with_globals, "()", lambda f, v: f.__globals__.update(value=v)),
    "partial": (lambda v: functools.partial(lambda v: v, v=v), "()", lambda p, v: p.keywords.update(v=v)),
}

leaves = st.tuples(st.sampled_from(list(LEAVES)), st.integers(-2, 3))
chains = st.tuples(st.lists(st.sampled_from(list(HOLDERS)), max_size=3), leaves, st.sampled_from(USES))
changes = st.tuples(st.integers(0, 2), st.integers(0, 3), leaves, st.sampled_from(["same", "new", "shared", "buffer"]))


def build(path, leaf):
    return functools.reduce(lambda value, name: HOLDERS[name][0](value), reversed(path), leaf)


def expression(number, path):
    return f"root{number}" + "".join(HOLDERS[name][1] for name in path)


def apply_change(namespace, paths, change):
    number, depth, (kind, n), how = change
    number %= len(paths)
    path = paths[number]
    old = eval(expression(number, path), namespace)
    if how == "buffer" and type(old) is np.ndarray:
        old[0] = n
        return
    leaf = LEAVES[kind](n)
    if how == "shared":
        leaf = eval(expression(0, paths[0]), namespace)
    elif how == "same":
        leaf = old + type(old)(n) if np.isscalar(old) else old + n
    depth = min(depth, len(path))
    replace = HOLDERS[path[depth - 1]][2] if depth else None
    if replace is None:
        namespace[f"root{number}"] = build(path, leaf)
    else:
        replace(eval(expression(number, path[: depth - 1]), namespace), build(path[depth:], leaf))


RUNS = {
    "jit": lambda f: stable_jit(f)(X),
    "scan": lambda f: stable_scan(lambda x, _: (f(x), None), X, length=1)[0],
}


@pytest.mark.parametrize(("run", "verify"), [("jit", "1"), ("jit", "0"), ("scan", "1")])
@settings(max_examples=20, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(chains, min_size=1, max_size=3), st.lists(changes, min_size=3, max_size=6))
def test_random_changes(monkeypatch, run, verify, graph, steps):
    monkeypatch.setenv("JAXSTABLE_VERIFY", verify)
    paths = [path for path, _, _ in graph]
    namespace = {"jax": jax, "jnp": jnp, "np": np, "scale": lambda k, x: k * x}
    lines = []
    for number, (path, (kind, n), use) in enumerate(graph):
        namespace[f"root{number}"] = build(path, LEAVES[kind](n))
        lines.append(f"    x = {use.format(expression(number, path))}\n")
    exec(f"def f(x):\n{''.join(lines)}    return x", namespace)
    for change in steps:
        with jax.disable_jit():
            expected = np.asarray(namespace["f"](jnp.asarray(X)))
        for _ in range(2):
            assert_close(RUNS[run](namespace["f"]), expected)
        apply_change(namespace, paths, change)
