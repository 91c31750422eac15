"""A loaded entry behaves as a traced one, and gives way to a trace where it needs a jaxpr."""

import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close
from disk_checks import work
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxstable as js

X = np.arange(1, 5, dtype="float32")
PLAIN = "def core(x): return jnp.sin(x) * 2\nfast = js.stable_jit(core)"


@pytest.fixture
def loaded(restart):
    restart(PLAIN).fast(X)
    job = restart(PLAIN)
    assert work(job.fast, X).is_warm
    return job


def test_load_counts_as_a_hit(loaded):
    assert [work(loaded.fast, X + n).is_warm for n in range(3)] == [True, True, True]
    assert tuple(loaded.fast.cache_info()) == (4, 0, 0)


USES = {
    "grad": lambda f: jax.grad(lambda x: f(x).sum())(X),
    "vmap": lambda f: jax.vmap(f)(np.stack([X, X])),
    "jit": lambda f: jax.jit(f)(X),
    "lower": lambda f: f.lower(X).compile()(X),
    "eval_shape": lambda f: f.eval_shape(X).shape,
    "other shape": lambda f: f(X[:2]),
    "x64": lambda f: jax.enable_x64(True)(f)(X),
    "grad of its result": lambda f: jax.grad(lambda y: y @ y)(f(X)),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_other_uses_agree_with_jax(loaded, use):
    loaded.fast(X)
    assert_close(use(loaded.fast), use(jax.jit(loaded.core)))
    assert work(loaded.fast, X).compiles == 0


def test_new_sharding_is_traced_once_and_then_stored_too(loaded, restart):
    sharded = jax.device_put(X, NamedSharding(Mesh(jax.devices()[::-1], "d"), PartitionSpec("d")))
    assert work(loaded.fast, sharded)[1:] == (1, 1)
    assert work(loaded.fast, X).is_warm
    job = restart(PLAIN)
    for x in (sharded, X, sharded):
        done, expected = work(job.fast, x), jax.jit(job.core)(x)
        assert done.is_warm and (done.result.sharding, done.result.committed) == (expected.sharding, expected.committed)
        assert_close(done.result, expected)


def test_donation_deletes_the_argument(restart):
    for is_warm in (False, True):
        fast = js.stable_jit(restart(PLAIN).core, donate_argnums=0)
        for _ in range(2):
            done = work(fast, x := jax.device_put(X.copy()) + 0)
            assert x.is_deleted() and (done.is_warm or not is_warm)
            assert_close(done.result, np.sin(X) * 2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_argument_is_moved_to_the_device_of_the_options(restart):
    x = jax.device_put(X, jax.devices()[1])
    for _ in range(2):
        done = work(js.stable_jit(restart(PLAIN).core, device=jax.devices()[2]), x)
    assert done.is_warm and done.result.devices() == {jax.devices()[2]}


def test_precompile_stores_and_loads(restart):
    shape = jax.ShapeDtypeStruct(X.shape, X.dtype)
    restart(PLAIN).fast.precompile(shape)
    job = restart(PLAIN)
    assert work(job.fast.precompile, shape).is_warm and work(job.fast, X).is_warm


def test_edit_that_leaves_the_program_alone_is_not_compiled(restart):
    restart(PLAIN).fast(X)
    job = restart(PLAIN.replace("return", "unused = 1; return"))
    assert work(job.fast, X)[1:] == (1, 0)
    assert tuple(job.fast.cache_info()) == (0, 1, 0)


def test_written_state_reaches_this_processs_objects(restart):
    source = """
        Result = collections.namedtuple("Result", "mode total")
        Mode = enum.Enum("Mode", "TRAIN TEST")
        class Trainer:
            def __init__(self): self.w, self.steps, self.history, self.key = jnp.ones(4), 0, [], jax.random.key(0)
            def core(self, x):
                self.key, key = jax.random.split(self.key)
                self.w = self.w - x / (1 + self.steps) + jax.random.normal(key, (4,))
                self.steps += 1
                self.history.append({"loss": self.w.sum()})
                return Result(Mode.TRAIN, self.w.sum())
    """
    for is_warm in (False, True):
        job = restart(source)
        ours, eager = job.Trainer(), job.Trainer()
        for _ in range(4):
            done = work(js.stable_jit(ours.core), X)
            assert type(done.result) is job.Result and done.result.mode is job.Mode.TRAIN
            assert_close(done.result, eager.core(X))
            assert done.is_warm or not is_warm
        assert_close((ours.w, ours.steps, ours.history), (eager.w, eager.steps, eager.history))


def test_error_names_todays_line(restart):
    source = """
        class TooLarge(Exception): pass
        def core(x):
            total = x.sum()
            if total > 100:
                raise TooLarge("it is")
            return total
    """
    js.cond_dispatch(restart(source).core)(X)
    job = restart(source.replace("            if total", "            # a comment\n\n            if total"))
    fast = js.cond_dispatch(job.core)
    assert work(fast, X).is_warm
    with pytest.raises(job.TooLarge, match="it is") as raised:
        fast(X * 100)
    assert traceback.extract_tb(raised.tb)[-1].line == 'raise TooLarge("it is")'


def test_error_names_the_right_half_of_a_split_line(restart):
    source = "def core(x):\n    if x.sum() > 100: raise ValueError('large')\n    return x"
    js.cond_dispatch(restart(source).core)(X)
    with pytest.raises(ValueError, match="large") as raised:
        js.cond_dispatch(restart(source.replace(": raise", ":\n        raise")).core)(X * 100)
    assert traceback.extract_tb(raised.tb)[-1].line == "raise ValueError('large')"


def test_arm_that_no_process_has_taken_is_compiled_and_stored(restart):
    source = """
        def core(x):
            if x[0] > 0:
                return x[:2] * 2, 1.0
            return (x[:3] if x[1] > 0 else -x), 2.0
    """
    inputs = [X, X * np.float32([-1, 1, 1, 1]), -X]
    for count in (1, 2, 3, 4):
        job = restart(source)
        runs = [work(js.cond_dispatch(job.core), x) for x in inputs[:count]]
        assert_close([run.result for run in runs], [job.core(x) for x in inputs[:count]])
        assert [run.is_warm for run in runs] == [position < count - 1 for position in range(len(runs))]


def test_host_lines_are_explained_with_todays_numbers(restart):
    source = """
        def core(x): return jnp.tanh(x)
        def job(x):
            y = core(x) * 2
            print("at", float(y[0]))
            return core(y) + 1
    """
    js.cond_dispatch(restart(source).job)(jnp.asarray(X))
    moved = restart("\n\n" + source)
    fast = js.cond_dispatch(moved.job)
    assert work(fast, jnp.asarray(X)).is_warm
    assert f"job.py:{moved.job.__code__.co_firstlineno + 2}: `print`" in fast.explain()


@pytest.mark.parametrize("wrap", ["js.stable_jit", "jax.jit"])
def test_verify_checks_a_loaded_entry(restart, monkeypatch, wrap):
    source = f"""
        class Hidden: pass
        js.key_by(Hidden, lambda _: 0)
        hidden = Hidden(); hidden.k = 2
        def core(x): return x * hidden.k
        def call(x):
            with js.install(): return {wrap}(core)(x)
    """
    restart(source).call(X)
    monkeypatch.setenv("JAXSTABLE_VERIFY", "1")
    done = work(restart(source).call, X)
    assert done.traces and not done.compiles
    with pytest.raises(AssertionError, match="JAXSTABLE_VERIFY"):
        restart(source.replace("k = 2", "k = 3")).call(X)


def test_debug_nans_finds_the_operation(loaded):
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="sin"):
        loaded.fast(X * np.inf)


class TestSwitch:
    SOURCE = """
        settings = dict(gain=2.0, log=0)
        help = jax.jit(lambda x: x * settings["gain"])
        def core(x): return help(x) + (settings["log"] > 10)
    """

    @pytest.fixture
    def job(self, restart):
        with js.install():
            jax.jit(restart(self.SOURCE).core)(X)
            job = restart(self.SOURCE)
            job.fast = jax.jit(job.core)
            assert work(job.fast, X).is_warm
            yield job

    def test_change_is_followed_with_a_warning(self, job):
        job.settings["gain"] = 3.0
        with pytest.warns(UserWarning, match="has changed since"):
            assert_close(job.fast(X), X * 3)

    @pytest.mark.filterwarnings("error")
    def test_harmless_change_gives_no_warning(self, job):
        job.settings["log"] = 1
        assert_close(job.fast(X), X * 2)

    def test_new_sharding_and_transformations(self, job):
        placed = jax.device_put(X, jax.devices()[2])
        assert job.fast(placed).devices() == {jax.devices()[2]}
        assert_close(jax.grad(lambda x: job.fast(x).sum())(X), X * 0 + 2)
        assert_close(job.fast.lower(X).compile()(X), X * 2)

    def test_write_of_the_trace_is_made_in_every_process(self, restart):
        for _ in range(2):
            job = restart("seen = {}\ndef core(x):\n    seen.update(shape=x.shape)\n    return x")
            with js.install():
                jax.jit(job.core)(X)
            assert job.seen == {"shape": X.shape}

    def test_function_of_a_library_that_jax_has_traced_before(self, restart):
        source = "import optax\nrate = optax.cosine_decay_schedule(0.1, 10)\ndef core(x): return rate(x)"
        with js.install():
            runs = [work(jax.jit(restart(source).core), X) for _ in range(2)]
        assert [each.is_warm for each in runs] == [False, True]
        assert_close(runs[1].result, restart(source).core(X))

    def test_nnx_module_as_an_argument(self, restart, nnx):
        source = """
            from flax import nnx
            model = nnx.Linear(4, 2, rngs=nnx.Rngs(SEED))
            def core(model, x): return model(x)
        """
        runs = []
        for seed in "01":
            job = restart(source.replace("SEED", seed))
            with js.install():
                runs.append(work(jax.jit(job.core), job.model, X))
            assert_close(runs[-1].result, job.model(X))
        assert [each.is_warm for each in runs] == [False, True]

    def test_stale_inner_trace_is_not_stored(self, restart):
        source = """
            settings = dict(gain=2.0)
            help = jax.jit(lambda x: x * settings["gain"])
            def core(x): return help(x)
        """
        job = restart(source)
        job.help(X)
        job.settings["gain"] = 3.0
        with js.install():
            jax.jit(job.core)(X)
            assert_close(jax.jit(restart(source.replace("2.0", "3.0")).core)(X), X * 3)
