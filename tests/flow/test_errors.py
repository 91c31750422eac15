"""`raise` and `assert` fire only on their path, and what cannot be compiled is refused by name."""

import functools
import inspect
import math
import operator
import traceback
import typing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, python_calls
from random_programs import load

from jaxstable import ControlFlowError, cond_dispatch

ONE = jax.device_put(np.float32(1))
SEEN = []
one_program = functools.partial(cond_dispatch, mode="device")


class TooLarge(Exception):
    def __init__(self, value, *, limit):
        super().__init__(f"{value:.1f} is over {limit}")
        self.limit = limit


def checked(x):
    assert x != 0, "zero"
    if x > 5:
        raise TooLarge(x, limit=5)
    if x < -5:
        raise ValueError(f"got {x:.2f}, {float(x)}")
    if x < -2:
        raise KeyError("got %.1f" % x) from OSError("cause")  # noqa: UP031
    return 1 / x


def error_of(function, *args):
    with pytest.raises(Exception) as caught:
        jax.block_until_ready(function(*args))
    return caught.value


def place(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(n for n, line in enumerate(lines) if text in line)}"


@pytest.mark.parametrize("mode", ["device", "host"])
@pytest.mark.parametrize("x", [0.0, 7.0, -7.0, -3.0])
def test_a_direct_call_raises_the_users_own_exception(x, mode):
    fast = cond_dispatch(checked, mode=mode)
    assert fast(ONE * 2) == 0.5
    got, want = (error_of(function, jnp.float32(x)) for function in (fast, checked))
    assert (type(got), vars(got), repr(got.__cause__)) == (type(want), vars(want), repr(want.__cause__))
    assert str(got).splitlines()[0] == str(want).splitlines()[0]
    assert traceback.extract_tb(got.__traceback__)[-1][:3] == traceback.extract_tb(want.__traceback__)[-1][:3]


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, lambda f: jax.jit(jax.vmap(jax.grad(f)))])
def test_under_a_transformation_the_error_carries_the_message(transform):
    fast = transform(cond_dispatch(checked))
    lanes = (lambda x: jnp.float32(x)) if transform is jax.jit else (lambda x: jnp.array([1.0, x]))
    assert np.isfinite(fast(lanes(2))).all()
    assert "zero" in str(error_of(fast, lanes(0)))
    assert "ValueError: got" in str(error_of(fast, lanes(-7)))
    assert "TooLarge" in str(error_of(fast, lanes(7)))


def test_the_first_error_wins_and_stops_a_later_loop():
    @cond_dispatch
    def function(x):
        if x <= 0:
            raise ValueError("first")
        while x < 10:
            x = x * 2
            if x == 12:
                raise KeyError("second")
        return x

    assert function(ONE) == 16
    assert [type(error_of(function, ONE * x)) for x in (-1, 3)] == [ValueError, KeyError]


def test_an_assert_in_a_helper_in_a_loop():
    def step(x):
        assert x != 4, f"reached {x}"
        return x * 2

    @cond_dispatch
    def function(x):
        while x < 10:
            x = step(x)
        return x

    assert function(ONE * 3) == 12
    assert str(error_of(function, ONE)).startswith("reached 4.0")


def test_every_path_raises():
    @cond_dispatch
    def function(x):
        if x > 0:
            raise KeyError("one")
        raise ValueError("other")

    assert [type(error_of(function, x)) for x in (ONE, -ONE)] == [KeyError, ValueError]
    with pytest.raises(ControlFlowError, match="every path"):
        jax.jit(function)(-ONE)


def test_a_message_built_before_the_raise():
    def function(x):
        if x > 0:
            message = f"{x:.3f} is positive, " + str(x)
            raise ValueError(message)
        return x

    assert cond_dispatch(function)(-ONE) == -1
    assert repr(error_of(cond_dispatch(function), ONE)) == repr(error_of(function, jnp.float32(1)))


def test_a_traced_index_out_of_range():
    fast = cond_dispatch(lambda i, x: [jnp.sin, jnp.cos][i](x))
    assert_close(fast(jnp.int32(-1), ONE), jnp.cos(ONE))
    assert type(error_of(fast, jnp.int32(2), ONE)) is IndexError


def test_a_variable_that_one_path_never_set():
    @cond_dispatch
    def function(x):
        if x > 0:
            y = x
        return y

    assert function(ONE) == 1
    assert type(error_of(function, -ONE)) is UnboundLocalError


