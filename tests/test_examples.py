import importlib
import pathlib

import jax
import jax.numpy as jnp
import pytest
from checks import assert_close, xla_compiles

import jaxstable


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parent.parent / "examples")
    return importlib.import_module


@pytest.mark.parametrize(
    "name", ["branch_in_shard_map", "rebuilt_train_step", "flax_apply", "branch_per_device", "epidemic", "host_coin"]
)
def test_scenario_agrees_with_plain_jax_and_always_hits(example, name):
    after = example(name).run().after
    assert (after.compiles_per_call, after.misses) == (0, 0)


def test_local_sgd_matches_hand_written_shard_map(example):
    sgd = example("local_sgd")

    def one_program_for_each_side(function, **specs):
        def specialised(step):
            return jax.jit(jax.shard_map(lambda _, *rest: function(step, *rest), **specs))

        programs = [specialised(step) for step in range(sgd.SYNC_EVERY)]
        return lambda step, *rest: programs[step % sgd.SYNC_EVERY](step, *rest)

    losses, weights = sgd.train()
    assert_close((losses, weights), sgd.train(one_program_for_each_side), 1e-4)
    assert losses[-1] < losses[0] / 100


def test_transformer_matches_plain_jit_and_decodes_as_eager_python(example):
    transformer = example("linen_transformer")
    transformer.train(1e-3, steps=2), transformer.train(2e-3, steps=2)
    with xla_compiles() as compiled:
        params, losses = transformer.train(1e-2)
    assert not compiled
    assert_close(losses[:20], transformer.train(1e-2, jax.jit, steps=20)[1], 1e-3)
    tokens, length = transformer.decode(params, 7)
    assert_close((tokens, length), transformer.decode.__wrapped__(params, jnp.int32(7)))
    assert tokens.tolist()[:length] == [7, 8, 9, 10, 11]


def test_nnx_loop_matches_nnx_jit(example, nnx):
    training = example("nnx_training")
    losses, accuracies = training.train(epochs=2)
    expected_losses, expected_accuracies = training.train(nnx.jit, epochs=2)
    assert_close((losses, accuracies), (expected_losses, expected_accuracies), 1e-2)
    assert accuracies[-1] > 0.9


def test_solver_keeps_the_history_and_progress_lines_of_eager_python(example, capsys):
    solver = example("newton_solver")
    solver.fit.clear_cache()
    for seed, max_steps in enumerate([30, 30, 2]):
        x, y = solver.dataset(seed)
        with xla_compiles() as compiled:
            result = solver.fit(x, y, max_steps=max_steps)
        printed = capsys.readouterr().out
        assert_close(result, solver.fit.__wrapped__(x, y, max_steps=max_steps), 1e-4)
        assert printed == capsys.readouterr().out
        assert ("not converged" in printed) == (max_steps == 2)
        assert {type(value) for record in result[1] for value in record.values()} == {float}
        assert bool(compiled) == (seed == 0)


def test_generation_gives_and_prints_the_tokens_of_eager_python(example, capsys):
    generation = example("token_generation")
    generation.generate.clear_cache()
    for seed, prompt in enumerate(["the cat", "a small dog", "the quick bird sees", "a cat and the dog"]):
        model, key = generation.Model(seed // 2), jax.random.key(seed)
        with xla_compiles() as compiled:
            tokens = generation.generate(model, prompt, key)
        printed = capsys.readouterr().out
        assert tokens == generation.generate.__wrapped__(model, prompt, key)
        assert printed == capsys.readouterr().out
        assert {type(token) for token in tokens} == {int}
        assert bool(compiled) == (seed == 0)


def test_sweep_gives_jaxs_losses_under_the_switch_and_stops_compiling(example, monkeypatch):
    script = example("sweep")
    monkeypatch.setattr(script, "STEPS", 3)
    expected = script.sweep([0.03], folds=2)
    with jaxstable.install():
        monkeypatch.setattr(script, "train_step", jax.jit(script.train_step.__wrapped__))
        script.sweep([0.001, 0.01], folds=2)
        with xla_compiles() as compiled:
            losses = script.sweep([0.03], folds=2)
    assert compiled == []
    assert_close(losses, expected, 1e-4)


@pytest.mark.parametrize("library", ["blackjax", "numpyro"])
def test_a_nuts_refit_is_a_hit_and_finds_the_posterior(example, library):
    refit = example("bayesian_refit")
    fit, first, (key, x, y) = jaxstable.stable_jit(getattr(refit, f"with_{library}")), *map(refit.dataset, (0, 1))
    fit(*first), fit(*first)  # NumPyro makes a memo at its first fit
    with xla_compiles() as compiled:
        mean = fit(key, x, y)
    assert compiled == [] and fit.cache_info().hits >= 1
    assert_close(mean, jnp.linalg.solve(x.T @ x + jnp.eye(3), x.T @ y), 0.03)
