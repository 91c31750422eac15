import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxstable.compat import traces

X = jnp.arange(4.0)
MESH = Mesh(np.array(jax.devices()), ("i",))


def seen_under(transform, observe):
    seen = []

    def function(x):
        seen.append(observe(x))
        return x.sum()

    transform(function)(X)
    (found,) = seen
    return found


def jvp(function):
    return lambda x: jax.jvp(function, (x,), (x,))


def kind(trace):
    if traces.is_evaluating(trace):
        return "evaluating"
    return "differentiating" if traces.is_differentiating(trace) else "other"


def test_outside_any_transformation_jax_evaluates_at_top_level():
    assert traces.is_top_level()
    assert list(map(kind, traces.trace_stack())) == ["evaluating"]


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.grad, jvp])
def test_a_transformation_is_not_top_level_and_owns_its_tracers(transform):
    assert not seen_under(transform, lambda x: traces.is_top_level())
    assert seen_under(transform, lambda x: traces.trace_of(x) is traces.current_trace())


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.grad, jvp, lambda f: jax.jit(jax.grad(f))])
def test_values_are_concrete_where_python_can_branch_on_them(transform):
    def observe(x):
        try:
            return traces.has_concrete_values(), bool(x.sum() >= 0)
        except jax.errors.TracerBoolConversionError:
            return traces.has_concrete_values(), False

    said, found = seen_under(transform, observe)
    assert said == found


def test_a_trace_that_raises_can_let_go_of_its_constants():
    def fail(x):
        with traces.releasing_on_error():
            raise KeyError(jax.lax.add(x, constants[0]).shape)

    constants = [X + 1]
    with pytest.raises(KeyError):
        jax.make_jaxpr(fail)(X)
    reference = weakref.ref(constants.pop())
    gc.collect()
    assert reference() is None


def test_a_staging_trace_counts_its_equations():
    def observe(x):
        before = traces.equation_count(traces.current_trace())
        jax.lax.cos(jax.lax.sin(x))
        return traces.equation_count(traces.current_trace()) - before

    assert seen_under(jax.jit, observe) == 2


@pytest.mark.parametrize(
    "transform, expected",
    [
        (jax.grad, ["differentiating", "evaluating"]),
        (jvp, ["differentiating", "evaluating"]),
        (jax.vmap, ["other", "evaluating"]),
        (lambda f: jax.vmap(jax.grad(f)), ["differentiating", "other", "evaluating"]),
        (lambda f: jax.jit(jax.grad(f)), ["differentiating", "other"]),
        (lambda f: jax.grad(jax.jit(f)), ["other"]),
    ],
    ids=["grad", "jvp", "vmap", "vmap of grad", "jit of grad", "grad of jit"],
)
def test_trace_stack_runs_outward_to_a_trace_that_stages_or_evaluates(transform, expected):
    assert seen_under(transform, lambda x: list(map(kind, traces.trace_stack()))) == expected


def test_arrays_of_one_type_share_one_aval_object():
    others = [X + 1, jax.jit(jnp.sin)(X), jax.device_put(np.ones(4, "float32")), jax.device_put(X, jax.devices()[1])]
    assert traces.interned_aval(X) == jax.typeof(X)
    for other in others:
        assert traces.interned_aval(other) is getattr(other, traces.AVAL_ATTRIBUTE) is traces.interned_aval(X)


def test_shape_dtype_weak_type_and_explicit_sharding_each_give_another_aval():
    explicit = jax.make_mesh((4,), ("i",), axis_types=(jax.sharding.AxisType.Explicit,))
    arrays = [X, X[:2], X.astype("int32"), jnp.full(4, 1.0), jax.device_put(X, NamedSharding(explicit, P("i")))]
    assert len({id(traces.interned_aval(array)) for array in arrays}) == len(arrays)


def test_key_data_types_are_equal_just_when_the_types_of_the_keys_are():
    key = jax.random.key
    keys = [key(0), key(1), jax.random.split(key(0)), key(0, impl="rbg"), key(0, impl="unsafe_rbg")]
    for a in keys:
        for b in keys:
            assert (traces.key_data_type(a) == traces.key_data_type(b)) == (jax.typeof(a) == jax.typeof(b))


def test_varying_axes_are_read_from_and_written_to_a_type():
    types = {}

    def body(x):
        types.update(local=jax.typeof(x), summed=jax.typeof(jax.lax.psum(x, "i")))
        return x

    jax.eval_shape(jax.shard_map(body, mesh=MESH, in_specs=P("i"), out_specs=P("i")), X)
    assert traces.varying_axes_of_type(types["local"]) == {"i"}
    assert traces.varying_axes_of_type(types["summed"]) == set()
    assert traces.with_varying_axes(types["summed"], frozenset("i")) == types["local"]


def test_a_token_varies_on_no_axis():
    assert traces.varying_axes_of_type(jax.typeof(jax.lax.create_token())) == set()


@pytest.mark.parametrize("weak_type", [True, False])
@pytest.mark.parametrize("value", [2, np.float32(2)])
def test_set_weak_type(value, weak_type):
    result = traces.set_weak_type(value, np.dtype("float32"), weak_type)
    assert (float(result), result.dtype, result.weak_type) == (2.0, np.float32, weak_type)


def test_a_trace_runs_until_its_transformation_returns():
    kept = []

    def inner(y):
        kept.append(y * 2)
        return y * all(traces.is_running(traces.trace_of(each)) for each in kept)

    def outer(x):
        kept.append(x)
        slope = jax.grad(inner)(x)
        assert [traces.is_running(traces.trace_of(each)) for each in kept] == [True, False]
        return slope, traces.without_finished_derivatives(kept[1])

    assert jax.jit(outer)(3.0) == (1, 6)
