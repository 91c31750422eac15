import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxstable.compat import config
from jaxstable.programs import fingerprint
from jaxstable.programs.collection import ProgramCollection, is_shareable
from jaxstable.programs.fingerprint import CapturedInput
from jaxstable.programs.program import Draft, Program, Signature

X = np.arange(3, dtype="float32")


def fingerprint_of(function, *args, argument_count=None, ignore_rules=False):
    return fingerprint.of(jax.make_jaxpr(function)(*(args or [X])), argument_count, ignore_rules)


def key_of(function, *args, **options):
    return fingerprint_of(function, *args, **options).key


def literals_of(found):
    return [fingerprint.literal_array(literal).item() for literal in found.literals]


def const_arrays_of(found):
    return [np.asarray(array.value).tolist() for array in found.const_arrays]


def with_jvp(function):
    custom = jax.custom_jvp(function)
    custom.defjvp(lambda primals, tangents: (function(*primals), *tangents))
    return custom


def with_vjp(function):
    custom = jax.custom_vjp(function)
    custom.defvjp(lambda x: (function(x), None), lambda _, cotangent: (cotangent,))
    return custom


# Each puts a function inside an equation that can be entered.
NESTINGS = {
    "top": lambda f: f,
    "jit": jax.jit,
    "scan": lambda f: lambda x: lax.scan(lambda carry, _: (f(carry), None), x, length=2)[0],
    "cond": lambda f: lambda x: lax.cond(x.any(), f, jnp.negative, x),
    "while": lambda f: lambda x: lax.while_loop(jnp.all, f, x),
    "checkpoint": jax.checkpoint,
    "jit in cond": lambda f: lambda x: lax.cond(x.any(), jax.jit(f), jnp.negative, x),
}
nested = pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)


# Keys


@nested
def test_literals_are_listed_and_left_out_of_the_key(nest):
    first, second = (fingerprint_of(nest(lambda x: x * scale + 5.0)) for scale in (2.0, 3.0))
    assert first.key == second.key and hash(first.key) == hash(second.key)
    assert (literals_of(first)[-2:], literals_of(second)[-2:]) == ([2, 5], [3, 5])
    assert first.literal_values() != second.literal_values()


@nested
@pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])
def test_consts_are_listed_and_left_out_of_the_key(nest, to_array):
    first, second = (fingerprint_of(nest(lambda x: x * table)) for table in (to_array(X + 1), to_array(X + 2)))
    assert first.key == second.key
    assert (const_arrays_of(first), const_arrays_of(second)) == ([[1, 2, 3]], [[2, 3, 4]])
    assert not first.has_sealed_arrays


DIFFERENT = {
    "operation": (lambda x: lax.sin(x), lambda x: lax.cos(x)),
    "parameter": (lambda x: x**2, lambda x: x**3),
    "bool parameter": (lambda x: lax.cumsum(x), lambda x: lax.cumsum(x, reverse=True)),
    "tuple parameter": (lambda x: jnp.tile(x[:1], 3), lambda x: jnp.tile(x[1:2], 3)),
    "order of operands": (lambda x: x - lax.sin(x), lambda x: lax.sin(x) - x),
    "side of a literal": (lambda x: x - 1.0, lambda x: 1.0 - x),
    "which result is read": (lambda x: jnp.tile(lax.split(x, (1, 1, 1))[0], 3),
                             lambda x: jnp.tile(lax.split(x, (1, 1, 1))[1], 3)),
    "which value is returned": (lambda x: [lax.sin(x), lax.cos(x)][0], lambda x: [lax.sin(x), lax.cos(x)][1]),
    "shape of a const": (lambda x: x * X, lambda x: x * X[:1]),
    "one const or two": (lambda x: x * X + X, lambda x: x * X + (X + 1)),
}  # fmt: skip


@pytest.mark.parametrize("nesting", ["top", "jit", "scan", "cond"])
@pytest.mark.parametrize("first, second", DIFFERENT.values(), ids=DIFFERENT)
def test_another_computation_has_another_key(first, second, nesting):
    nest = NESTINGS[nesting]
    assert key_of(nest(first)) != key_of(nest(second))


@pytest.mark.parametrize("first, second", [(X, X[:2]), (X, X.astype("int32")), (1.0, np.float32(1))])
def test_the_type_of_an_argument_is_part_of_the_key_even_if_it_is_unused(first, second):
    assert key_of(lambda x: (), first) != key_of(lambda x: (), second)


def test_the_length_and_direction_of_a_scan_are_part_of_the_key():
    def scan(**options):
        return key_of(lambda x: lax.scan(lambda carry, _: (lax.sin(carry), None), x, **options)[0])

    assert len({scan(length=2), scan(length=2), scan(length=3), scan(length=2, reverse=True)}) == 3


