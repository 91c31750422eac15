"""Captured arrays and constants go to the devices once, and place a call only where JAX's would."""

import gc
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, xla_compiles
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxstable as js

X = jnp.arange(4.0)
LARGE = 300_000  # floats, which take more than a megabyte


def on_mesh(array, *spec):
    return jax.device_put(array, NamedSharding(Mesh(np.array(jax.devices()), ("d",)), P(*spec)))


def on_device(array, number):
    return jax.device_put(array, jax.devices()[number])


def where(array):
    return array.committed, sorted(device.id for device in array.devices())


def read_only(array):
    array.flags.writeable = False
    return array


TABLES = {
    "JAX array": lambda: X + 1,
    "JAX array on another device": lambda: on_device(X + 1, 2),
    "NumPy array": lambda: np.arange(4, dtype=np.float32),
    "64-bit NumPy array": lambda: np.arange(4.0),
    "read-only NumPy array": lambda: read_only(np.arange(4, dtype=np.float32)),
}


@pytest.mark.parametrize("place", [lambda x: x, lambda x: on_device(x, 1), lambda x: on_mesh(x, "d")])
@pytest.mark.parametrize("name", TABLES)
def test_a_hit_transfers_nothing(wrap, name, place):
    table, key, x = TABLES[name](), jax.random.key(0), place(X)

    def weigh(x):
        return x * table + jnp.array([1.0, 2.0, 3.0, 4.0]) + jax.random.uniform(key, (4,))

    fast = wrap(weigh)
    fast(x)
    with jax.transfer_guard("disallow"), xla_compiles() as compiled:
        results = [fast(x) for _ in range(3)]
    assert compiled == []
    table = np.asarray(table)
    assert_close(results, [jax.jit(weigh)(x)] * 3)


def test_a_table_under_shard_map_is_not_transferred_again():
    table, x = X + 1, on_mesh(X, "d")
    fast = js.stable_shard_map(lambda x: x * table.sum(), mesh=x.sharding.mesh, in_specs=P("d"), out_specs=P("d"))
    fast(x)
    with jax.transfer_guard("disallow"):
        result = fast(x)
    assert_close(result, X * 10)


def test_a_transfer_guard_allows_a_captured_number_and_refuses_an_argument():
    def scaled(rate):
        return js.stable_jit(lambda x: x * rate)

    for rate in (1.5, 2.5, 3.5):
        scaled(rate)(X)
    with jax.transfer_guard("disallow"):
        result = scaled(4.5)(X)
        with pytest.raises(jax.errors.JaxRuntimeError, match="Disallowed"):
            scaled(4.5)(np.ones(4, np.float32))
    assert_close(result, X * 4.5)


@pytest.mark.parametrize("size", [4, 4000])
@pytest.mark.parametrize("place", [lambda x: on_device(x, 0), lambda x: on_device(x, 1), lambda x: on_mesh(x, "d")])
@pytest.mark.parametrize("outer", [lambda f: f, jax.grad], ids=["direct", "grad"])
def test_a_captured_array_commits_the_result_only_where_it_does_in_jax(outer, place, size):
    table, x = place(jnp.ones(size)), jnp.ones(size)

    def total(x):
        return (x * table).sum()

    expected, fast = outer(jax.jit(total))(x), outer(js.stable_jit(total))
    for _ in range(3):
        assert where(fast(x)) == where(expected)
    assert_close(fast(x), expected)


@pytest.mark.parametrize("keep_unused", [False, True])
@pytest.mark.parametrize("place", [lambda x: x, lambda x: on_device(x, 1)])
def test_an_unused_argument_places_a_call_only_where_it_does_in_jax(place, keep_unused):
    table, unused, x = X + 1, on_device(X, 1), place(X)

    def weigh(unused, x):
        return x * table * len(unused)

    expected, fast = (jit(weigh, keep_unused=keep_unused) for jit in (jax.jit, js.stable_jit))
    for _ in range(3):
        assert where(fast(unused, x)) == where(expected(unused, x))


def test_a_captured_array_places_eager_code_as_it_does_without_us():
    table = on_device(X, 1)

    def loop(scan):
        return scan(lambda total, _: (total * table, None), X, length=2)[0]

    assert where(loop(js.stable_scan)) == where(loop(lax.scan)) == (True, [1])
    assert where(js.cond_dispatch(lambda x: x * table)(X)) == where(X * table)


def test_the_arrays_of_self_place_a_method():
    class Model:
        weights = None

        @js.stable_jit
        def predict(self, x):
            return self.weights * x

    model = Model()
    model.weights = on_mesh(X, "d")
    assert where(model.predict(X)) == where(model.weights * X)


