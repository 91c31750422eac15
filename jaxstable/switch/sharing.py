"""Traces a call just as JAX would, and keeps the program, and if it can the trace, for other functions like it.

Nothing stands in for the user's values. So there is one attempt, with all the effects and errors of JAX's own.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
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
from jaxstable.capture.snapshot import Kind, Node
from jaxstable.compat import config, jits, pytrees, trace_caches, traces
from jaxstable.compat.classes import JitFunction
from jaxstable.guards import plan
from jaxstable.guards.generate import generate
from jaxstable.guards.miss import Miss
from jaxstable.programs import fingerprint, fresh
from jaxstable.programs.fingerprint import Fingerprint
from jaxstable.programs.program import Draft, Program, Signature
from jaxstable.switch import reading
from jaxstable.switch.reading import Reading, Unreadable
from jaxstable.switch.state import Watch
from jaxstable.tracing.transform import Transform


class Plain(Transform):
    """One of JAX's own transforms."""

    static_argnums: tuple[int, ...] = ()
    static_argnames: tuple[str, ...] = ()
    program_name: str | None = None  # if it is not the function's

    def jitted(self, plain: Callable) -> JitFunction:
        """What traces a call as JAX's own function `plain` would."""
        raise NotImplementedError

    def stable_runner(self, fun: Any) -> Runner | None:
        """That of the wrapper of ours which takes the same calls, if there is one."""
        return None

    def runner_class(self) -> type:
        return SharingRunner


class Prepared(NamedTuple):
    """How to run one call, and the others that JAX takes for the same."""

    program: Program
    captured: Sequence[Any]  # the operands that follow the arguments
    out_tree: PyTreeDef | None = None  # if the program returns only the leaves
    watch: Watch | None = None
    arrays: Sequence[object] = ()  # those that the watch hands on
    is_pure: bool = False  # see `Reading`


@dataclasses.dataclass(frozen=True, eq=False)
class SharedEntry(Entry):
    """Its guard hands on the arrays of its watch, and then the operands that follow the arguments."""

    watch: Watch


class _Trace(NamedTuple):
    """One of JAX's, with what follows from its jaxpr."""

    found: jits.JaxsTrace
    fingerprint: Fingerprint
    suppliers: Sequence[Supplier]  # of the extra inputs
    untraced: Sequence[Node]  # the arrays that the function can reach, other than its arguments
    must_be_the_same: Sequence[Node] | None  # in any call that reuses it. None if it has come from JAX's cache


