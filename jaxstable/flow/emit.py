"""Joins the traced paths of a region into one piece of program, in which shared work runs once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstable import compat, jaxprs
from jaxstable.capture import values
from jaxstable.flow import arms, devices, failures
from jaxstable.flow.arms import Arm
from jaxstable.flow.merge import Merge, Outcome, Slot
from jaxstable.flow.paths import Decision, Path, decision_p
from jaxstable.flow.session import Refusal

# Too cheap to branch around, when they only compute a condition.
_CHEAP = frozenset(
    "lt le gt ge eq ne and or not xor add sub mul neg abs max min select_n convert_element_type is_finite reshape "  # noqa: SIM905
    "squeeze slice broadcast_in_dim pvary reduce_sum reduce_max reduce_min reduce_or reduce_and stage".split()
)


class Column(NamedTuple):
    """One output of the joined program."""

    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool
    axes: frozenset
    sharding: Any
    sources: dict[int, Any]  # by id of outcome; where there is none, the value is never used


def column_of(slot: Slot, outcomes: Sequence[Outcome]) -> Column:
    avals = [jax.typeof(source) for source in slot.sources if values.is_array(source)]
    axes = frozenset().union(*(aval.mat.varying for aval in avals))
    placed = [aval.sharding for aval in avals if any(axis is not None for axis in aval.sharding.spec)]
    sources = dict(zip(map(id, outcomes), slot.sources))
    return Column(slot.shape, slot.dtype, slot.weak_type, axes, placed[0] if placed else None, sources)


def columns_of(merges: Sequence[Merge]) -> list[Column]:
    """Which merge applies, if there are several, and then the slots of each."""
    columns = [column_of(slot, merge.outcomes) for merge in merges for slot in merge.slots]
    numbers = {id(outcome): np.int32(n) for n, merge in enumerate(merges) for outcome in merge.outcomes}
    return [Column((), np.dtype("int32"), False, frozenset(), None, numbers)] * (len(merges) > 1) + columns


def split_outputs(merges: Sequence[Merge], outputs: Sequence[Any]) -> tuple[Any, list[list[Any]]]:
    rest = iter(outputs)
    return next(rest) if len(merges) > 1 else None, [[next(rest) for _ in merge.slots] for merge in merges]


def as_column(value: Any, column: Column, axes: frozenset = frozenset()) -> Any:
    if value is None:
        value = arms.zeros(column.shape, column.dtype, column.sharding)
    elif not values.is_array(value):
        value = np.asarray(value).astype(column.dtype)
    aval = jax.typeof(value)
    if (aval.dtype, aval.weak_type) != (column.dtype, column.weak_type):
        value = compat.set_weak_type(value, column.dtype, column.weak_type)
    if column.sharding is not None and aval.sharding.spec != column.sharding.spec:
        value = jax.reshard(value, column.sharding)
    return jaxprs.vary(value, column.axes | axes)


_CODE = Column((), np.dtype("int32"), False, frozenset(), None, {})


class _Cursor(NamedTuple):
    """How far some paths, alike up to here, have been evaluated."""

    paths: Sequence[Path]
    position: int
    decisions: int
    env: dict[Any, Any]  # in the variables of the first path


def _equations(path: Path) -> Sequence[Any]:
    return path.jaxpr.eqns


class Emitter:
    def __init__(self, paths: Sequence[Path], columns: Sequence[Column]) -> None:
        self._paths, self._columns = paths, columns
        eqns = [eqn for path in paths for eqn in _equations(path)]
        has_decisions = any(path.decisions for path in paths)
        self._may_fail = (
            any(path.failure for path in paths)
            or any(eqn.primitive is failures.abort_p for eqn in eqns)
            or (has_decisions and devices.collectives(eqns, devices.untyped_axes()) is not None)
        )
        self._outer = {id(const): const for path in paths for const in path.jaxpr.consts}
        local = {key for path in paths for key in path.outputs}
        self._outer.update((id(s), s) for column in columns for s in column.sources.values() if id(s) not in local)
        self._outer.update((id(p.selector), p.selector) for p in paths if id(p.selector) not in local)
        self._axes: frozenset = frozenset()
        if devices.manual_axes():
            markers = [eqn.invars[0].aval for eqn in eqns if eqn.primitive in (decision_p, failures.abort_p)]
            self._code_axes = frozenset().union(*(aval.mat.varying for aval in markers))
            deciding = [eqn.invars[0].aval for eqn in eqns if eqn.primitive is decision_p]
            deciding += [jax.typeof(path.selector) for path in paths if path.selector is not None]
            self._axes = frozenset().union(*(aval.mat.varying for aval in deciding))
        else:
            self._code_axes = frozenset()

    def emit(self) -> tuple[list[Any], Any]:
        """The value of each column, and the failure code if anything can raise."""
        outputs = self._continue(self._cursor(self._paths, None, Arm()), Arm())
        return (outputs[:-1], outputs[-1]) if self._may_fail else (outputs, None)

    def _cursor(self, paths: Sequence[Path], before: _Cursor | None, arm: Arm) -> _Cursor:
        jaxpr, consts = compat.open_jaxpr(paths[0].jaxpr)
        env = {var: arm.constant(const, const, var.aval) for var, const in zip(jaxpr.constvars, consts)}
        if before is None:
            return _Cursor(paths, 0, 0, env)
        done, where = (
            _equations(before.paths[0])[: before.position + 1],
            before.paths[0].decisions[before.decisions].where,
        )
        if [_shape_of(eqn) for eqn in done] != [_shape_of(eqn) for eqn in jaxpr.eqns[: len(done)]]:
            raise Refusal(
                f"{where}: the code before this branch did something else when it was run for the other arm. "
                "It depends on state that changes, such as a counter or a cache. Move that out of the function."
            )
        for theirs, ours in zip(done, jaxpr.eqns):
            env.update((our, before.env[their]) for their, our in zip(theirs.outvars, ours.outvars))
        return _Cursor(paths, before.position + 1, before.decisions + 1, env)

    def _continue(self, cursor: _Cursor, arm: Arm) -> list[Any]:
        path = cursor.paths[0]
        eqns = _equations(path)
        end = next((n for n in range(cursor.position, len(eqns)) if eqns[n].primitive is decision_p), len(eqns))
        arm.evaluate(eqns[cursor.position : end], cursor.env)
        if end == len(eqns):
            outputs = self._results(path, cursor.env, arm)
            arm.fail(np.int32(path.failure) if path.failure else None)
        else:
            with compat.equation_context(eqns[end]):
                outputs = self._branch(cursor._replace(position=end), arm.read(eqns[end].invars[0], cursor.env), arm)
            arm.fail(outputs.pop() if self._may_fail else None)
        return outputs + [as_column(arm.code, _CODE, self._axes | self._code_axes) for _ in range(self._may_fail)]

    def _results(self, path: Path, env: dict[Any, Any], arm: Arm) -> list[Any]:
        outvars = compat.open_jaxpr(path.jaxpr)[0].outvars

        def value_of(source: Any) -> Any:
            position = path.outputs.get(id(source))
            return arm.replaced.get(id(source), source) if position is None else arm.read(outvars[position], env)

        results = []
        for column in self._columns:
            sources = [(n, column.sources[id(o)]) for n, o in enumerate(path.outcomes) if id(o) in column.sources]
            result = as_column(value_of(sources[0][1]) if sources else None, column, self._axes)
            for n, source in sources[1:]:
                if source is not sources[0][1]:
                    result = lax.select_n(
                        value_of(path.selector) == n, result, as_column(value_of(source), column, self._axes)
                    )
            results.append(as_column(result, column, self._axes))
        return results

    def _branch(self, cursor: _Cursor, index: Any, arm: Arm) -> list[Any]:
        decision: Decision = cursor.paths[0].decisions[cursor.decisions]
        groups = [[p for p in cursor.paths if p.decisions[cursor.decisions].answer == n] for n in range(decision.arms)]
        if not all(groups):
            raise Refusal(f"{decision.where}: the function took other branches when it was run again.")
        later = [eqn for path in cursor.paths for eqn in _equations(path)[cursor.position + 1 :]]
        # Judged by the type that it was traced with: inside a varying arm, every value is marked varying.
        devices.refuse_divergent(
            later, _equations(cursor.paths[0])[cursor.position].invars[0].aval.mat.varying, decision.where
        )
        if found := devices.collectives(later, devices.untyped_axes()):
            index, disagree, error = devices.agree(index, found, decision.where)
            arm.fail(jnp.where(disagree, np.int32(failures.code_of(error)), np.int32(0)))
        is_condition = all(column.dtype == bool for column in self._columns)
        is_trivial = not later or (is_condition and all(eqn.primitive.name in _CHEAP for eqn in later))
        replaced, env = arm.replaced, cursor.env
        if (axes := jaxprs.varying_axes(index)) and not is_trivial:
            cast = functools.partial(devices.vary_differentiable, axes=axes)
            replaced = {key: cast(replaced.get(key, value)) for key, value in self._outer.items()}
            env = {var: cast(value) for var, value in env.items()}

        def arm_for(n: int) -> Callable[[], list[Any]]:
            def run() -> list[Any]:
                inner = arm.under(lambda: index.astype(jnp.int32) == n, varies=bool(axes))
                inner.replaced = replaced
                return self._continue(self._cursor(groups[n], cursor._replace(env=env), inner), inner)

            return run

        branches = [arm_for(n) for n in range(decision.arms)]
        if is_trivial:
            cases = zip(*(branch() for branch in branches))
            return [
                as_column(lax.select_n(index, *case), column) for case, column in zip(cases, [*self._columns, _CODE])
            ]
        if index.dtype == bool:
            return list(lax.cond(index, branches[1], branches[0]))
        return list(lax.switch(index, branches))


def _shape_of(eqn: Any) -> tuple:
    return eqn.primitive, *(var.aval for var in eqn.outvars)
