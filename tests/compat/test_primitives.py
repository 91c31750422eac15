"""Every name exists on every supported version, though two have a `_p` there until JAX 0.12."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import count_primitives
from jax import lax
from jax.extend.core import Primitive
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxstable.compat import primitives
from jaxstable.flow.numbers import kernels

X = jnp.arange(4.0)
MESH = Mesh(np.array(jax.devices()), ("i",))
SUFFIXED_ON_OLDER_VERSIONS = {"reduced_vary_cast", "vary_unreduced_cast"}
CONSTANTS = {name: value for name, value in vars(primitives).items() if name.isupper()}


@pytest.fixture(scope="module")
def real_names():
    return {value.name for value in gc.get_objects() if issubclass(type(value), Primitive)}


@pytest.mark.parametrize("constant", CONSTANTS)
def test_each_name_is_that_of_a_real_primitive(constant, real_names):
    value = CONSTANTS[constant]
    missing = ({value} if isinstance(value, str) else set(value)) - real_names
    assert missing <= {name for name in SUFFIXED_ON_OLDER_VERSIONS if f"{name}_p" in real_names}


def mapped(function, in_specs):
    return jax.shard_map(function, mesh=MESH, in_specs=in_specs, out_specs=P("i"))


def with_custom_vjp(x):
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, None), lambda _, g: (g,))
    return function(x)


def with_custom_vmap(x):
    function = jax.custom_batching.custom_vmap(lambda x: x)
    function.def_vmap(lambda size, batched, x: (x, batched[0]))
    return function(x)


MAKERS = {
    "JIT": jax.jit(lambda x: x + 1),
    "COND": lambda x: lax.cond(x[0] > 0, lax.sin, lax.cos, x),
    "WHILE": lambda x: lax.while_loop(lambda x: x[0] < 1, lax.exp, x),
    "SCAN": lambda x: lax.map(lax.sin, x),
    "CHECKPOINT": jax.checkpoint(lax.sin),
    "SHARD_MAP": mapped(lax.sin, P("i")),
    "LINEAR_SOLVE": lambda x: lax.custom_linear_solve(lambda v: v, x, lambda _, b: b),
    "CUSTOM_JVP": jax.nn.relu,
    "CUSTOM_VJP": with_custom_vjp,
    "CUSTOM_VMAP": with_custom_vmap,
    "PURE_CALLBACK": lambda x: jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x),
    "REDUCE": lambda x: lax.reduce(x, 0.0, lambda a, b: a + b, (0,)),
    "ROUND": lambda x: round(x[0]),
    "SELECT": lambda x: lax.select_n(x > 0, x, -x),
    "CLAMP": lambda x: lax.clamp(0.0, x, 1.0),
    "CONVERT": lambda x: x.astype(int),
    "GATHER": lambda x: x[np.array([2, 0])],
    "INTEGER_POWER": lambda x: x**2,
    "EXACT": lambda x: kernels.apply("float", (), x),
    "MULTIPLY": lambda x: x * 2,
    "NEW_REF": lambda x: jax.new_ref(x)[...],
    "PERMUTE": mapped(lambda x: lax.ppermute(x, "i", [(0, 1)]), P("i")),
    "VARY": mapped(lambda x: lax.pcast(x, "i", to="varying"), P()),
}


@pytest.mark.parametrize("constant", [name for name, value in CONSTANTS.items() if isinstance(value, str)])
def test_the_public_function_makes_an_equation_of_that_name(constant):
    assert count_primitives(jax.make_jaxpr(MAKERS[constant])(X), CONSTANTS[constant]) == 1
