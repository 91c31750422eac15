"""What is a miss, what is not, and what is never stored. Each run is compared with eager Python."""

import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close
from disk_checks import work

import jaxstable as js

X = np.arange(1, 4, dtype="float32")


def run(restart, source):
    job = restart(source)
    job.fast = js.stable_jit(job.core)
    done = work(job.fast, X)
    assert_close(done.result, job.core(jnp.asarray(X)))
    return done, job.fast.explain()


# Each has a source, a piece of it, and what that piece is changed to.
EDITS = {
    "helper": ("def help(x): return x + 1\ndef core(x): return help(x)", "+ 1", "- 1"),
    "global": ("GAIN = 2.0\ndef core(x): return x * GAIN", "2.0", "2.5"),
    "sign of zero": ("ZERO = 0.0\ndef core(x): return x / ZERO", "0.0", "-0.0"),
    "default": ("def help(x, k=2): return x * k\ndef core(x): return help(x)", "k=2", "k=3"),
    "closure": ("def make(k): return lambda x: x * k\nhelp = make(2)\ndef core(x): return help(x)", "(2)", "(3)"),
    "library function": ("act = jnp.sin\ndef core(x): return act(x)", "sin", "cos"),
    "table that Python reads": ("T = np.array([1, 2])\ndef core(x): return x * int(T.sum())", "1, 2", "1, 3"),
    "array that Python reads": ("N = jnp.int32(2)\ndef core(x): return x[:int(N)]", "(2)", "(1)"),
    "item getter": ("get = operator.itemgetter(0)\ndef core(x): return get(x)", "(0)", "(1)"),
    "pattern": (
        "import re\nP = re.compile('a' * 300 + 'b')\ndef core(x): return x * ('b' in P.pattern)",
        "+ 'b'",
        "+ 'c'",
    ),
    "order of named fields": (
        "P = collections.namedtuple('P', 'a b')\ndef core(x): return P(x, 2 * x).a",
        "a b",
        "b a",
    ),
    "default of a field": (
        "@dataclasses.dataclass\nclass C:\n    k: int = 2\ndef core(x): return x * C().k",
        "= 2",
        "= 3",
    ),
    "factory of a field": (
        "@dataclasses.dataclass\nclass C:\n    k: object = dataclasses.field(default_factory=list)\n"
        "def core(x): return x * (C().k == [])",
        "=list",
        "=dict",
    ),
    "match arguments": (
        "class C:\n    __match_args__ = ('a',)\n    a, b = 1, 2\nc = C()\n"
        "def core(x):\n    match c:\n        case C(k): return x * k",
        "('a',)",
        "('b',)",
    ),
    "base class": (
        "class A: k = 1\nclass B: k = 2\nclass C(A): pass\nc = C()\ndef core(x): return x * isinstance(c, A)",
        "C(A)",
        "C(B)",
    ),
    "virtual subclass": (
        "class A(abc.ABC): pass\nA.register(int)\ndef core(x): return x * isinstance(1, A)",
        "(int)",
        "(str)",
    ),
    "attribute that becomes a property": (
        "class C:\n    k = 2\nc = C()\ndef core(x): return x * c.k",
        "k = 2",
        "k = property(lambda self: 3)",
    ),
    "order of an enum": ("E = enum.Enum('E', 'A B')\ndef core(x): return x * list(E).index(E.A)", "A B", "B A"),
    "pytree fields": (
        "@dataclasses.dataclass\nclass C:\n    a: object\n    b: object\n"
        "jax.tree_util.register_dataclass(C, ['a', 'b'], [])\ndef core(x): return jax.tree.leaves(C(x, -x))[0]",
        "['a', 'b']",
        "['b', 'a']",
    ),
    "which sentinel": (
        "A, B = object(), object()\nmode = A\ndef core(x): return x * (mode is A)",
        "mode = A",
        "mode = B",
    ),
    "options of a jitted helper": (
        "help = jax.jit(lambda x, k: x * isinstance(k, int), static_argnums=1)\ndef core(x): return help(x, 2)",
        "static_argnums=1",
        "inline=True",
    ),
    "data of a keyed class": (
        "class T:\n    def __init__(self): self.k = 2\njs.key_by(T, lambda t: 0)\nt = T()\ndef core(x): return x * t.k",
        "= 2",
        "= 3",
    ),
    "variable of the environment": (
        "os.environ['JOB_GAIN'] = '2'\ndef core(x): return x * int(os.getenv('JOB_GAIN'))",
        "'2'",
        "'3'",
    ),
}


@pytest.mark.parametrize(("source", "old", "new"), EDITS.values(), ids=EDITS)
def test_edit_is_a_miss(restart, monkeypatch, source, old, new):
    monkeypatch.setenv("JOB_GAIN", "")  # so that it is put back
    before, _ = run(restart, source)
    after, _ = run(restart, source.replace(old, new))
    assert not np.array_equal(before.result, after.result)
    assert run(restart, source)[0].is_warm


