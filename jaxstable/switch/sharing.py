"""Traces a call just as JAX would, and keeps the program, and if it can the trace, for other functions like it.

Nothing stands in for the user's values. So there is one attempt, with all the effects and errors of JAX's own.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
from jax.tree_util import PyTreeDef

from jaxstable.cache import guarding, operands
from jaxstable.cache.compile import find_or_make_program
from jaxstable.cache.entry import Entry
from jaxstable.cache.operands import Supplier
from jaxstable.cache.runner import Runner
from jaxstable.capture import kinds, values
from jaxstable.capture.calls import Call
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.capture.sources import Source
from jaxstable.compat import config, jits, pytrees, trace_caches, traces
from jaxstable.compat.classes import ClosedJaxpr, JitFunction
from jaxstable.guards import plan
from jaxstable.guards.generate import generate
from jaxstable.programs import callbacks, fingerprint, fresh, jaxprs
from jaxstable.programs.fingerprint import Fingerprint
from jaxstable.programs.program import Draft, Program, Signature
from jaxstable.switch import reading
from jaxstable.switch.prepared import Prepared, Recipe
from jaxstable.switch.reading import Reading, Unreadable
from jaxstable.switch.state import Watch
from jaxstable.tracing import hoisting
from jaxstable.tracing.transform import Transform


class Plain(Transform):
    """One of JAX's own transforms."""

    static_argnums: tuple[int, ...] = ()
    static_argnames: tuple[str, ...] = ()
    program_name: str | None = None  # if it is not the function's
    # Whether JAX runs it as one operation, whose captured arrays and numbers are operands and no constants.
    is_eager = False

    def jitted(self, plain: Callable) -> JitFunction:
        """What traces a call as JAX's own function `plain` would."""
        raise NotImplementedError

    def forwarded(self, closed: ClosedJaxpr, call: Call) -> Collection[int]:
        """The positions at which JAX's result has the very leaf that the arguments have there."""
        return ()

    def stable_runner(self, fun: Any) -> Runner | None:
        """That of the wrapper of ours which takes the same calls, if there is one."""
        return None

    def runner_class(self) -> type:
        return SharingRunner


@dataclasses.dataclass(frozen=True, eq=False)
class SharedEntry(Entry):
    """Its guard hands on the arrays of its watch, and then the operands that follow the arguments."""

    recipe: Recipe


class _Trace(NamedTuple):
    """One of JAX's, with what follows from its jaxpr."""

    found: jits.JaxsTrace
    fingerprint: Fingerprint
    suppliers: Sequence[Supplier]  # of the extra inputs
    untraced: Sequence[Node]  # the arrays that the function can reach, other than its arguments
    must_be_the_same: Sequence[Node] | None  # in any call that reuses it. None if it has come from JAX's cache
    has_drawn: bool  # from a global generator


