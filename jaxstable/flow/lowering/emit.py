"""Joins the traced paths of a region into one piece of program, in which shared work runs once."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxstable.compat import equations, originals, primitives
from jaxstable.compat.classes import Equation
from jaxstable.flow import failures, markers, rows
from jaxstable.flow.lowering import devices
from jaxstable.flow.lowering.arms import Arm, traced_axes
from jaxstable.flow.lowering.columns import INT32, Column
from jaxstable.flow.paths import Path
from jaxstable.flow.session import Refusal
from jaxstable.programs import jaxprs
from jaxstable.programs.interpreter import Arrays, Environment

_FAILURE_CODE = Column(INT32, {})


class Joined(NamedTuple):
    """The outputs of a region, in the trace that encloses it."""

    outputs: Arrays  # one for each column
    code: jax.Array | None  # None if nothing can raise


def join(paths: Sequence[Path], columns: Sequence[Column]) -> Joined:
    return _Emitter(paths, columns).emit()


class _Cursor(NamedTuple):
    """How far some paths, alike up to here, have been evaluated."""

    paths: Sequence[Path]
    position: int  # among the equations
    decision_count: int
    env: Environment  # in the variables of the first path


class _Emitter:
    """Walks the tree of decisions. Up to each one it evaluates a single path, and there it branches."""

    def __init__(self, paths: Sequence[Path], columns: Sequence[Column]) -> None:
        self._paths = paths
        self._columns = columns
        eqns = [eqn for path in paths for eqn in path.jaxpr.eqns]
        decisions = [eqn.invars[0] for eqn in eqns if eqn.primitive is markers.decision_p]
        aborts = [eqn.invars[0] for eqn in eqns if eqn.primitive is markers.abort_p]
        may_disagree = bool(decisions) and devices.collectives(eqns, devices.untyped_axes()) is not None
        self._may_fail = bool(aborts) or may_disagree or any(path.failure for path in paths)

        selectors = [path.selector for path in paths if path.selector is not None]
        # Each result varies wherever the choice of it does, and the failure code also wherever a failure does.
        self._axes = frozenset().union(*map(traced_axes, decisions), *map(jaxprs.varying_axes, selectors))
        self._code_axes = self._axes.union(*map(traced_axes, aborts))

        own = {identity for path in paths for identity in path.output_positions}
        used = [*selectors, *(rows.root_of(value) for column in columns for value in column.values.values())]
        used += [const for path in paths for const in path.jaxpr.consts]
        self._from_outside = {id(value): jaxprs.as_operand(value) for value in used if id(value) not in own}

    def emit(self) -> Joined:
        arm = Arm()
        outputs = self._continue(_Cursor(self._paths, 0, 0, arm.consts(self._paths[0].jaxpr)), arm)
        return Joined(outputs[:-1], outputs[-1]) if self._may_fail else Joined(outputs, None)

    def _continue(self, cursor: _Cursor, arm: Arm) -> Arrays:
        """The value of each column, and last the failure code if there can be one."""
        path = cursor.paths[0]
        eqns = path.jaxpr.eqns
        decisions = (n for n in range(cursor.position, len(eqns)) if eqns[n].primitive is markers.decision_p)
        end = next(decisions, len(eqns))
        arm.evaluate(eqns[cursor.position : end], cursor.env)
        if end == len(eqns):
            outputs = self._results(path, cursor.env, arm)
            if path.failure:
                arm.fail(failures.as_array(path.failure))
        else:
            with equations.context_of(eqns[end]):
                outputs = self._branch(cursor._replace(position=end), arm)
            if self._may_fail:
                arm.fail(outputs.pop())
        if self._may_fail:
            outputs.append(_FAILURE_CODE.convert(arm.code, self._code_axes))
        return outputs

    def _results(self, path: Path, env: Environment, arm: Arm) -> Arrays:
        current = functools.partial(_current, path, env, arm)
        results = []
        for column in self._columns:
            cases = [(n, column.values[outcome]) for n, outcome in enumerate(path.outcomes) if outcome in column.values]
            first = cases[0][1] if cases else None
            result = column.convert(current(first), self._axes)
            for number, value in cases[1:]:
                if value is not first:
                    is_chosen = current(path.selector) == number
                    result = lax.select_n(is_chosen, result, column.convert(current(value), self._axes))
            results.append(column.convert(result, self._axes))
        return results

    def _branch(self, cursor: _Cursor, arm: Arm) -> Arrays:
        decision = cursor.paths[0].decisions[cursor.decision_count]
        groups = [
            [path for path in cursor.paths if path.decisions[cursor.decision_count].answer == answer]
            for answer in range(decision.arm_count)
        ]
        if not all(groups):
            raise Refusal(f"{decision.where}: the function took other branches when it was run again.")
        operand = cursor.paths[0].jaxpr.eqns[cursor.position].invars[0]
        index = arm.read(operand, cursor.env)
        later = [eqn for path in cursor.paths for eqn in path.jaxpr.eqns[cursor.position + 1 :]]
        # Judged by the type that it was traced with: inside a varying arm, every value is marked varying.
        devices.refuse_divergent(later, traced_axes(operand), decision.where)
        if found := devices.collectives(later, devices.untyped_axes()):
            index, code = devices.require_agreement(index, found.axes, found.complaint(decision.where))
            arm.fail(code)

        is_trivial, axes = self._is_trivial(later), jaxprs.varying_axes(index)
        replaced = arm.replaced
        if axes and not is_trivial:
            outside = {**self._from_outside, **replaced}
            replaced = {identity: devices.vary_differentiable(value, axes) for identity, value in outside.items()}
            cursor = cursor._replace(env={var: devices.vary_differentiable(x, axes) for var, x in cursor.env.items()})

        def arm_for(answer: int) -> Callable[[], Arrays]:
            def run() -> Arrays:
                inner = arm.under(lambda: index.astype(jnp.int32) == answer, varies=bool(axes))
                inner.replaced = replaced
                return self._continue(_past_decision(cursor, groups[answer], inner), inner)

            return run

        branches = [arm_for(answer) for answer in range(decision.arm_count)]
        if is_trivial:
            by_column = zip([*self._columns, _FAILURE_CODE], zip(*(branch() for branch in branches)))
            return [column.convert(lax.select_n(index, *cases)) for column, cases in by_column]
        if index.dtype == bool:
            return list(originals.cond(index, branches[1], branches[0]))
        return list(originals.switch(index, branches))

    def _is_trivial(self, eqns: Sequence[Equation]) -> bool:
        """Whether it is cheaper to run all arms, and select among their results."""
        is_condition = all(column.type.dtype == bool for column in self._columns)
        return not eqns or (is_condition and all(equations.name_of(eqn) in primitives.CHEAP for eqn in eqns))


def _past_decision(before: _Cursor, paths: Sequence[Path], arm: Arm) -> _Cursor:
    """A cursor for the paths that gave one answer. They take over what has been computed so far."""
    done = before.paths[0].jaxpr.eqns[: before.position + 1]
    repeated = paths[0].jaxpr.eqns[: len(done)]
    if list(map(_outline, done)) != list(map(_outline, repeated)):
        where = before.paths[0].decisions[before.decision_count].where
        raise Refusal(
            f"{where}: the code before this branch did something else when it was run for the other arm. "
            "It depends on state that changes, such as a counter or a cache. Move that out of the function."
        )
    env = arm.consts(paths[0].jaxpr)
    for theirs, ours in zip(done, repeated):
        env.update((our, before.env[their]) for their, our in zip(theirs.outvars, ours.outvars))
    return _Cursor(paths, before.position + 1, before.decision_count + 1, env)


def _outline(eqn: Equation) -> tuple:
    return eqn.primitive, *(var.aval for var in eqn.outvars)


def _current(path: Path, env: Environment, arm: Arm, value: ArrayLike | None) -> ArrayLike | None:
    """What stands in this arm for a value that the path had."""
    if type(value) is rows.RowTracer:
        return rows.take(_current(path, env, arm, value.stack), value.position)  # type: ignore[arg-type]
    position = path.output_positions.get(id(value))
    if position is None:
        return arm.replaced.get(id(value), value)
    return arm.read(equations.open_jaxpr(path.jaxpr).outvars[position], env)
