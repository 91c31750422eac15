"""Host steps inside `stable_shard_map`, against JAX's eager `shard_map`."""

import functools
import random
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, python_calls, xla_compiles
from flax import nnx
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from random_programs import load

from jaxstable import ControlFlowError, stable_shard_map

MESHES = {
    "auto": jax.make_mesh((4,), ("d",), (AxisType.Auto,)),
    "explicit": jax.make_mesh((4,), ("d",), (AxisType.Explicit,)),
    "two axes": jax.make_mesh((2, 2), ("d", "m"), (AxisType.Auto,) * 2),
}
MESH = MESHES["auto"]
VALUES = np.arange(8, dtype=np.float32) - 2
X = jax.device_put(VALUES, NamedSharding(MESH, P("d")))


def coin():
    return random.random() < 0.5


def work(x):
    return jnp.tanh(x) + lax.pmean(x, "d")


def in_a_branch(x):
    x = x * 2
    return work(x) if coin() else -x


def in_helpers(x):
    def draws():
        for n in range(3):
            if coin():
                yield in_a_branch(x) * n

    return sum(draws(), x)


def with_the_index(x):
    index = lax.axis_index("d")
    if coin():
        x = x.at[0].set(index)
    return work(x) * lax.axis_size("d") + index


def as_an_array(x):
    scale = np.random.rand(len(x)).astype(x.dtype)
    assert isinstance(x, jax.Array) and x.ndim == 1
    tree = jax.tree.map(lambda leaf: leaf * random.random(), {"a": x, "b": [work(x)]})
    return scale * sum(jax.tree.leaves(tree))


def in_a_permutation(x):
    return lax.ppermute(work(x), "d", [(0, 1), (1, 0)] if coin() else [(0, 0), (1, 1)])


def mapped(function, wrap=stable_shard_map, mesh=MESH, **options):
    return wrap(function, **{"mesh": mesh, "in_specs": P("d"), "out_specs": P("d"), **options})


def tosses(function, x=X, count=5):
    random.seed(1), np.random.seed(1)
    return [function(x) for _ in range(count)]


@pytest.mark.parametrize("function", [in_a_branch, in_helpers, with_the_index, as_an_array, in_a_permutation])
def test_draws_happen_on_every_call_and_the_work_stays_compiled(function):
    expected = tosses(mapped(function, jax.shard_map))
    assert_close(tosses(mapped(function)), expected)
    tosses(mapped(function))
    with xla_compiles() as compiled, python_calls("work") as calls:
        results = tosses(mapped(function))
    assert_close(results, expected)
    assert (compiled, calls) == ([], [])


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("name", MESHES)
def test_each_kind_of_mesh(name, check_vma):
    options = {"mesh": MESHES[name], "check_vma": check_vma}
    x = jax.device_put(VALUES, NamedSharding(MESHES[name], P("d")))
    results, expected = (
        tosses(mapped(in_a_branch, **options), x),
        tosses(mapped(in_a_branch, jax.shard_map, **options), x),
    )
    assert_close(results, expected)
    assert all(result.sharding.is_equivalent_to(x.sharding, 1) for result in results)


def test_gradient():
    def gradient(wrap):
        return jax.grad(lambda x: (mapped(in_a_branch, wrap)(x) ** 2).sum())

    assert_close(tosses(gradient(stable_shard_map)), tosses(gradient(jax.shard_map)))


@pytest.mark.parametrize("check_vma", [True, False])
def test_the_host_reads_what_all_devices_share(check_vma, capsys):
    sizes = []

    def halve(x):
        while (size := float(lax.pmax(jnp.abs(x).max(), "d"))) > 1:
            print(f"{size:.2f}")
            sizes.append(size)
            x = x / 2
        return x

    assert_close(mapped(halve, check_vma=check_vma)(X), VALUES / 8)
    assert (sizes, capsys.readouterr().out) == ([5, 2.5, 1.25], "5.00\n2.50\n1.25\n")


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("read", [float, np.asarray, "{:.1f}".format])
def test_the_host_cannot_read_what_differs_between_devices(read, check_vma):
    with pytest.raises(ControlFlowError, match=r"test_shard_map_host.py:\d+: .*each device has its own"):
        mapped(lambda x: (read(x.sum()), x)[1], check_vma=check_vma)(X)


def test_each_device_still_takes_its_own_branch():
    def function(x):
        gain = random.random()
        if x.sum() > 2:
            return x * gain
        return -x

    random.seed(1)
    gains = [random.random() for _ in range(5)]
    assert_close(tosses(mapped(function)), [np.where(VALUES >= 2, VALUES * gain, -VALUES) for gain in gains])


def test_under_a_shared_condition_python_keeps_its_numbers_and_its_writes():
    state = types.SimpleNamespace(count=0, last=None)

    def function(x):
        total = lax.psum(x.sum(), "d") * (1 + coin())
        if total > 0:
            state.count += 1
        coin()
        state.last = total * 0
        if total > 1:
            raise KeyError
        return x

    with pytest.raises(KeyError):
        mapped(function)(X)
    assert (type(state.count), state.count, state.last) == (int, 1, 0)


def test_a_collective_under_a_per_device_condition_is_still_refused():
    def function(x):
        x = x * random.random()
        if x.sum() > 0:
            x = x + lax.psum(x, "d")
        return x

    with pytest.raises(ControlFlowError, match="psum"):
        mapped(function)(X)


def test_a_draw_under_a_per_device_condition_is_refused():
    with pytest.raises(ControlFlowError, match="each device"):
        mapped(lambda x: x * random.random() if x.sum() > 0 else x)(X)


