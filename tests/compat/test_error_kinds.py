import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxstable.compat import error_kinds, jits

X = jnp.arange(4.0)


def error_of(function, *args):
    with pytest.raises(Exception) as raised:
        function(*args)
    return raised.value


def error_when_traced(function):
    return error_of(jits.make_jaxpr, function, 2)


def is_about_a_tracer_when_raised(function):
    """Asked inside the trace, as an attempt does. On the way out, JAX marks every error as filtered."""
    answers = []
    jits.make_jaxpr(lambda n: answers.append(error_kinds.is_about_a_tracer(error_of(function, n))), 2)
    return answers[0]


def fail(error):
    raise error


@pytest.fixture(params=["off", "remove_frames", "quiet_remove_frames", "tracebackhide"])
def any_traceback_filtering(request):
    before = jax.config.jax_traceback_filtering
    jax.config.update("jax_traceback_filtering", request.param)
    yield
    jax.config.update("jax_traceback_filtering", before)


@pytest.mark.parametrize("convert", [bool, int, float, range, np.asarray, lambda n: n.item()])
def test_asking_for_the_value_of_a_tracer_is_a_tracer_error(convert):
    error = error_when_traced(lambda n: convert(n))
    assert isinstance(error, error_kinds.TRACER_ERRORS)


def test_a_traced_mask_and_a_leaked_tracer_are_tracer_errors():
    leaked = []
    jax.make_jaxpr(lambda x: leaked.append(x))(X)
    assert isinstance(error_when_traced(lambda n: X[n < X]), error_kinds.TRACER_ERRORS)
    assert isinstance(error_of(jnp.sin, leaked[0]), error_kinds.TRACER_ERRORS)


@pytest.mark.parametrize(
    "function, expected", [(lambda n: X[n < X], True), (lambda n: X[:n], True), (jnp.zeros, True), (float, False)]
)
def test_masks_slices_and_sizes_are_about_a_traced_shape(function, expected):
    assert error_kinds.is_about_a_traced_shape(error_when_traced(lambda n: function(n))) is expected


NEED_A_VALUE = {
    "shape": lambda n: jnp.zeros(n),
    "reshape": lambda n: X.reshape(n, -1),
    "slice": lambda n: X[:n],
    "axis": lambda n: X.sum(axis=n),
    "dict key": lambda n: {2: 1}[n],
    "formatted dict key": lambda n: {"layer2": 1}[f"layer{n}"],
    "method of int": lambda n: n.bit_length(),
    "static argument": lambda n: jax.jit(lambda n: n, static_argnums=0)(n),
}


@pytest.mark.parametrize("name", NEED_A_VALUE)
def test_error_without_a_type_of_its_own_is_about_a_tracer(name):
    assert is_about_a_tracer_when_raised(NEED_A_VALUE[name])


@pytest.mark.parametrize(
    "function",
    [
        lambda n: {}["tracer_mass"],
        lambda n: fail(ValueError("the tracer gas was not traced")),
        lambda n: [][0],
    ],
    ids=["KeyError", "ValueError", "IndexError"],
)
def test_a_users_error_is_not_about_a_tracer_whatever_its_words(function):
    assert not is_about_a_tracer_when_raised(function)


def test_a_shape_error_is_not_about_a_tracer():
    assert not error_kinds.is_about_a_tracer(error_when_traced(lambda n: X + X[:3]))


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.grad])
def test_the_text_and_the_class_name_of_a_tracer_show_it(transform):
    texts = []
    transform(lambda x: texts.extend([repr(x), f"{x}", type(x).__name__]) or x.sum())(X)
    assert list(map(error_kinds.shows_a_tracer, texts)) == [True, True, True]
    assert not error_kinds.shows_a_tracer(repr(X))


def test_a_shape_error_is_from_jax(any_traceback_filtering):
    assert error_kinds.is_from_jax(error_of(jnp.add, X, X[:3]))
    assert error_kinds.is_from_jax(error_when_traced(lambda n: X + X[:3]))


def test_an_error_that_jax_never_saw_is_not_from_jax():
    assert not error_kinds.is_from_jax(error_of(fail, ValueError("mine")))


def test_the_cause_that_shows_where_an_equation_was_traced_is_a_stack_trace_note():
    def unbounded(x):
        return lax.while_loop(lambda x: x < 9, lambda x: x * 2, x)

    before = jax.config.jax_traceback_filtering
    jax.config.update("jax_traceback_filtering", "off")
    try:
        error = error_of(jax.grad(jax.jit(unbounded)), 1.0)
    finally:
        jax.config.update("jax_traceback_filtering", before)
    assert error_kinds.is_stack_trace_note(error.__cause__)
    assert not error_kinds.is_stack_trace_note(error)


def test_operands_on_different_devices_are_a_device_mismatch():
    here, there = (jax.device_put(X, device) for device in jax.devices()[:2])
    error = error_of(jax.jit(lambda a, b: a + b), here, there)
    assert type(error) is ValueError and error_kinds.is_device_mismatch(error)


def test_an_operand_that_defies_in_shardings_is_a_device_mismatch():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("i",))
    split, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("i"), jax.P()))
    error = error_of(jax.jit(lambda x: x, in_shardings=whole), jax.device_put(X, split))
    assert type(error) is ValueError and error_kinds.is_device_mismatch(error)


def test_another_value_error_is_not_a_device_mismatch():
    error = error_of(jnp.stack, [X, X[:3]])
    assert type(error) is ValueError and not error_kinds.is_device_mismatch(error)