def test_a_placed_copy_follows_the_array_and_dies_with_it():
    state, x = {"table": X + 1}, on_mesh(X, "d")
    fast = js.stable_jit(lambda x: x * state["table"])
    counts = []
    for step in range(4):
        state["table"] = X + step
        assert_close([fast(x), fast(x)], [X * (X + step)] * 2)
        counts.append(len(jax.live_arrays()))
    assert counts[-1] <= counts[1]


@pytest.mark.filterwarnings("ignore:backend and device argument")
@pytest.mark.parametrize("mode", ["device", "host", "auto"])
def test_the_device_option_holds_in_every_mode(mode):
    table = X + 1
    fast = js.cond_dispatch(lambda x: x * table if x.sum() > 0 else -x, mode=mode, device=jax.devices()[2])
    for x in (X, -X, on_device(X, 1)):
        assert where(fast(x)) == (True, [2])
        assert_close(fast(x), np.asarray(x) * np.asarray(table) if x.sum() > 0 else -np.asarray(x))


USES = {"operand": lambda table, x: (x[0] * table).sum(), "converted": lambda table, x: x[0] * np.cumsum(table)[-1]}


@pytest.mark.parametrize("size", [4, 40_000])
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_a_numpy_table_is_never_stale(use, size):
    owner = np.ones(size, np.float32)
    state = {"table": owner}
    fast = js.stable_jit(lambda x: use(state["table"], x))

    def check():
        assert_close([fast(X + 1), fast(X + 1)], [use(state["table"], X + 1)] * 2)

    check()
    owner[-1] = 5
    check()
    state["table"] = read_only(owner[:])  # whose owner can still be written to
    check()
    owner[-1] = 7
    check()
    state["table"] = read_only(owner.copy())
    check()
    state["table"].flags.writeable = True
    state["table"][-1] = 9
    check()


@pytest.mark.parametrize("use", [lambda table, i: jnp.take(table, i), lambda table, i: jnp.asarray(table[1:])[i]])
def test_a_large_table_is_compared_with_one_warning_unless_it_is_read_only(use, monkeypatch):
    table = np.arange(LARGE, dtype=np.float32)
    fast = js.stable_jit(lambda i: use(table, i))
    with pytest.warns(UserWarning, match="table.flags.writeable = False") as caught:
        fast(1), fast(2), fast(jnp.arange(2))
    assert len(caught) == 1 and caught[0].filename == __file__

    fast.clear_cache()
    table = read_only(table.copy())
    with warnings.catch_warnings(action="error"):
        fast(1), fast(1)
        monkeypatch.setattr(np, "ascontiguousarray", None)  # which a comparison would call
        with xla_compiles() as compiled:
            result = fast(2)
    monkeypatch.undo()
    assert (compiled, fast.cache_info().hits) == ([], 2)
    assert_close(result, use(table, 2))


@pytest.mark.parametrize(
    "wrapper, body",
    [
        (js.stable_jit, lambda table, x: table + x),
        (js.stable_jit, lambda table, x: float(np.asarray(table)[0]) + x),
        (js.cond_dispatch, lambda table, x: table + x if x.sum() > 0 else x),
    ],
    ids=["plain", "after a failed attempt", "branch"],
)
def test_a_first_call_leaves_no_array_to_the_garbage_collector(wrapper, body):
    def call_once():
        table, x = X + 1, X + 2
        wrapper(lambda x: body(table, x))(x)
        return weakref.ref(table), weakref.ref(x)

    jax.clear_caches()
    gc.disable()
    try:
        assert [reference() for reference in call_once()] == [None, None]
    finally:
        gc.enable()


def test_a_constant_that_host_mode_returns_may_be_donated():
    start, spend = js.cond_dispatch(lambda: jnp.array([1.0, 2.0]), mode="host"), jax.jit(jnp.sin, donate_argnums=0)
    assert_close([spend(start()) for _ in range(3)], [np.sin([1.0, 2.0])] * 3)


def test_a_placed_table_follows_each_change_of_table_and_of_devices():
    tables = {"current": X + 1}
    fast, plain = (
        jit(lambda x, table=None: x * (tables["current"] if table is None else table))
        for jit in (js.stable_jit, jax.jit)
    )
    xs = [on_mesh(X, "d"), on_mesh(X, "d"), on_device(X, 1), on_device(X, 2), X, on_mesh(X), on_mesh(X, "d")]
    for table in (X + 1, X + 2, X + 3):
        tables["current"] = table
        for x in xs:
            result, expected = fast(x), plain(x, table)
            assert_close(result, expected)
            assert where(result) == where(expected)