class SharingRunner(Runner):
    """Keeps the programs and entries of one function's code. `Calls` decides when to ask it, and runs them."""

    transform: Plain
    max_rows = 32  # a closure over new data leaves one that no call will match again
    has_gone_stale = False  # then JAX's cached traces of the function, and of those that it calls, are avoided

    def find(self, call: Call) -> Prepared | None:
        if (invocation := self._look_up(call)) is None:
            return None
        entry, inputs = invocation
        assert isinstance(entry, SharedEntry) and entry.recipe.watch is not None
        count = len(entry.recipe.watch.arrays)
        return Prepared(entry.recipe, inputs[count:], inputs[:count])

    def read(self, call: Call) -> Reading | Unreadable:
        return reading.read(call, self.transform, self.function.name)

    def trace(self, call: Call, plain: Callable, leaves: Sequence[object], read: Reading | None) -> Prepared | None:
        """None if only JAX can run the call. It then has the trace already."""
        if (trace := self._trace(call, plain, len(leaves), read)) is None:
            return None
        prepared = self._with_program(trace, call, leaves, read)
        if read is None or trace.has_drawn or any(map(values.is_tracer, prepared.captured)):
            return prepared
        if (table := operands.large_writable_table(read.snapshot)) is not None:
            self.function.note_compared_table(table.label)
        return self._with_watch(prepared, trace, call, read)

    def _trace(self, call: Call, plain: Callable, argument_count: int, read: Reading | None) -> _Trace | None:
        perhaps_stale = reading.perhaps_traced_before(read.snapshot) if read and not self.has_gone_stale else []
        traces_before, generators_before = trace_caches.listed_traces(), reading.global_generators()
        with fresh.traces() if self.has_gone_stale else contextlib.nullcontext():
            found = jits.trace_as_jax(self.transform.jitted(plain), call.args, call.kwargs)
        has_run = trace_caches.listed_traces() != traces_before
        if found is None:
            return None
        prints = fingerprint.of(found.closed, argument_count, ignore_rules=traces.is_top_level())
        arrays = read.snapshot.of_kind(Kind.ARRAY, Kind.INPUT) if read else []
        untraced = [node for node in arrays if read and node.source not in read.state.keyed]
        suppliers = operands.suppliers_of_extras(prints, (), untraced)
        has_drawn = reading.global_generators() != generators_before
        return _Trace(found, prints, suppliers, untraced, perhaps_stale if has_run else None, has_drawn)

    def _with_program(self, trace: _Trace, call: Call, leaves: Sequence[object], read: Reading | None) -> Prepared:
        found, count, transform = trace.found, len(leaves), self.transform
        captured = [each.value if isinstance(each, Node) else operands.on_device(each) for each in trace.suppliers]
        forwarded = transform.forwarded(found.closed, call)
        is_built_by_jax = _has_fixed_metadata(found.out_tree) and not forwarded
        signature = Signature(
            argument_count=count,
            in_shardings=found.in_shardings,
            out_shardings=found.out_shardings,
            donated=found.donated,
            out_tree=found.out_tree if is_built_by_jax else jax.tree.structure([0] * found.out_tree.num_leaves),
            options=tuple(transform.jit_options.items()),
            context=config.trace_context(),
            embedded=frozenset(() if transform.is_eager else range(count, count + len(captured))),
        )
        draft = Draft(
            found.closed,
            trace.fingerprint,
            signature,
            [*leaves, *captured],
            ignore_rules=traces.is_top_level(),
            aliases_scalars=True,
            labels=[*found.argument_names, *map(operands.label_of, trace.suppliers)],
            varying=jaxprs.outermost_literals(found.closed) if transform.is_eager else (),
        )
        program, is_new = find_or_make_program(self.function, transform.program_name or found.name, draft)
        self.function.note_trace(is_new, read.state.facts if read else {}, obstacle=None, may_warn=False)
        borrowed = {n for n, each in enumerate(trace.suppliers) if isinstance(each, Node) or values.is_array(each)}
        recipe = Recipe(
            program, None if is_built_by_jax else found.out_tree, forwarded, () if transform.is_eager else borrowed
        )
        return Prepared(recipe, [*captured, *map(operands.on_device, program.scalar_inputs(trace.fingerprint))])

    def _with_watch(self, prepared: Prepared, trace: _Trace, call: Call, read: Reading) -> Prepared:
        program, snapshot = prepared.recipe.program, read.snapshot
        is_pure = read.is_pure and not program.callbacks
        is_reusable = trace.must_be_the_same is not None and _has_fixed_metadata(trace.found.out_tree)
        may_share = is_pure and is_reusable and not program.rules
        swappable, unused = [], []
        if may_share:
            swappable = operands.swappable_among(trace.untraced, snapshot, trace.fingerprint, trace.suppliers)
        if may_share and not trace.must_be_the_same and not trace.fingerprint.has_sealed_arrays:
            unused = _only_of_some_type(trace, snapshot, prepared.captured)
        state = read.state.with_inputs({node.source for node in (*swappable, *unused)})
        held = [*_held_by_callbacks(program, snapshot), *_assigned(snapshot)]
        watch = Watch.of(state, held, arrays=[node.source for node in swappable])
        if watch.passes(call):
            recipe = prepared.recipe._replace(watch=watch, is_pure=is_pure)
            prepared = Prepared(recipe, prepared.captured, [node.value for node in swappable])
            if may_share:
                self._share(prepared, trace, watch)
            return prepared
        # The trace has changed something that it reads, such as a table that it fills once. That stays frozen.
        after = self.read(call)
        if isinstance(after, Unreadable):
            return prepared
        watch = Watch.of(read.state, ignored=[*held, *after.state.changes_since(read.state)])
        return prepared._replace(recipe=prepared.recipe._replace(watch=watch)) if watch.passes(call) else prepared

    def _share(self, prepared: Prepared, trace: _Trace, watch: Watch) -> None:
        """Let any call with the same state do without a trace."""
        checks = list(watch.state.plan.checks)
        checks += [
            plan.SameObject(node.source, plan.Identity.weak(node.value)) for node in trace.must_be_the_same or ()
        ]
        if prepared.recipe.program.has_dropped_rules:
            checks.append(plan.AtTopLevel())
        passed: list[plan.Operand] = [*watch.arrays, *map(plan.Stored, prepared.captured)]
        for position, supplier in enumerate(trace.suppliers, len(watch.arrays)):
            if isinstance(supplier, Node):
                passed[position] = supplier.source
        shared, program = watch.state.plan._replace(checks=checks), prepared.recipe.program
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
                stored_bytes=guarding.stored_bytes(shared, trace.suppliers),
                expected=None,
                recipe=prepared.recipe,
            )
        )


def _only_of_some_type(trace: _Trace, snapshot: Snapshot, captured: Sequence[object]) -> list[Node]:
    """The arrays whose values could have reached only the program, and have not, as where it reads their shape."""
    used = set(map(id, captured))
    arrays = (node for node in trace.untraced if node.kind is Kind.ARRAY and id(node.value) not in used)
    return [node for node in arrays if hoisting.may_swap_const(snapshot, node)]


def _assigned(snapshot: Snapshot) -> list[Source]:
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


def _has_fixed_metadata(tree: PyTreeDef) -> bool:
    """Any other belongs to one call, like the optimiser in a training state that it returns."""
    return all(_is_fixed(metadata) for _, _, metadata, _ in pytrees.nodes_of(tree))


def _is_fixed(metadata: object) -> bool:
    if type(metadata) is tuple or type(metadata) is list:
        return all(map(_is_fixed, metadata))
    return kinds.kind_of(metadata) in (Kind.CONSTANT, Kind.IDENTITY)
