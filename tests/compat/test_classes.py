import inspect

import jax
import jax.extend.core
import jax.numpy as jnp
import pytest

from jaxstable.compat import classes

X = jnp.arange(3.0)


@pytest.mark.parametrize(
    "ours, public",
    [
        ("ClosedJaxpr", "ClosedJaxpr"),
        ("Jaxpr", "Jaxpr"),
        ("Equation", "JaxprEqn"),
        ("Primitive", "Primitive"),
        ("Var", "Var"),
        ("Literal", "Literal"),
    ],
)
def test_class_is_the_one_that_jax_extend_exports(ours, public):
    assert getattr(classes, ours) is getattr(jax.extend.core, public)


def test_a_jaxpr_is_made_of_these_classes():
    closed = jax.make_jaxpr(lambda x: x * 2.0)(X)
    (eqn,) = closed.eqns
    assert type(closed) is classes.ClosedJaxpr
    assert type(closed.jaxpr) is classes.Jaxpr
    assert type(eqn) is classes.Equation
    assert isinstance(eqn.primitive, classes.Primitive)
    assert list(map(type, eqn.invars)) == [classes.Var, classes.Literal]


def test_closed_jaxpr_is_built_from_a_jaxpr_and_its_consts():
    closed = jax.make_jaxpr(lambda x: x * X)(X)
    rebuilt = classes.ClosedJaxpr(closed.jaxpr, [X + 1])
    assert jax.extend.core.jaxpr_as_fun(rebuilt)(X)[0].tolist() == [0, 2, 6]


def test_exact_classes_of_arrays_keys_types_and_jitted_functions():
    assert type(X) is classes.ArrayImpl
    assert type(jax.random.key(0)) is classes.KeyArray
    assert type(jax.typeof(X)) is classes.Aval
    assert type(jax.jit(abs)) is classes.JitFunction


def test_classes_of_the_current_trace_and_its_state():
    with jax.extend.core.take_current_trace() as trace:
        assert isinstance(trace, classes.Trace)
    assert type(jax.extend.core.get_opaque_trace_state()) is classes.TraceState


def test_infer_specs_is_the_default_of_in_specs():
    assert inspect.signature(jax.shard_map).parameters["in_specs"].default is classes.INFER_SPECS
