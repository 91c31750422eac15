"""A function runs again after an error only where one of our tracers may have caused it."""

import contextlib
import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, python_calls, xla_compiles

import jaxstable as js

X = jnp.arange(4.0)
WEIGHTS = jnp.full(4, 2.0)
SCALES = np.ones(4, np.float32)
BY_NUMBER = {1: 10.0, 2: 20.0}
BY_NAME = {"layer1": 10.0, "layer2": 20.0}
BY_TYPE = {int: 10.0, float: 20.0}


def runs_until_error(fast, function):
    """The wrapper must raise what the plain function does, which prints a line on each run."""
    with pytest.raises(Exception) as eager:
        function(X, 2, 0.5)
    with contextlib.redirect_stdout(io.StringIO()) as printed, pytest.raises(eager.type) as raised:
        fast(X, 2, 0.5)
    assert (raised.type, raised.value.args) == (eager.type, eager.value.args)
    return printed.getvalue().count("running")


def missing_key(x, n, rate):
    print("running")
    return x * WEIGHTS * n * rate * BY_NAME["missing"]


def missing_key_that_says_tracer(x, n, rate):
    print("running")
    return x * WEIGHTS * n * rate * BY_NAME["tracer_mass"]


def refuses_the_shape(x, n, rate):
    print("running")
    y = jnp.tanh(x * WEIGHTS) * n * rate
    if y.ndim != 2:
        raise ValueError("expected a matrix")
    return y


def refuses_in_words_like_jaxs(x, n, rate):
    print("running")
    y = x * WEIGHTS * n * rate
    if y.ndim != 2:
        raise ValueError("each traced ray needs a row")
    return y


@pytest.mark.parametrize(
    "function", [missing_key, missing_key_that_says_tracer, refuses_the_shape, refuses_in_words_like_jaxs]
)
def test_the_users_own_error_runs_the_function_once(wrap, function):
    assert runs_until_error(wrap(function), function) == 1


def wrong_shapes(x, n, rate):
    print("running")
    return x * WEIGHTS * n * rate + x[:3]


def wrong_operand(x, n, rate):
    print("running")
    return x * WEIGHTS * n * rate * len(None)


def misspelt_attribute(x, n, rate):
    print("running")
    return x * WEIGHTS * n * rate * BY_NAME.valeus()


def missing_key_after_a_type_test(x, n, rate):
    print("running")
    return x * WEIGHTS * rate * isinstance(n, int) * BY_NAME["missing"]


@pytest.mark.parametrize("function", [wrong_shapes, wrong_operand, misspelt_attribute])
def test_an_error_that_persists_whatever_is_traced_runs_the_function_at_most_twice(wrap, function):
    assert runs_until_error(wrap(function), function) in (1, 2)


def test_a_type_test_that_raised_nothing_costs_one_more_run():
    function = missing_key_after_a_type_test
    assert runs_until_error(js.stable_jit(function), function) == 2


def by_number(x, shift, n, rate):
    return x * BY_NUMBER[n] * rate + shift


def by_formatted_name(x, shift, n, rate):
    return x * BY_NAME[f"layer{n}"] * rate + shift


def by_isinstance(x, shift, n, rate):
    return x * {True: 10.0}[isinstance(n, int)] * n * rate + shift


def by_type(x, shift, n, rate):
    return x * BY_TYPE[type(n)] * n * rate + shift


def by_type_name(x, shift, n, rate):
    return x * {"int": 10.0}[n.__class__.__name__] * n * rate + shift


def by_method_of_int(x, shift, n, rate):
    return x * n.bit_length() * rate + shift


def by_checked_name(x, shift, n, rate):
    if f"layer{n}" not in BY_NAME:
        raise ValueError("no such layer")
    return x * n * rate + shift


def by_filtered_names(x, shift, n, rate):
    (scale,) = [scale for name, scale in BY_NAME.items() if name == "layer%s" % n]  # noqa: UP031
    return x * scale * rate + shift


def by_format_method(x, shift, n, rate):
    return x * max(scale for name, scale in BY_NAME.items() if name.endswith("{}".format(n))) * rate + shift  # noqa: UP032


def by_store_in_numpy(x, shift, n, rate):
    scales = SCALES.copy()
    scales[0] = n
    return x * scales * rate + shift


def by_imported_type_test(x, shift, n, rate):
    import numpy

    if not numpy.isscalar(n):
        raise ValueError("n must be a number")
    return x * n * rate + shift


@pytest.mark.parametrize(
    "function", [by_checked_name, by_filtered_names, by_format_method, by_store_in_numpy, by_imported_type_test]
)
def test_an_error_that_does_not_mention_its_tracer_is_recovered_from(wrap, function):
    assert_close(wrap(function)(X, 3, 2, 0.5), function(X, 3, 2, 0.5))


def test_an_error_in_the_unflatten_rule_of_an_argument_is_recovered_from(wrap):
    class Count:
        def __init__(self, n):
            self.n = n

    def unflatten(_, children):
        if not isinstance(children[0], int):
            raise ValueError("not a count")
        return Count(*children)

    jax.tree_util.register_pytree_node(Count, lambda count: ((count.n,), None), unflatten)
    assert_close(wrap(lambda x, count: x * count.n)(X, Count(2)), X * 2)


needs_n = pytest.mark.parametrize(
    "function", [by_number, by_formatted_name, by_isinstance, by_type, by_type_name, by_method_of_int]
)


@needs_n
def test_an_error_that_a_tracer_caused_is_recovered_from(wrap, function):
    fast = wrap(function)
    for n in (1, 2, 1):
        assert_close(fast(X, 3, n, 0.5), function(X, 3, n, 0.5))


@needs_n
def test_only_the_needed_scalar_becomes_static(wrap, function):
    fast = wrap(function)
    calls = [(X, shift, 2, rate) for shift, rate in [(3, 0.5), (4, 0.5), (4, 0.25), (5, 0.125)]]
    with xla_compiles() as compiled:
        results = [fast(*calls[0])]
        with python_calls(function.__name__) as later_runs:
            results += [fast(*call) for call in calls[1:]]
    assert (len(compiled), later_runs) == (1, [])
    assert_close(results, [function(*call) for call in calls])


@needs_n
def test_a_new_value_of_a_scalar_that_is_known_to_be_needed_takes_at_most_one_run(wrap, function):
    fast = wrap(function)
    fast(X, 3, 1, 0.5)
    with python_calls(function.__name__) as runs:
        result = fast(X, 3, 2, 0.5)
    assert len(runs) <= 1  # none where only its type is needed, which cond_dispatch knows
    assert_close(result, function(X, 3, 2, 0.5))


def test_a_key_that_is_really_missing_is_reported_by_its_value(wrap):
    with pytest.raises(KeyError) as raised:
        wrap(by_formatted_name)(X, 3, 7, 0.5)
    assert raised.value.args == ("layer7",)


def test_the_users_error_is_reported_rather_than_an_earlier_one_that_a_tracer_caused(wrap):
    def function(x, n):
        return x * WEIGHTS * isinstance(n, int) * BY_NAME["missing"]

    with pytest.raises(KeyError, match="missing"):
        wrap(function)(X, 2)
