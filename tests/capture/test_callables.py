"""Any kind of callable can be made again around new arrays without a trace or a compile."""

import copy
import dataclasses
import functools
import inspect
import pickle
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, assert_settles, random_vectors, xla_compiles

import jaxstable
from jaxstable import stable_jit

X = np.arange(1.0, 4.0, dtype=np.float32)


def kernel(w, x):
    return jnp.sin(w * x).sum()


def passing_through(f):
    @functools.wraps(f)
    def wrapper(*args, **kwargs):
        return f(*args, **kwargs)

    return wrapper


class Layer:
    def __init__(self, w):
        self.w, self.parent = w, self

    def __call__(self, x):
        return kernel(self.w, x)

    @passing_through
    def decorated(self, x):
        return kernel(self.parent.w, x)

    @property
    def weights(self):
        return self.w

    def through_property(self, x):
        return kernel(self.weights, x)

    @stable_jit
    def stable(self, x):
        """Its own docstring."""
        return kernel(self.w, x)

    @jax.jit
    def jitted_but_unused(self):
        raise NotImplementedError

    @classmethod
    @stable_jit
    def of_class(cls, x):
        return x * len(cls.__name__)

    @staticmethod
    @stable_jit
    def of_nothing(x):
        return x * 2

    with_zero = functools.partialmethod(lambda self, shift, x: kernel(self.w, x) + shift, 0)


class Sublayer(Layer):
    def __call__(self, x):
        return super().__call__(x) + 1


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    w: jax.Array

    def __call__(self, x):
        return kernel(self.w, x)


class Record(NamedTuple):
    w: jax.Array

    def apply(self, x):
        return kernel(self.w, x)


def recursive(w):
    def down(x, depth=2):
        return down(x, depth - 1) if depth else kernel(w, x)

    return down


def cell_run_again(w, numbers=iter(range(1000))):  # noqa: B008
    namespace = {"kernel": kernel, "w": w, "__name__": "__main__"}
    exec(compile("def f(x):\n    return kernel(w, x)", f"<ipython-input-{next(numbers)}>", "exec"), namespace)
    return namespace["f"]


def with_custom_jvp(w):
    f = jax.custom_jvp(lambda x: kernel(w, x))
    f.defjvp(lambda xs, ts: (f(*xs), (ts[0] * w).sum()))
    return f


MAKERS = {
    "closure": lambda w: lambda x: kernel(w, x),
    "default": lambda w: lambda x, w=w: kernel(w, x),
    "keyword default": lambda w: lambda x, *, w=w: kernel(w, x),
    "partial": lambda w: functools.partial(kernel, w),
    "tree partial": lambda w: jax.tree_util.Partial(kernel, w),
    "object": Layer,
    "subclass": Sublayer,
    "frozen slots": Frozen,
    "namedtuple method": lambda w: Record(w).apply,
    "decorated method": lambda w: Layer(w).decorated,
    "property": lambda w: Layer(w).through_property,
    "partialmethod": lambda w: Layer(w).with_zero,
    "stable method": lambda w: Layer(w).stable,
    "recursive": recursive,
    "numpy": lambda w: Layer(np.array(w)),
    "grad": lambda w: jax.grad(Layer(w)),
    "value_and_grad": lambda w: jax.value_and_grad(lambda x: kernel(w, x)),
    "hessian": lambda w: jax.hessian(lambda x: kernel(w, x)),
    "vmap": lambda w: jax.vmap(lambda x: kernel(w, x)),
    "checkpoint": lambda w: jax.checkpoint(lambda x: kernel(w, x)),
    "checkpoint with a policy": lambda w: jax.grad(
        jax.checkpoint(Layer(w), policy=jax.checkpoint_policies.dots_saveable)
    ),
    "new jit": lambda w: jax.jit(lambda x: kernel(w, x)),
    "named_call": lambda w: jax.named_call(lambda x: kernel(w, x)),
    "vectorize": lambda w: jnp.vectorize(lambda x: kernel(w, x)),
    "custom_jvp": with_custom_jvp,
    "gradient of a custom_jvp": lambda w: jax.grad(with_custom_jvp(w)),
    "notebook cell": cell_run_again,
}


@pytest.mark.parametrize("name", MAKERS)
def test_made_again_with_new_arrays(name):
    make = MAKERS[name]
    assert_settles(lambda w: stable_jit(make(w))(X), lambda w: make(w)(X), random_vectors(), untraced="kernel")


def local_class(w):
    class Local:
        scale = w

        def __call__(self, x):
            return kernel(self.scale, x)

    return Local()


