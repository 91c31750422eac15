"""A lookup of a few rows in a large table runs on one thread, and is in all else an ordinary program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, xla_compiles

import jaxstable as js
from jaxstable.programs import lookups

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="it is about XLA's threads on the CPU")

TABLE = jnp.asarray(np.random.default_rng(0).normal(size=(200_000, 4)), jnp.float32)
ROWS = jnp.array([5, 199_999, 17])


def embed(table, rows):
    return jnp.tanh(jnp.take(table, rows, axis=0))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (embed, True),
        (lambda table, rows: jax.lax.map(lambda shift: embed(table, rows + shift), jnp.arange(3)), True),
        (lambda table, rows: embed(table, rows) + table.sum(), False),
        (lambda table, rows: embed(table, jnp.tile(rows, 5000)), False),
        (lambda table, rows: embed(jnp.ones((9, 4)), rows), False),
    ],
    ids=["lookup", "in a loop", "with large work", "many rows", "small table"],
)
def test_only_a_small_lookup_in_a_large_table_is_chosen(function, expected):
    assert lookups.wants_one_thread(jax.make_jaxpr(function)(TABLE, ROWS)) is expected


def test_the_option_keeps_xla_from_sharing_out_the_work():
    plain, single = (jax.jit(embed, compiler_options=options) for options in (None, lookups.ONE_THREAD))
    if "outer_dimension_partitions" not in plain.lower(TABLE, ROWS).compile().as_text():
        pytest.skip("XLA has only one thread here")
    assert "outer_dimension_partitions" not in single.lower(TABLE, ROWS).compile().as_text()


def test_a_direct_call_gets_the_option_and_a_users_own_is_left_alone(wrap, monkeypatch):
    monkeypatch.setattr(lookups, "ONE_THREAD", {"no_such_option": True})
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_option"):
        wrap(embed)(TABLE, ROWS)
    with_options = js.stable_jit(embed, compiler_options={"xla_cpu_enable_fast_math": False})
    assert_close(with_options(TABLE, ROWS), embed(TABLE, ROWS))


def test_it_compiles_once_and_works_under_transformations(wrap):
    fast, other = wrap(embed), TABLE + 1
    with xla_compiles() as compiled:
        fast.precompile(TABLE, ROWS)
        results = fast(TABLE, ROWS), fast(other, ROWS), fast(TABLE, ROWS)
    assert len(compiled) == 1
    assert_close(results, (embed(TABLE, ROWS), embed(other, ROWS), embed(TABLE, ROWS)))
    assert_close(jax.jit(fast)(TABLE, ROWS), embed(TABLE, ROWS))
    assert_close(jax.jit(lambda: fast(TABLE, ROWS))(), embed(TABLE, ROWS))
    assert_close(fast.lower(TABLE, ROWS).compile()(TABLE, ROWS), embed(TABLE, ROWS))
    ours, theirs = (jax.vjp(lambda table: each(table, ROWS), TABLE)[1] for each in (fast, embed))
    assert_close(jax.jit(ours)(jnp.ones((3, 4))), theirs(jnp.ones((3, 4))))
