"""Values that are no plain arrays, the types of loops, and the errors that JAX raises."""

import random
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, assert_settles, xla_compiles
from flax import nnx
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxstable as js

X = jnp.arange(4.0)


def test_a_token_is_an_argument_and_a_result(wrap):
    fast = wrap(lambda token, x: (lax.after_all(token), x + 1))
    token, _ = fast(lax.create_token(), X)
    with xla_compiles() as compiled:
        token, result = fast(token, X)
    assert type(token) is type(lax.create_token()) and compiled == []
    assert_close(result, X + 1)


@pytest.mark.parametrize("is_captured", [False, True])
def test_a_hijax_variable_is_read_as_it_is_now(is_captured):
    variable = nnx.Variable(X, hijax=True)
    fast = js.stable_jit(lambda passed: (variable if passed is None else passed)[...] * 2)
    for step in range(3):
        variable[...] = X + step
        assert_close(fast(None if is_captured else variable), (X + step) * 2)


def test_a_module_of_hijax_variables_is_a_hit():
    with nnx.var_defaults(hijax=True):
        layer = nnx.Linear(4, 1, rngs=nnx.Rngs(0))

    def apply(layer):
        return layer(X)

    def shifted(fast, bias):
        layer.bias[...] = bias
        return fast(layer)

    fast, plain = js.stable_jit(apply), jax.jit(apply)
    assert_settles(lambda b: shifted(fast, b), lambda b: shifted(plain, b), [X[:1], X[1:2], X[2:3]], untraced="apply")


@pytest.mark.parametrize(
    "described", [jax.typeof(X), jax.typeof(1.0), types.SimpleNamespace(shape=(2, 3), dtype=np.dtype("int32"))]
)
def test_stages_take_whatever_describes_an_array(wrap, described):
    def shifted(parts):
        return parts["x"] - 1

    ours, theirs = wrap(shifted), jax.jit(shifted)
    assert ours.trace({"x": described}).out_info == theirs.trace({"x": described}).out_info
    assert ours.eval_shape({"x": described}) == theirs.eval_shape({"x": described})


def test_an_object_with_a_shape_is_still_static_where_that_works():
    space = types.SimpleNamespace(shape=(2,), dtype=np.dtype("float32"), low=3)
    compiled = js.stable_jit(lambda space: jnp.full(space.shape, space.low)).lower(space).compile()
    assert compiled(space).tolist() == [3, 3]


@pytest.mark.parametrize(
    "use",
    [
        js.stable_jit,
        js.cond_dispatch(mode="device"),
        js.stable_shard_map(out_specs=P()),
        lambda function: js.stable_map(function, X),
    ],
)
def test_a_generator_function_is_refused(use):
    def halves(x):
        yield x / 2

    with pytest.raises(TypeError, match=f"{__file__}.*generator function"):
        use(halves)


@pytest.mark.parametrize(
    "lower, upper",
    [
        (np.uint32(2**31 - 2), np.uint32(2**31 + 2)),
        (np.int8(120), np.int8(127)),
        (jnp.int16(1), 4),
        (np.uint8(5), np.uint8(2)),
        (1.0, 3.5),
        (False, True),
    ],
)
def test_fori_loop_counts_as_lax_does(lower, upper):
    def outcome(fori_loop):
        seen = []

        def body(i, total):
            seen.append(jax.typeof(i))
            return total + 1 + (i % 3)

        return fori_loop(lower, upper, body, 0.0), seen[-1:]

    jax.clear_caches()
    assert_close(outcome(js.stable_fori_loop), outcome(lax.fori_loop))


@pytest.mark.parametrize("lower, upper", [(np.uint8(1), jnp.int32(4)), (0, np.uint32(3)), (0, 2.5)])
def test_fori_loop_refuses_the_bounds_that_lax_does(lower, upper):
    for fori_loop in (lax.fori_loop, js.stable_fori_loop):
        with pytest.raises(TypeError, match="equal types"):
            fori_loop(lower, upper, lambda i, total: total + 1, 0.0)


def test_numbers_cannot_be_scanned_over():
    with pytest.raises(ValueError, match=r"`xs\[0\]` is a number, with no leading axis"):
        js.stable_scan(lambda total, item: (total, None), 0.0, [1.0, 2.0])
    with pytest.raises(ValueError, match="no leading axis"):
        js.stable_map(lambda item: item, 1.0)


