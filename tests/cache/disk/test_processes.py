"""Real processes, each with another seed for Python's hashes, on one folder."""

import json
import socket

import numpy as np
import pytest
from checks import assert_close

SMALL = """
def core(x): return jnp.tanh(x) * 2
print(json.dumps(work(lambda: js.stable_jit(core)(np.ones(2, "float32")))))
"""
RIGHT = [float(np.tanh(np.float32(1)) * 2)] * 2

EVERY_WRAPPER = """
jax.config.update("jax_num_cpu_devices", 4)
import flax.linen as nn, optax
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

def core(x): return jnp.tanh(x)
scale = float(os.environ["SCALE"])
x = jax.device_put(np.linspace(1, 2, 4, dtype="float32") * scale)
mesh = Mesh(jax.devices(), "d")
sharded = jax.device_put(np.asarray(x), NamedSharding(mesh, P("d")))
FROZEN = {"bias", "scale", "embedding"}

def train(state, x):
    grads = jax.grad(lambda p: core(state.apply_fn(p, x)).sum())(state.params)
    grads = jax.tree.map_with_path(lambda path, g: g * (path[-1].key not in FROZEN), grads)
    return state.apply_gradients(grads=grads)

def trained(wrap):
    state = wrap(train)(wrap(train)(start, x), x)
    assert state.tx is start.tx
    return state.params

def descend(y, rate=0.5, floor=0.1):
    history = []
    while len(history) < 3:
        y = y - rate * core(y) + floor
        history.append(float(y.sum()))
        sys.stderr.write(f"{history[-1]}")
    return history

def per_device(block):
    total = jax.lax.psum(core(block), "d")
    sys.stderr.write(f"{total}")
    return block * total if total[0] > 0 else block

params = {"params": {"kernel": np.ones((4, 2), "float32"), "bias": np.zeros(2, "float32")}}
start = TrainState.create(apply_fn=nn.Dense(2).apply, params=jax.device_put(params), tx=optax.sgd(0.1))
specs = dict(mesh=mesh, in_specs=P("d"), out_specs=P("d"))
step = lambda c, item: (core(c + item), c)
solve = lambda y: jnp.linalg.solve(jnp.eye(4) + core(y), y)
branch = lambda y: core(y) if y.sum() > 0 else -y
both = lambda run, ours, theirs: (lambda: run(ours), lambda: run(theirs))

def switched(call):
    with js.install():
        return call()

CASES = dict(
    lapack=(lambda: js.stable_jit(solve)(x), lambda: solve(x)),
    sharded=(lambda: js.stable_jit(core)(sharded), lambda: core(sharded)),
    state=(lambda: trained(js.stable_jit), lambda: trained(lambda f: f)),
    scan=(lambda: js.stable_scan(step, 0.0, x), lambda: jax.lax.scan(step, 0.0, x)),
    branch=(lambda: js.cond_dispatch(branch)(x), lambda: branch(x)),
    host_mode=(lambda: js.cond_dispatch(branch, mode="host")(x), lambda: branch(x)),
    pieces=(lambda: js.cond_dispatch(descend)(x), lambda: descend(x)),
    mapped=(lambda: js.stable_shard_map(branch, **specs)(sharded), lambda: core(sharded)),
    mapped_pieces=(lambda: js.stable_shard_map(per_device, **specs)(sharded), lambda: x * core(x).sum()),
    switched_jit=(lambda: switched(lambda: trained(jax.jit)), lambda: trained(lambda f: f)),
    switched_scan=(lambda: switched(lambda: jax.lax.scan(step, 0.0, x)), lambda: jax.lax.scan(step, 0.0, x)),
)
done = {name: work(ours) for name, (ours, _) in CASES.items()}
print(json.dumps({name: [*done[name], work(theirs)[0]] for name, (_, theirs) in CASES.items()}))
"""


def cold_cases(found):
    for result, _, _, expected in found.values():
        assert_close(result, expected)
    return [name for name, (_, traces, compiles, _) in found.items() if traces or compiles]


def test_every_wrapper_starts_warm_on_new_values(project):
    project.write_job(EVERY_WRAPPER)
    first = project.run(SCALE=1)
    assert cold_cases(first) == list(first)
    assert cold_cases(project.run(SCALE=0.5)) == []