def test_the_settings_of_an_equation_are_part_of_the_key():
    def sine(partitionable):
        with jax.threefry_partitionable(partitionable):
            return key_of(lambda x: lax.sin(x))

    assert sine(True) == sine(True) != sine(False)


def test_captured_inputs_are_keyed_in_order_of_use_and_only_if_used():
    first = fingerprint_of(lambda x, a, b: x * a + b, X, X, X, argument_count=1)
    second = fingerprint_of(lambda x, unused, b, a: x * a + b, X, X[:1], X, X, argument_count=1)
    assert first.key == second.key
    assert first.extra_inputs == [CapturedInput(1), CapturedInput(2)]
    assert second.extra_inputs == [CapturedInput(3), CapturedInput(2)]


def test_a_captured_input_is_keyed_like_a_const():
    assert key_of(lambda x, table: x * table, X, X, argument_count=1) == key_of(lambda x: x * X)


# Callbacks and rules


@pytest.mark.parametrize("function", [jax.nn.relu, jax.nn.relu6, jax.nn.softplus, jax.scipy.special.logit])
def test_a_function_with_one_of_jaxs_own_rules_matches_itself(function):
    first = fingerprint_of(lambda x: function(x))
    jax.clear_caches()
    second = fingerprint_of(lambda x: function(x))
    assert first.key == second.key
    assert first.rules == second.rules == []


@nested
@pytest.mark.parametrize("customise, count", [(with_jvp, 1), (with_vjp, 3)])
def test_the_users_rules_are_listed_and_left_out_of_the_key(nest, customise, count):
    first, second = (fingerprint_of(nest(customise(lambda x: lax.sin(x)))) for _ in range(2))
    assert first.key == second.key
    assert (len(first.rules), first.callbacks) == (count, [])


def test_a_checkpoint_policy_of_the_users_is_a_rule():
    policy = lambda *_, **__: True
    assert fingerprint_of(jax.checkpoint(lax.sin, policy=policy)).rules == [policy]


@nested
def test_callbacks_are_listed_and_left_out_of_the_key(nest):
    first, second = (
        fingerprint_of(nest(lambda x: jax.pure_callback(callback, jax.ShapeDtypeStruct(x.shape, x.dtype), x)))
        for callback in (np.sin, np.cos)
    )
    assert first.key == second.key
    assert (len(first.callbacks), len(second.callbacks), first.rules) == (1, 1, [])
    assert first.callbacks != second.callbacks


# Equations that cannot be entered


def sealed(function):
    return jax.jit(function, out_shardings=jnp.zeros(()).sharding)


def holding(table):
    """A jitted function, whose consts stay inside its own jaxpr."""
    return jax.jit(lambda x: x * table)


@pytest.mark.parametrize("seal", [sealed, with_jvp])
def test_a_sealed_literal_is_part_of_the_key(seal):
    first, again, other = (fingerprint_of(seal(lambda x: x * scale)) for scale in (2.0, 2.0, 3.0))
    assert first.key == again.key != other.key
    assert first.literals == [] and not first.has_sealed_arrays


@nested
def test_the_contents_of_a_sealed_array_are_part_of_the_key(nest):
    first, again, other = (fingerprint_of(nest(sealed(holding(X + shift)))) for shift in (1, 1, 2))
    assert first.key == again.key != other.key
    assert first.has_sealed_arrays and first.extra_inputs == []


@pytest.mark.parametrize("customise", [with_jvp, with_vjp])
def test_a_rule_that_will_be_dropped_seals_nothing(customise):
    first, second = (fingerprint_of(customise(lambda x: x * scale), ignore_rules=True) for scale in (2.0, 3.0))
    assert first.key == second.key
    assert (literals_of(first), literals_of(second)) == ([2], [3])


def test_a_shared_inner_jaxpr_is_read_apart_with_and_without_rules():
    inner = jax.jit(with_jvp(lambda x: x * 2.0))
    assert literals_of(fingerprint_of(inner, ignore_rules=True)) == [2]
    assert literals_of(fingerprint_of(inner, ignore_rules=False)) == []


# The choice of holes


class Unobserved:
    def running_whole(self, operands):
        return contextlib.nullcontext()


def draft_of(function, ignore_rules=True):
    closed = jax.make_jaxpr(function)(X)
    signature = Signature(
        1, None, None, (), jax.tree.structure([0 for _ in closed.out_avals]), (), config.trace_context()
    )
    return Draft(closed, fingerprint.of(closed, 1, ignore_rules), signature, [X], ignore_rules, False)


