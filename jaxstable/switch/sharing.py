"""Gives a trace of the switch its watch, and keeps it for other functions with the same code and state."""

import dataclasses
from collections.abc import Callable, Sequence

from jaxstable.cache import guarding, operands
from jaxstable.cache.entry import Entry
from jaxstable.cache.operands import Supplier
from jaxstable.cache.runner import Runner
from jaxstable.capture import values
from jaxstable.capture.calls import Call
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.capture.sources import Source
from jaxstable.guards import plan
from jaxstable.guards.generate import generate
from jaxstable.programs import callbacks
from jaxstable.programs.program import Program
from jaxstable.switch import as_jax, reading
from jaxstable.switch.as_jax import Plain, Trace, has_fixed_metadata
from jaxstable.switch.prepared import Prepared, Shareable
from jaxstable.switch.reading import Reading, Unreadable
from jaxstable.switch.state import Watch
from jaxstable.tracing import hoisting


@dataclasses.dataclass(frozen=True, eq=False)
class SharedEntry(Entry):
    """A trace that other functions may reuse. Its guard hands on the watch's arrays, then the captured operands."""

    shareable: Shareable


class SharingRunner(Runner):
    """Keeps the programs and entries of one function's code. `Calls` decides when to ask it, and runs them."""

    transform: Plain
    max_rows = 32  # a closure over new data leaves one that no call will match again

    def reset(self) -> None:
        super().reset()
        self.has_gone_stale = False  # then JAX's cached traces of the function, and of its callees, are avoided

    def find(self, call: Call) -> Prepared | None:
        if (invocation := self._look_up(call)) is None:
            return None
        entry, inputs = invocation
        assert isinstance(entry, SharedEntry) and entry.shareable.watch is not None
        count = len(entry.shareable.watch.arrays)
        return Prepared(entry.shareable, inputs[count:], inputs[:count])

    def read(self, call: Call) -> Reading | Unreadable:
        return reading.read(call, self.transform, self.function.name)

    def trace(
        self, call: Call, plain: Callable, leaves: Sequence[object], read: Reading | None, trusts_jax: bool = False
    ) -> Prepared | None:
        """None if only JAX can run the call. It then has the trace already."""
        is_fresh = self.has_gone_stale and not trusts_jax
        if (trace := as_jax.trace_call(self.transform, call, plain, len(leaves), read, is_fresh)) is None:
            return None
        return self.prepare_trace(trace, call, leaves, read)

    def prepare_trace(self, trace: Trace, call: Call, leaves: Sequence[object], read: Reading | None) -> Prepared:
        prepared = as_jax.prepare(self.function, self.transform, trace, call, leaves, read)
        if read is None or trace.has_drawn or any(map(values.is_tracer, prepared.captured)):
            return prepared
        if (table := operands.large_writable_table(read.snapshot)) is not None:
            self.function.note_compared_table(table.label)
        return self._with_watch(prepared, trace, call, read)

    def _with_watch(self, prepared: Prepared, trace: Trace, call: Call, read: Reading) -> Prepared:
        program, snapshot = prepared.shareable.program, read.snapshot
        is_pure = read.is_pure and not program.callbacks
        is_reusable = trace.must_be_the_same is not None and has_fixed_metadata(trace.found.out_tree)
        may_share = is_pure and is_reusable and not program.rules
        swappable, unused = arrays_of_any_value(trace, snapshot, prepared.captured) if may_share else ([], [])
        state = read.state.with_inputs({node.source for node in (*swappable, *unused)})
        held = [*_held_by_callbacks(program, snapshot), *assigned_by(snapshot)]
        watch = Watch.of(state, held, arrays=[node.source for node in swappable])
        if watch.passes(call):
            shareable = prepared.shareable._replace(watch=watch, is_pure=is_pure)
            prepared = Prepared(shareable, prepared.captured, [node.value for node in swappable])
            if may_share:
                self.share(prepared, trace.suppliers, trace.must_be_the_same or (), snapshot)
            return prepared
        # The trace has changed something that it reads, such as a table that it fills once. That stays frozen.
        after = self.read(call)
        if isinstance(after, Unreadable):
            return prepared
        watch = Watch.of(read.state, ignored=[*held, *after.state.changes_since(read.state)])
        return prepared._replace(shareable=prepared.shareable._replace(watch=watch)) if watch.passes(call) else prepared

    def share(
        self, prepared: Prepared, suppliers: Sequence[Supplier], must_be_the_same: Sequence[Node], snapshot: Snapshot
    ) -> None:
        """Let any call with the same state do without a trace."""
        program, watch = prepared.shareable.program, prepared.shareable.watch
        assert watch is not None
        checks = list(watch.state.plan.checks)
        checks += [plan.SameObject(node.source, plan.Identity.weak(node.value)) for node in must_be_the_same]
        # JAX's trace of a new function would see a patch such as `nn.relu = jnp.tanh`.
        checks += [plan.SameObject(source, plan.Identity.of(value)) for source, value in snapshot.trusted_names.items()]
        if program.has_dropped_rules or program.is_loaded:
            checks.append(plan.AtTopLevel())
        passed: list[plan.Operand] = [*watch.arrays, *map(plan.Stored, prepared.captured)]
        for position, supplier in enumerate(suppliers, len(watch.arrays)):
            if isinstance(supplier, Node):
                passed[position] = supplier.source
        shared = watch.state.plan._replace(checks=checks)
        self._admit(
            SharedEntry(
                guard=generate(shared, passed),
                execute=program.jitted,
                program=program,
                executor=program.jitted,
                is_plain=True,
                is_single=True,
                templates=(),
                policy=None,
                concrete_leaves=frozenset(),
                stored_bytes=guarding.stored_bytes(shared, suppliers),
                expected=None,
                loaded_from=prepared.shareable.loaded_from,
                shareable=prepared.shareable,
            )
        )


def arrays_of_any_value(trace: Trace, snapshot: Snapshot, captured: Sequence[object]) -> tuple[list[Node], list[Node]]:
    """The captured arrays that others of their types could replace: those that the program takes, and the rest."""
    swappable = operands.swappable_among(trace.untraced, snapshot, trace.fingerprint, trace.suppliers)
    is_all_seen = not trace.must_be_the_same and not trace.fingerprint.has_sealed_arrays
    return swappable, _only_of_some_type(trace, snapshot, captured) if is_all_seen else []


def _only_of_some_type(trace: Trace, snapshot: Snapshot, captured: Sequence[object]) -> list[Node]:
    """The arrays whose values could have reached only the program, and have not, as where it reads their shape."""
    used = set(map(id, captured))
    arrays = (node for node in trace.untraced if node.kind is Kind.ARRAY and id(node.value) not in used)
    return [node for node in arrays if hoisting.may_swap_const(snapshot, node)]


def assigned_by(snapshot: Snapshot) -> list[Source]:
    """What it finds in a place that it assigns is seldom meant as an input, as when it saves and restores that."""
    return [node.source for holder, step in snapshot.assigned for node in holder.children_at(step)]


def _held_by_callbacks(program: Program, snapshot: Snapshot) -> list[Source]:
    """JAX freezes none of that: a callback reads it when it runs."""
    if not program.callbacks:
        return []
    mutable = callbacks.mutable_nodes(snapshot)
    holdings = callbacks.Holdings(program.callbacks, mutable)
    held = {*holdings.objects, *(id(cell) for cell, _ in holdings.cells)}
    return [node.source for identity, node in mutable.items() if identity in held or not holdings.is_complete]
