"""A call returns what eager Python would, whatever happened to the captured state since the last one."""

import collections
import dataclasses
import enum
import functools
import heapq
import importlib
import itertools
import logging
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, assert_settles, python_calls, random_vectors, xla_compiles
from jax import lax

from jaxstable import stable_jit

X = np.arange(1.0, 4.0, dtype=np.float32)


def run_cell(source, **names):
    namespace = {
        "__name__": "cell",
        **{m.__name__: m for m in (collections, dataclasses, enum, functools, heapq, itertools, types, jax)},
        **{"jnp": jnp, "np": np, "lax": lax, **names},
    }
    exec(compile(source, "<cell>", "exec"), namespace)
    return namespace


CHANGES = {
    "global": ("k = 2\nf = lambda x: x * k", "k = 3"),
    "type of a number": ("k = 1\nf = lambda x: x * isinstance(k, bool)", "k = True"),
    "sign of zero": ("k = (0.0,)\nf = lambda x: jnp.copysign(x, k[0])", "k = (-0.0,)"),
    "slice": ("k = slice(0, 1)\nf = lambda x: x[k]", "k = slice(1, 2)"),
    "default": ("def f(x, k=2): return x * k", "f.__defaults__ = (3,)"),
    "keyword default": ("def f(x, *, k=2): return x * k", "f.__kwdefaults__['k'] = 3"),
    "code": ("f = lambda x: x + 1", "f.__code__ = (lambda x: x + 2).__code__"),
    "function attribute": ("def g(): pass\ng.k = 2\nf = lambda x: x * g.k", "g.k = 3"),
    "attribute of a jit": ("g = jax.jit(jnp.sin)\ng.k = 2\nf = lambda x: g(x) * g.k", "g.k = 3"),
    "shadowed builtin": ("f = lambda x: abs(x)", "abs = lambda x: -x"),
    "class attribute": ("class C: k = 2\nc = C()\nf = lambda x: x * c.k", "C.k = 3"),
    "dunder class attribute": ("class C: __k__ = 2\nf = lambda x: x * C().__k__", "C.__k__ = 3"),
    "list in a dunder": (
        "class C:\n __k__ = [2]\n def m(s): return [each.__k__[0] for each in [s]][0]\nf = lambda x: x * C().m()",
        "C.__k__[0] = 3",
    ),
    "attribute of an enum member": (
        "class E(enum.Enum):\n A = 2\n def __init__(s, k): s.table = {'k': k}\ne = E.A\nf = lambda x: x * e.table['k']",
        "e.table['k'] = 3",
    ),
    "new attribute of an enum member": ("e = enum.Enum('E', 'A').A\nf = lambda x: x * getattr(e, 'k', 2)", "e.k = 3"),
    "frompyfunc": ("k = 2\ng = np.frompyfunc(lambda v: v * k, 1, 1)\nf = lambda x: x * g(1)", "k = 3"),
    "virtual subclass": (
        "import abc\nclass A(abc.ABC): pass\nclass B: pass\nb = B()\nf = lambda x: x * isinstance(b, A)",
        "A.register(B)",
    ),
    "instance over class": ("class C: k = 2\nc = C()\nf = lambda x: x * c.k", "c.k = 3"),
    "base class": ("class B: k = 2\nclass C(B): pass\nf = lambda x: x * C().k", "B.k = 3"),
    "method": ("class C:\n def m(s): return 2\nc = C()\nf = lambda x: x * c.m()", "C.m = lambda s: 3"),
    "method on instance": ("class C:\n def m(s): return 2\nc = C()\nf = lambda x: x * c.m()", "c.m = lambda: 3"),
    "super": (
        "class B:\n def m(s): return s.k\nclass C(B):\n def m(s): return super().m()\n"
        "c = C(); c.k = 2\nf = lambda x: x * c.m()",
        "c.k = 3",
    ),
    "property": ("k = 2\nclass C:\n p = property(lambda s: k)\nc = C()\nf = lambda x: x * c.p", "k = 3"),
    "classmethod": ("class C:\n k = 2\n m = classmethod(lambda c: c.k)\nf = lambda x: x * C.m()", "C.k = 3"),
    "__getattr__": (
        "d = {'k': 2}\nclass C:\n __getattr__ = lambda s, n: d[n]\nc = C()\nf = lambda x: x * c.k",
        "d['k'] = 3",
    ),
    "slots": ("class C: __slots__ = ('k',)\nc = C(); c.k = 2\nf = lambda x: x * c.k", "c.k = 3"),
    "new attribute": ("c = types.SimpleNamespace()\nf = lambda x: x * getattr(c, 'k', 2)", "c.k = 3"),
    "lying __eq__": (
        "class C:\n __eq__ = lambda s, o: True\n __hash__ = lambda s: 0\nc = C(); c.k = 2\nf = lambda x: x * c.k",
        "c = C(); c.k = 3",
    ),
    "enum": ("E = enum.Enum('E', 'a b')\ne = E.a\nf = lambda x: x * e.value", "e = E.b"),
    "dict order": ("d = {'a': 1, 'b': 2}\nf = lambda x: x * next(iter(d.values()))", "d['a'] = d.pop('a')"),
    "new key": ("d = {}\nf = lambda x: x * d.get('k', 2)", "d['k'] = 3"),
    "bound builtin": ("d = {'k': 2}\nget = d.get\nf = lambda x: x * get('k')", "d['k'] = 3"),
    "dict view": ("d = {'k': 2}\nv = d.values()\nf = lambda x: x * sum(v)", "d['k'] = 3"),
    "long list": ("v = list(range(50))\nf = lambda x: x * sum(v)", "v[30] = 0"),
    "set": ("s = {1}\nf = lambda x: x * (2 in s)", "s.add(2)"),
    "deque": ("q = collections.deque([1, 2])\nf = lambda x: x * q[0]", "q.rotate()"),
    "partial keywords": ("f = functools.partial(lambda x, k: x * k, k=2)", "f.keywords['k'] = 3"),
    "metadata of a treedef": (
        "k = [2]\nt = jax.tree.structure(jax.tree_util.Partial(lambda x: x * k[0]))\nf = lambda x: t.unflatten([])(x)",
        "k[0] = 3",
    ),
    "array through a no-op": ("a = jnp.ones(3)\nf = lambda x: x * a * sum(a.reshape(3).tolist())", "a = a + 1"),
    "module imported by name": (
        "import importlib, string\nstring.example = 2\nf = lambda x: x * importlib.import_module('string').example",
        "string.example = 3",
    ),
    "module from importlib's __import__": (
        "import importlib, string\nstring.example = 2\nf = lambda x: x * importlib.__import__('string').example",
        "string.example = 3",
    ),
    "module that a function is from": (
        "import inspect, string\nstring.example = 2\nf = lambda x: x * inspect.getmodule(string.capwords).example",
        "string.example = 3",
    ),
    "value from a dotted name": (
        "import pydoc, string\nstring.example = 2\nf = lambda x: x * pydoc.locate('string.example')",
        "string.example = 3",
    ),
    "numpy view": ("a = np.ones(6)\nb = a[::2]\nf = lambda x: x * b", "a[2] = 5"),
    "numpy in Python": ("a = np.ones(3)\nf = lambda x: x * float(a.sum())", "a[0] = 5"),
    "numpy 0-d": ("a = np.array(2.0)\nf = lambda x: x * a", "a[...] = 5"),
    "array in Python": ("a = jnp.array(2)\nf = lambda x: x[: int(a)].sum()", "a = jnp.array(3)"),
    "arrays that were one": ("a = b = jnp.ones(3)\nf = lambda x: x * (2 if a is b else 3) + a + b", "b = jnp.ones(3)"),
    "arrays that become one": ("a, b = jnp.ones(3), jnp.ones(3)\nf = lambda x: x * (2 if a is b else 3)", "b = a"),
    "dicts that become one": (
        "a, b = {'k': 1}, {'k': 1}\ndef f(x):\n a['k'] = 5\n y = x * b['k']\n a['k'] = 1\n return y",
        "b = a",
    ),
    "table keyed by id": ("w = jnp.ones(3)\nt = {id(w): 2}\nf = lambda x: x * w * t.get(id(w), 7)", "t[id(w)] = 3"),
    "error caught inside": (
        "a = jnp.array(2.0)\ndef f(x):\n try: k = float(a)\n except TypeError: k = 0\n return x * k",
        "a = jnp.array(3.0)",
    ),
    "global set for a moment": (
        "w = jnp.ones(3)\nk = 1\nhelper = lambda x: x * k\n"
        "def f(x):\n global k\n k = 5\n y = helper(x) * w\n k = 1\n return y",
        "w = w + 1",
    ),
    "globals()": ("k = 2\nf = lambda x: x * globals()['k']", "k = 3"),
    "eval": ("k = 2\nf = lambda x: x * eval('k')", "k = 3"),
    "user's module": ("m = types.ModuleType('m'); m.k = 2\nf = lambda x: x * m.k", "m.k = 3"),
    "class body": ("k = 2\ndef f(x):\n class C: j = k\n return x * C.j", "k = 3"),
    "comprehension": ("k = 2\nf = lambda x: sum([x * k for _ in range(2)])", "k = 3"),
    "match": (
        "c = types.SimpleNamespace(k=2)\ndef f(x):\n match c:\n  case types.SimpleNamespace(k=k): return x * k",
        "c.k = 3",
    ),
    "context variable": (
        "import contextvars\nv = contextvars.ContextVar('v', default=2)\nf = lambda x: x * v.get()",
        "v.set(3)",
    ),
    "thread local": ("import threading\nt = threading.local(); t.k = 2\nf = lambda x: x * t.k", "t.k = 3"),
    "super past a base": (
        "class A:\n def m(s): return 2\nclass B(A): pass\nclass C(B):\n def m(s): return super().m()\n"
        "c = C()\nf = lambda x: x * c.m()",
        "B.m = lambda s: 3",
    ),
    "behind a decorator": (
        "passing = lambda g: lambda *args: g(*args)\nread = passing(lambda c: c.k)\n"
        "c = types.SimpleNamespace(k=2)\nf = lambda x: x * read(c)",
        "c.k = 3",
    ),
    "computed key": ("d = {'a': [2]}\nname = 'a'\nf = lambda x: x * d[name][0]", "d['a'][0] = 3"),
    "slot with underscores": (
        "class C: __slots__ = ('__k__',)\nc = C(); c.__k__ = 2\nf = lambda x: x * [c][0].__k__",
        "c.__k__ = 3",
    ),
    "__new__ of a namedtuple": (
        "k = 2\nclass P(collections.namedtuple('P', 'a')):\n def __new__(c): return super().__new__(c, k)\n"
        "f = lambda x: x * P().a",
        "k = 3",
    ),
    "base of a metaclass": (
        "k = 2\nclass M(type): __call__ = lambda c: k\nclass N(M): pass\nclass C(metaclass=N): pass\n"
        "f = lambda x: x * C()",
        "k = 3",
    ),
    "wrapped __init__ of a dataclass": (
        "k = 2\nC = dataclasses.make_dataclass('C', [])\n"
        "C.__init__ = functools.wraps(C.__init__)(lambda s: setattr(s, 'k', k))\nf = lambda x: x * C().k",
        "k = 3",
    ),
    "default of a dataclass with slots": (
        "class D: k = 2\nd = D()\nC = dataclasses.make_dataclass('C', [('d', D, d)], slots=True)\n"
        "f = lambda x: x * C().d.k",
        "d.k = 3",
    ),
    "metadata of a field": (
        "m = {'k': 2}\nC = dataclasses.make_dataclass('C', [('a', int, dataclasses.field(metadata=m))])\n"
        "f = lambda x: x * dataclasses.fields(C)[0].metadata['k']",
        "m['k'] = 3",
    ),
    "ufunc on a class": ("class C: g = np.sin\nf = lambda x: x * [C()][0].g(1)", "C.g = np.cos"),
    "_missing_ of an enum": (
        "k = 2\nclass E(enum.Enum):\n A = 2; B = 3; C = 4\n _missing_ = classmethod(lambda c, v: c(k))\n"
        "f = lambda x: x * E(0).value",
        "k = 3",
    ),
    "argument of an alias": ("class C: k = 2\nA = list[C]\nf = lambda x: x * A.__args__[0].k", "C.k = 3"),
    "generic class": (
        "import typing\nclass C(typing.Generic[typing.TypeVar('T')]): k = 2\nA = C[int]\nf = lambda x: x * A().k",
        "C.k = 3",
    ),
    "Annotated": (
        "import typing\nk = [2]\nA = typing.Annotated[int, k]\nf = lambda x: x * A.__metadata__[0][0]",
        "k[0] = 3",
    ),
    "unflatten rule": (
        "k = 2\nclass T: pass\njax.tree_util.register_pytree_node(T, lambda t: ((), None), lambda *_: k)\n"
        "t = T()\nf = lambda x: x * jax.tree.map(abs, t)",
        "k = 3",
    ),
    "name of a function": (
        "gs = [lambda: 0]\nf = lambda x: x * sum(len(g.__name__) for g in gs)",
        "gs[0].__name__ = 'g'",
    ),
    "name of a class": ("class C: pass\nf = lambda x: x * len(type(C()).__name__)", "C.__name__ = 'Longer'"),
    "time zone": (
        "import datetime as d\nt = d.datetime(2024, 1, 1, 9, tzinfo=d.UTC)\nf = lambda x: x * t.hour",
        "t = t.astimezone(d.timezone(d.timedelta(hours=2)))",
    ),
    "spelling of a path": (
        "from pathlib import PureWindowsPath as P\np = P('a')\nf = lambda x: x * ord(p.name)",
        "p = P('A')",
    ),
    "sign of a NaN": ("k = float('nan')\nf = lambda x: x * np.copysign(1, k)", "k = -k"),
    "subclass of a constant": (
        "import fractions\nclass F(fractions.Fraction): pass\nq = F(1); q.k = 2\nf = lambda x: x * q.k",
        "q.k = 3",
    ),
    "device of a small array": (
        "a = jnp.ones(1)\nf = lambda x: x * a.device.id",
        "a = jax.device_put(a, jax.devices()[1])",
    ),
    "error that NumPy swallows": ("a = jnp.ones(2)\nf = lambda x: x * np.array_equal(a, [1, 1])", "a = a + 1"),
    "error that getattr swallows": (
        "a = jnp.ones(1)\nf = lambda x: x * getattr(a, 'device', jax.devices()[2]).id",
        "a = jax.device_put(a, jax.devices()[1])",
    ),
    "error inside a scan": (
        "a = jnp.ones(2)\nf = lambda x: lax.scan(lambda c, _: (c * np.array_equal(a, [1, 1]), 0), x, length=1)[0]",
        "a = a + 1",
    ),
    "mask error caught inside": (
        "m = jnp.array([True, False, True])\ndef f(x):\n try: return x * jnp.ones(3)[m].sum()\n"
        " except IndexError: return x",
        "m = m | True",
    ),
    "format error caught inside": (
        "a = jnp.array(2.0)\ndef f(x):\n try: return x * float(f'{a:.1f}')\n except TypeError: return x",
        "a = a + 1",
    ),
    "test for a tracer": (
        "a = jnp.ones(3)\nf = lambda x: x * (0 if isinstance(a, jax.core.Tracer) else a)",
        "a = a + 1",
    ),
    "subclasses": ("class B: pass\nf = lambda x: x * len(B.__subclasses__())", "class C(B): pass"),
    "text of an array": ("a = jnp.array(2)\nf = lambda x: x * {'2': 2, '3': 3}.get(f'{a}', 0)", "a = a + 1"),
    "array of a class through asarray": (
        "class C: a = jnp.ones(3)\nf = lambda x: x * C.a * np.asarray(jnp.asarray(C.a)).max()",
        "C.a = C.a + 1",
    ),
    "array of a class through T": (
        "class C: a = jnp.ones(3)\nf = lambda x: x * C.a * max(C.a.T.tolist())",
        "C.a = C.a + 1",
    ),
    "id of an object in a loop": (
        "cs = [types.SimpleNamespace(w=jnp.ones(3))]\nt = {id(cs[0]): 2}\n"
        "f = lambda x: sum(x * c.w * t.get(id(c), 7) for c in cs)",
        "kept = cs[0]; cs[0] = types.SimpleNamespace(w=kept.w)",
    ),
    "global behind singledispatch": (
        "k = 2\ng = functools.singledispatch(abs)\ng.register(int, lambda v: k)\nf = lambda x: x * g(1)",
        "k = 3",
    ),
    "mock that records its calls": (
        "from unittest import mock\nm = mock.Mock(return_value=2)\nf = lambda x: x * m()",
        "m.return_value = 3",
    ),
    "singledispatch": (
        "g = functools.singledispatch(lambda v: 2)\nf = lambda x: x * g(1)",
        "g.register(int, lambda v: 3)",
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_change_is_seen(name):
    source, change = CHANGES[name]
    cell = run_cell(source)
    fast, before = stable_jit(cell["f"]), cell["f"](X)
    for _ in range(2):
        assert_close(fast(X), before)
    exec(change, cell)
    after = cell["f"](X)
    assert not np.array_equal(before, after)
    for _ in range(2):
        assert_close(fast(X), after)
    if change == "k = 3":  # by now `k` may be an input
        cell["k"] = 4
        assert_close(fast(X), run_cell(source.replace("k = 2", "k = 4"))["f"](X))


@pytest.mark.parametrize(
    "call",
    [
        "jitted(x)",
        "remat(x)",
        "lax.cond(True, g, g, x)",
        "lax.fori_loop(0, 1, body, x)",
        "lax.scan(step, x, length=1)[0]",
        "lax.reduce(x, 0.0, combine, (0,))",
        "lax.reduce((x, x), (0.0, 0.0), combine_pairs, (0,))",
        "x.at[0].apply(g)",
        "jnp.piecewise(x, [x > 0], [g])",
        "vectorized(x)",
        "ufunc(x)",
    ],
)
def test_jaxs_own_caches_do_not_serve_a_retrace(call):
    source = (
        "g = lambda x: x * k\nbody = lambda i, x: x * k\nstep = lambda x, _: (x * k, None)\n"
        "combine = lambda a, b: jnp.maximum(jnp.maximum(a, b), 10.0 * k)\n"
        "combine_pairs = lambda a, b: (combine(a[0], b[0]), a[1] + b[1])\n"
        "jitted, remat, vectorized, ufunc = jax.jit(g), jax.checkpoint(g), jnp.vectorize(g), jnp.frompyfunc(g, 1, 1)\n"
        f"f = lambda x: {call}"
    )
    cell, x = run_cell(source), jnp.asarray(X)
    for k in (2, 3, 4):
        cell["k"] = k
        assert_close(stable_jit(cell["f"])(x), run_cell(source, k=k)["f"](x))


def test_a_swallowed_error_about_a_scalar_argument_makes_it_static():
    def f(x, n):
        return x * np.array_equal(n + 1, 3)

    assert_close([stable_jit(f)(X, n) for n in (2, 3)], [f(X, n) for n in (2, 3)])


def test_printing_a_captured_array_leaves_it_an_input(capsys, caplog):
    def make(w):
        def shown(x):
            print(w, f"w is {w}")
            logging.getLogger("example").warning("%s", w)
            return x * w

        return shown

    assert_settles(lambda w: stable_jit(make(w))(X), lambda w: X * w, random_vectors(), untraced="shown")


@pytest.mark.parametrize(
    "name, read, replacement",
    [
        ("version_info", "(sys.version_info < (9,))", (9, 0)),
        ("version_info", "sys.version_info[0]", (9, 0)),
        ("float_info", "sys.float_info.dig", types.SimpleNamespace(dig=6)),
    ],
)
def test_constant_of_the_interpreter_is_a_hit_until_it_is_replaced(name, read, replacement, monkeypatch):
    f = run_cell(f"def f(x): return x * {read}", sys=sys)["f"]
    fast = stable_jit(f)
    assert_settles(fast, f, [X, X + 1], untraced="f")
    with monkeypatch.context() as patch:
        patch.setattr(sys, name, replacement)
        got, expected = fast(X), f(X)
    assert_close(got, expected)


def test_a_cell_that_has_only_moved_is_a_hit():
    def wave_below(comments):
        return run_cell("# a comment\n" * comments + "def wave(x):\n return sum(map(lambda y: y * 2, [x]))")["wave"]

    assert_settles(lambda n: stable_jit(wave_below(n))(X), lambda n: X * 2, range(3), untraced="wave")


def test_a_copied_jit_function_is_not_stale():
    cell = run_cell("import copy\nk = 2\ng = copy.deepcopy(jax.jit(lambda x: x * k))\nf = lambda x: g(x)")
    for cell["k"] in (2, 3):
        assert_close(stable_jit(cell["f"])(X), X * cell["k"])


def test_relative_import_that_shares_a_name_with_a_library(tmp_path, monkeypatch):
    package = tmp_path / "relative_example"
    package.mkdir()
    (package / "types.py").write_text("k = 2")
    (package / "__init__.py").write_text("def f(x):\n    from .types import k\n    return x * k")
    monkeypatch.syspath_prepend(tmp_path)
    fast = stable_jit(importlib.import_module("relative_example").f)
    fast(X), fast(X)
    sys.modules["relative_example.types"].k = 3
    assert_close(fast(X), X * 3)


COUNTERS = {
    "global": ("n = 0", "global n; n += 1", "n"),
    "attribute": ("c = types.SimpleNamespace(n=0)", "c.n += 1", "c.n"),
    "attribute beside an array": ("c = types.SimpleNamespace(n=0, w=w)", "c.n += 1; x = x + 0 * c.w", "c.n"),
    "class attribute": ("class C: n = 0", "C.n += 1", "C.n"),
    "function attribute": ("def g(): pass\ng.n = 0", "g.n += 1", "g.n"),
    "dict item": ("d = {'n': 0}", "d['n'] += 1", "d['n']"),
    "list item": ("d = [0]", "d[0] = d[0] + 1", "d[0]"),
    "Counter": ("d = collections.Counter()", "d['n'] += 1", "d['n']"),
    "defaultdict": ("d = collections.defaultdict(int)", "d['n'] += 1", "d['n']"),
    "log": ("log = []", "log.append(x.shape)", "len(log)"),
    "nonlocal": (
        "def make():\n n = 0\n def bump():\n  nonlocal n; n += 1\n return bump, lambda: n\nbump, get = make()",
        "bump()",
        "get()",
    ),
}


@pytest.mark.parametrize("name", COUNTERS)
def test_trace_counter_settles_and_lands_on_the_users_object(name):
    setup, write, count = COUNTERS[name]
    cell = run_cell(f"{setup}\ndef f(x):\n {write}\n return x * w", w=jnp.ones(3))
    stable_jit(cell["f"]).clear_cache()
    for scale in (1.0, 2.0, 3.0):
        cell["w"] = jnp.asarray(X * scale)
        assert_close(stable_jit(cell["f"])(X), X * X * scale)
    assert eval(count, cell) == 1


ADVANCING = {
    "global": "n = 0\ndef f(x):\n global n\n n += 1\n return x * w * n",
    "attribute": "c = types.SimpleNamespace(n=0, w=w)\ndef f(x):\n c.n += 1\n return x * c.w * c.n",
    "pop": "v = [1, 2, 3, 4, 5, 6]\nf = lambda x: x * w * v.pop()",
    "heap": "v = [1, 2, 3, 4, 5, 6]\nf = lambda x: x * w * heapq.heappop(v)",
    "list through an alias": "v = []\ndef f(x):\n u = v\n u += [1]\n return x * w * len(v)",
    "iterator": "it = itertools.count(1)\nf = lambda x: x * w * next(it)",
    "generator": "rng = np.random.default_rng(0)\nf = lambda x: x * w * rng.normal(size=3)",
    "numpy attribute": "c = types.SimpleNamespace(a=np.ones(3))\ndef f(x):\n c.a += 1\n return x * w * c.a",
    "numpy out=": "a = np.ones(3)\nf = lambda x: x * w * np.add(a, 1, out=a).sum()",
    "numpy by position": "a = np.ones(3)\nf = lambda x: x * w * np.add(a, 1, a).sum()",
    "numpy after use": "a = np.ones(3, 'f')\ndef f(x):\n y = jax.block_until_ready(w * a)\n a[:] += 1\n return y",
    "needed array too": "n = [0]\nm = jnp.array(2)\ndef f(x):\n n[0] += 1\n return x * n[0] * int(m)",
    "memo": "memo = {}\ndef f(x):\n if 'k' not in memo: memo['k'] = 4\n return x * w * memo['k']",
}


@pytest.mark.parametrize("name", ADVANCING)
def test_state_that_is_read_back_advances_as_in_eager_python(name):
    ours, eager = (run_cell(ADVANCING[name], w=jnp.asarray(X)) for _ in range(2))
    fast = stable_jit(ours["f"])
    for _ in range(5):
        assert_close(fast(X), eager["f"](X))


SWEEPS = {
    "direct": lambda p: lambda x: x * p,
    "difference": lambda p: lambda x: x * ((1 + p * 1e-9) - 1) * 1e9,
    "isinstance": lambda p: lambda x: x * p + isinstance(p, float),
    "type test": lambda p: lambda x: x * p + (type(p * 2) is float),
    "in a scan": lambda p: lambda x: lax.scan(lambda c, y: (c * (1 - p) + y, None), 0.0, x)[0],
    "in a new jit": lambda p: lambda x: jax.jit(lambda y: y * (1 - p))(x),
    "under checkpoint": lambda p: jax.grad(lambda x: jax.checkpoint(lambda y: jnp.sin(y * (1 - p)).sum())(x)),
    "half precision": lambda p: lambda x: (jnp.asarray(x, jnp.float16) * p).astype(float),
    "numpy scalar": lambda p: functools.partial(lambda k, x: x * k, np.float64(p)),
    "jax.nn": lambda p: lambda x: jax.nn.leaky_relu(-x, p) + jax.nn.elu(-x, p),
}


@pytest.mark.parametrize("name", SWEEPS)
def test_float_sweep_compiles_at_most_twice(name):
    sweep = (0.5, 0.25, 1.0, 0.0, 0.125, 2.0)
    with xla_compiles() as compiled:
        found = [stable_jit(SWEEPS[name](p))(X) for p in sweep]
    assert len(compiled) <= 2
    assert_close(found, [SWEEPS[name](p)(X) for p in sweep])


def test_float_that_flows_into_jax_stops_being_traced():
    def make(rate):
        def scaled(x):
            return jnp.maximum(x, rate) * rate

        return scaled

    assert_settles(lambda p: stable_jit(make(p))(X), lambda p: make(p)(X), [0.1, 0.2, 0.3, 0.4], 2, "scaled")


def test_numpy_buffer_may_be_written_right_after_the_call():
    buffer = np.zeros((256, 256), np.float32)
    fast, results = stable_jit(lambda x: jnp.sum(jnp.sin(x) * 0 + buffer)), []
    for value in range(6):
        buffer[:] = value
        results.append(fast(np.ones((256, 256), np.float32)))
        buffer[:] = -1
    assert_close(results, [value * 256.0**2 for value in range(6)])


def with_rule(kind, slope):
    if kind == "jvp":
        f = jax.custom_jvp(lambda x: x * 1)
        f.defjvp(lambda xs, ts: (xs[0], ts[0] * slope["k"]))
    else:
        f = jax.custom_vjp(lambda x: x * 1)
        f.defvjp(lambda x: (x, None), lambda _, g: (g * slope["k"],))
    return lambda x: f(x).sum()


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
@pytest.mark.parametrize("convert", [float, jnp.float32, lambda k: np.full(3, k, np.float32)])
def test_derivative_rule_reads_its_own_closure_as_it_is_now(kind, convert):
    first, second = {"k": convert(2)}, {"k": convert(2)}
    f, g = stable_jit(with_rule(kind, first)), stable_jit(with_rule(kind, second))
    assert_close(f(X), X.sum())
    assert_close(jax.grad(f)(X), np.full(3, 2.0))
    first["k"] = convert(5)
    assert_close(jax.grad(g)(X), np.full(3, 2.0))
    assert_close(jax.grad(f)(X), np.full(3, 5.0))
    assert_close(stable_jit(jax.grad(with_rule(kind, first)))(X), np.full(3, 5.0))


@pytest.mark.parametrize("convert", [np.float32, jnp.float32])
def test_callback_reads_its_own_namespace(convert):
    source = "host = lambda x: np.asarray(x) * np.asarray(k)\nf = lambda x: jax.pure_callback(host, x, x)"
    first, second = run_cell(source, k=convert(2)), run_cell(source, k=convert(2))
    second["k"] = first["k"]
    assert_close(stable_jit(first["f"])(X), X * 2)
    first["k"] = convert(5)
    assert_close(stable_jit(second["f"])(X), X * 2)
    assert_close(stable_jit(first["f"])(X), X * 5)


def test_callback_appends_to_its_own_list_on_every_call():
    def make(log, w):
        def logged(x):
            jax.debug.callback(lambda y: log.append(float(y)), (x * w).sum())

        return stable_jit(logged)

    first, second = [], []
    make(first, jnp.ones(3))(X), make(second, jnp.ones(3))(X)
    twice = jnp.full(3, 2.0, jnp.float32)
    with xla_compiles() as compiled:
        make(first, twice)(X)
    jax.effects_barrier()
    assert (sorted(first), second, compiled) == ([6, 12], [6], [])


CONTEXTS = {
    "x64": (lambda: jax.enable_x64(True), lambda x: jnp.asarray(1.5) * x.astype(float)),
    "prng": (lambda: jax.default_prng_impl("rbg"), lambda x: jax.random.key_data(jax.random.key(0))),
    "threefry": (lambda: jax.threefry_partitionable(False), lambda x: jax.random.bits(jax.random.key(0), (3,))),
    "disable_jit": (jax.disable_jit, lambda x: x * jax.config.jax_disable_jit),
}


@pytest.mark.parametrize("name", CONTEXTS)
@pytest.mark.parametrize("plain", [True, False])
def test_context_is_part_of_the_key(name, plain):
    context, f = CONTEXTS[name]
    fast = stable_jit(lambda x: (f(x), None if plain else "tag"))
    fast.clear_cache()
    for _ in range(2):
        np.testing.assert_array_equal(fast(X)[0], f(jnp.asarray(X)), strict=True)
        with context():
            np.testing.assert_array_equal(fast(X)[0], f(jnp.asarray(X)), strict=True)


def test_stricter_contexts_raise_after_a_hit():
    fast = stable_jit(lambda x: jnp.log(-x) + jnp.ones((2, 3)))
    fast(X), fast(X)
    with jax.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="broadcast"):
        fast(X)
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        fast(X)


def test_verify_catches_an_impure_read(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXSTABLE_VERIFY", "1")
    path = tmp_path / "k"
    path.write_text("2")

    def impure(x):
        return x * int(path.read_text())

    fast = stable_jit(impure)
    fast(X)
    with python_calls("impure") as traced:
        fast(X)
    assert traced
    path.write_text("3")
    with pytest.raises(AssertionError, match="JAXSTABLE_VERIFY"):
        fast(X)


def test_write_that_changes_nothing_settles():
    notes = types.SimpleNamespace(shape=(3,), scale=2)

    def noting(x):
        notes.shape = tuple(n for n in x.shape)
        return x * vars(notes)["scale"]

    assert_settles(stable_jit(noting), noting, [X, X + 1], untraced="noting")


@pytest.mark.parametrize("shape", [(), (3,)])
def test_float64_buffer_that_jax_has_already_narrowed(shape):
    buffer = np.full(shape, 2.0)
    holds_a_copy = jax.make_jaxpr(lambda x: x * buffer)(X)
    for value in (3.0, 4.0):
        buffer[...] = value
        assert_close(stable_jit(lambda x: x * buffer + 0 * buffer.sum())(X), X * value)
    assert holds_a_copy.eqns


def test_program_does_not_alias_a_scalar_buffer():
    first, second = np.array(2, np.float32), np.array(2, np.float32)
    make = lambda buffer: stable_jit(lambda x: x * buffer)
    make(first)(X)
    first[...] = 9
    assert_close(make(second)(jax.device_put(X, jax.devices()[1])), X * 2)


LAZY_TABLES = {
    "attribute": "class C:\n t = None\n def get(s):\n  if s.t is None: s.t = table()\n  return s.t\nget = C().get",
    "cached_property": "class C:\n t = functools.cached_property(lambda s: table())\nc = C()\nget = lambda: c.t",
    "dict": "d = {}\ndef get():\n if 0 not in d: d[0] = (table(),)\n return d[0][0]",
    "lru_cache": "get = functools.lru_cache(table)",
    "cache of tuples": "pair = functools.cache(lambda: (table(), 0))\nget = lambda: pair()[0]",
}


@pytest.mark.parametrize("name", LAZY_TABLES)
def test_table_that_is_built_at_first_use(name):
    cell = run_cell(f"table = lambda: jnp.cos(jnp.arange(3.0))\n{LAZY_TABLES[name]}\nf = lambda x: x * get()")
    for function in (stable_jit(cell["f"]),) * 3 + (cell["f"],):
        assert_close(function(X), X * np.cos(np.arange(3.0)))
