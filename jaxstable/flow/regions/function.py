"""The outermost region: a whole function, whose paths may return results that cannot be merged."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax

from jaxstable import origins
from jaxstable.capture import kinds, rules, values
from jaxstable.capture.calls import Call
from jaxstable.capture.templates import Const
from jaxstable.compat import traces
from jaxstable.flow import failures, session
from jaxstable.flow.failures import Failure
from jaxstable.flow.lowering import devices, emit
from jaxstable.flow.paths import Exit, Outcome
from jaxstable.flow.regions import grouping
from jaxstable.flow.regions.grouping import Groups, Option
from jaxstable.flow.regions.merge import Merge
from jaxstable.flow.regions.merged_values import Audience
from jaxstable.flow.regions.mismatches import Mismatch
from jaxstable.flow.regions.region import Region
from jaxstable.flow.regions.scope import Scope
from jaxstable.flow.session import Construct, DevicesDisagree, Refusal
from jaxstable.programs import jaxprs


class TracedFunction(NamedTuple):
    """What a function with control flow has left in the current trace."""

    # Each makes its writes and gives its result. Several if the paths cannot be merged, and none if all raise.
    endings: list[Callable[[], object]]
    which: jax.Array | None  # chooses among several endings
    code: jax.Array | None  # nonzero if a path raised
    failures: list[Failure]
    difference: str  # between the endings
    has_branched: bool
    devices_may_differ: bool
    has_unbounded_loop: bool
    raises_after_writes: bool  # a path that raises makes a write that no returning path makes
    has_narrowed: bool  # see `Session`, which does not see the last merge
    has_kept_identity: bool
    reads_floats: bool


def trace(call: Call, rewritten: Callable, copied_arguments: Collection[int | str] | None) -> TracedFunction:
    """Stage a call into the current trace, with `rewritten` in place of its function.

    `copied_arguments` are the call's own copies, as under `jax.jit`. Without them, the call is part of the
    caller's Python.
    """
    current = session.current()
    region = _region_of(call, rewritten, copied_arguments or ())
    current.journal = region.scope.journal
    audience = Audience.OUTER_TRACE if copied_arguments is None else Audience.CALLER
    outcomes, merge = region.explore(), functools.partial(region.merger(), audience=audience)
    if current.monitor.has_host and (changed := _changed_pytree(call, outcomes)) is not None:
        current.monitor.note_host_step(
            f"the function changes a {type(changed).__name__}, which is traced as a pytree. Return the new one."
        )
    groups = grouping.group(outcomes, merge)
    where = _where_paths_part(region, groups)
    # With several endings, the writes are merged apart if they can be, so that the program has each only once.
    writes = _merge_only_writes(outcomes, merge) if groups.has_index else None
    write_columns = [] if writes is None else writes.columns(outcomes)
    if writes is not None:
        for outcome in outcomes:
            outcome.writes.clear()
        groups = grouping.group(outcomes, merge)

    outputs, code = emit.join(region.paths, write_columns + groups.columns())
    outputs = [each if values.is_array(each) else _as_array(each) for each in outputs]
    index, options = groups.split(outputs[len(write_columns) :])

    def finish(option: Option) -> object:
        if writes is not None:
            writes.realize_last(outputs[: len(write_columns)])
        return option.merge.realize_last(option.leaves)

    endings: list[Callable[[], object]] = [functools.partial(finish, option) for option in options]
    difference = groups.difference
    if index is not None:
        difference = f"{where}: the arms of this branch cannot be merged: {difference}."
        index, code = _agree_on_result(index, code, difference)
    if code is not None:
        code = devices.earliest_failure(code, devices.untyped_axes() | jaxprs.varying_axes(code))
    return TracedFunction(
        endings,
        index,
        code,
        current.failures,
        difference,
        current.has_branched,
        current.devices_may_differ,
        current.has_unbounded_loop,
        raises_after_writes=not current.written_before_raising <= region.scope.written,
        has_narrowed=current.has_narrowed or any(x.replaces_objects or x.leaves.has_narrowed for x in groups.merges),
        has_kept_identity=current.has_kept_identity,
        reads_floats=current.reads_floats,
    )


def _as_array(literal: jax.Array) -> jax.Array:
    aval = jax.typeof(literal)
    return traces.set_weak_type(literal, aval.dtype, aval.weak_type)


def _region_of(call: Call, rewritten: Callable, copied_arguments: Collection[int | str]) -> Region:
    def argument(key: int | str, value: object) -> object:
        """Each path gets containers of its own, so that what it does to them is no write."""
        return jax.tree.map(lambda leaf: leaf, value, is_leaf=rules.is_stateful) if key in copied_arguments else value

    def run() -> Exit:
        args = [argument(position, value) for position, value in enumerate(call.args)]
        return Exit("return", rewritten(*args, **{name: argument(name, value) for name, value in call.kwargs.items()}))

    scope = Scope([call.fun], (call.args, call.kwargs))
    scope.is_whole_function = True
    session.current().may_trace_again = scope.snapshot.consumable is None
    if scope.snapshot.consumable and not session.current().precautions.is_first_attempt:
        raise Refusal(
            f"{origins.user_site()}: this function must be traced more than once, and that would use up "
            f"`{scope.snapshot.consumable.label}`. Read from it outside the function, and pass the value in."
        )
    return Region(Construct(str(origins.user_site())), scope, run)


def _changed_pytree(call: Call, outcomes: list[Outcome]) -> object:
    """An instance of a registered class among the arguments is a copy, whose changes the caller would not see."""
    written = {position for outcome in outcomes for position in outcome.writes}
    found = []

    def stops_at(value: object) -> bool:
        if id(value) in written and kinds.is_tree_node(value) and not isinstance(value, list | dict):
            found.append(value)
        return rules.is_stateful(value) or not kinds.sorts(value)

    if written:
        jax.tree.leaves((call.args, list(call.kwargs.values())), is_leaf=stops_at)
    return next(iter(found), None)


def _where_paths_part(region: Region, groups: Groups) -> str:
    """The first decision at which two paths with different results go different ways."""
    examples = {merge.outcomes[0] for merge in groups.merges[:2]}
    paths = [path for path in region.paths if not examples.isdisjoint(path.outcomes)]
    if len(paths) < 2:
        paths = region.paths[:2]
    partings = (a.where for a, b in zip(paths[0].decisions, paths[-1].decisions) if a.answer != b.answer)
    return next(partings, region.construct.where)


def _merge_only_writes(outcomes: list[Outcome], merge: Callable[[list[Outcome]], Merge]) -> Merge | None:
    try:
        return merge([dataclasses.replace(outcome, value=Const(None)) for outcome in outcomes])
    except Mismatch:
        return None


def _agree_on_result(index: jax.Array, code: jax.Array | None, difference: str) -> tuple[jax.Array, jax.Array | None]:
    problem = f"{difference} Devices can disagree on it, but their results must have one shape."
    if jaxprs.varying_axes(index):
        raise DevicesDisagree(problem)
    if not devices.untyped_axes():
        return index, code
    shared, disagreement = devices.require_agreement(index, devices.untyped_axes(), problem)
    return shared, failures.first_code(code, disagreement)