def test_a_tracing_mistake_surfaces_at_once_on_the_users_line():
    def function(x):
        if x > 5:
            return np.asarray(x)
        return x

    def swallowing(x):
        try:
            return function(x)
        except Exception:
            return x

    assert isinstance(error_of(one_program(swallowing), ONE), jax.errors.TracerArrayConversionError)
    error = error_of(one_program(function), ONE)
    assert isinstance(error, jax.errors.TracerArrayConversionError)
    frames = [f"{frame.filename}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)]
    assert place(function, "np.asarray") in frames


def test_python_needing_a_loop_counter_is_explained():
    def function(x):
        step = 1
        while x < 9:
            x, step = x + math.gamma(step), step + 1
        return x

    assert place(function, "while") in "".join(error_of(one_program(function), ONE).__notes__)


def shapes(x):
    if x > 0:
        return jnp.ones(2)
    return jnp.ones(3)


def grows(x):
    history = []
    while x < 10:
        x = x + 1
        history.append(x)
    return len(history)


def logs(x):
    if x > 0:
        SEEN.append(x)
    return x


def recurses(x):
    return x if x < 1 else recurses(x / 2)


def nests(x):
    class Lane(typing.NamedTuple):
        value: jax.Array

        @property
        def size(self):
            return self.value if self.value > 0 else -self.value

    return jax.vmap(operator.attrgetter("size"))(Lane(x[None]))


@pytest.mark.parametrize(
    ("function", "line", "words"),
    [
        (shapes, "if x", ["float32[2]", "float32[3]", "same shapes"]),
        (grows, "while x", ["`history`", "preallocated"]),
        (logs, "if x", ["SEEN", "call it outside jit"]),
        (recurses, "return", ["as a loop"]),
        (nests, "if self.value", ["Decorate `size`"]),
    ],
)
def test_a_refusal_names_the_line_the_difference_and_the_remedy(function, line, words):
    with pytest.raises(ControlFlowError) as caught:
        jax.jit(cond_dispatch(function))(ONE)
    assert [text for text in (place(function, line), *words) if text not in str(caught.value)] == []
    assert SEEN == []


def test_recursion_in_two_directions_is_refused_quickly():
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    with python_calls("fibonacci") as calls, pytest.raises(ControlFlowError):
        jax.jit(cond_dispatch(fibonacci))(jnp.int32(5))
    assert len(calls) < 2000


def test_going_past_max_paths_is_a_quick_refusal():
    namespace = {}
    exec("def program(x):\n" + "    if x > 0: x = -x + 1\n" * 30 + "    return x", namespace)
    with python_calls("program") as calls, pytest.raises(ControlFlowError, match="max_paths=16"):
        one_program(namespace["program"], max_paths=16)(ONE)
    assert len(calls) <= 16


def test_a_replayed_loop_is_refused():
    function = load("exec('def program(x):\\n while x < 9: x = x * 2\\n return x')")
    with pytest.raises(ControlFlowError, match="max_paths"):
        one_program(function)(ONE)


def test_an_iterator_is_not_used_up_by_other_paths():
    numbers = iter(range(10))

    def function(x):
        return x + next(numbers) if x > 0 else x

    with pytest.raises(ControlFlowError, match="numbers"):
        one_program(function)(ONE)
    assert next(numbers) == 0


def test_a_loop_that_only_an_exception_ends():
    def function(x):
        while True:
            x = x * 2
            if x > 10:
                raise ValueError("done")

    assert repr(error_of(cond_dispatch(function), ONE)) == "ValueError('done')"


def test_an_ambiguous_condition_raises_as_in_eager_python():
    def function(x):
        return x if x > 0 else -x

    assert type(error_of(cond_dispatch(function), jnp.ones(2))) is type(error_of(function, jnp.ones(2)))


def test_conversion_to_python_names_the_line():
    def shrink(x):
        while x.tolist() > 0.1:
            x = x / 2
        return x

    error = error_of(one_program(shrink), ONE)
    assert isinstance(error, ControlFlowError) and isinstance(error, jax.errors.ConcretizationTypeError)
    assert f"test_errors.py:{shrink.__code__.co_firstlineno + 1}: " in str(error)


def after_two_returns(x, tested):
    if tested(x) < 0:
        return -x
    if x < 1:
        return x
    return after_two_returns(x / 2, tested)


def after_a_nested_return(x, tested):
    if tested(x) < 1:
        if x > 0:
            return x
        x = -x
    return after_a_nested_return(x / 2, tested)


@pytest.mark.parametrize("recursive", [after_two_returns, after_a_nested_return])
def test_recursion_after_early_returns_is_refused_within_a_few_levels(recursive):
    def unchanged(x):
        return x

    with python_calls("unchanged") as calls, pytest.raises(ControlFlowError, match="as a loop"):
        one_program(recursive)(ONE, unchanged)
    assert len(calls) < 8


def test_recursion_after_early_returns_that_python_ends_is_one_program():
    def halve(x, levels):
        if x < 0:
            return -x
        if x < 1:
            return x
        return halve(x / 2, levels[1:]) if levels else x

    assert float(one_program(halve)(ONE * 100, "abcde")) == 100 / 32
