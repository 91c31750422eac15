"""The private hooks by which an object of ours passes for an array in JAX, and for a number anywhere else."""

import sys

import jax
import jax.numpy as jnp
import numpy as np

from jaxstable.compat import functions, tracer_hooks, wide
from jaxstable.compat.classes import DeferredTracer


class Doubled(DeferredTracer):
    def __init__(self, array):
        super().__init__(jax.typeof(array))
        self.array = array

    def resolve(self):
        return self.array * 2


def test_it_is_resolved_where_an_operation_is_staged():
    def use(x):
        assert type(jnp.asarray(Doubled(x))) is type(x)
        return jnp.sin(Doubled(x)), jax.grad(lambda y: y * Doubled(x))(1.0)

    assert jax.jit(use)(1.0) == (jnp.sin(2.0), 2)


def test_an_operator_of_arrays_asks_whether_its_operand_is_one():
    asked = []

    class Shy(Doubled):
        def _is_traced_array(self):
            asked.append(functions.is_operator_asking(functions.IS_ARRAY, sys._getframe(1)))
            return False

        def __rmul__(self, other):
            return 7

    assert jax.jit(lambda x: x * Shy(x))(1.0) == 7
    assert asked == [True]


def test_wide_values_keep_their_dtype():
    identity = jax.jit(lambda x: x)
    for value, dtype in ((0.1, np.float64), (2**40, np.int64)):
        for made in (wide.argument(value), wide.constant(value), jax.device_put(wide.constant(value))):
            assert (identity(made).dtype, identity(made).item()) == (dtype, value)


def test_the_definition_of_a_tracer():
    def look(x):
        _, eqn = tracer_hooks.definition_of(x + 2)
        assert (eqn.name, eqn.operands[0] is x, eqn.is_function) == ("add", True, True)
        assert tracer_hooks.definition_of(eqn.operands[1]) == (2, None)
        return x

    assert jax.jit(look)(1) == 1


def test_the_array_and_index_of_an_update():
    x = jnp.zeros(3)
    array, index = functions.indexed_by(x.at[1].set)
    assert (array is x, index) == (True, 1)