HARMLESS = {
    "comment": ("def core(x):\n    return x + 1", "    return", "    # one more\n\n    return"),
    "code that is not reached": ("def plot(): return 1\ndef core(x): return x + 1", "return 1", "return 2"),
    "method that is not reached": (
        "class C:\n    k = 2\n    def plot(self): return 1\nc = C()\ndef core(x): return x * c.k",
        "return 1",
        "return 2",
    ),
    "captured array": ("W = jnp.full(3, 2.0)\ndef core(x): return x * W", "2.0", "3.0"),
    "captured table": ("W = np.full(3, 2.0)\ndef core(x): return jnp.dot(x, W)", "2.0", "3.0"),
    "order of a set that is searched": (
        "S = {1.5, 'a', 'b'}\ndef core(x): return x * ('a' in S)",
        "'a', 'b'",
        "'b', 'a'",
    ),
    "count of traces": ("traces = []\ndef core(x):\n    traces.append(1)\n    return x", "[]", "[1, 1]"),
}


@pytest.mark.parametrize(("source", "old", "new"), HARMLESS.values(), ids=HARMLESS)
def test_edit_starts_warm(restart, source, old, new):
    assert not run(restart, source)[0].is_warm
    done, explanation = run(restart, source.replace(old, new))
    assert done.is_warm and "loaded from the disk cache" in explanation


NOT_STORED = {
    "traced on every call": "steps = iter([1, 1])\ndef core(x): return x * next(steps)",
    "callback": "def core(x): return jax.pure_callback(np.sin, x, x)",
    "known only by its identity": "class T: k = 2\njs.key_by(T)\nt = T()\ndef core(x): return x * t.k",
    "is an address": "class T: k = 2\njs.key_by(T, id)\nt = T()\ndef core(x): return x * t.k",
    "`id` or `hash`": "def core(x): return x * (hash('dense') % 7)",
    "a Primitive": (
        "from jax.extend.core import Primitive\nfrom jax.interpreters import mlir\np = Primitive('twice')\n"
        "p.def_impl(lambda x: 2 * x); p.def_abstract_eval(lambda x: x)\n"
        "mlir.register_lowering(p, mlir.lower_fun(lambda x: 2 * x, multiple_results=False))\n"
        "def core(x): return p.bind(x)"
    ),
    "opens a file": "def core(x): return x * len(open(__file__).read())",
    "`read_text`": "path = pathlib.Path(__file__)\ndef core(x): return x * len(path.read_text())",
    "`time`": "def core(x): return x * (time.time() > 0)",
    "global random generator": "def core(x):\n    np.random.seed(0)\n    return x * np.random.rand()",
    "`getrandbits`": "def core(x): return x * (np.random.default_rng().random() < 2)",
    "unseeded random generator": "from scipy.stats import qmc\ndef core(x): return x * (qmc.Sobol(1).random(1)[0] < 2)",
    "may print to `log`": "import io\nlog = io.StringIO()\ndef core(x):\n    print('ok', file=log)\n    return x",
    "writes to `ranks`": "ranks = []\ndef core(x):\n    ranks.append(x.ndim)\n    return x",
    "writes to `shapes`": "shapes = set()\ndef core(x):\n    shapes.add(x.shape)\n    return x",
    "writes to `seen`": "seen = {}\ndef core(x):\n    seen['shape'] = x.shape\n    return x",
    "the set `S`": "S = {'a', 'b'}\ndef core(x): return x * len(''.join(S))",
}


@pytest.mark.filterwarnings("ignore:.*global generator")
@pytest.mark.parametrize(("reason", "source"), NOT_STORED.items(), ids=list(NOT_STORED))
def test_what_cannot_be_keyed_is_not_stored(restart, tmp_path, monkeypatch, reason, source):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    for _ in range(2):
        done, explanation = run(restart, source)
        assert done.traces and done.compiles
    assert reason in explanation.partition("not stored in the disk cache, because")[2]
    assert not list((tmp_path / "cache").iterdir())


def switched_jit(function):
    def call(*args):
        with js.install():
            return jax.jit(function)(*args)

    return call


@pytest.mark.parametrize("wrap", [js.stable_jit, switched_jit])
@pytest.mark.parametrize(
    ("reset", "resumed"), [("0", "5"), ("ZEROS", "ZEROS + 1"), ("help", "lambda: 2"), ("jnp.tanh", "jnp.sin")]
)
def test_write_that_changed_nothing_is_not_lost(restart, wrap, reset, resumed):
    source = f"""
        ZEROS, help = jnp.zeros(2), lambda: 1
        state = dict(memory=START)
        def core(x):
            state["memory"] = {reset}
            return x / 2
    """
    for start in (reset, reset, resumed):
        job = restart(source.replace("START", start))
        wrap(job.core)(X)
        assert np.array_equal(job.state["memory"], eval(reset, vars(job)))


