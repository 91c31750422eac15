"""Turns the jaxpr of one loop iteration into a `lax.while_loop`, with a gradient where it has a bound."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstable import compat, jaxprs
from jaxstable.flow import devices, failures
from jaxstable.flow.arms import Arm, first_failure


class State(NamedTuple):
    go: Any
    code: Any
    outputs: Sequence[Any]


def run_loop(step: Any, first: State, carried: slice, bound: int | None, where: str) -> State:
    """`step` maps `outputs[carried]` to a flat `State`. The result's `go` is set if the bound cut it short."""
    axes = step.out_avals[0].mat.varying | jaxprs.varying_axes(first.go)
    devices.refuse_divergent(step.eqns, axes, where)
    shared = devices.collectives(step.eqns, devices.untyped_axes())
    consts = [devices.vary_differentiable(const, axes) for const in step.consts]

    def settle(state: State) -> State:
        go, code = state.go, state.code
        if shared:
            go, disagree, error = devices.agree(go, shared, where)
            code = first_failure(code, jnp.where(disagree, np.int32(failures.code_of(error)), np.int32(0)))
        typed = map(jaxprs.conform, (go.astype(bool), code, *state.outputs), step.out_avals)
        go, code, *outputs = (jaxprs.vary(value, axes) for value in typed)
        return State(go, code, outputs)

    def iterate(consts: Sequence[Any], state: State) -> State:
        arm = Arm().under(lambda: state.go, varies=bool(axes))
        arm.replaced = dict(zip(map(id, step.consts), consts))
        go, code, *outputs = arm.run(step, *state.outputs[carried])
        return settle(State(go, code, outputs))

    first = settle(first._replace(go=failures.gate(jaxprs.vary(first.go, axes))))
    advance = _as_function(jaxprs.trace(iterate, consts, first), jax.tree.structure(first))
    if bound is None:
        return lax.while_loop(lambda state: state.go, lambda state: advance(consts, state), first)
    return _bounded(advance, bound)(consts, first)


def _as_function(jaxpr: Any, tree: Any) -> Callable[[Sequence[Any], State], State]:
    """Holds no tracer, so a derivative rule may call it later."""
    return lambda consts, state: tree.unflatten(compat.jaxpr_as_fun(jaxpr)(*consts, *jax.tree.leaves(state)))


def _bounded(advance: Callable[[Sequence[Any], State], State], bound: int) -> Callable:
    """Stops as soon as it can, unless it is differentiated: reverse mode needs a scan."""

    @jax.custom_jvp
    def jaxstable_loop(consts: Sequence[Any], first: State) -> State:
        def body(carry: tuple[Any, State]) -> tuple[Any, State]:
            return carry[0] + 1, advance(consts, carry[1])

        count = jaxprs.vary(np.int32(0), jaxprs.varying_axes(first.go))  # under `vmap` it follows the test
        return lax.while_loop(lambda carry: carry[1].go & (carry[0] < bound), body, (count, first))[1]

    def scanned(consts: Sequence[Any], first: State) -> State:
        def body(state: State, _: None) -> tuple[State, None]:
            return lax.cond(state.go, lambda: advance(consts, state), lambda: state), None

        return lax.scan(body, first, length=bound)[0]

    jaxstable_loop.defjvp(lambda primals, tangents: jax.jvp(scanned, primals, tangents))
    return jaxstable_loop
