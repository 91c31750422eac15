"""Evaluates the jaxpr of an arm or a loop body where it has been placed."""

import copy
import itertools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import zero_from_primal

from jaxstable import compat, jaxprs
from jaxstable.flow import devices, failures, permutes
from jaxstable.flow.session import Refusal


def _is_gate(eqn: Any) -> bool:
    return eqn.primitive.name == "jit" and eqn.params["name"] == failures.jaxstable_gate.__name__


def _varying(aval: Any) -> frozenset:
    return aval.mat.varying if isinstance(aval, jax.core.ShapedArray) else frozenset()


def zeros(shape: tuple[int, ...], dtype: Any, sharding: Any = None) -> Any:
    is_placed = sharding is not None and any(axis is not None for axis in sharding.spec)
    return lax.full(shape, 0, dtype, sharding=sharding if is_placed else None)


class Arm(jaxprs.Interpreter):
    """Adapts what the arm could not know when it was traced.

    - `vmap` runs every arm, so loops must also test the conditions that led to them.
    - After a path has raised, loops and side effects must not run.
    - Under a condition that varies across devices, values that were traced as shared now vary, and a permute
      would wait for devices that took another arm.
    """

    def __init__(self) -> None:
        self.conditions: tuple[Callable[[], Any], ...] = ()  # computed only if a loop needs them
        self.code: Any = None  # nonzero once something has raised
        self.outer_code: Any = None
        self.replaced: dict[int, Any] = {}  # consts, by id
        self._may_diverge = False
        self._result_axes: frozenset = frozenset()
        self._shared_on: tuple = ()  # axes on which a loop's test must agree, for the collectives inside

    def under(self, condition: Callable[[], Any], varies: bool) -> Self:
        """An interpreter for an arm of this one. It reports only the failures inside it."""
        inner = copy.copy(self)
        inner.conditions, inner.code = (*self.conditions, condition), None
        inner._may_diverge |= varies or bool(devices.untyped_axes())
        inner.outer_code = first_failure(self.outer_code, self.code)
        return inner

    def fail(self, code: Any) -> None:
        self.code = first_failure(self.code, code)

    def constant(self, source: Any, value: Any, aval: Any) -> Any:
        return self.replaced.get(id(source), value)

    def run(self, closed: Any, *args: Any) -> list[Any]:
        return [jaxprs.vary(value, self._result_axes) for value in super().run(closed, *args)]

    def loop_test(self, test: Any) -> Any:
        code = first_failure(self.outer_code, self.code)
        for condition in (*(make() for make in self.conditions), *([] if code is None else [code == 0])):
            # A loop whose test is the same on all devices cannot take one that is not.
            if jaxprs.varying_axes(condition) <= jaxprs.varying_axes(test):
                test &= lax.pmin(condition.astype(jnp.int32), self._shared_on) > 0 if self._shared_on else condition
        return test

    def apply(self, eqn: Any, operands: list[Any]) -> list[Any]:
        if eqn.primitive is failures.abort_p:
            self.fail(operands[0])
            return []
        code = first_failure(self.outer_code, self.code) if _has_side_effects(eqn) else None
        if code is None or devices.collectives([eqn], devices.manual_axes()):
            return self._apply(eqn, operands)
        results: list[Any] = []

        def run() -> list[Any]:
            results[:] = self._apply(eqn, operands)
            return results

        def skip() -> list[Any]:
            return [jaxprs.conform(zeros(x.shape, x.dtype), jax.typeof(x)) for x in results]

        return lax.switch((code != 0).astype(jnp.int32), [run, skip])

    def _apply(self, eqn: Any, operands: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        if name == "pvary":
            return [jaxprs.vary(value, frozenset(eqn.params["axes"])) for value in operands]
        if _is_gate(eqn):
            return [failures.gate(self.loop_test(operands[0]))]
        added: frozenset = frozenset()
        if devices.manual_axes():
            added = added.union(
                *(_varying(jax.typeof(x)) - _varying(atom.aval) for x, atom in zip(operands, eqn.invars))
            )
        if added and name == "custom_jvp_call":
            return _retyped_custom_jvp(eqn, added)(*(jaxprs.vary(x, added) for x in operands))
        if added and name == "custom_vjp_call":
            return self._with_traced_types(eqn, operands, added)
        if added:
            operands = [
                jaxprs.vary(x, added) if isinstance(jax.typeof(x), jax.core.ShapedArray) else x for x in operands
            ]
        is_guarded = bool(self.conditions) or self.code is not None
        has_permute = self._may_diverge and permutes.needs_avoiding(eqn)
        must_enter = added or has_permute or (is_guarded and _has_loop_or_gate(eqn))
        if jaxprs.can_enter(eqn) and name != "shard_map" and must_enter:
            inner = copy.copy(self)
            inner._result_axes = added
            if found := devices.collectives([eqn], devices.untyped_axes()):
                inner._shared_on = devices.ordered(found.axes)
            return inner.enter(eqn, operands)
        return permutes.avoid(eqn, operands) if has_permute else compat.bind(eqn, operands)

    def _with_traced_types(self, eqn: Any, operands: list[Any], added: frozenset) -> list[Any]:
        """A `custom_vjp` rule cannot be given new types, so it is shown the old ones."""
        if any(added & _varying(atom.aval) for atom in eqn.invars):
            raise Refusal(
                f"{compat.equation_site(eqn)}: under a condition that varies across devices, a function with a "
                "custom_vjp gets both shared and per-device values, so its gradient would need a "
                f"collective. Pass the shared ones through lax.pcast(x, {devices.ordered(added)}, to='varying')."
            )
        results = compat.bind(eqn, [devices.retype(x, _varying(atom.aval)) for x, atom in zip(operands, eqn.invars)])
        return [devices.retype(x, jaxprs.varying_axes(x) | added) for x in results]


def _retyped_custom_jvp(eqn: Any, added: frozenset) -> Callable:
    """The same function and rule for operands that all vary. The casts inside them, whose gradient is a psum, go."""
    arm = Arm()
    arm._result_axes = added
    call = jax.custom_jvp(lambda *operands: arm.run(eqn.params["call_jaxpr"], *operands))
    inexact = [jnp.issubdtype(atom.aval.dtype, jnp.inexact) for atom in eqn.invars]

    def original_jvp(primals: list[Any], tangents: list[Any]) -> list[Any]:
        given = iter(tangents)
        padded = [next(given) if has_one else zero_from_primal(x) for x, has_one in zip(primals, inexact)]
        results, derivatives = jax.jvp(lambda *operands: compat.bind(eqn, operands), primals, padded)
        return [*results, *(each for each in derivatives if each.dtype != jax.dtypes.float0)]

    @call.defjvp
    def rule(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        avals = [atom.aval for atom in eqn.invars]
        closed = jaxprs.trace(original_jvp, avals, list(itertools.compress(avals, inexact)))
        outputs = arm.run(closed, *primals, *itertools.compress(tangents, inexact))
        results, derivatives = outputs[: len(eqn.outvars)], iter(outputs[len(eqn.outvars) :])
        return results, [
            next(derivatives) if jnp.issubdtype(x.dtype, jnp.inexact) else zero_from_primal(x) for x in results
        ]

    return call


def first_failure(earlier: Any, later: Any) -> Any:
    if earlier is None or later is None:
        return later if earlier is None else earlier
    return jnp.where(earlier != 0, earlier, later)


def _has_loop_or_gate(eqn: Any) -> bool:
    return any(each.primitive.name == "while" or _is_gate(each) for each in jaxprs.nested_equations([eqn]))


def _has_side_effects(eqn: Any) -> bool:
    if eqn.primitive.name == "pure_callback":
        return True
    return not eqn.primitive.name.endswith("_ref") and any("NamedAxis" not in type(e).__name__ for e in eqn.effects)
