"""The data of installed packages is guarded, and their code is trusted."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, assert_settles, random_vectors

from jaxstable import stable_jit

X = jnp.arange(1.0, 4.0)
HEADER = "import functools, jax, jax.numpy as jnp, threading\nfrom . import config\n"

# The source of a package `p`, an expression of the user's, and a change.
CHANGES = {
    "global that was None": ("k = None\ng = lambda x: x * (k or 2)", "p.g(x)", "p.k = 3"),
    "nested data": ("k = {'a': [2]}\ng = lambda x: x * k['a'][0]", "p.g(x)", "p.k['a'][0] = 3"),
    "array": ("k = jnp.ones(3)\ndef g(x): return x * k", "p.g(x)", "p.k = p.k + 1"),
    "function as a setting": ("act = jnp.sin\ndef g(x): return act(x)", "p.g(x)", "p.act = jnp.cos"),
    "submodule": ("def g(x): return x * config.k", "p.g(x)", "p.config.k = 3"),
    "import inside the package": ("def g(x):\n from .config import k\n return x * k", "p.g(x)", "p.config.k = 3"),
    "helper": ("k = 2\ndef h(): return k\ndef g(x): return x * h()", "p.g(x)", "p.k = 3"),
    "method": ("k = 2\nclass C:\n def m(s): return k", "x * p.C().m()", "p.k = 3"),
    "special method": ("k = 2\nclass C:\n def __len__(s): return k", "x * len(p.C())", "p.k = 3"),
    "property": ("k = 2\nclass C:\n @property\n def m(s): return k", "x * p.C().m", "p.k = 3"),
    "method with a computed name": (
        "k = 2\nclass C:\n def by_one(s): return k\n def m(s, n): return getattr(s, 'by_' + n)()",
        "x * p.C().m('one')",
        "p.k = 3",
    ),
    "class attribute": ("class C:\n k = 2\n def m(s): return s.k", "x * p.C().m()", "p.C.k = 3"),
    "inherited attribute": ("class B: k = 2\nclass C(B): pass\ndef g(x, c=C): return x * c().k", "p.g(x)", "p.C.k = 3"),
    "static function": ("class C: act = staticmethod(jax.nn.relu)", "p.C().act(x)", "p.C.act = staticmethod(jnp.sin)"),
    "descriptor": (
        "class D:\n k = 2\n def __get__(s, *_): return s.k\nd = D()\nclass C: m = d",
        "x * p.C().m",
        "p.d.k = 3",
    ),
    "singledispatch": (
        "@functools.singledispatch\ndef g(x): return 2",
        "x * p.g(1)",
        "p.g.register(int, lambda x: 3)",
    ),
    "module as a setting": (
        "import math\nbackend = math\ndef g(): return backend.pi",
        "x * p.g()",
        "p.backend = p.config; p.config.pi = 3",
    ),
    "module that is found by name": (
        "import importlib\ndef g(): return importlib.import_module('.config', __name__).k",
        "x * p.g()",
        "p.config.k = 3",
    ),
    "value that is found by name": (
        "import pydoc\ndef g(): return pydoc.locate(__name__ + '.config.k')",
        "x * p.g()",
        "p.config.k = 3",
    ),
    "tied weights": (
        "class C:\n def m(s): return 2 if s.a is s.b else 3\nc = C(); c.a = c.b = jnp.ones(3)",
        "x * p.c.m()",
        "p.c.b = jnp.ones(3)",
    ),
    "jitted": ("k = 2\n@jax.jit\ndef g(x): return x * k", "p.g(x)", "p.k = 3"),
    "decorated": (
        "k = 2\ndef passing(h): return functools.wraps(h)(lambda *a: h(*a))\n@passing\ndef g(x): return x * k",
        "p.g(x)",
        "p.k = 3",
    ),
    "default": ("k = [2]\ndef g(x, k=k): return x * k[0]", "p.g(x)", "p.k[0] = 3"),
    "registry": ("table = {'a': jnp.sin}\ndef g(x): return table['a'](x)", "p.g(x)", "p.table['a'] = jnp.cos"),
    "thread local": ("t = threading.local(); t.k = 2\ndef g(x): return x * t.k", "p.g(x)", "p.t.k = 3"),
    "getattr": ("k = 2", "x * getattr(p, 'k')", "p.k = 3"),
    "globals()": ("k = 2\ndef g(x): return x * globals()['k']", "p.g(x)", "p.k = 3"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_change_is_seen_and_the_call_is_a_hit_until_then(install, name):
    source, expression, change = CHANGES[name]
    namespace = {"p": install(HEADER + source, config="k = 2"), "jnp": jnp}
    exec(f"def f(x): return {expression}", namespace)
    fast, before = stable_jit(namespace["f"]), stable_jit(namespace["f"])(X)
    assert_settles(fast, lambda _: before, [X, X], warm_up=1, untraced=None if "by name" in name else "f")
    exec(change, namespace)
    with jax.disable_jit():
        after = namespace["f"](X)
    assert not np.array_equal(before, after)
    assert_close(fast(X), after)


def test_an_installed_trainer_writes_on_hits(install):
    project = install(
        "import jax.numpy as jnp\ntotal = jnp.zeros(3)\n"
        "class Trainer:\n def __init__(s): s.w, s.history, s.epoch = jnp.ones(3), [], 0\n"
        " def step(s, x):\n  global total\n  total, s.w = total + x, s.w * 2\n  s.history.append(s.w)\n  return total"
    )
    trainer = project.Trainer()

    def call(epoch):
        trainer.epoch = epoch
        return stable_jit(trainer.step)(X)

    assert_settles(call, lambda epoch: epoch * X, range(1, 5), untraced="step")
    assert_close([project.total, trainer.history], [4 * X, [jnp.full(3, 2.0**n) for n in range(1, 5)]])


@pytest.mark.parametrize("folder", ["site-packages", "src"])
def test_a_module_that_is_first_imported_by_the_trace(install, folder):
    name = install(folder=folder, is_imported=False, late="import jax.numpy as jnp\nk = 2\ntable = jnp.ones(3)")
    namespace = {}
    exec(f"def f(x):\n from {name} import late\n return x * late.k * late.table", namespace)
    fast = stable_jit(namespace["f"])
    assert_settles(fast, lambda x: 2 * x, random_vectors(2), untraced="f")
    sys.modules[f"{name}.late"].k = 3
    assert_close([fast(X), namespace["f"](X)], [3 * X] * 2)


def test_a_generator_of_a_package_matters_only_if_the_call_draws_from_it(install):
    source = (
        "import numpy as np\nrng = np.random.default_rng(0)\ndef g(x, noisy): return x * rng.normal() if noisy else x"
    )
    ours, eager = install(source), install(source)

    def quiet(x):
        return ours.g(x, False)

    assert_settles(stable_jit(quiet), quiet, random_vectors(2), untraced="quiet")
    assert_settles(stable_jit(lambda x: ours.g(x, True)), lambda x: eager.g(x, True), random_vectors(), warm_up=3)


def test_an_import_that_never_runs_costs_nothing():
    def quiet(x, plots=False):
        if plots:
            import a_package_that_is_missing  # noqa: F401
        return x

    assert_settles(stable_jit(quiet), quiet, random_vectors(2), untraced="quiet")


ENGINE = """
import struct
class Engine:
    def __init__(self, gravity, handle=None):
        self.gravity, self.handle = gravity, struct.Struct("i") if handle is None else handle
    def step(self, x):
        return x + self.gravity * self.handle.size
"""


def test_a_handle_that_only_a_library_holds_is_compared_by_identity(install):
    project = install(ENGINE)
    engine = project.Engine(X)
    fast = stable_jit(engine.step)

    def under(gravity):
        engine.gravity = gravity
        return fast(X)

    assert_settles(under, lambda gravity: X + 4 * gravity, random_vectors(), untraced="step")
    engine.handle = project.struct.Struct("q")
    assert_close(fast(X), engine.step(X))


def test_a_handle_that_the_users_code_names_is_not_trusted(install):
    engine = install(ENGINE).Engine(X)
    fast = stable_jit(lambda x: x * engine.handle.size)
    fast(X)
    engine.handle.__init__("q")
    assert_close(fast(X), 8 * X)


def test_hidden_state_that_python_can_change_is_not_trusted(install):
    engine = install(ENGINE).Engine(X, np.ma.array([1.0, 2.0]))
    fast = stable_jit(lambda x: x * sum(vars(engine)[name][0] for name in list(vars(engine))[1:]))
    fast(X)
    engine.handle[0] = 5
    assert_close(fast(X), 5 * X)
