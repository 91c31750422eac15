"""Turns the jaxpr of one loop iteration into a `scan`, or a `while_loop` with a gradient where it has a bound."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from jaxstable.compat import equations, originals, traces
from jaxstable.compat.classes import ClosedJaxpr
from jaxstable.flow import markers
from jaxstable.flow.lowering import devices, lanes
from jaxstable.flow.lowering.arms import Arm
from jaxstable.programs import jaxprs
from jaxstable.programs.interpreter import Arrays


class LoopState(NamedTuple):
    """The carry of the `while_loop`."""

    go: jax.Array  # whether there is another iteration
    code: jax.Array  # nonzero if one has raised
    outputs: Sequence[jax.Array]


# One iteration, from the values that it takes from outside and the state before it.
_Advance: TypeAlias = Callable[[Sequence[jax.Array], LoopState], LoopState]


def run_loop(step: ClosedJaxpr, first: LoopState, carried: slice, bound: int | None, where: str) -> LoopState:
    """`step` maps `outputs[carried]` to a flat `LoopState`. The result's `go` is set if the bound cut it short."""
    axes = traces.varying_axes_of_type(step.out_avals[0]) | jaxprs.varying_axes(first.go)
    devices.refuse_divergent(step.eqns, axes, where)
    shared = devices.collectives(step.eqns, devices.untyped_axes())
    consts = [devices.vary_differentiable(const, axes) for const in step.consts]

    def settle(state: LoopState) -> LoopState:
        """Give each part the type that the carry must keep."""
        go, code = state.go, state.code
        if shared:
            go, disagreement = devices.require_agreement(go, shared.axes, shared.complaint(where))
            code = jnp.where(code != 0, code, disagreement)
        typed = map(jaxprs.conform, (go.astype(bool), code, *state.outputs), step.out_avals)
        go, code, *outputs = (jaxprs.vary(value, axes) for value in typed)
        return LoopState(go, code, outputs)

    def iterate(consts: Sequence[jax.Array], state: LoopState) -> LoopState:
        arm = Arm().under(lambda: state.go, varies=bool(axes))
        arm.replaced = dict(zip(map(id, step.consts), consts))
        go, code, *outputs = arm.run(step, *state.outputs[carried])
        return settle(LoopState(go, code, outputs))

    first = settle(first._replace(go=markers.gate(jaxprs.vary(first.go, axes))))
    iteration, tree = jaxprs.trace(iterate, consts, first), jax.tree.structure(first)
    if bound is None:
        advance = _as_function(iteration, tree)
        return originals.while_loop(lambda state: state.go, lambda state: advance(consts, state), first)
    return _bounded(iteration, tree, bound)(consts, first)


def run_scan(step: ClosedJaxpr, first: LoopState, count: int, may_fail: bool) -> tuple[LoopState, Sequence[jax.Array]]:
    """For a loop that only an exception can end early. What `step` gives beyond its state is stacked."""
    size = len(first.outputs)

    def body(state: Arrays, _: None) -> tuple[Arrays, Arrays]:
        earlier, arm = state[1], Arm()
        if may_fail:
            arm.fail(earlier)
        go, code, *results = arm.run(step, *state[2:])
        code = jnp.where(earlier != 0, earlier, code) if may_fail else code
        return [go, code, *results[:size]], results[size:]

    typed = list(map(jaxprs.conform, (first.go, first.code, *first.outputs), step.out_avals))
    (go, code, *outputs), stacks = originals.scan(body, typed, length=count)
    return LoopState(go, code, outputs), stacks


def _as_function(jaxpr: ClosedJaxpr, tree: PyTreeDef) -> _Advance:
    """Holds no tracer, so a derivative rule may call it later."""
    return lambda consts, state: tree.unflatten(equations.jaxpr_as_function(jaxpr)(*consts, *jax.tree.leaves(state)))


def _bounded(iteration: ClosedJaxpr, tree: PyTreeDef, bound: int) -> _Advance:
    """Stops as soon as it can, unless it is differentiated: reverse mode needs a scan."""
    advance = _as_function(iteration, tree)

    @jax.custom_jvp
    def jaxstable_loop(consts: Sequence[jax.Array], first: LoopState) -> LoopState:
        def body(carry: tuple[jax.Array, LoopState]) -> tuple[jax.Array, LoopState]:
            return carry[0] + 1, advance(consts, carry[1])

        count = jaxprs.vary(np.int32(0), jaxprs.varying_axes(first.go))  # under `vmap` it follows the test
        return originals.while_loop(lambda carry: carry[1].go & (carry[0] < bound), body, (count, first))[1]

    def scanned(consts: Sequence[jax.Array], first: LoopState) -> LoopState:
        def body(state: LoopState, _: None) -> tuple[LoopState, None]:
            before, run = jax.tree.leaves(state), functools.partial(lanes.Unbatched().run, iteration)
            return tree.unflatten(lanes.only_where(state.go, run, [*consts, *before], before)), None

        return originals.scan(body, first, length=bound)[0]

    jaxstable_loop.defjvp(lambda primals, tangents: jax.jvp(scanned, primals, tangents))
    return jaxstable_loop
