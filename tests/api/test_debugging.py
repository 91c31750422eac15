"""JAX's debugging aids see the user's operations, lines and names."""

import traceback

import jax
import jax.numpy as jnp
import pytest
from checks import assert_close
from jax.sharding import PartitionSpec as P

import jaxstable as js

X = jnp.arange(4.0)


def shifted_log(x):
    return jnp.log(x - 1) * 2


def frames_of(error):
    return [frame.name for frame in traceback.extract_tb(error.__traceback__)]


@pytest.mark.parametrize("warm_calls", [0, 3])
def test_debug_nans_stops_at_the_operation_in_the_users_frame(wrap, warm_calls):
    fast = wrap(shifted_log)
    with jax.debug_nans(True):
        for _ in range(warm_calls):
            fast(X + 2)
        with pytest.raises(FloatingPointError, match=r"\(nan\) encountered in log") as caught:
            fast(X)
        assert_close(fast(X + 2), shifted_log(X + 2))
    assert "shifted_log" in frames_of(caught.value)


def test_debug_infs_names_the_operation(wrap):
    with jax.debug_infs(True), pytest.raises(FloatingPointError, match=r"\(inf\) encountered in div"):
        wrap(lambda x: 1 / x + 1)(X)


@pytest.mark.parametrize("mode", ["auto", "device", "host"])
def test_debug_nans_goes_into_the_branch_that_was_taken(mode):
    fast = js.cond_dispatch(lambda x: shifted_log(x) if x.sum() > 0 else x, mode=mode)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="encountered in log"):
        fast(X)


def test_debug_nans_gives_the_line_and_writes_nothing_where_a_second_run_would():
    class Trainer:
        calls, weights = jnp.int32(0), X

        @js.stable_jit
        def step(self):
            self.calls = self.calls + 1
            self.weights = shifted_log(self.weights)

    trainer = Trainer()
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="encountered in log") as caught:
        trainer.step()
    assert f"{__file__}:{shifted_log.__code__.co_firstlineno + 1}" in caught.value.__notes__[0]
    assert trainer.calls == 0


def test_debug_nans_under_shard_map_says_what_jaxs_does():
    mesh = jax.make_mesh((4,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    fast = js.stable_shard_map(shifted_log, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="encountered in sharded computation"):
        fast(X)


def test_the_lowered_module_is_jaxs_own(wrap):
    def wave(angle, settings, *rest, phase):
        return {"height": jnp.sin(angle * settings["rate"] + phase) + rest[0]}

    def stage(jit):
        return jit(wave).trace(X, {"rate": X}, X, phase=X)

    ours, theirs = stage(wrap), stage(jax.jit)
    assert ours.lower().as_text() == theirs.lower().as_text()
    assert ours.jaxpr.jaxpr.debug_info.arg_names == theirs.jaxpr.jaxpr.debug_info.arg_names


def test_an_error_of_the_program_names_the_argument(wrap):
    def mix(left, parts):
        return left + parts["right"]

    first, second = (jax.device_put(X, device) for device in jax.devices()[:2])
    with pytest.raises(ValueError, match=r"argument left of mix.*argument parts\['right'\] of mix"):
        wrap(mix)(first, {"right": second})


def test_the_program_has_the_name_that_jax_would_give_it():
    def step(x):
        return x + 1

    step.__name__ = "renamed"
    (eqn,) = jax.make_jaxpr(js.stable_jit(step))(X).eqns
    assert eqn.params["name"] == "renamed"
    assert "jaxstable" not in jax.extend.source_info_util.summarize(eqn.source_info)


def test_an_inner_jit_keeps_its_name_when_a_number_in_it_becomes_an_input():
    def model(decay):
        @jax.jit
        def attention(x):
            return jnp.sin(x * float(str(decay)))

        return js.stable_jit(lambda x: attention(attention(x)) + 1)

    for decay in (1.5, 2.5, 3.5):
        assert_close(model(decay)(X), jnp.sin(jnp.sin(X * decay) * decay) + 1)
    lowered = model(3.5).lower(X)
    assert model(3.5).cache_info().compiles == 2
    assert lowered.as_text().count("func.func private @attention") == 1
    assert "jit(attention)/sin" in lowered.compile().as_text()


def grows(state, *_):
    return jnp.concatenate([state, state])


@pytest.mark.parametrize(
    "call",
    [
        lambda api: api["cond"](True, grows, shifted_log, X),
        lambda api: api["switch"](0, [shifted_log, grows], X),
        lambda api: api["while_loop"](lambda state: state[0] < 1, grows, X),
        lambda api: api["scan"](lambda total, item: (total if item else -total, None), X, X),
    ],
)
def test_the_errors_of_loops_and_branches_are_worded_as_laxs(call):
    def message(api):
        with pytest.raises(TypeError) as caught:
            call(api)
        return str(caught.value).partition("\nTo compile Python control flow")[0]

    ours = {name.removeprefix("stable_"): getattr(js, name) for name in js.__all__}
    assert message(ours) == message(vars(jax.lax))


def test_an_error_of_shard_map_names_the_function_and_its_parameter():
    mesh = jax.make_mesh((4,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))
    with pytest.raises(ValueError, match="shifted_log's parameter 'x'"):
        js.stable_shard_map(shifted_log, mesh=mesh, in_specs=P("d"), out_specs=P("d"))(X[:3])


@pytest.mark.parametrize(
    "call",
    [
        lambda: js.stable_cond(True, lambda x: x + 1, lambda x: x - 1, X),
        lambda: js.stable_map(lambda x: x + 2, X),
        lambda: js.stable_scan(lambda total, x: (total + x, total), 0.0, X),
        lambda: js.cond_dispatch(lambda x: x + 3 if x.sum() > 0 else x)(X),
    ],
)
def test_checking_leaks_finds_none_of_ours(call):
    with jax.checking_leaks():
        checked = call()
    assert_close(checked, call())
