"""The switch's use of the disk cache. A stored trace stands for one that JAX would make afresh."""

import itertools
import sys
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from jax.tree_util import PyTreeDef

from jaxstable import origins, settings
from jaxstable.cache import operands
from jaxstable.cache.disk.visit import Basis, Found, Visit
from jaxstable.cache.operands import Supplier
from jaxstable.capture.calls import Call
from jaxstable.capture.journal import Journal
from jaxstable.capture.snapshot import Kind, Node
from jaxstable.capture.walk import Hints
from jaxstable.switch import as_jax, reading
from jaxstable.switch.as_jax import Trace
from jaxstable.switch.prepared import Prepared, Shareable
from jaxstable.switch.reading import Reading, Unreadable
from jaxstable.switch.sharing import SharingRunner, arrays_of_any_value, assigned_by
from jaxstable.switch.state import Watch
from jaxstable.tracing import effects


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
    keyed = read if read.has_all_arguments else reading.read_flattened(call, runner.transform, runner.function.name)

    def trace_only(problem: str | None) -> Prepared | None:
        prepared = runner.trace(call, plain, leaves, read)
        runner.function.note_not_stored(problem)
        return prepared

    if isinstance(keyed, Unreadable):
        return trace_only(keyed.reason)
    visit = Visit.start(runner.function, runner.transform, lambda _: keyed.snapshot, keyed.snapshot, Hints())
    if visit is None or visit.problem is not None:
        return trace_only(visit.problem if visit else None)
    if (found := visit.find(runner.refused)) is None:
        prepared = _trace(visit, runner, call, plain, leaves, read, keyed)
        runner.function.note_not_stored(visit.problem)
        return prepared
    loaded = _loaded(runner, found, read)
    if settings.verify() and not _agrees_with_fresh_trace(loaded, runner, call, plain, leaves):
        raise AssertionError(
            f"JAXSTABLE_VERIFY: at {origins.user_site()}, a fresh trace of {runner.function.title} differs from "
            "the program in the disk cache. Delete that folder. If the manual lists no such cause, report a bug."
        )
    return loaded


def _trace(
    visit: Visit, runner: SharingRunner, call: Call, plain: Callable, leaves: Sequence, read: Reading, keyed: Reading
) -> Prepared | None:
    """`keyed` is what the disk cache knows of the call, which has the stateful arguments too."""
    snapshot = keyed.snapshot
    journal, perhaps_stale = Journal(snapshot), reading.perhaps_traced_before(snapshot)
    with visit.witness.watching(snapshot):
        trace = as_jax.trace_call(runner.transform, call, plain, len(leaves), read, runner.has_gone_stale)
    if trace is None:
        visit.problem = "only JAX can run it"
        return None
    prepared = runner.prepare_trace(trace, call, leaves, read)
    changes = journal.changes()
    written = [
        (each.record.node, step) for each in changes if not effects.is_normalisation(each) for step in each.steps
    ]
    visit.check(prepared.shareable.program)
    if visit.problem is None and (trace.has_drawn or snapshot.unimported & sys.modules.keys()):
        visit.problem = "its trace draws a random number or imports a module"
    # What JAX has taken from its own cache may be of some earlier state, and was not seen by the witness.
    if visit.problem is None and (trace.must_be_the_same is None or perhaps_stale):
        with visit.witness.watching(snapshot):
            may_trace_again = not visit.witness.has_seen_output and not written
            if not (may_trace_again and _agrees_with_fresh_trace(prepared, runner, call, plain, leaves)):
                visit.problem = "JAX may have reused an earlier trace of it, or of a function that it calls"
    visit.shelve(prepared.shareable.program)
    if visit.problem is None:
        stored = _stored(trace, prepared, keyed, is_reusable=read.is_pure)
        arguments = [node for node in snapshot.of_kind(Kind.INPUT, Kind.SCALAR) if node.source in keyed.state.keyed]
        normalised = [each.record.node for each in changes if effects.is_normalisation(each)]
        basis = Basis(snapshot, Hints(), {*arguments, *stored.swappable, *stored.unused}, (), (), written, normalised)
        visit.keep(basis, prepared.shareable.program, lambda: stored)
    return prepared


def _stored(trace: Trace, prepared: Prepared, keyed: Reading, is_reusable: bool) -> _Stored:
    untraced, shareable = keyed.untraced_arrays(), prepared.shareable
    found = operands.suppliers_of_extras(trace.fingerprint, (), untraced)
    trace = trace._replace(untraced=untraced, suppliers=found, must_be_the_same=[])
    swappable, unused = arrays_of_any_value(trace, keyed.snapshot, prepared.captured)
    suppliers = [
        each if isinstance(each, Node) else array for each, array in itertools.zip_longest(found, prepared.captured)
    ]
    is_reusable = is_reusable and as_jax.has_fixed_metadata(trace.found.out_tree)
    return _Stored(
        shareable.out_tree, shareable.forwarded, shareable.borrowed, suppliers, swappable, unused, is_reusable
    )


def _loaded(runner: SharingRunner, found: Found, read: Reading) -> Prepared:
    stored: _Stored = found.contents
    swappable, unused = (stored.swappable, stored.unused) if stored.is_reusable else ((), ())
    state = read.state.with_inputs({node.source for node in (*swappable, *unused)})
    watch = Watch.of(state, assigned_by(read.snapshot), arrays=[node.source for node in swappable])
    shareable = Shareable(
        found.program, stored.out_tree, stored.forwarded, stored.borrowed, watch, read.is_pure, found.key
    )
    captured = [each.value if isinstance(each, Node) else each for each in stored.suppliers]
    prepared = Prepared(shareable, captured, [node.value for node in swappable])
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
    return fresh is not None and prepared.computes_as(fresh.shareable.program, fresh.captured)