class SharingRunner(Runner):
    """Keeps the programs and entries of one function's code. `Calls` decides when to ask it, and runs them."""

    transform: Plain
    has_gone_stale = False  # then JAX's cached traces of the function, and of those that it calls, are avoided

    def find(self, call: Call) -> Prepared | None:
        if (invocation := self._look_up(call)) is None:
            return None
        entry, inputs = invocation
        assert isinstance(entry, SharedEntry)
        count = len(entry.watch.arrays)
        return Prepared(entry.program, inputs[count:], None, entry.watch, inputs[:count], is_pure=True)

    def read(self, call: Call) -> Reading | Unreadable:
        return reading.read(call, self.transform, self.function.name)

    def trace(self, call: Call, plain: Callable, leaves: Sequence[object], read: Reading | None) -> Prepared | None:
        """None if only JAX can run the call. It then has the trace already."""
        if (trace := self._trace(call, plain, len(leaves), read)) is None:
            return None
        prepared = self._with_program(trace, leaves, read)
        if read is None or any(map(values.is_tracer, prepared.captured)):
            return prepared
        if (table := operands.large_writable_table(read.snapshot)) is not None:
            self.function.note_compared_table(table.label)
        return self._with_watch(prepared, trace, call, read)

    def _trace(self, call: Call, plain: Callable, argument_count: int, read: Reading | None) -> _Trace | None:
        perhaps_stale = reading.perhaps_traced_before(read.snapshot) if read and not self.has_gone_stale else []
        traces_before = trace_caches.listed_traces()
        with fresh.traces() if self.has_gone_stale else contextlib.nullcontext():
            found = jits.trace_as_jax(self.transform.jitted(plain), call.args, call.kwargs)
        has_run = trace_caches.listed_traces() != traces_before
        if found is None:
            return None
        prints = fingerprint.of(found.closed, argument_count, ignore_rules=traces.is_top_level())
        arrays = read.snapshot.of_kind(Kind.ARRAY, Kind.INPUT) if read else []
        untraced = [node for node in arrays if read and node.source not in read.state.keyed]
        suppliers = operands.suppliers_of_extras(prints, (), untraced)
        return _Trace(found, prints, suppliers, untraced, perhaps_stale if has_run else None)

    def _with_program(self, trace: _Trace, leaves: Sequence[object], read: Reading | None) -> Prepared:
        found, count = trace.found, len(leaves)
        captured = [each.value if isinstance(each, Node) else operands.on_device(each) for each in trace.suppliers]
        # Other metadata belongs to the call, like the optimiser in a training state that it returns.
        is_fixed = all(_is_fixed(metadata) for _, _, metadata, _ in pytrees.nodes_of(found.out_tree))
        signature = Signature(
            argument_count=count,
            in_shardings=found.in_shardings,
            out_shardings=found.out_shardings,
            donated=found.donated,
            out_tree=found.out_tree if is_fixed else jax.tree.structure([0] * found.out_tree.num_leaves),
            options=tuple(self.transform.jit_options.items()),
            context=config.trace_context(),
            embedded=frozenset(range(count, count + len(captured)) if self.transform.embeds_constants else ()),
        )
        labels = [*found.argument_names, *map(operands.label_of, trace.suppliers)]
        draft = Draft(found.closed, trace.fingerprint, signature, [*leaves, *captured], traces.is_top_level(), True)
        name = self.transform.program_name or found.name
        program, is_new = find_or_make_program(self.function, name, draft._replace(labels=labels))
        self.function.note_trace(is_new, read.state.facts if read else {}, obstacle=None, may_warn=False)
        scalars = map(operands.on_device, program.scalar_inputs(trace.fingerprint))
        return Prepared(program, [*captured, *scalars], None if is_fixed else found.out_tree)

    def _with_watch(self, prepared: Prepared, trace: _Trace, call: Call, read: Reading) -> Prepared:
        program = prepared.program
        is_pure = read.is_pure and not program.callbacks
        may_share = is_pure and not program.rules and prepared.out_tree is None and trace.must_be_the_same is not None
        swappable = []
        if may_share:
            swappable = operands.swappable_among(trace.untraced, read.snapshot, trace.fingerprint, trace.suppliers)
        sources = [node.source for node in swappable]
        watch = Watch.of(read.state.with_inputs(sources), arrays=sources)
        if _passes(watch, call):
            if may_share:
                self._share(prepared, trace, watch)
            return prepared._replace(watch=watch, arrays=[node.value for node in swappable], is_pure=is_pure)
        # The trace has changed something that it reads, such as a table that it fills once. That stays frozen.
        after = self.read(call)
        if isinstance(after, Unreadable):
            return prepared
        watch = Watch.of(read.state, ignored=after.state.changes_since(read.state))
        return prepared._replace(watch=watch) if _passes(watch, call) else prepared

    def _share(self, prepared: Prepared, trace: _Trace, watch: Watch) -> None:
        """Let any call with the same state do without a trace."""
        checks = list(watch.state.plan.checks)
        checks += [
            plan.SameObject(node.source, plan.Identity.weak(node.value)) for node in trace.must_be_the_same or ()
        ]
        if prepared.program.has_dropped_rules:
            checks.append(plan.AtTopLevel())
        passed: list[plan.Operand] = [*watch.arrays, *map(plan.Stored, prepared.captured)]
        for position, supplier in enumerate(trace.suppliers, len(watch.arrays)):
            if isinstance(supplier, Node):
                passed[position] = supplier.source
        shared, program = watch.state.plan._replace(checks=checks), prepared.program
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
                watch=watch,
            )
        )


def _passes(watch: Watch, call: Call) -> bool:
    return type(watch.guard(*call, lambda *_: None)) is not Miss


def _is_fixed(metadata: object) -> bool:
    if type(metadata) is tuple or type(metadata) is list:
        return all(map(_is_fixed, metadata))
    return kinds.kind_of(metadata) in (Kind.CONSTANT, Kind.IDENTITY)
