"""The options and stages of `jax.jit`."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, assert_settles, python_calls, random_vectors, xla_compiles
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxstable import stable_jit

X = np.arange(4.0, dtype=np.float32)
SHAPE = jax.ShapeDtypeStruct(X.shape, X.dtype)


def placed(*axes):
    return NamedSharding(Mesh(np.array(jax.devices()), "d"), P(*axes))


def affine(w):
    def apply(x, y):
        return {"sum": x * w + y, "x": x}

    return apply


OPTIONS = {
    "in_shardings": lambda: {"in_shardings": (placed("d"), None)},
    "one sharding for all": lambda: {"in_shardings": placed("d"), "out_shardings": placed()},
    "out_shardings": lambda: {"out_shardings": {"sum": placed("d"), "x": None}},
    "keep_unused": lambda: {"keep_unused": True},
    "inline": lambda: {"inline": True},
    "device": lambda: {"device": jax.devices()[2]},
    "backend": lambda: {"backend": "cpu"},
    "compiler_options": lambda: {"compiler_options": {"xla_embed_ir_in_executable": True}},
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", OPTIONS)
def test_option_acts_as_in_jit(name):
    def ours(w):
        return stable_jit(affine(w), **OPTIONS[name]())

    def theirs(w):
        return jax.jit(affine(w), **OPTIONS[name]())

    weights = random_vectors(3, 4)
    assert_settles(lambda w: ours(w)(X, X), lambda w: theirs(w)(X, X), weights, untraced="apply")
    expected = theirs(weights[0])(X, X)
    for found in (ours(weights[0])(X, X), ours(weights[0]).lower(X, X).compile()(X, X)):
        assert_close(found, expected)
        assert all(found[key].sharding.is_equivalent_to(expected[key].sharding, 1) for key in expected)


def test_bad_options_are_refused():
    with pytest.raises(TypeError):
        stable_jit(jnp.sin, static_argnum=0)
    with pytest.raises(Exception, match="no_such_option"):
        stable_jit(lambda x: x + 1, compiler_options={"no_such_option": True})(X)


@pytest.mark.parametrize("explicit", [False, True])
def test_specs_under_a_mesh(explicit):
    mesh = jax.make_mesh((4,), ("d",)) if explicit else placed().mesh
    with jax.set_mesh(mesh):
        x, w = jax.device_put(X, P("d")), np.arange(4.0)
        for _ in range(2):
            found = stable_jit(lambda x: x * w.cumsum(), in_shardings=P("d"), out_shardings=P())(x)
            assert found.sharding.is_fully_replicated
            assert_close(found, X * w.cumsum())


def test_captured_array_on_another_device():
    w, x = jax.device_put(X, jax.devices()[1]), jax.device_put(X, jax.devices()[2])
    for _ in range(2):
        assert stable_jit(lambda x: x * w)(x).devices() == x.devices()
    stable_jit(lambda x: x + w).precompile(x)


@pytest.mark.parametrize("options", [{"donate_argnums": 1}, {"donate_argnames": "state"}])
@pytest.mark.parametrize("by_name", [False, True])
def test_donation_takes_only_what_was_named(options, by_name):
    w = jnp.ones(4)
    fast = stable_jit(lambda tag, state, x: (state["a"] * w + x, x + 1, w + 1), **options)
    for _ in range(2):
        state, x = {"a": jnp.ones(4) + 1}, jnp.ones(4)
        assert_close((fast("tag", state=state, x=x) if by_name else fast("tag", state, x))[0], np.full(4, 3.0))
        assert (state["a"].is_deleted(), x.is_deleted(), w.is_deleted()) == (True, False, False)


def test_array_that_is_both_captured_and_donated():
    w = jnp.ones(4) + 1
    assert_close(stable_jit(lambda x: x + w, donate_argnums=0)(w), np.full(4, 4.0))


class Model:
    def __init__(self, scale):
        self.scale = scale

    @stable_jit(static_argnums=(0, 2), donate_argnums=1)
    def apply(self, x, kind):
        return x * self.scale * isinstance(kind, int)


def test_argument_numbers_of_a_method_count_self():
    model = Model(2)
    for scale in (2, 3):
        model.scale, x = scale, jnp.asarray(X) + 0
        assert_close(model.apply(x, 7), X * scale)
        assert x.is_deleted()
    assert_close(Model.apply(model, X, kind=7), X * 3)
    assert_close(model.apply.lower(X, 7).compile()(X), X * 3)


@pytest.mark.parametrize("options", [{"static_argnums": 1}, {"static_argnums": -1}, {"static_argnames": ["n"]}])
def test_declared_statics_stay_python(options):
    fast = stable_jit(lambda x, n: x * isinstance(n[0], int), **options)
    assert_close([fast(X, [1]), fast(X, [1.0]), fast.lower(X, [1]).compile()(X)], [X, X * 0, X])


def test_stages_match_jit():
    f = affine(jnp.ones(4))
    ours, theirs = stable_jit(f), jax.jit(f)
    with xla_compiles() as compiled:
        assert ours.eval_shape(SHAPE, y=SHAPE) == theirs.eval_shape(SHAPE, y=SHAPE)
        assert ours.trace(SHAPE, 1.0).jaxpr.in_avals == theirs.trace(SHAPE, 1.0).jaxpr.in_avals
        assert "stablehlo.multiply" in ours.lower(SHAPE, SHAPE).as_text()
    assert not compiled


def test_lowered_program_checks_undeclared_statics():
    compiled = stable_jit(lambda x, mode, n: x[:n] * len(mode)).lower(SHAPE, "ab", 2).compile()
    assert_close(compiled(X, "ab", 2), X[:2] * 2)
    with pytest.raises(TypeError, match="lowered for"):
        compiled(X, "ab", 3)


@pytest.mark.parametrize("tag", [None, "tag"])
def test_precompile_leaves_nothing_for_the_call(tag):
    w, table = jnp.ones(4), np.arange(4.0)

    def ahead(x, rate, mode):
        return x * w * rate + table + table.cumsum(), mode

    fast, x = stable_jit(ahead), jnp.asarray(X)
    fast.precompile(SHAPE, 0.5, tag)
    with xla_compiles() as compiled, python_calls("ahead") as traced:
        found = fast(x, 0.25, tag)[0]
    assert (compiled, traced) == ([], [])
    assert_close(found, ahead(x, 0.25, tag)[0])


@pytest.mark.parametrize("clear", [lambda fast: fast.clear_cache(), lambda _: jax.clear_caches()])
def test_clearing_forgets_the_program(clear):
    fast = stable_jit(lambda x: x * 7)
    fast(X)
    clear(fast)
    with xla_compiles() as compiled:
        fast(X), fast(X)
    assert len(compiled) == 1


def test_persistent_cache_serves_another_process_with_other_arrays(tmp_path):
    script = (
        "import sys, jax, numpy as np\nfrom jaxstable import stable_jit\n"
        "jax.monitoring.register_event_listener(lambda event, **_: event.endswith('cache_hits') and print('hit'))\n"
        "w = np.full(3, float(sys.argv[1]), 'f')\nprint(stable_jit(lambda x: (x * w).sum())(w), 'flax' in sys.modules)"
    )
    env = {**os.environ, "JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    outputs = [subprocess.check_output([sys.executable, "-c", script, w], env=env, text=True).split() for w in "12"]
    assert outputs == [["3.0", "False"], ["hit", "12.0", "False"]]
