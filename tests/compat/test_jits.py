import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, xla_compiles
from jax.extend.core import jaxpr_as_fun

from jaxstable.compat import jits

X = jnp.arange(3.0)
ON_HOST = np.arange(3.0, dtype="float32")
SPLIT = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("i",)), jax.P("i"))


def assert_same_as_jax_make_jaxpr(function, *args):
    ours, theirs = jits.make_jaxpr(function, *args), jax.make_jaxpr(function)(*args)
    assert type(ours) is type(theirs)
    assert str(ours) == str(theirs)
    assert (ours.in_avals, ours.out_avals) == (theirs.in_avals, theirs.out_avals)
    assert list(map(id, ours.consts)) == list(map(id, theirs.consts))
    return ours


@pytest.mark.parametrize(
    "function, args",
    [
        (lambda x, y: jnp.sin(x) * y, (X, 2.0)),
        (lambda: 1.0, ()),
        (lambda x: x * X + ON_HOST, (X,)),
        (lambda tree: {"sum": tree["a"] + tree["b"]}, ({"a": X, "b": ON_HOST},)),
        (lambda x: x.sum(), (jax.ShapeDtypeStruct((2, 5), "int32"),)),
    ],
    ids=["weak scalar", "no inputs", "captured arrays", "pytree", "abstract"],
)
def test_make_jaxpr_equals_jaxs(function, args):
    assert len(assert_same_as_jax_make_jaxpr(function, *args).in_avals) == len(jax.tree.leaves(args))


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.jacfwd, jax.jacrev])
def test_make_jaxpr_turns_captured_tracers_into_consts(transform):
    def staged(w):
        closed = assert_same_as_jax_make_jaxpr(lambda x: x * w + X, X)
        assert any(const is w for const in closed.consts)
        return jaxpr_as_fun(closed)(X)[0]

    assert_close(transform(staged)(X), transform(lambda w: X * w + X)(X))


def test_make_jaxpr_names_the_traced_function_in_errors():
    def needs_a_value(flag):
        return 1 if flag else 0

    with pytest.raises(jax.errors.TracerBoolConversionError, match="function needs_a_value at"):
        jits.make_jaxpr(needs_a_value, True)


def test_name_inputs_puts_the_users_names_in_jaxs_errors():
    def traced(*inputs):
        return 1 if inputs[1] else 0

    jits.name_inputs(traced, "step at model.py:7", ["x", "options.flag"])
    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"(?s)step at model.py:7.*argument options.flag"):
        jits.make_jaxpr(traced, X, True)


@pytest.mark.parametrize(
    "options, expected",
    [
        ({}, ((), (), (), ())),
        ({"static_argnums": 1, "donate_argnames": "x"}, ((0,), ("x",), (1,), ("n",))),
        ({"static_argnames": ["n"], "donate_argnums": [0]}, ((0,), ("x",), (1,), ("n",))),
    ],
)
def test_resolve_argnums_completes_positions_and_names(options, expected):
    assert jits.resolve_argnums(lambda x, n: x, options) == expected


def test_options_of_a_jitted_function_leave_out_the_function():
    assert jits.options_of(jax.jit(lambda x: x)) == jits.options_of(jax.jit(lambda a, b: a + b))