@pytest.mark.parametrize(
    "make",
    [
        local_class,
        lambda w: lambda x, cached=functools.cache(lambda: w): kernel(cached(), x),  # noqa: B008
        lambda w: lambda x, pullback=jax.vjp(jnp.sin, w)[1]: pullback(x),  # noqa: B008
        lambda w: jax.linearize(jnp.sin, w)[1],
    ],
)
def test_what_needs_a_retrace_still_needs_no_compile(make):
    made = [make(w) for w in random_vectors()]
    assert_settles(lambda f: stable_jit(f)(X), lambda f: f(X), made)


@pytest.mark.parametrize("f", [jnp.sin, jax.nn.relu, abs, jnp.float16, jnp.add.reduce, jnp.arange(3.0).__add__])
def test_library_callables(f):
    assert_settles(stable_jit(f), f, random_vectors())


def test_two_lambdas_on_one_line():
    assert_close([stable_jit(f)(X) for f in (lambda x: x + 2, lambda x: x * 2, lambda x: x * 3)], [X + 2, X * 2, X * 3])


def test_methods_bind():
    layer = Layer(jnp.ones(3))
    assert layer.stable == layer.stable != Layer(layer.w).stable
    assert str(inspect.signature(layer.stable)) == "(x)"
    assert layer.stable.__doc__ == "Its own docstring."
    assert_close(Layer.stable(layer, X), layer(X))
    assert_close([Layer.of_class(X), Sublayer(None).of_class(X), layer.of_nothing(X)], [X * 5, X * 8, X * 2])


def test_jaxs_caches_do_not_confuse_wrapper_and_function():
    def double(x):
        return x * 2

    assert stable_jit(double) != double
    assert len({double, stable_jit(double)}) == 2


@stable_jit(static_argnums=1)
def repeat(x, times):
    return jnp.tile(x, times)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))])
def test_wrappers_can_be_copied_and_pickled(duplicate):
    w = jnp.ones(3)
    assert duplicate(repeat) is repeat
    for fast in (Layer(w).stable, stable_jit(Layer(w)), stable_jit(functools.partial(kernel, w), keep_unused=True)):
        expected = fast(X)
        twin = duplicate(fast)
        with xla_compiles() as compiled:
            assert_close(twin(X), expected)
        assert not compiled


def test_a_type_checker_sees_the_parameters(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "use.py").write_text(
        "from jaxstable import stable_jit\n"
        "@stable_jit\n"
        "def f(x: int) -> str: return ''\n"
        "class C:\n"
        "    @stable_jit(keep_unused=True)\n"
        "    def m(self, x: int) -> str: return ''\n"
        "a: str = f(1) + C().m(1)\n"
        "f('wrong')\n"
        "C().m('wrong')\n"
    )
    command = [sys.executable, "-m", "mypy", "--no-site-packages", "--follow-imports=silent", "--config-file="]
    report = subprocess.run(
        [*command, f"--cache-dir={tmp_path}", str(tmp_path / "use.py")],
        cwd=Path(jaxstable.__file__).parent.parent,
        capture_output=True,
        text=True,
    ).stdout
    assert [line.split(":")[1] for line in report.splitlines() if ": error:" in line] == ["8", "9"], report


def test_shard_map_that_fills_in_its_own_defaults():
    mesh = jax.make_mesh((1,), ("i",), (jax.sharding.AxisType.Auto,))

    def build(w):
        def row_times_w(x):
            return x * w

        rows = jax.vmap(row_times_w)
        return jax.shard_map(rows, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))

    x = np.ones((2, 3), np.float32)
    assert_settles(lambda w: stable_jit(build(w))(x), lambda w: x * w, random_vectors(), untraced="row_times_w")


def test_checkpoint_policy_that_is_made_again():
    def loss(w):
        policy = jax.checkpoint_policies.save_only_these_names("kept")
        return stable_jit(jax.checkpoint(lambda x: jnp.sin(x * w).sum(), policy=policy))(np.float32(1))

    assert_settles(jax.grad(loss), jnp.cos, random_vectors())


def test_sweep_inside_a_linear_solve():
    def solve(damping):
        return stable_jit(lambda b: jax.scipy.sparse.linalg.cg(lambda v: v + damping * v, b)[0])(np.ones(3, np.float32))

    assert_settles(solve, lambda damping: np.full(3, 1 / (1 + damping)), [0.1, 0.2, 0.3, 0.4], warm_up=2)


def test_an_assert_that_pytest_has_rewritten_still_hits():
    def checked(x):
        assert x.ndim == 1
        return x * 2

    assert_settles(stable_jit(checked), lambda x: x * 2, random_vectors(), untraced="checked")
