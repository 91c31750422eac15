"""Masks, slices, output and decorated functions inside one program."""

import contextlib
import functools
import io
import logging
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from beartype import beartype
from flow_checks import Cases, assert_one_program, assert_right_or_refused, assert_same
from jaxtyping import Array, Float, jaxtyped

from jaxstable import ControlFlowError, cond_dispatch

GRID = jnp.arange(24.0).reshape(4, 6) - 7
STAMPS = 1.7e9 + np.arange(10.0)
whole = Cases()


@whole
def masks(x, n):
    grid = GRID * x
    rows, columns = grid[:, 0] > 0, grid[0] < -3
    return grid.at[grid < 0].set(0), grid.at[rows].add(x), grid.at[:, columns].multiply(2), grid.at[1, columns].max(n)


@whole
def slices(x, n):
    start = n % 3
    end = start + 2
    return (
        GRID[start:end],
        GRID[1, start * 2 : (start + 1) * 2],
        GRID[..., end - 2 : end + 1 : 2],
        GRID[-4 + start : start - 3],
    )


@whole
def slices_in_a_loop(x, n):
    total, grid = 0.0, GRID
    for i in range(n):
        total += STAMPS[i + 1 : i + 3].sum() - STAMPS[i : i + 2].sum()
        grid = grid.at[0, i % 4 : i % 4 + 2].add(x)
    return grid * total


@jaxtyped(typechecker=beartype)
def grows(x: Float[Array, "..."], limit: int) -> Float[Array, "..."]:
    while abs(x) < limit:
        x = x * 2 + 3
    return x


@whole
def calls_a_checked_helper(x, n):
    for i in range(n):
        x = grows(x, 10 * i)
    return x


def logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args) + 1

    return wrapper


@whole
@logged
@jax.named_scope("outer")
@beartype
def is_decorated(x: jax.Array, n: jax.Array):
    for i in range(n):
        with jax.named_scope(f"step_{i}"):
            x = x * 2
    return x


@pytest.mark.parametrize("function", whole)
def test_one_program(function):
    assert_one_program(function)


def test_a_slice_past_the_end_is_shorter():
    assert_right_or_refused(lambda x, n: GRID[n : n + 2].sum())


def test_a_masked_update_keeps_nans_out_of_the_gradient():
    def roots(x):
        return x.at[x > 0].power(0.5).sum()

    assert_same(jax.jit(jax.grad(cond_dispatch(roots)))(GRID), jnp.where(GRID > 0, 0.5 * abs(GRID) ** -0.5, 1))


def say(message):
    print("note:", message, end="!\n")


def chatter(x):
    t = 0.0
    for i in range(3):
        t += 0.1
        if x < i:
            message = "step %d at %r" % (i, t)  # noqa: UP031
            say(message + ", ".join([f" {x:+.2f}", "{:>4}".format(i), str([i, t])]))  # noqa: UP032
            break
        print(i, x, {"t": t}, sep="|")
    print(f"big {x}" if x > 1 else "small")
    return x


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f, lambda f: jax.jit(jax.grad(f))], ids=["jit", "device", "grad"])
def test_output_has_real_values_on_the_path_taken(wrap, capsys):
    fast = wrap(cond_dispatch(chatter, mode="device"))
    for x in map(jnp.float32, (0.5, 7, -1)):
        chatter(x)
        expected = capsys.readouterr().out
        fast(x)
        jax.effects_barrier()
        assert capsys.readouterr().out == expected


def test_under_vmap_each_lane_writes_its_own(capsys):
    xs = jnp.array([0.5, 7, -1])
    for x in xs:
        chatter(x)
    expected = capsys.readouterr().out
    jax.vmap(cond_dispatch(chatter))(xs)
    jax.effects_barrier()
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(expected.splitlines())


def test_constant_output_does_not_overtake(capsys):
    @jax.jit
    @cond_dispatch
    def report(x):
        if x > 0:
            print("positive")
        print("done")

    for _ in range(2):
        report(1.0)
        jax.effects_barrier()
        assert capsys.readouterr().out == "positive\ndone\n"


def reads_its_file(x):
    print(x, file=(text := io.StringIO()))
    return len(text.getvalue())


def redirects(x):
    with contextlib.redirect_stdout(text := io.StringIO()):
        print(x)
    return len(text.getvalue())


def records_warnings(x):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if x > 0:
            warnings.warn("large", stacklevel=1)
    return len(caught)


@pytest.mark.parametrize("function", [reads_its_file, redirects, records_warnings])
def test_output_that_the_function_takes_back_needs_the_host(function):
    x = jnp.float32(1.5)
    assert cond_dispatch(function)(x) == function(x) > 0
    with pytest.raises(ControlFlowError, match="write them after the call"):
        jax.jit(cond_dispatch(function))(x)


def test_logging_and_warnings(caplog):
    @jax.jit
    @cond_dispatch
    def check(x):
        if x > 0:
            logging.getLogger("train").warning("loss %.1f", x)
            warnings.warn(f"large: {x:.0f}", RuntimeWarning, stacklevel=1)
        return x

    with pytest.warns(RuntimeWarning) as caught:
        jax.block_until_ready([check(jnp.float32(x)) for x in (-1, 2)])
        jax.effects_barrier()
    assert [(str(each.message), each.filename) for each in caught] == [("large: 2", __file__)]
    assert [(each.getMessage(), each.funcName) for each in caplog.records] == [("loss 2.0", "check")]


def test_the_message_of_a_caught_exception():
    def explain(x, n):
        try:
            raise ValueError(f"got {n}")
        except ValueError as error:
            return len(str(error))

    assert_right_or_refused(explain)
