import sys

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import pytest
from checks import assert_close
from jax import lax
from jax._src.numpy import ufuncs
from jax.experimental import io_callback
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxstable.compat import equations
from jaxstable.compat.equations import ParameterRole

X = jnp.arange(4.0)
MESH = Mesh(np.array(jax.devices()), ("i",))
SHAPE = jax.ShapeDtypeStruct(X.shape, X.dtype)
A, B, C, D = (np.ones(size, "float32") for size in (1, 2, 3, 5))  # told apart by their sizes


def last_equation(function, *args):
    return jax.make_jaxpr(function)(*args or (X,)).eqns[-1]


def names(jaxpr):
    return [eqn.primitive.name for eqn in jaxpr.eqns]


def sizes(atoms):
    return [atom.aval.size for atom in atoms]


def mapped(function, **options):
    return jax.shard_map(function, **{"mesh": MESH, "in_specs": P("i"), "out_specs": P("i"), **options})


def last_mapped_equation(function):
    return last_equation(mapped(function)).params["jaxpr"].eqns[-1]


@jax.custom_jvp
def with_jvp(x):
    return lax.sin(x)


@jax.custom_vjp
def with_vjp(x):
    return lax.sin(x)


@jax.custom_batching.custom_vmap
def with_vmap(x):
    return lax.sin(x)


with_jvp.defjvp(lambda primals, tangents: (with_jvp(*primals), *tangents))
with_vjp.defvjp(lambda x: (with_vjp(x), None), lambda _, g: (g,))
with_vmap.def_vmap(lambda size, batched, x: (lax.sin(x), batched[0]))


def a_while(a, b, c):
    return lax.while_loop(lambda x: x.sum() < a.sum(), lambda x: x + b.sum(), c)


def a_scan(a, b, c, d):
    def step(carry, x):
        return (carry[0] + a, carry[1] + x), x * 2

    return lax.scan(step, (b, c), d, reverse=True, unroll=2)


def a_cond(a, b):
    return lax.cond(a[0] > 0, lax.sin, lax.cos, b)


def a_linear_solve(a, b, c):
    return lax.custom_linear_solve(lambda v: v * a, c, lambda _, v: v / b.sum())


def test_open_jaxpr_consts_and_jaxpr_as_function():
    closed = jax.make_jaxpr(lambda x: x * X)(X)
    jaxpr = equations.open_jaxpr(closed)
    assert equations.open_jaxpr(jaxpr) is jaxpr
    assert (len(jaxpr.constvars), len(jaxpr.invars), len(jaxpr.outvars)) == (1, 1, 1)
    assert equations.aval_of(jaxpr.invars[0]) == jax.typeof(X)
    assert_close(equations.consts_of(closed), [X])
    assert_close(equations.jaxpr_as_function(closed)(X + 1), [(X + 1) * X])


def test_the_body_of_a_checkpoint_has_no_consts():
    assert equations.consts_of(equations.body_of(last_equation(jax.checkpoint(lambda x: x * X)))) == []


def test_name_of_drops_the_suffix_that_some_versions_have():
    eqn = last_equation(lax.sin)
    assert equations.name_of(eqn) == "sin"
    assert equations.name_of(eqn.replace(primitive=jax._src.core.reduced_vary_cast_p)) == "reduced_vary_cast"


CALLS_OF_SIN = {
    "jit": jax.jit(lax.sin),
    "scan": lambda x: lax.map(lax.sin, x),
    "checkpoint": jax.checkpoint(lax.sin),
    "shard_map": mapped(lax.sin),
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
}


@pytest.mark.parametrize("function", [lax.sin, *CALLS_OF_SIN.values()], ids=["sin", *CALLS_OF_SIN])
def test_bind_applies_an_equation_to_other_operands(function):
    eqn = last_equation(function)
    assert_close(jax.jit(lambda x: equations.bind(eqn, [x]))(X + 1), [jnp.sin(X + 1)])


def test_bind_takes_changed_parameters():
    assert_close(equations.bind(last_equation(lambda x: lax.integer_pow(x, 2)), [X], y=3), [X**3])


@pytest.mark.parametrize("name", CALLS_OF_SIN)
def test_body_subjaxprs_and_bindings_of_a_call(name):
    eqn = last_equation(CALLS_OF_SIN[name])
    body = equations.body_of(eqn)
    assert names(body) == ["sin"]
    assert list(equations.subjaxprs(eqn)) == [body]
    assert equations.bindings(eqn) == [(body, eqn.invars)]


def test_a_plain_equation_has_no_subjaxprs_bindings_or_jit_name():
    eqn = last_equation(lax.sin)
    assert (list(equations.subjaxprs(eqn)), equations.bindings(eqn), equations.jit_name(eqn)) == ([], None, None)


def test_jit_name_is_that_of_the_function():
    assert equations.jit_name(last_equation(jax.jit(a_cond), A, B)) == "a_cond"