def test_live_values_stay_on_their_devices():
    fast = mapped(in_helpers)
    tosses(fast)
    with jax.transfer_guard_device_to_host("disallow_explicit"), jax.transfer_guard_device_to_device("disallow"):
        results = tosses(fast)
    assert_close(results, tosses(mapped(in_helpers, jax.shard_map)))


def test_pytrees_and_shared_results():
    def function(weights, batch):
        total = lax.psum((weights["w"] * batch).sum(), "d")
        return {"total": total + coin(), "batch": batch * 2}

    def run(wrap):
        specs = {"in_specs": (P(), P("d")), "out_specs": {"total": P(), "batch": P("d")}}
        return tosses(lambda x: mapped(function, wrap, **specs)({"w": jnp.ones(2)}, x))

    assert_close(run(stable_shard_map), run(jax.shard_map))


def test_a_function_without_source():
    source = 'def program(x):\\n import random\\n return jax.lax.pmean(x, "d") + x if random.random() < 0.5 else -x'
    function = load(f"import random\nexec('{source}')")
    assert_close(tosses(mapped(function)), tosses(mapped(function, jax.shard_map)))


def tossing_loss(weight, batch, log):
    log.append(is_heads := coin())
    return (jnp.tanh(weight * batch) if is_heads else weight * batch).sum()


def from_arguments(x, log):
    return jax.grad(tossing_loss)(1.0, x, log)


def from_a_closure(x, log):
    return jax.grad(lambda weight: tossing_loss(weight, x, log))(1.0)


def from_a_partial(x, log):
    return jax.grad(functools.partial(tossing_loss, batch=x, log=log))(1.0)


def with_a_collective(x, log):
    return jax.grad(lambda weight: lax.pmean(tossing_loss(weight, x, log), "d"))(1.0)


def from_holders_that_change(x, log):
    state = types.SimpleNamespace(batches=[x, x * 2], calls=0)

    def loss(weight):
        state.calls += 1
        state.batches.reverse()
        return tossing_loss(weight, state.batches[0], log)

    gradient = jax.grad(loss)(1.0)
    return gradient + state.calls * state.batches[0].sum()


def through_a_lookup(x, log):
    table = lax.psum(x * random.random(), "d")
    return jax.grad(lambda table: tossing_loss(table[jnp.array([1, 1])], x, log))(table)


@pytest.mark.parametrize(
    "gradient",
    [from_arguments, from_a_closure, from_a_partial, with_a_collective, from_holders_that_change, through_a_lookup],
)
def test_a_host_step_inside_grad(gradient):
    def run(wrap):
        log = []
        return tosses(mapped(lambda x: x * gradient(x, log), wrap)), log

    (results, log), (expected, expected_log) = run(stable_shard_map), run(jax.shard_map)
    assert_close(results, expected)
    assert log == expected_log and len(log) == 5


def test_a_per_device_array_on_a_class_is_refused_inside_grad():
    class Holder:
        pass

    def function(x):
        Holder.batch = x * random.random()
        return x * jax.grad(lambda weight: tossing_loss(weight, Holder.batch, []))(1.0)

    with pytest.raises(ControlFlowError, match=r"test_shard_map_host.py:\d+: .*Pass the array in"):
        mapped(function)(X)


def test_a_host_step_inside_grad_updates_an_nnx_model():
    class Scale(nnx.Module):
        def __init__(self):
            self.weight, self.calls = nnx.Param(jnp.ones(())), nnx.Variable(jnp.zeros(()))

        def __call__(self, batch):
            self.calls[...] += 1
            return lax.pmean(tossing_loss(self.weight[...], batch, []), "d")

    def step(model, x):
        model.weight[...] -= 0.1 * nnx.grad(lambda model: model(x))(model).weight[...]
        return x * model.weight[...]

    def on_the_whole_vector(model, x):
        weight = model["weight"]
        model["weight"] = weight - 0.1 * jax.grad(tossing_loss)(weight, x, []) / 4
        return x * model["weight"]

    model, plain = Scale(), {"weight": 1.0}
    assert_close(tosses(mapped(functools.partial(step, model))), tosses(functools.partial(on_the_whole_vector, plain)))
    assert_close((model.weight[...], model.calls[...]), (plain["weight"], np.float32(5)))


def test_a_function_that_compiles_whole_makes_its_writes_before_it_raises():
    state = types.SimpleNamespace(total=jnp.zeros(()))

    def function(x):
        state.total = state.total + (size := lax.psum(x.sum(), "d"))
        if size > 20:
            raise OverflowError(f"{size:.0f}")
        state.total = state.total * 2
        return x

    fast = mapped(function)
    fast(X)
    with pytest.raises(OverflowError, match=r"^36$"):
        fast(X * 3)
    assert state.total == 12 * 2 + 36 and "on the host" not in fast.explain()


GAIN = 2.0


def with_a_global(x):
    return x * GAIN if coin() else -x


def test_a_steady_function_of_one_array_is_told_from_its_twin_and_from_other_calls():
    tosses(mapped(with_a_global))
    twin = types.FunctionType(with_a_global.__code__, {**globals(), "GAIN": 5.0})
    for function, x in ((twin, X), (with_a_global, VALUES)):
        assert_close(tosses(mapped(function), x), tosses(mapped(function, jax.shard_map), x))
    with pytest.raises(ControlFlowError, match="random"):
        jax.jit(mapped(with_a_global))(X)
