"""The switch's use of the disk cache. A stored trace stands for one that JAX would make afresh."""

import sys
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from jax.tree_util import PyTreeDef

from jaxstable import origins, settings
from jaxstable.cache import operands
from jaxstable.cache.disk import writes
from jaxstable.cache.disk.visit import Found, Visit
from jaxstable.cache.operands import Supplier
from jaxstable.capture.calls import Call
from jaxstable.capture.journal import Journal
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.capture.walk import Hints
from jaxstable.switch import as_jax, reading
from jaxstable.switch.as_jax import Trace
from jaxstable.switch.prepared import Prepared, Recipe
from jaxstable.switch.reading import Reading
from jaxstable.switch.sharing import SharingRunner, arrays_of_any_value, assigned_by
from jaxstable.switch.state import Watch


class _Stored(NamedTuple):
    """The contents of an entry on disk."""

    out_tree: PyTreeDef | None
    forwarded: Collection[int]
    borrowed: Collection[int]
    suppliers: Sequence[Supplier]  # of the operands that follow the arguments
    swappable: Sequence[Node]
    unused: Sequence[Node]
    is_reusable: bool  # for other functions of this process


def load_or_trace(
    runner: SharingRunner, call: Call, plain: Callable, leaves: Sequence, read: Reading
) -> Prepared | None:
    """None if only JAX can run the call."""

    def walk(_: Hints) -> Snapshot:
        return reading.walk_call(call, runner.transform, runner.function.name)

    visit = Visit.start(runner.function, runner.transform, walk, read.snapshot, Hints())
    if visit is None:
        return runner.trace(call, plain, leaves, read)
    if not read.has_all_arguments:
        visit.problem = "it takes a stateful module, which only stable_jit can key"
    found = visit.find(runner.refused)
    if found is not None and found.snapshot is read.snapshot:
        loaded = _loaded(runner, found, read)
        if settings.verify() and not _agrees_with_fresh_trace(loaded, runner, call, plain, leaves):
            raise AssertionError(
                f"JAXSTABLE_VERIFY: at {origins.user_site()}, a fresh trace of {runner.function.title} differs from "
                "the program in the disk cache. Delete that folder. If the manual lists no such cause, report a bug."
            )
        return loaded
    prepared = (
        _trace(visit, runner, call, plain, leaves, read)
        if visit.problem is None
        else runner.trace(call, plain, leaves, read)
    )
    runner.function.note_not_stored(visit.problem)
    return prepared


def _trace(
    visit: Visit, runner: SharingRunner, call: Call, plain: Callable, leaves: Sequence, read: Reading
) -> Prepared | None:
    snapshot = read.snapshot
    journal = Journal(snapshot, {})
    with visit.witness.watching(snapshot):
        trace = as_jax.trace_call(runner.transform, call, plain, len(leaves), read, runner.has_gone_stale)
    if trace is None:
        visit.problem = "only JAX can run it"
        return None
    prepared = runner.prepare_trace(trace, call, leaves, read)
    written = [(change.record.node, step) for change in journal.changes() for step in change.steps]
    visit.check(prepared.recipe.program)
    visit.problem = visit.problem or writes.problem_with(snapshot, written)
    if visit.problem is None and (trace.has_drawn or snapshot.unimported & sys.modules.keys()):
        visit.problem = "its trace draws a random number or imports a module"
    # What JAX has taken from its own cache may be of some earlier state, and was not seen by the witness.
    if visit.problem is None and trace.must_be_the_same != []:
        may_trace_again = not visit.witness.has_seen_output and not written
        with visit.witness.watching(snapshot):
            if not (may_trace_again and _agrees_with_fresh_trace(prepared, runner, call, plain, leaves)):
                visit.problem = "JAX has reused an earlier trace of it, or of a function that it calls"
    visit.shelve(prepared.recipe.program)
    if visit.problem is None:
        _keep(visit, trace._replace(must_be_the_same=[]), prepared, read)
    return prepared


def _keep(visit: Visit, trace: Trace, prepared: Prepared, read: Reading) -> None:
    snapshot, recipe = read.snapshot, prepared.recipe
    swappable, unused = arrays_of_any_value(trace, snapshot, prepared.captured)
    nodes = {position: each for position, each in enumerate(trace.suppliers) if isinstance(each, Node)}
    suppliers = [nodes.get(position, array) for position, array in enumerate(prepared.captured)]
    is_reusable = read.is_pure and as_jax.has_fixed_metadata(trace.found.out_tree)
    stored = _Stored(recipe.out_tree, recipe.forwarded, recipe.borrowed, suppliers, swappable, unused, is_reusable)
    arguments = [node for node in snapshot.of_kind(Kind.INPUT, Kind.SCALAR) if node.source in read.state.keyed]
    labels = [*trace.found.argument_names, *map(operands.label_of, suppliers)]
    visit.keep(snapshot, Hints(), {*arguments, *swappable, *unused}, (), recipe.program, labels, stored)


def _loaded(runner: SharingRunner, found: Found, read: Reading) -> Prepared:
    stored: _Stored = found.contents
    state = read.state.with_inputs({node.source for node in (*stored.swappable, *stored.unused)})
    watch = Watch.of(state, assigned_by(read.snapshot), arrays=[node.source for node in stored.swappable])
    recipe = Recipe(found.program, stored.out_tree, stored.forwarded, stored.borrowed, watch, read.is_pure, found.key)
    captured = [each.value if isinstance(each, Node) else each for each in stored.suppliers]
    prepared = Prepared(recipe, captured, [node.value for node in stored.swappable if node.source in watch.arrays])
    if stored.is_reusable:
        runner.share(prepared, stored.suppliers, (), read.snapshot)
    runner.function.note_load(read.state.facts)
    return prepared


def _agrees_with_fresh_trace(
    prepared: Prepared, runner: SharingRunner, call: Call, plain: Callable, leaves: Sequence
) -> bool:
    try:
        trace = as_jax.trace_call(runner.transform, call, plain, len(leaves), None, is_fresh=True)
    except Exception:  # as when a variable has been deleted
        return False
    fresh = trace and as_jax.prepare(runner.function, runner.transform, trace, call, leaves, None)
    return fresh is not None and prepared.computes_as(fresh.recipe.program, fresh.captured)