def test_context_of_passes_on_the_line_the_name_stack_and_the_settings():
    def original(x):
        with jax.named_scope("block"), jax.threefry_partitionable(False):
            return lax.sin(x)

    def copy(x):
        with equations.context_of(eqn):
            return lax.cos(x)

    eqn = last_equation(original)
    copied = last_equation(copy)
    assert equations.users_line(copied) == equations.users_line(eqn)
    assert str(copied.source_info.name_stack) == "block"
    assert equations.settings_of(copied) == equations.settings_of(eqn) != equations.settings_of(last_equation(lax.sin))
    assert hash(equations.settings_of(copied)) == hash(equations.settings_of(eqn))


def test_users_line_is_the_innermost_one_outside_libraries():
    eqn, line = last_equation(lambda x: jnp.sin(x)), sys._getframe().f_lineno
    assert equations.users_line(eqn) == f"{__file__}:{line}"


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jax.debug.print("{}", x),
        lambda x: jax.debug.callback(print, x),
        lambda x: io_callback(print, None, x),
        lambda x: jax.pure_callback(np.sin, SHAPE, x),
        lambda x: jax.new_ref(x).set(x),
    ],
    ids=["print", "debug callback", "io_callback", "pure_callback", "write to a ref"],
)
def test_callbacks_and_writes_have_side_effects(function):
    assert equations.has_side_effects(last_equation(function))


def test_arithmetic_collectives_and_new_refs_have_no_side_effects():
    assert not equations.has_side_effects(last_equation(lax.sin))
    assert not equations.has_side_effects(last_mapped_equation(lambda x: lax.psum(x, "i")))
    assert not equations.has_side_effects(last_equation(lambda x: [jax.new_ref(x), x][1]))


def test_branches_of_a_cond_start_with_the_false_one_and_do_not_take_the_index():
    eqn = last_equation(a_cond, A, B)
    branches = equations.branches_of(eqn)
    assert list(map(names, branches)) == [["cos"], ["sin"]]
    assert list(equations.subjaxprs(eqn)) == list(branches)
    assert [(inner, sizes(operands)) for inner, operands in equations.bindings(eqn)] == [(b, [2]) for b in branches]


def test_while_parts_split_the_operands():
    eqn = last_equation(a_while, A, B, C)
    loop = equations.while_parts(eqn)
    assert [sizes(eqn.invars[part]) for part in (loop.test_consts, loop.body_consts, loop.carry)] == [[1], [2], [3]]
    assert (names(loop.test)[-1], names(loop.body)[-1]) == ("lt", "add")
    found = [(inner, sizes(operands)) for inner, operands in equations.bindings(eqn)]
    assert found == [(loop.test, [1, 3]), (loop.body, [2, 3])]


def test_scan_parts_count_the_constants_and_the_carry():
    eqn = last_equation(a_scan, A, B, C, D)
    assert sizes(eqn.invars) == [1, 2, 3, 5]
    assert equations.scan_parts(eqn) == (1, 2, {"length": 5, "reverse": True, "unroll": 2})


def test_each_jaxpr_of_a_linear_solve_is_bound_to_its_own_constants():
    found = equations.bindings(last_equation(a_linear_solve, A, B, C))
    assert [sizes(operands) for _, operands in found] == [[1], [2]]
    assert [sizes(equations.open_jaxpr(inner).invars) for inner, _ in found] == [[1, 3], [2, 3]]


@pytest.mark.parametrize(
    "function, args",
    [
        (jax.jit(lax.sin), (X,)),
        (a_cond, (A, B)),
        (a_while, (A, B, C)),
        (a_scan, (A, B, C, D)),
        (jax.checkpoint(lax.sin), (X,)),
        (mapped(lax.sin), (X,)),
    ],
    ids=["jit", "cond", "while", "scan", "checkpoint", "shard_map"],
)
def test_can_enter_plain_calls_loops_and_branches(function, args):
    assert equations.can_enter(last_equation(function, *args))


@pytest.mark.parametrize(
    "function",
    [
        jax.jit(lax.sin, in_shardings=NamedSharding(MESH, P("i"))),
        jax.jit(lax.sin, out_shardings=NamedSharding(MESH, P("i"))),
        lambda x: lax.platform_dependent(x, cpu=lax.sin, default=lax.cos),
        with_vjp,
    ],
    ids=["in_shardings", "out_shardings", "platform_dependent", "custom_vjp"],
)
def test_cannot_enter_what_would_lose_an_option(function):
    assert not equations.can_enter(last_equation(function))


