"""Branches across four devices, compared with the same Python run on one shard at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, assert_settles, count_primitives, xla_compiles
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxstable as js

DATA = np.float32([[1, 2], [-3, 1], [4, 4], [-1, -2]])
MODES = ["auto", "device", "host"]


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def line(request):
    return jax.make_mesh((4,), ("i",), axis_types=(request.param,))


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def grid(request):
    return jax.make_mesh((2, 2), ("i", "j"), axis_types=(request.param,) * 2)


def place(mesh, array, *spec):
    return jax.device_put(array, NamedSharding(mesh, P(*spec)))


def by_rows(function, mesh, **options):
    return js.stable_shard_map(function, mesh=mesh, in_specs=P("i"), out_specs=P("i"), **options)


def row_by_row(function, data=DATA):
    return jnp.concatenate([function(jnp.asarray(data[n : n + 1])) for n in range(len(data))])


def early_return(x):
    if x.sum() > 0:
        return jnp.tanh(x)
    return jnp.zeros_like(x)


def three_ways(x):
    if x.sum() > 5:
        scale = 2
    elif x.sum() > 0:
        scale = x.max()
    else:
        scale = -1.5
    return x * scale


def nested(x):
    if x[0, 0] > 0:
        while x.sum() < 20:
            x = x * 2 if x[0, 1] > 3 else x + 1
    return x


def loop_with_exit(x):
    for n in range(10):
        if x.sum() > 6:
            break
        x = x + n
    else:
        x = -x
    return x


def traced_range(x):
    total = jnp.zeros((1, 2))
    for n in range(jnp.abs(x[0, 0]).astype(int)):
        total = total + n
    return total


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("body", [early_return, three_ways, nested, loop_with_exit, traced_range])
def test_each_device_follows_its_own_control_flow(line, body, check_vma):
    assert_close(by_rows(body, line, check_vma=check_vma)(place(line, DATA, "i")), row_by_row(body))


@pytest.mark.parametrize("check_vma", [True, False])
def test_host_mode_leaves_a_per_device_branch_on_the_devices(line, check_vma):
    mapped = by_rows(three_ways, line, mode="host", check_vma=check_vma)
    for data in (DATA, np.abs(DATA) + 5):
        assert_close(mapped(place(line, data, "i")), row_by_row(three_ways, data))


@jax.custom_vjp
def clip_gradient(w):
    return w


clip_gradient.defvjp(lambda w: (w, None), lambda _, g: (g * 0.5,))


def used_on_one_side(w, x):
    return x * w if x.sum() > 0 else x


def through_library_code(w, x):
    if x.sum() > 0:
        return x * jax.nn.relu(w) + jax.nn.softplus(w)
    return jax.jit(jnp.multiply)(jnp.where(w > 0, w, 0), x)


def through_a_scan(w, x):
    if x.sum() > 0:
        x = lax.scan(lambda c, _: (c * w, None), x, length=2)[0]
    return x


def through_a_custom_rule(w, x):
    return x * clip_gradient(w) if x.sum() > 0 else x


def through_a_loop(w, x):
    for _ in range(6):
        if jnp.abs(x).sum() > 7:
            break
        x = x * w
    return x


def through_a_shared_loop(w, x):
    if x.sum() > 0:
        level = w
        for _ in range(5):
            x, level = x * w, level * 2
            if level > 10:
                break
    return x


def through_a_rule_with_mixed_operands(w, x):
    return jnp.logaddexp(x + 0.5, w) if x.sum() > 0 else x  # has a tie, where only the rule is right


def shared_then_own(w, x):
    if w > 1:
        if x.sum() > 0:
            return x * w
        return x + w * w
    return x


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(
    "body",
    [
        used_on_one_side,
        through_library_code,
        through_a_scan,
        through_a_custom_rule,
        through_a_loop,
        through_a_shared_loop,
        through_a_rule_with_mixed_operands,
        shared_then_own,
    ],
)
def test_gradient_of_a_shared_weight(line, body, check_vma):
    mapped = js.stable_shard_map(body, line, (P(), P("i")), P("i"), check_vma=check_vma)
    expected = jax.grad(lambda w: row_by_row(lambda x: body(w, x)).sum())(1.5)
    w, x = place(line, np.float32(1.5)), place(line, DATA, "i")
    with jax.set_mesh(line):
        assert_close(jax.jit(jax.grad(lambda w, x: mapped(w, x).sum()))(w, x), expected)


def test_gradient_reaches_a_captured_weight(line):
    x = place(line, DATA, "i")
    with jax.set_mesh(line):
        found = jax.grad(lambda w: by_rows(lambda x: used_on_one_side(w, x), line)(x).sum())(place(line, np.float32(2)))
    assert_close(found, 11.0)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("check_vma", [True, False])
def test_shared_condition_guards_a_collective(line, mode, check_vma):
    @js.stable_shard_map(mesh=line, in_specs=(P(), P("i")), out_specs=P("i"), mode=mode, check_vma=check_vma)
    def average(step, x):
        x = x + 1
        if step % 3 == 0:
            x = lax.pmean(x, "i")
        return x * 2

    x = place(line, DATA, "i")
    average.precompile(0, x)
    expected = lambda step: 2 * (DATA + 1) if step % 3 else np.tile(2 * (DATA + 1).mean(0), (4, 1))
    assert_settles(lambda step: average(step, x), expected, range(4), warm_up=0, untraced="average")


def test_shared_loop_holds_a_collective(line):
    def grow(x):
        while lax.psum(jnp.abs(x).sum(), "i") < 100:
            x = x * 2
        return x

    for check_vma in (True, False):
        assert_close(by_rows(grow, line, check_vma=check_vma)(place(line, DATA, "i")), DATA * 8)


@pytest.mark.parametrize("check_vma", [True, False])
def test_results_of_different_structure_stay_on_their_devices(line, check_vma):
    def trim(x):
        doubled = x * 2
        if lax.pmax(x.max(), "i") > 3:
            return {"first": doubled[:, :1]}
        return doubled, x

    mapped = by_rows(trim, line, check_vma=check_vma)
    large, small = place(line, DATA, "i"), place(line, DATA / 2, "i")
    mapped.precompile(jax.ShapeDtypeStruct(DATA.shape, DATA.dtype, sharding=large.sharding))
    with xla_compiles() as compiled:
        first, second = mapped(large), mapped(small)
    assert not compiled
    assert_close((first["first"], second), (2 * DATA[:, :1], (DATA, DATA / 2)))
    assert first["first"].sharding.is_equivalent_to(large.sharding, 2)


@pytest.mark.parametrize("check_vma", [True, False])
def test_devices_that_disagree_on_a_shape_are_refused(line, check_vma):
    with pytest.raises(js.ControlFlowError, match=r"test_shard_map\.py:\d+"):
        by_rows(lambda x: x[:, :1] if x.sum() > 0 else x, line, check_vma=check_vma)(place(line, DATA, "i"))


def gather_in_a_branch(x):
    return lax.all_gather(x, "i", tiled=True)[:1] if x.sum() > 0 else x


def sum_in_a_loop(x):
    while x.sum() < 5:
        x = x + 1 + 0 * lax.psum(x, "i")
    return x


def sum_after_an_early_return(x):
    if x.sum() > 0:
        return x
    return x + lax.psum(x, "i")


def permute_in_a_nested_jit(x):
    shift = jax.jit(lambda x: lax.ppermute(x, "i", [(n, (n + 1) % 4) for n in range(4)]))
    return shift(x) if x.sum() > 0 else x


@pytest.mark.parametrize("mode", ["auto", "host"])
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(
    "body, collective",
    [
        (gather_in_a_branch, "all_gather"),
        (sum_in_a_loop, "psum"),
        (sum_after_an_early_return, "psum"),
        (permute_in_a_nested_jit, "ppermute"),
    ],
)
def test_divergent_collective_raises_instead_of_hanging(line, body, collective, check_vma, mode):
    with pytest.raises(js.ControlFlowError, match=rf"{collective}.*test_shard_map\.py:\d+"):
        by_rows(body, line, check_vma=check_vma, mode=mode)(place(line, DATA, "i"))


@pytest.mark.parametrize("check_vma", [True, False])
def test_collective_after_a_branch_in_code_without_source(line, check_vma):
    namespace = {}
    exec("def magnitude(x):\n    return x if x.sum() > 0 else -x", namespace)
    magnitude = namespace["magnitude"]
    total = js.stable_shard_map(lambda x: lax.psum(magnitude(x), "i"), line, P("i"), P(), check_vma=check_vma)
    assert_close(total(place(line, DATA, "i")), row_by_row(magnitude).sum(0, keepdims=True))


@pytest.mark.parametrize("check_vma", [True, False])
def test_collective_over_the_axis_on_which_the_condition_agrees(grid, check_vma):
    def body(w, flag, x):
        return lax.psum(x * w, "j") if flag[0] > 0 else x * 0 + w

    mapped = js.stable_shard_map(body, grid, (P(), P("i"), P("i", "j")), P("i", "j"), check_vma=check_vma)
    data = DATA[:2]
    args = place(grid, np.float32([1, -1]), "i"), place(grid, data, "i", "j")
    assert_close(mapped(2.0, *args), np.float32([[6, 6], [2, 2]]))
    with jax.set_mesh(grid):
        assert_close(jax.grad(lambda w: mapped(w, *args).sum())(2.0), 8.0)


def test_some_axes_left_to_the_compiler(grid):
    mapped = by_rows(three_ways, grid, axis_names={"i"})
    assert_close(mapped(place(grid, DATA[:2], "i", "j")), row_by_row(three_ways, DATA[:2]))


def test_exception_on_one_device_does_not_strand_the_others(line):
    def checked(x):
        if x.sum() > 7:
            raise OverflowError("too large")
        return x + lax.psum(x, "i")

    with pytest.raises(OverflowError, match="too large"):
        by_rows(checked, line)(place(line, DATA, "i"))
    assert_close(by_rows(checked, line)(place(line, DATA / 2, "i")), (DATA + DATA.sum(0)) / 2)


def test_new_closures_over_a_sharded_array_are_hits(line):
    x = place(line, DATA, "i")

    def call(table):
        def lookup(x):
            return x + table.sum(0)

        return by_rows(lookup, line)(x)

    tables = [place(line, DATA * n, "i") for n in range(3)]
    assert_settles(call, lambda table: DATA + np.asarray(table).sum(0), tables, untraced="lookup")


def test_mesh_and_specs_from_the_context():
    for size in (4, 2):
        mesh = jax.make_mesh((size,), ("i",), devices=jax.devices()[:size])
        with jax.set_mesh(mesh):
            count = js.stable_shard_map(out_specs=P("i"))(lambda x: x * 0 + x.shape[0])
            assert_close(count(place(mesh, DATA, "i")), np.full((4, 2), 4 / size))


def test_static_arguments_and_pytree_specs(line):
    def body(batch, name, width):
        return {"out": getattr(jnp, name)(batch["x"][:, :width]) + batch["bias"], "bias": batch["bias"]}

    mapped = js.stable_shard_map(body, line, ({"x": P("i"), "bias": P()}, None, None), {"out": P("i"), "bias": P()})
    result = mapped({"x": place(line, DATA, "i"), "bias": jnp.float32(1)}, "sin", 1)
    assert_close(result, {"out": np.sin(DATA[:, :1]) + 1, "bias": 1.0})


def test_nnx_state_is_updated_in_place(line, nnx):
    counter = nnx.Variable(jnp.float32(0))

    def count(x):
        counter[...] += lax.psum(x.sum(), "i")
        return x

    for _ in range(2):
        by_rows(count, line)(place(line, DATA, "i"))
    assert_close(counter[...], 2 * DATA.sum())


def test_cond_dispatch_inside_plain_shard_map_and_pmap(line):
    plain = jax.jit(jax.shard_map(js.cond_dispatch(nested), mesh=line, in_specs=P("i"), out_specs=P("i")))
    assert_close(plain(place(line, DATA, "i")), row_by_row(nested))
    assert_close(jax.pmap(js.cond_dispatch(nested))(DATA[:, None])[:, 0], row_by_row(nested))


def test_program_is_the_hand_written_one(line):
    jaxpr = jax.make_jaxpr(by_rows(early_return, line))(place(line, DATA, "i"))
    assert [count_primitives(jaxpr, name) for name in ("shard_map", "cond", "pmax")] == [1, 1, 0]


def test_lower_compiles_for_the_users_arguments(line):
    x = place(line, DATA, "i")
    assert_close(by_rows(early_return, line).lower(x).compile()(x), row_by_row(early_return))


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(in_specs=P("i")), "needs out_specs"),
        (dict(in_specs="i", out_specs=P()), "in_specs must be"),
        (dict(out_specs=P(), check_rep=True, check_vma=False), "older name"),
    ],
)
def test_bad_options_name_the_line(options, message):
    with pytest.raises(TypeError, match=rf"test_shard_map\.py:\d+.*{message}"):
        js.stable_shard_map(early_return, **options)


def shared_then_own_in_a_chain(step, x):
    if step % 2 == 0:
        x = lax.pmean(x, "i")
    elif x.sum() > 5:
        x = x * 3
    elif x.sum() > 0:
        x = x * 2
    return x


def shared_exit_then_own(step, x):
    for _ in range(100):
        if lax.psum(jnp.abs(x).sum(), "i") > 20 + 40 * step:
            break
        if x.sum() > 0:
            x = x * 2
    return x


@pytest.mark.parametrize("check_vma", [True, False])
def test_shared_condition_followed_by_a_per_device_one(line, check_vma):
    def run(body, step):
        mapped = js.stable_shard_map(body, line, (P(), P("i")), P("i"), check_vma=check_vma)
        return mapped(place(line, np.int32(step)), place(line, DATA, "i"))

    assert_close(run(shared_then_own_in_a_chain, 0), np.tile(DATA.mean(0), (4, 1)))
    assert_close(run(shared_then_own_in_a_chain, 1), DATA * np.float32([[2], [1], [3], [1]]))
    assert_close(run(shared_exit_then_own, 1), DATA * np.float32([[8], [1], [8], [1]]))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("limit", [1, 20])
def test_exception_on_one_device_ends_a_shared_loop(line, limit, check_vma):
    def grow(x):
        assert x.sum() < 8 * limit, "too large"
        while lax.psum(x.sum(), "i") < 400:
            assert x.sum() < 8 * limit, "too large"
            x = x * 2
        return x

    mapped = by_rows(grow, line, check_vma=check_vma)
    with pytest.raises(AssertionError, match="too large"):
        mapped(place(line, DATA, "i"))
    if limit > 1:
        assert_close(mapped(place(line, np.full_like(DATA, 25), "i")), np.full_like(DATA, 50))


def shared_loop_in_an_arm(w, x):
    if x.sum() > 0:
        level = w
        while level < 9:
            level = level * w
        x = x * level
    return x


def rule_on_a_shared_value_in_a_loop(w, x):
    for _ in range(6):
        if jnp.abs(x).sum() > 7:
            break
        x = x * jax.nn.softplus(w)
    return x


@pytest.mark.parametrize("body", [shared_loop_in_an_arm, rule_on_a_shared_value_in_a_loop])
def test_bounded_loops_with_shared_values_under_vmap_and_grad(body):
    line = jax.make_mesh((4,), ("i",), axis_types=(AxisType.Auto,))
    specs, x, w = ((P(), P("i")), P("i")), place(line, DATA, "i"), jnp.float32(1.5)
    mapped = js.stable_shard_map(body, line, *specs, max_iterations=12)
    by_lanes = js.stable_shard_map(jax.vmap(js.cond_dispatch(body, max_iterations=12), (None, 0)), line, *specs)
    assert_close(by_lanes(w, x), row_by_row(lambda x: body(w, x)))
    expected = jax.grad(lambda w: row_by_row(lambda x: body(w, x)).sum())(w)
    assert_close(jax.vmap(jax.grad(lambda w: mapped(w, x).sum()))(w[None])[0], expected, 1e-4)


@pytest.mark.parametrize("check_vma", [True, False])
def test_permute_over_the_axis_on_which_the_condition_agrees(grid, check_vma):
    def body(flag, x):
        if flag[0] > 0:
            x = jax.jit(lambda x: lax.ppermute(x, "j", [(0, 1)]))(x)
        return x

    mapped = js.stable_shard_map(body, grid, (P("i"), P("i", "j")), P("i", "j"), check_vma=check_vma)
    flags, x = place(grid, np.float32([1, -1]), "i"), place(grid, DATA[:2], "i", "j")
    assert_close(mapped(flags, x), np.float32([[0, 1], [-3, 1]]))
    with jax.set_mesh(grid):
        assert_close(jax.grad(lambda x: mapped(flags, x).sum())(x), np.float32([[1, 0], [1, 1]]))


def test_shift_along_an_axis_that_is_left_to_the_compiler():
    def body(x):
        return jnp.roll(x, 1, axis=1) if x.sum() > 2 else x

    grid, data = jax.make_mesh((2, 2), ("i", "j"), axis_types=(AxisType.Auto,) * 2), DATA.reshape(2, 4)
    assert_close(by_rows(body, grid, axis_names={"i"})(place(grid, data, "i", "j")), row_by_row(body, data))