@pytest.mark.parametrize(
    "options",
    [
        {"static_argnums": 0},
        {"donate_argnums": 0},
        {"keep_unused": True},
        {"inline": True},
        {"in_shardings": SPLIT},
        {"out_shardings": SPLIT},
        {"compiler_options": {"xla_embed_ir_in_executable": True}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_of_a_jitted_function_show_each_option(options):
    first, second = (jits.options_of(jax.jit(lambda x: x, **options)) for _ in range(2))
    assert first == second != jits.options_of(jax.jit(lambda x: x))


def test_function_of_a_jitted_function():
    assert jits.function_of(jax.jit(abs)) is abs


def test_descriptive_attributes_exist_on_a_jitted_function():
    assert set(vars(jax.jit(abs))) >= jits.DESCRIPTIVE_ATTRIBUTES


def test_jit_like_keeps_the_options_for_another_function():
    other = jits.jit_like(jax.jit(lambda x, n: x, static_argnums=1), lambda x, n: x[:n])
    assert_close(other(X, 2), X[:2])


def hooked_with_log(function):
    log = []

    @contextlib.contextmanager
    def around(args):
        with xla_compiles() as compiled:
            yield
        log.append((args[0].shape, len(compiled)))

    jitted = jax.jit(function)
    return jitted, jits.with_slow_path_hook(jitted, around), log


def test_slow_path_hook_surrounds_each_compile_and_misses_each_fast_call():
    _, hooked, log = hooked_with_log(lambda x: x * 3)
    for x in (X, X, X[:2], X, X[:2]):
        assert_close(hooked(x), x * 3)
    assert log == [((3,), 1), ((2,), 1)]


def test_slow_path_hook_fires_for_a_new_device():
    _, hooked, log = hooked_with_log(lambda x: x * 3)
    moved = jax.device_put(X, jax.devices()[1])
    for x in (X, moved, moved):
        hooked(x)
    assert log == [((3,), 1), ((3,), 1)]


def test_slow_path_hook_fires_under_a_transformation():
    _, hooked, log = hooked_with_log(lambda x: x * 3)
    assert_close(jax.vmap(hooked)(X), X * 3)
    assert log == [((), 1)]


def test_slow_path_hook_leaves_the_original_alone_and_keeps_its_methods():
    jitted, hooked, log = hooked_with_log(lambda x: x * 3)
    jitted(X)
    assert hooked.lower(X).as_text() == jitted.lower(X).as_text()
    assert log == []


def test_observing_slow_paths_sees_only_slow_calls_inside_the_block():
    seen = []

    def around(function, jaxpr):
        seen.append((function, [eqn.primitive.name for eqn in jaxpr.eqns]))
        return contextlib.nullcontext()

    def wave(x):
        return jax.lax.sin(x)

    jitted = jax.jit(wave)
    with jits.observing_slow_paths(around):
        results = [jitted(X), jitted(X)]
    jitted(1.0)
    assert seen == [(wave, ["sin"])]
    assert_close(results, [np.sin(ON_HOST), np.sin(ON_HOST)])


def test_a_detour_with_a_function_takes_every_call_and_one_without_only_the_first():
    asked, jitted = [], jax.jit(lambda x: x * 5)

    def detour(args):
        asked.append(args[0].shape)
        return jits.Detour(args, jnp.negative) if args[0].shape == (2,) else jits.Detour([X + 1])

    hooked = jits.with_slow_path_hook(jitted, lambda _: contextlib.nullcontext(), detour)
    assert_close([hooked(x) for x in (X[:2], X[:2], X, X)], [-X[:2], -X[:2], (X + 1) * 5, X * 5])
    assert asked == [(2,), (2,), (3,)]


def test_the_key_of_a_call_changes_just_where_jit_traces_again():
    traces, keys = [], set()
    jitted = jax.jit(lambda x, mode, **more: traces.append(1), static_argnames="mode")
    calls = [(X, "a"), (X + 1, "a"), (ON_HOST.astype("float32"), "a"), (X, "b"), ([X], "a"), (1.0, "a"), (2.0, "a")]
    for x, mode in [*calls, (jax.random.key(0), "a"), (jax.random.key(1), "a"), (X, 1), (X, True)]:
        jitted(x, mode, extra=X)
        keys.add(jits.key_of_call(*jits.flatten_call((x, mode), {"extra": X}, *jits.statics_of(jitted))))
        assert len(keys) == len(traces)


def test_a_trace_as_jax_is_shared_with_the_jitted_function():
    traces = []

    def shift(x, by):
        traces.append(1)
        return {"y": x + by}

    jitted = jax.jit(shift, donate_argnums=1)
    found = jits.trace_as_jax(jitted, (X, X), {})
    jitted(X, X + 0)
    assert (found.name, found.argument_names, found.donated, traces) == ("shift", ("x", "by"), (1,), [1])
    assert found.in_shardings is found.out_shardings is None and found.out_tree == jax.tree.structure({"y": 0})
    assert jits.trace_as_jax(jax.jit(jax.lax.after_all), (jax.lax.create_token(),), {}) is None


def test_a_jit_that_is_inlined_when_traced_leaves_no_call():
    inlined = jax.jit(lambda x: jax.lax.sin(x), inline=jits.INLINE_WHEN_TRACED)
    assert [eqn.primitive.name for eqn in jax.make_jaxpr(inlined)(X).eqns] == ["sin"]