@pytest.mark.parametrize("prevent_cse", [True, (True,)])
def test_bind_checkpoint_takes_a_body_with_more_operands(prevent_cse):
    eqn = last_equation(jax.checkpoint(lax.sin, prevent_cse=prevent_cse))
    body = equations.open_jaxpr(jax.make_jaxpr(lax.sub)(X, X))
    rebound = jax.jit(jax.value_and_grad(lambda x: equations.bind_checkpoint(eqn, body, [X * 3], [x])[0].sum()))
    assert_close(rebound(X), (12.0, np.full(4, -1.0)))


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_parts_can_map_another_function(check_vma):
    parts = equations.shard_map_parts(
        last_equation(mapped(lambda x: lax.psum(x, "i"), out_specs=P(), check_vma=check_vma))
    )
    assert parts == ((P("i"),), (P(),), MESH, {"i"}, check_vma)
    largest = parts.map(lambda x: (lax.pmax(x, "i"),), parts.in_specs, parts.out_specs)
    assert_close(jax.jit(largest)(X), (X[3:],))


def test_shard_map_parts_name_only_the_axes_that_it_makes_manual():
    grid = Mesh(np.array(jax.devices()).reshape(2, 2), ("i", "j"))
    assert equations.shard_map_parts(last_equation(mapped(lax.sin, mesh=grid, axis_names={"i"}))).axes == {"i"}


@pytest.mark.parametrize(
    "collective, name",
    [
        (lambda x: lax.psum(x, "i"), "psum (or pmean)"),
        (lambda x: lax.pmax(x, "i"), "pmax"),
        (lambda x: lax.all_gather(x, "i"), "all_gather"),
        (lambda x: lax.ppermute(x, "i", [(0, 1)]), "ppermute"),
    ],
)
def test_a_collective_has_its_public_name_and_its_axes(collective, name):
    body = last_equation(mapped(collective)).params["jaxpr"]
    assert (equations.collective_name(body.eqns[0]), equations.named_axes(body.eqns[0])) == (name, ("i",))


def test_named_axes_of_a_reduction_are_positions_and_arithmetic_has_none():
    assert equations.named_axes(last_equation(lambda x: lax.reduce_sum(x, (0,)))) == (0,)
    assert equations.named_axes(last_equation(lax.sin)) == ()


def test_permute_pairs():
    eqn = last_mapped_equation(lambda x: lax.ppermute(x, "i", [(0, 1), (1, 3)]))
    assert list(equations.permute_pairs(eqn)) == [(0, 1), (1, 3)]


def code_parameters(eqn):
    return {
        name: role
        for role, name, _ in equations.parameters_of(eqn)
        if role in (ParameterRole.RULE, ParameterRole.CALLBACK)
    }


@pytest.mark.parametrize(
    "function, rules",
    [
        (with_jvp, ["jvp_jaxpr_fun"]),
        (with_vjp, ["fwd_jaxpr_thunk", "bwd", "out_trees"]),
        (with_vmap, ["rule"]),
        (jax.checkpoint(lax.sin, policy=lambda *_, **__: True), ["policy"]),
        (jax.checkpoint(lax.sin, policy=jax.checkpoint_policies.nothing_saveable), []),
        (jax.checkpoint(lax.sin), []),
        (jax.nn.relu, []),
    ],
    ids=["custom_jvp", "custom_vjp", "custom_vmap", "own policy", "JAX's policy", "no policy", "relu"],
)
def test_the_parameters_that_hold_a_users_rule(function, rules):
    assert code_parameters(last_equation(function)) == dict.fromkeys(rules, ParameterRole.RULE)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jax.debug.callback(print, x),
        lambda x: io_callback(print, None, x),
        lambda x: jax.pure_callback(np.sin, SHAPE, x),
    ],
)
def test_the_parameter_that_holds_a_callback(function):
    assert code_parameters(last_equation(function)) == {"callback": ParameterRole.CALLBACK}


def test_the_python_function_of_a_reduce_is_left_out_for_its_jaxpr():
    eqn = last_equation(lambda x: lax.reduce(x, 0.0, lambda a, b: a + b, (0,)))
    listed = [name for _, name, _ in equations.parameters_of(eqn)]
    assert set(eqn.params) - set(listed) == {"computation"}
    assert "jaxpr" in listed


@pytest.mark.parametrize("function", [with_jvp, with_vjp])
def test_a_users_derivative_is_recognised(function):
    eqn = last_equation(function)
    assert equations.has_custom_derivative(eqn) and equations.has_users_derivative(eqn)


def all_equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jax.extend.core.jaxprs_in_params(eqn.params):
            yield from all_equations(inner)


@pytest.mark.parametrize(
    "function",
    [
        jax.nn.relu,
        pytest.param(jnp.frexp, marks=pytest.mark.skipif("custom_jvp" not in vars(ufuncs), reason="it has none here")),
        lambda x: jnp.linalg.pinv(x.reshape(2, 2)),
        lambda x: jnp.logaddexp(x, x),
        jax.scipy.special.logit,
    ],
    ids=["nn.functions", "numpy.ufuncs", "numpy.linalg", "lax.other", "scipy.special"],
)
def test_jaxs_own_derivatives_are_not_the_users(function):
    custom = list(filter(equations.has_custom_derivative, all_equations(jax.make_jaxpr(function)(X))))
    assert custom
    assert not any(map(equations.has_users_derivative, custom))