def test_nnx_and_equinox_start_warm(project, nnx):
    project.write_job("""
        import equinox as eqx, optax
        from flax import nnx

        def core(y): return (y ** 2).mean()
        x = np.ones((2, 3), "float32")

        def nnx_step(model, optimizer):
            optimizer.update(model, nnx.grad(lambda m: core(m(x)))(model))

        def with_nnx(wrap):
            rngs = nnx.Rngs(0)
            layers = nnx.Linear(3, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
            model = nnx.Sequential(*layers)
            optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
            _, *counts = work(lambda: [wrap(nnx_step)(model, optimizer) for _ in range(2)])
            return work(lambda: jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngKey))))[0], *counts

        def eqx_step(model):
            return eqx.apply_updates(model, eqx.filter_grad(lambda m: core(m(x[0])))(model))

        def with_equinox(wrap):
            model, made = eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0)), []
            _, *counts = work(lambda: made.append(wrap(eqx_step)(wrap(eqx_step)(model))))
            assert jax.tree.structure(made[0]) == jax.tree.structure(model)
            return made[0](x[0]).tolist(), *counts

        print(json.dumps({f.__name__: [*f(js.stable_jit), f(lambda g: g)[0]] for f in (with_nnx, with_equinox)}))
    """)
    assert cold_cases(project.run()) == ["with_nnx", "with_equinox"]
    assert cold_cases(project.run()) == []


@pytest.mark.parametrize(
    "variables",
    [{"XLA_FLAGS": "--xla_cpu_enable_fast_min_max=true"}, {"JAX_NUM_CPU_DEVICES": 2}],
    ids=["flag", "devices"],
)
def test_other_machine_is_a_miss(project, variables):
    project.write_job(SMALL)
    assert [project.run(**each)[1:] for each in ({}, variables, {})] == [[1, 1], [1, 1], [0, 0]]


def test_installed_package_that_only_another_calls(project):
    """The walk stops at `yaml`, which it trusts, so only the stamps of the files can show the change."""
    project.write("site-packages/yaml/__init__.py", "import gains\ndef gain(): return gains.gain()")
    project.write("site-packages/gains-1.0.dist-info/METADATA", "Version: 1.0")
    project.write_job("import yaml\ndef core(x): return x * yaml.gain()\nprint(work(lambda: js.stable_jit(core)(1.0)))")

    def run(gain):
        project.write("site-packages/gains.py", f"def gain(): return {gain}")
        return project.run(PYTHONPATH=project.folder / "site-packages")

    assert [run(2), run(2), run(3)] == [[2.0, 1, 1], [2.0, 0, 0], [3.0, 1, 1]]
    project.write("site-packages/gains-1.0.dist-info/METADATA", "Version: 1.1")
    assert run(3) == [3.0, 1, 1]


def test_package_that_changes_under_a_running_process_is_not_stored(project):
    project.write("site-packages/gains.py", "def gain(): return 2")
    project.write_job("""
        import gains
        pathlib.Path(gains.__file__).write_text("def gain(): return 3")
        fast = js.stable_jit(lambda x: x * gains.gain())
        print(json.dumps([float(fast(1.0)), fast.explain()]))
    """)
    result, explanation = project.run(PYTHONPATH=project.folder / "site-packages")
    assert result == 2.0 and "gains.py has changed since this process started" in explanation


def test_type_checked_function_starts_warm(project):
    """beartype puts addresses into the names in the code that it generates."""
    project.write_job("""
        from beartype import beartype
        from jaxtyping import Array, Float, jaxtyped

        @jaxtyped(typechecker=beartype)
        def core(x: Float[Array, "n"]) -> Float[Array, "n"]: return x * 2
        print(work(lambda: js.stable_jit(core)(np.ones(1, "float32"))))
    """)
    cold, warm = project.run(), project.run()
    assert (cold[0], cold[2], warm) == ([2.0], 1, [[2.0], 0, 0])


def test_module_that_the_function_imports(project):
    project.write_job(
        "def core(x):\n    import late\n    return x * late.K\nprint(work(lambda: js.stable_jit(core)(1.0)))"
    )

    def run(k):
        project.write("late.py", f"K = {k}")
        result, traces, _ = project.run()
        return result, bool(traces)

    assert [run(2), run(2), run(3)] == [(2.0, True), (2.0, False), (3.0, True)]


def test_optional_import_that_appears(project):
    project.write_job("""
        def core(x):
            try:
                from local_settings import gain
            except ImportError:
                gain = 2
            return x * gain
        print(work(lambda: js.stable_jit(core)(1.0)))
    """)
    assert [project.run()[0], project.run()] == [2.0, [2.0, 0, 0]]
    project.write("local_settings.py", "gain = 5")
    assert project.run()[0] == 5.0


