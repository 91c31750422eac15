"""One of two processes on this machine. Run by test_distributed.py with its index and a port."""

import random
import sys

import jax

INDEX, ADDRESS = int(sys.argv[1]), f"127.0.0.1:{sys.argv[2]}"
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    ADDRESS,
    num_processes=2,
    process_id=INDEX,
    coordinator_bind_address=ADDRESS,
    cluster_detection_method="deactivate",
    initialization_timeout=90,
)

import numpy as np  # noqa: E402
from checks import xla_compiles  # noqa: E402
from jax import lax  # noqa: E402
from jax.sharding import Mesh, NamedSharding  # noqa: E402
from jax.sharding import PartitionSpec as P  # noqa: E402

import jaxstable as js  # noqa: E402

MESH = Mesh(np.array(jax.devices()), ("i",))
DATA = np.float32([[1, 2], [-3, 1], [4, 4], [-1, -2]])


def spread(array):
    return jax.make_array_from_callback(array.shape, NamedSharding(MESH, P("i")), lambda index: array[index])


def check(result, expected):
    for shard in result.addressable_shards:
        np.testing.assert_allclose(shard.data, expected[shard.index], rtol=1e-5)


def by_rows(function, **options):
    return js.stable_shard_map(function, mesh=MESH, in_specs=(P(), P("i")), out_specs=P("i"), **options)


def averager(scale, **options):
    def average(step, x):
        if step % 2 == 0:
            x = lax.pmean(x, "i")
        return x * scale * (scale - 1)

    return by_rows(average, **options)


def expected_average(step, scale):
    return (DATA if step % 2 else np.tile(DATA.mean(0), (4, 1))) * scale * (scale - 1)


def from_a_deeper_stack(call):
    return [call() for _ in range(1)].pop()


X = spread(DATA)

for mode in ("device", "host"):
    for step in range(3):
        check(averager(2.0, mode=mode)(step, X), expected_average(step, 2.0))

    # From here on the caches differ: one process has seen a value vary, or has forgotten everything.
    for scale in (3.0, 4.0, 5.0):
        if INDEX == 0:
            averager(scale + 10, mode=mode).precompile(0, X)
            result = from_a_deeper_stack(lambda: averager(scale, mode=mode)(0, X))
        else:
            averager(scale, mode=mode).clear_cache()
            result = averager(scale, mode=mode)(0, X)
        check(result, expected_average(0, scale))

for factor in (1, 2):
    table = spread(DATA * factor)
    check(by_rows(lambda _, x: x + table.sum(0))(0, X), DATA + factor * DATA.sum(0))

for scale in (2.0, 3.0):
    scaled = by_rows(lambda _, x: lax.pmean(x, "i") * scale)
    if INDEX == 1:
        scaled.clear_cache()
    check(scaled(0, X), np.tile(DATA.mean(0), (4, 1)) * scale)

own_branch = by_rows(lambda _, x: x * 0 + lax.psum(x if x.sum() > 0 else -x, "i"))
check(own_branch(0, X), np.tile(np.float32([9, 7]), (4, 1)))


def toss(_, x):
    x = 2 * x + 1
    if random.random() < 0.5:
        return x - lax.pmean(x, "i")
    return -x


# Each process has its own generator. Seeded alike, they take the same path.
SEED, TOSSES = 0, 10
random.seed(SEED)
sides = [random.random() < 0.5 for _ in range(TOSSES)]
state_after_tosses = random.getstate()
assert set(sides[:3]) == {True, False}
random.seed(SEED)
plain_results = [jax.shard_map(toss, mesh=MESH, in_specs=(P(), P("i")), out_specs=P("i"))(0, X) for _ in sides]

for mode in ("auto", "host"):
    tossing = by_rows(toss, mode=mode)
    random.seed(SEED)
    for position, (is_heads, plain) in enumerate(zip(sides, plain_results)):
        if INDEX == 1 and position == TOSSES - 2:
            tossing.clear_cache()
        with xla_compiles() as compiled:
            result = tossing(0, X)
        expected = 2 * (DATA - DATA.mean(0)) if is_heads else -(2 * DATA + 1)
        check(result, expected)
        check(plain, expected)
        assert result.sharding.is_equivalent_to(plain.sharding, result.ndim)
        if is_heads in sides[:position] and position < TOSSES - 2:
            assert not compiled, (mode, position)
    assert random.getstate() == state_after_tosses

try:
    by_rows(lambda _, x: lax.psum(x, "i") if x.sum() > 0 else x, check_vma=False)(0, X)
except js.ControlFlowError:
    print("all agreed")
