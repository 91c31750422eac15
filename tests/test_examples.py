import importlib
import pathlib

import jax
import jax.numpy as jnp
import pytest
from checks import assert_close, xla_compiles


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(pathlib.Path(__file__).parent.parent / "examples")
    return importlib.import_module


@pytest.mark.parametrize(
    "name", ["branch_in_shard_map", "rebuilt_train_step", "flax_apply", "branch_per_device", "epidemic"]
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