def test_installed_code_that_reads_the_world(project):
    project.write(
        "site-packages/gains.py",
        """
        config = functools.cache(lambda: float(pathlib.Path("gain.txt").read_text()))
        def memoised(x): return x * config()
        def from_a_file(x): return x * np.fromfile("gain.txt", sep=" ")[0]
        def from_the_command_line(x): return x * float(sys.argv[1])
        """,
    )
    project.write_job("""
        import gains
        gains.config()
        print([float(js.stable_jit(f)(1.0)) for f in (gains.memoised, gains.from_a_file, gains.from_the_command_line)])
    """)
    for gain in "23":
        project.write("gain.txt", gain)
        assert project.run("job.py", gain, PYTHONPATH=project.folder / "site-packages") == [float(gain)] * 3


def test_abseil_flags(project):
    project.write_job("""
        from absl import flags
        flags.DEFINE_integer("gain", 2, "")
        flags.FLAGS(sys.argv)
        def core(x): return x * flags.FLAGS.gain
        print(work(lambda: js.stable_jit(core)(1.0)))
    """)
    runs = [project.run("job.py", f"--gain={gain}") for gain in (3, 3, 4)]
    assert runs == [[3.0, 1, 1], [3.0, 0, 0], [4.0, 1, 1]]


def test_order_of_a_set_is_keyed_by_a_fixed_seed(project):
    project.write_job("""
        def core(x): return x * jnp.array([ord(each) for each in set("abcdef")])
        print(json.dumps([*work(lambda: js.stable_jit(core)(1.0)), core(1.0).tolist()]))
    """)
    runs = [{"job": project.run(PYTHONHASHSEED=seed)} for seed in (1, 2, 1)]
    assert list(map(cold_cases, runs)) == [["job"], ["job"], []]


def test_beside_jaxs_own_cache(project):
    """The second run stores an executable that JAX has itself loaded."""
    project.write_job(SMALL)
    jaxs = {"JAX_COMPILATION_CACHE_DIR": project.folder / "jax", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0}
    runs = [project.run(**jaxs, JAXSTABLE_CACHE_DIR=""), project.run(**jaxs), project.run(**jaxs)]
    assert_close([result for result, *_ in runs], [RIGHT] * 3)
    assert runs[-1][1] == 0


def test_processes_that_start_together(project):
    project.write_job(SMALL)
    for process in [project.start() for _ in range(3)]:
        assert_close(project.finish(process)[0], RIGHT)
        assert project.errors == ""
    assert project.run()[1:] == [0, 0]


def test_kill_in_the_middle_of_a_write(project):
    kill = "os.replace = lambda a, b, move=os.replace: os.kill(os.getpid(), 9) if 'executable' in b else move(a, b)"
    project.write_job(kill + SMALL)
    with project.start() as process:
        assert process.wait() == -9
    project.write_job(SMALL)
    runs = [project.run(), project.run()]
    assert_close(runs, [[RIGHT, 1, 1], [RIGHT, 0, 0]])


def test_unsafe_folder_in_the_environment_gives_one_warning(project):
    project.cache.mkdir()
    project.cache.chmod(0o777)
    project.write_job(SMALL)
    assert_close(project.run()[0], RIGHT)
    assert project.errors.count("anybody can write to it") == 1 and not list(project.cache.iterdir())


def test_off_under_jax_distributed(project):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    options = f"coordinator_bind_address={address!r}, cluster_detection_method='deactivate', initialization_timeout=30"
    project.write_job(f"jax.distributed.initialize({address!r}, 1, 0, {options})" + SMALL)
    no_proxy = dict.fromkeys(["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"], "")
    assert_close(project.run(**no_proxy), [RIGHT, 1, 1])
    assert not list(project.cache.glob("*"))


def test_report_suggests_the_cache_and_counts_loads(project):
    project.write(
        "job.py",
        """
        def deep(x):
            for n in range(300):
                x = jnp.sort(jnp.sin(x) * n)
            return x
        jax.jit(deep)(np.ones(3, "float32"))
        js.stable_jit(lambda x: x * (time.time() > 0))(1.0)
        print(0)
    """,
    )
    command = "-m", "jaxstable", "--fix", "--json", "report.json", "job.py"
    project.run(*command, JAXSTABLE_CACHE_DIR="")
    assert "Set JAXSTABLE_CACHE_DIR" in project.errors
    project.run(*command), project.run(*command)
    assert "Loaded 1 program from the disk cache" in project.errors and "JAXSTABLE_CACHE_DIR" not in project.errors
    report = json.loads((project.folder / "report.json").read_text())
    assert (report["version"], report["loaded"], report["compiles"]) == (1, 1, 1)
    assert [(row["function"], "`time`" in row["reason"]) for row in report["not_stored"]] == [("<lambda>", True)]