@pytest.mark.parametrize("wrap", [js.stable_jit, switched_jit])
def test_two_functions_share_a_schedule_that_rewrites_its_length(restart, wrap):
    source = """
        import optax
        rate = optax.cosine_decay_schedule(0.1, 10)
        def times(k):
            def core(x): return rate(x) * k
            return core
    """
    for is_warm in (False, True):
        job = restart(source)
        assert [work(wrap(job.times(k)), X).is_warm for k in (2, jnp.float32(3))] == [is_warm] * 2


def test_warm_run_repeats_the_bits_of_the_cold_one(restart):
    def results():
        job = restart("settings = dict(temperature=None)\ndef core(x): return x / settings['temperature']")
        fast = js.stable_jit(job.core)
        return [fast(X + 4).tolist() for job.settings["temperature"] in (3.0, 7.0, 11.0)]

    assert results() == results()


def test_number_that_forced_pieces_is_part_of_the_verdict(restart):
    source = "LIMIT = 1.5\ndef core(x): return x[x > LIMIT].sum() if LIMIT > 0 else x.sum()"
    explanations = []
    for limit in ("1.5", "0.0"):
        fast = js.cond_dispatch(restart(source.replace("1.5", limit)).core)
        fast(X)
        explanations.append(fast.explain())
    assert ["pieces" in each for each in explanations] == [True, False]


@pytest.mark.parametrize(
    "read",
    [
        "np.lib.format.open_memmap(NAME + '.npy', 'r')[0]",
        "np.lib.npyio.NpzFile(NAME + '.npz')['gain'][0]",
        "io.FileIO(NAME + '.npy').read()[-1]",
    ],
)
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_file_that_is_read_by_a_function_which_no_list_names(restart, tmp_path, read):
    source = f"import io\nNAME = {str(tmp_path / 'gain')!r}\ndef core(x): return x * int({read})"
    for gain in np.uint8([[2], [3]]):
        np.save(tmp_path / "gain.npy", gain)
        np.savez(tmp_path / "gain.npz", gain=gain)
        assert "not stored" in run(restart, source)[1]


def test_file_that_a_nested_wrapper_has_read_is_not_stored(restart):
    source = """
        size = js.stable_jit(lambda x: x * len(open(__file__).read()))
        def core(x): return size(x) + 1
        jax.make_jaxpr(size)(np.ones(3, "float32"))
    """
    assert "opens a file" in run(restart, source)[1]


def test_id_that_equinox_draws_for_itself_is_no_read(restart):
    pytest.importorskip("equinox")
    source = """
        import equinox as eqx, scipy.special
        def core(x): return eqx.filter_jit(jnp.sin)(x) * scipy.special.gamma(3)
    """
    assert [run(restart, source)[0].is_warm for _ in range(2)] == [False, True]


def test_seeded_generator_is_stored(restart):
    source = "def core(x): return x * np.random.default_rng(0).random(3).astype('float32')"
    assert [run(restart, source)[0].is_warm for _ in range(2)] == [False, True]


def test_patched_library_class_is_seen(restart, monkeypatch):
    import flax.linen as nn

    source = "import flax.linen as nn\ndef core(x): return nn.Dropout(0.5, deterministic=True).apply({}, x)"
    run(restart, source)
    monkeypatch.setattr(nn.Dropout, "__call__", lambda self, x: -x)
    assert "`__call__` is patched" in run(restart, source)[1]


def test_number_that_was_an_input_may_change(restart):
    source = textwrap.dedent("""
        settings = dict(step=START)
        def core(x): return x * (1 - settings["step"] / 100) if settings["step"] < 50 else -x
    """)
    job = restart(source.replace("START", "1"))
    for job.settings["step"] in (1, 2, 3):
        js.stable_jit(job.core)(X)
    assert run(restart, source.replace("START", "17"))[0].is_warm
    assert not run(restart, source.replace("START", "70"))[0].is_warm


def test_captured_arrays_stay_out_of_the_folder(restart, tmp_path):
    source = """
        secret, table = (np.random.default_rng(n).random(500).astype("float32") for n in (0, 1))
        weights = jnp.asarray(secret)
        def core(x): return x * weights.sum() + (x[0] * table[:]).sum() * len(table.tolist())
    """
    assert [run(restart, source)[0].is_warm for _ in range(2)] == [False, True]
    job, stored = restart(source), b"".join(path.read_bytes() for path in (tmp_path / "cache").iterdir())
    assert job.secret[:8].tobytes() not in stored and job.table[:8].tobytes() not in stored