@pytest.mark.parametrize("scan, cond", [(lax.scan, lax.cond), (js.stable_scan, js.stable_cond)], ids=["lax", "stable"])
def test_what_comes_back_unchanged_stays_unbatched(scan, cond):
    def grow(size, rate):
        return scan(lambda carry, _: ((carry[0] * carry[1], carry[1]), None), (size, rate), length=3)[0]

    def grow_if_positive(size, rate):
        return cond(size > 0, grow, lambda *same: same, size, rate)

    sizes, rate = jax.vmap(grow_if_positive, (0, None), (0, None))(X - 1, jnp.float32(2))
    assert (sizes.tolist(), rate) == ([-1, 0, 8, 16], 2)


def with_host_step(block):
    return -block * (2 if random.random() < 2 else 3)


@pytest.mark.parametrize("body", [lambda block: -block * 2, with_host_step], ids=["whole", "host steps"])
def test_inferred_specs_leave_out_the_axes_that_are_not_manual(body):
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), axis_types=(AxisType.Explicit,) * 2)):
        grid, options = jax.device_put(X.reshape(2, 2), P("a", "b")), {"axis_names": {"a"}, "out_specs": P("a")}
        result, expected = js.stable_shard_map(body, **options)(grid), jax.jit(jax.shard_map(body, **options))(grid)
    assert_close(result, expected)
    assert result.sharding == expected.sharding


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="JAX cannot differentiate such a `lax.cond`")
def test_a_reduced_input_in_a_per_device_branch_has_jaxs_gradient():
    def by_hand(x, w):
        return jnp.where(x[0] > 1, x * w.sum(), x)

    def in_python(x, w):
        return x * w.sum() if x[0] > 1 else x

    with jax.set_mesh(jax.make_mesh((4,), ("d",))):
        options = {"in_specs": (P("d"), P(reduced={"d"})), "out_specs": P("d")}
        x, w = (jax.device_put(X, spec) for spec in options["in_specs"])

        def outcome(mapped):
            gradient = jax.jit(jax.grad(lambda w: mapped(x, w).sum()))(w)
            return mapped(x, w), jax.reshard(gradient, P())

        ours = outcome(js.stable_shard_map(in_python, **options))
        assert_close(ours, outcome(jax.jit(jax.shard_map(by_hand, **options))))


def test_export_works_unless_an_assert_is_traced():
    def checked(x):
        assert x.sum() > 0
        return x * 2

    table = X + 1
    exported = jax.export.export(js.cond_dispatch(lambda x: x * table if x.sum() > 0 else x))(X)
    assert_close(exported.call(X), X * table)
    with pytest.raises(NotImplementedError, match="callback"):
        jax.export.export(js.cond_dispatch(checked))(X)


def test_stages_take_the_types_of_refs_and_tokens(wrap):
    def bump(total, token):
        total[...] += 1
        return lax.after_all(token)

    described = jax.typeof(jax.new_ref(X + 0)), jax.typeof(lax.create_token())
    assert wrap(bump).trace(*described).jaxpr.in_avals == jax.jit(bump).trace(*described).jaxpr.in_avals


def test_two_captured_refs_may_become_one():
    def add_into(total, other):
        def add():
            total[...] += other[...]

        js.stable_jit(add)()

    first, second = jax.new_ref(X + 0), jax.new_ref(X + 0)
    add_into(first, second), add_into(first, first)
    assert_close(first[...], 4 * X)


def test_an_unreduced_array_is_an_argument(wrap):
    with jax.set_mesh(jax.make_mesh((4,), ("d",))):
        split = jax.device_put(X, P("d"))
        partial_sums = jax.jit(lambda x: jnp.einsum("i,i->", x, x, out_sharding=P(unreduced={"d"})))(split)
        assert wrap(lambda total: jax.reshard(total + total, P()))(partial_sums) == 28


@pytest.mark.parametrize("pred", [1e-60, np.float64(1e-60), 2, 0.0])
def test_a_number_is_tested_before_it_is_narrowed(pred):
    assert js.stable_cond(pred, lambda: 1, lambda: 0) == lax.cond(pred, lambda: 1, lambda: 0)
