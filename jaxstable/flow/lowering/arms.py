"""Evaluates the jaxpr of an arm or a loop body where it has been placed."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import zero_from_primal

from jaxstable.compat import equations, originals, primitives
from jaxstable.compat.classes import AnyJaxpr, Atom, Aval, Equation
from jaxstable.compat.traces import varying_axes_of_type
from jaxstable.flow import failures, markers
from jaxstable.flow.lowering import devices, permutes
from jaxstable.flow.session import DevicesDisagree
from jaxstable.programs import jaxprs
from jaxstable.programs.interpreter import Arrays, Interpreter


def traced_axes(atom: Atom) -> frozenset:
    """The axes on which an operand varied when it was traced."""
    return varying_axes_of_type(atom.aval)


class Arm(Interpreter):
    """Adapts what the arm could not know when it was traced.

    - `vmap` runs every arm, so loops must also test the conditions that led to them.
    - After a path has raised, loops and side effects must not run.
    - Under a condition that varies across devices, values that were traced as shared now vary, and a permute
      would wait for devices that took another arm.
    """

    def __init__(self, result_axes: frozenset = frozenset()) -> None:
        self.code: jax.Array | None = None  # nonzero once something inside this arm has raised
        self.replaced: dict[int, jax.Array] = {}  # what to use for values from outside, by their id
        self._outer_code: jax.Array | None = None
        self._conditions: tuple[Callable[[], jax.Array], ...] = ()  # computed only if a loop needs them
        self._may_diverge = False
        self._result_axes = result_axes
        self._shared_on: tuple = ()  # axes on which a loop's test must agree, for the collectives inside

    def under(self, condition: Callable[[], jax.Array], varies: bool) -> Self:
        """An interpreter for an arm of this one. It reports only the failures inside it."""
        inner = copy.copy(self)
        inner._conditions = (*self._conditions, condition)
        inner._may_diverge |= varies or bool(devices.untyped_axes())
        inner._outer_code, inner.code = self._any_code(), None
        return inner

    def fail(self, code: jax.Array) -> None:
        self.code = failures.first_code(self.code, code)

    def _any_code(self) -> jax.Array | None:
        return failures.first_code(self._outer_code, self.code)

    def constant(self, holder: object, value: jax.Array, aval: Aval) -> jax.Array:
        return self.replaced.get(id(holder), value)

    def run(self, closed: AnyJaxpr, *args: jax.Array) -> Arrays:
        return [jaxprs.vary(value, self._result_axes) for value in super().run(closed, *args)]

    def loop_test(self, test: jax.Array) -> jax.Array:
        code = self._any_code()
        conditions = [compute() for compute in self._conditions]
        if code is not None:
            conditions.append(code == 0)
        for condition in conditions:
            # A loop whose test is the same on all devices cannot take one that is not.
            if jaxprs.varying_axes(condition) <= jaxprs.varying_axes(test):
                test &= lax.pmin(condition.astype(jnp.int32), self._shared_on) > 0 if self._shared_on else condition
        return test

    def apply(self, eqn: Equation, operands: Arrays) -> Arrays:
        if eqn.primitive is markers.abort_p:
            self.fail(operands[0])
            return []
        code = self._any_code() if equations.has_side_effects(eqn) else None
        if code is None or devices.collectives([eqn], devices.manual_axes()):
            return self._apply(eqn, operands)
        results: Arrays = []

        def run() -> Arrays:
            results[:] = self._apply(eqn, operands)
            return results

        def skip() -> Arrays:  # traced second, so it can copy the types of the first
            return [jaxprs.zeros(jax.typeof(x)) for x in results]

        return originals.switch((code != 0).astype(jnp.int32), [run, skip])

    def _apply(self, eqn: Equation, operands: Arrays) -> Arrays:
        name = equations.name_of(eqn)
        if name == primitives.VARY:
            return [jaxprs.vary(value, frozenset(equations.named_axes(eqn))) for value in operands]
        if markers.is_gate(eqn) and operands and eqn.outvars:  # a library may have pruned it
            return [markers.gate(self.loop_test(operands[0]))]
        added = _added_axes(eqn, operands)
        if added and name == primitives.CUSTOM_JVP:
            return _retyped_custom_jvp(eqn, added)(*(jaxprs.vary(x, added) for x in operands))
        if added and name == primitives.CUSTOM_VJP:
            return _bind_with_traced_types(eqn, operands, added)
        if added:
            operands = [jaxprs.vary(x, added) if isinstance(jax.typeof(x), Aval) else x for x in operands]
        is_conditional = bool(self._conditions) or self.code is not None
        has_permute = self._may_diverge and permutes.needs_avoiding(eqn)
        must_enter = added or has_permute or (is_conditional and _has_loop_or_gate(eqn))
        if must_enter and equations.can_enter(eqn) and name != primitives.SHARD_MAP:
            inner = copy.copy(self)
            inner._result_axes = added
            if found := devices.collectives([eqn], devices.untyped_axes()):
                inner._shared_on = jaxprs.ordered(found.axes)
            return inner.enter(eqn, operands)
        return permutes.avoid(eqn, operands) if has_permute else equations.bind(eqn, operands)


def _added_axes(eqn: Equation, operands: Arrays) -> frozenset:
    """The axes on which some operand varies now, and did not when it was traced."""
    if not devices.manual_axes():
        return frozenset()
    return frozenset().union(*(jaxprs.varying_axes(x) - traced_axes(atom) for x, atom in zip(operands, eqn.invars)))


def _has_loop_or_gate(eqn: Equation) -> bool:
    nested = jaxprs.nested_equations([eqn])
    return any(equations.name_of(each) == primitives.WHILE or markers.is_gate(each) for each in nested)


def _bind_with_traced_types(eqn: Equation, operands: Arrays, added: frozenset) -> Arrays:
    """A `custom_vjp` rule cannot be given new types, so it is shown the old ones."""
    if any(added & traced_axes(atom) for atom in eqn.invars):
        raise DevicesDisagree(
            f"{equations.users_line(eqn)}: under a condition that varies across devices, a function with a "
            "custom_vjp gets both shared and per-device values, so its gradient would need a "
            f"collective. Pass the shared ones through lax.pcast(x, {jaxprs.ordered(added)}, to='varying')."
        )
    results = equations.bind(eqn, [devices.retype(x, traced_axes(atom)) for x, atom in zip(operands, eqn.invars)])
    return [devices.retype(x, jaxprs.varying_axes(x) | added) for x in results]


def _retyped_custom_jvp(eqn: Equation, added: frozenset) -> Callable:
    """The same function and rule for operands that all vary. The casts inside them, whose gradient is a psum, go."""
    arm = Arm(result_axes=added)
    avals = [equations.aval_of(atom) for atom in eqn.invars]
    has_tangent = [jnp.issubdtype(aval.dtype, jnp.inexact) for aval in avals]
    call = jax.custom_jvp(lambda *operands: arm.run(equations.body_of(eqn), *operands))

    def original_jvp(primals: Arrays, tangents: Arrays) -> Arrays:
        given = iter(tangents)
        padded = [next(given) if has_one else zero_from_primal(x) for x, has_one in zip(primals, has_tangent)]
        results, derivatives = jax.jvp(lambda *operands: equations.bind(eqn, operands), primals, padded)
        return [*results, *(each for each in derivatives if each.dtype != jax.dtypes.float0)]

    @call.defjvp
    def rule(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[Arrays, Arrays]:
        closed = jaxprs.trace(original_jvp, avals, list(itertools.compress(avals, has_tangent)))
        outputs = arm.run(closed, *primals, *itertools.compress(tangents, has_tangent))
        results, derivatives = outputs[: len(eqn.outvars)], iter(outputs[len(eqn.outvars) :])
        return results, [
            next(derivatives) if jnp.issubdtype(x.dtype, jnp.inexact) else zero_from_primal(x) for x in results
        ]

    return call