def scaled_by(*factors):
    """Has one literal for each factor, of the factor's own kind."""
    return draft_of(lambda x: [x.astype(type(factor)) * factor for factor in factors])


def add(programs, draft, limit=10):
    program = Program("example", draft, programs.holes_for(draft), Unobserved())
    programs.add(draft, program, limit)
    return program


@pytest.mark.parametrize(
    "calls, holes",
    [
        pytest.param([(1.5, 2.5)], [None, None], id="none at first"),
        pytest.param([(1.5, 2.5), (1.5, 3.5)], [None, 0], id="only what has varied"),
        pytest.param([(1.5, 2.5), (3.5, 4.5)], [0, 1], id="one for each that varies by itself"),
        pytest.param([(1.5, 1.5), (2.5, 2.5)], [0, 0], id="one for those that vary in step"),
        pytest.param([(1.5, 2.5), (3.5, 3.5)], [0, 1], id="two for those that agree only now"),
        pytest.param([(1.5, 1.5), (2.5, 2.5), (3.5, 4.5)], [0, 1], id="two for those that fall out of step"),
        pytest.param([(0.0, 1.5), (-0.0, 1.5)], [0, None], id="the sign of zero is a variation"),
        pytest.param([(0.0, 0), (1.0, 1)], [0, 1], id="none shared between dtypes"),
        pytest.param([(2, 3, 4), (5, 3, 4), (2, 6, 4)], [0, 1, None], id="a hole stays one"),
        pytest.param([(2, 3, 1.5, 4), (5, 3, 1.5, 4), (5, 6, 1.5, 4)], [0, 1, 2, None], id="all floats at the third"),
    ],
)
def test_holes(calls, holes):
    programs = ProgramCollection()
    for factors in calls[:-1]:
        add(programs, scaled_by(*factors))
    assert programs.holes_for(scaled_by(*calls[-1])) == holes


def test_programs_with_another_key_have_no_say_in_the_holes():
    programs = ProgramCollection()
    add(programs, draft_of(lambda x: x + 1.5))
    assert programs.holes_for(draft_of(lambda x: x * 2.5)) == [None]


def test_a_program_is_found_for_any_value_in_its_holes_and_for_no_other():
    programs = ProgramCollection()
    fixed, general = add(programs, scaled_by(1.5, 1.5, 9.5)), add(programs, scaled_by(2.5, 2.5, 9.5))
    assert programs.find(scaled_by(1.5, 1.5, 9.5)) is fixed
    assert programs.find(scaled_by(7.5, 7.5, 9.5)) is general
    assert programs.find(scaled_by(7.5, 8.5, 9.5)) is None
    assert programs.find(scaled_by(7.5, 7.5, 8.5)) is None


def test_a_program_computes_with_the_literals_of_the_draft_that_found_it():
    programs = ProgramCollection()
    add(programs, scaled_by(1.5, 9.5, 2))
    program, draft = add(programs, scaled_by(2.5, 9.5, 3)), scaled_by(0.5, 9.5, 4)
    results = program.jitted(X, *program.scalar_inputs(draft.fingerprint))
    assert [result.tolist() for result in results] == [[0, 0.5, 1], [0, 9.5, 19], [0, 4, 8]]


def test_a_program_with_another_callback_is_not_found_and_has_no_say_in_the_holes():
    def calling(callback, scale):
        return draft_of(lambda x: jax.pure_callback(callback, jax.ShapeDtypeStruct(x.shape, x.dtype), x) * scale)

    programs = ProgramCollection()
    program = add(programs, calling(np.sin, 1.5))
    assert programs.find(calling(np.sin, 1.5)) is program
    assert programs.find(calling(np.cos, 1.5)) is None
    assert (programs.holes_for(calling(np.sin, 2.5)), programs.holes_for(calling(np.cos, 2.5))) == ([0], [None])


def test_a_program_with_the_users_rules_is_shared_only_if_they_are_dropped():
    function = with_jvp(lambda x: lax.sin(x))
    assert is_shareable(draft_of(function, ignore_rules=True))
    assert not is_shareable(draft_of(function, ignore_rules=False))
    assert is_shareable(draft_of(jax.nn.relu, ignore_rules=False))


def test_the_least_recently_found_program_is_dropped_at_the_limit():
    programs = ProgramCollection()
    drafts = [draft_of(function) for function in (lax.sin, lax.cos, lax.tanh)]
    sine, _ = (add(programs, draft, limit=2) for draft in drafts[:2])
    programs.find(drafts[0])
    tangent = add(programs, drafts[2], limit=2)
    assert [programs.find(draft) for draft in drafts] == [sine, None, tangent]
