"""Random capture graphs, changed at random, give what eager Python gives."""

import collections
import functools
import itertools
import os
import sys
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jaxstable import cond_dispatch, stable_jit, stable_scan

pytestmark = pytest.mark.filterwarnings("ignore::jaxstable.RecompileWarning")
X = np.arange(1.0, 4.0, dtype=np.float32)
EXAMPLES = int(os.environ.get("RANDOM_EXAMPLES", "25"))
PACKAGE_NUMBERS = itertools.count()
seeded = settings(
    max_examples=EXAMPLES, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)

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
    "x + np.array_equal({}, 1)",
    "x + len(str({}))",
    "x * np.min({} % 2 + 1)",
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


def unbound(value):
    return staticmethod(value) if isinstance(value, types.FunctionType | functools.partial) else value


def set_on_class(holder, value):
    type(holder).value = unbound(value)


def set_on_metaclass(holder, value):
    type(type(holder)).value = unbound(value)


def with_metaclass(value):
    return type("Meta", (type,), {"value": unbound(value)})("Made", (), {"get": lambda self: type(self).value})()


def thread_local(value):
    holder = threading.local()
    holder.value = value
    return holder


LIBRARY = """
import functools
def function(): return value
class Holder:
    @functools.wraps(function)
    def get(self): return value
"""


def installed(value):
    """A new module that counts as an installed package's."""
    module = types.ModuleType(f"random_package{next(PACKAGE_NUMBERS)}")
    module.__file__, module.value = f"/site-packages/{module.__name__}.py", value
    exec(compile(LIBRARY, module.__file__, "exec"), vars(module))
    sys.modules[module.__name__] = module
    return module


@pytest.fixture(autouse=True)
def forget_packages():
    yield
    for name in [name for name in sys.modules if name.startswith("random_package")]:
        del sys.modules[name]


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
    "class of an instance": (lambda v: type("Made", (), {"value": unbound(v)})(), ".value", set_on_class),
    "metaclass": (with_metaclass, ".get()", set_on_metaclass),
    "thread local": (thread_local, ".value", set_value),
    "installed global": (installed, ".value", set_value),
    "installed function": (installed, ".function()", set_value),
    "installed method": (installed, ".Holder().get()", set_value),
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
@seeded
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
        # Two keyed arrays with equal contents share an entry with one array, though their traces have other consts.
        if verify == "0" or change[-1] != "shared":
            apply_change(namespace, paths, change)


# The holders whose source text can also be assigned to.
ASSIGNABLE = [
    name for name, (_, text, _) in HOLDERS.items() if not text.endswith(")") and name not in ("tuple", "property")
]
WRITES = (
    "{0} = {0} * 0.5 + x",
    "{0} = x * 2",
    "{0} += 1",
    "log.append({0} * x)",
    "x, {0} = x + {0}, -x",
    "if x[0] > 0: {0} = {0} + x",
    "if x[0] > 0: log.append(x)",
)
written_chains = st.tuples(
    st.lists(st.sampled_from(list(HOLDERS)), max_size=2),
    st.sampled_from(ASSIGNABLE),
    st.tuples(st.sampled_from(["int", "float", "jax", "jax scalar"]), st.integers(-2, 3)),
    st.sampled_from(WRITES),
)


@seeded
@given(st.lists(written_chains, min_size=1, max_size=3), st.lists(changes, min_size=3, max_size=4))
def test_random_writes(graph, steps):
    paths = [[*path, last] for path, last, _, _ in graph]
    places = [expression(number, path) for number, path in enumerate(paths)]
    # Each place is read in the end, so that no constant is a matter of the trace alone.
    lines = [write.format(place) for place, (*_, write) in zip(places, graph)] + [f"return x + {' + '.join(places)}"]
    source = "def f(x):\n" + "".join(f"    {line}\n" for line in lines)

    def run(wrap):
        namespace = {
            f"root{n}": build(paths[n], LEAVES[kind](value)) for n, (_, _, (kind, value), _) in enumerate(graph)
        }
        namespace["log"], seen = [], []
        exec(source, namespace)
        for number, depth, (_, value), _ in steps:
            for sign in (1, 1, -1):
                seen.append(wrap(namespace["f"])(jnp.asarray(X * sign)))
                seen.append([np.float32(0) + np.asarray(eval(place, namespace), np.float32) for place in places])
            apply_change(namespace, paths, (number, depth, ("jax", value), "new"))
        return seen, namespace["log"]

    assert_close(run(cond_dispatch if "if " in source else stable_jit), run(lambda f: f))
