"""A traced call, ready to run again: its guard, its program, and the rebuilding of its result."""

import collections
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jaxstable import compat
from jaxstable.cache import fingerprint, hoisting, late, places, results, tracing
from jaxstable.cache.programs import Program, Signature
from jaxstable.cache.tracing import Tracing
from jaxstable.capture import arguments, flax_rules, values
from jaxstable.capture.graph import Kind, Node
from jaxstable.capture.guard_code import Miss
from jaxstable.capture.guards import GuardWriter, Requirements

HEADER = 4  # fun, args, kwargs and the caller's objects precede the operands of an entry that is not plain


def signature_of(traced: Tracing) -> Signature:
    attempt, request = traced.attempt, traced.request
    transform, in_shardings, out_shardings = request.transform, None, None
    if transform.in_places is not None and not transform.is_mapped:
        in_shardings = tuple(request.places.get(node) for node in attempt.arguments)
    if not transform.is_mapped and any(place is not None for place in attempt.out_places):
        out_shardings = tuple(attempt.out_places)
    donated = tuple(n for n, node in enumerate(attempt.arguments) if node in request.donated)
    options = tuple(transform.jit_options.items())
    return Signature(
        len(attempt.arguments), in_shardings, out_shardings, donated, attempt.out_tree, options, compat.trace_context()
    )


def _constant_arrays(traced: Tracing) -> list[Node]:
    inputs = set(traced.attempt.inputs)
    return [node for node in traced.request.snapshot.of_kind(Kind.ARRAY, Kind.INPUT) if node not in inputs]


def sources_of(traced: Tracing) -> list[Any]:
    """For each argument and slot of the program, the node that supplies it, or else its value."""
    arrays = {id(node.value): node for node in _constant_arrays(traced)}
    sources: list[Any] = list(traced.attempt.arguments)
    for slot in traced.fingerprint.slots:
        if type(slot.source) is int:
            sources.append(traced.attempt.inputs[slot.source])
        elif values.is_array(slot.value):
            sources.append(arrays.get(id(slot.value), slot.value))
        else:
            sources.append(np.array(slot.value, slot.aval.dtype))
    return sources


def operands_of(sources: Sequence[Any]) -> list[Any]:
    # On the CPU a NumPy argument is not copied, and the caller may write to it while the program runs.
    return [
        (source.value.copy() if source.kind is Kind.NUMPY else source.value) if type(source) is Node else source
        for source in sources
    ]


def summary_of(traced: Tracing) -> Hashable:
    """All that a trace decided, for JAXSTABLE_VERIFY to compare."""
    found = traced.fingerprint
    stored = [fingerprint.digest(source) for source in sources_of(traced) if type(source) is not Node]
    constants = traced.attempt.constants
    return found.key, *map(fingerprint.literal_bytes, found.literals), *stored, *constants, traced.attempt.out_tree


def _constant_leaves(traced: Tracing) -> set[int]:
    """The positions, among the leaves of the arguments, of scalars whose value the trace needed."""
    roots, inputs, constant, position = traced.request.snapshot.roots, set(traced.attempt.inputs), set(), 0
    declared = places.selected(traced.request.snapshot, traced.request.transform.static)
    pending = [roots["kwargs"], roots["args"]]
    while pending:
        node = pending.pop()
        if node.kind is Kind.TREE:
            pending += [branch for branch in reversed(arguments.branches(node)) if branch not in declared]
        elif node.kind in (Kind.SCALAR, Kind.INPUT):
            constant.update([position] * (node not in inputs))
            position += 1
        else:
            position += len(jax.tree.leaves(node.value))
    return constant


def _never(*_: Any) -> Miss:
    return Miss(0, None)


class Entry:
    def __init__(self) -> None:
        self.guard: Callable = _never
        self.execute: Callable = _never
        self.direct_source: str | None = None
        self.hits = 0
        self.hits_when_ranked = 0
        self.detours: dict[Hashable, Entry] = {}  # where to look next after this guard fails in a known way
        self.followers: dict[Hashable, Entry] = {}  # which entry then took the call
        self.table: Any = None
        self.stored_bytes = 0
        self.expected: tuple[set[int], Hashable] | None = None

    def attach(self, traced: Tracing, program: Program) -> None:
        attempt, transform = traced.attempt, traced.request.transform
        self.program, self.policy, self.is_plain = program, attempt.policy, attempt.is_plain
        self.changes_objects = bool(attempt.updates)
        self.constant_leaves = _constant_leaves(traced)
        self.was_top_level = traced.request.top_level
        self.recipes = recipes = attempt.recipes
        self.run = run = program.jitted if attempt.policy is None else attempt.policy.executor(program)
        if attempt.is_plain:
            self.execute = run
            return
        policy, updates, plain_call = attempt.policy, attempt.updates, transform.call
        changed = set(attempt.updated)
        updated = [n for n, node in enumerate(attempt.references) if node in changed]
        can_rerun = not (
            program.jaxpr.effects or program.signature.donated or transform.is_mapped or attempt.has_writes
        )

        def execute(fun: Any, args: tuple, kwargs: dict[str, Any], references: tuple, *operands: Any) -> Any:
            if policy is not None and policy.runs_eagerly(operands):
                return plain_call(fun, args, kwargs)
            if updated and not compat.is_top_level():
                for position in updated:
                    flax_rules.check_can_update(references[position])
            call, chosen = results.Call(run(*operands), references), 0
            if policy is not None:
                chosen = policy.select(call.outputs[0], (lambda: plain_call(fun, args, kwargs)) if can_rerun else None)
            for update in updates:
                update(call)
            return recipes[chosen](call)

        self.execute = execute

    def build_guard(self, traced: Tracing, sources: list[Any]) -> str | None:
        """Returns the reason, if there can be none."""
        attempt, snapshot = traced.attempt, traced.request.snapshot
        if snapshot.obstacle:
            return snapshot.obstacle
        if attempt.read_back:
            return f"it changes `{attempt.read_back.label}`, which it also reads"
        if any(type(source) is not Node and values.is_tracer(source) for source in sources):
            return "it uses a tracer that is held by an installed library"
        late_code = self.program.callbacks + self.program.rules
        shared = tracing.shared_objects(traced.request) if late_code else {}
        reach = late.Reach(late_code, shared)
        if not reach.is_complete:
            return "a callback or derivative rule holds too many objects"
        for identity in reach.objects.keys() & shared.keys():
            shared[identity].by_identity = shared[identity].kind is not Kind.ARRAY
        by_type = set(attempt.inputs)
        if not late_code:
            by_type.update(_swappable(traced, sources))
        checked = set(attempt.arguments[: self.program.signature.checked_arguments])
        requirements = Requirements(by_type, checked, _like_arrays(traced), traced.top_level_only, reach.cells)
        writer = GuardWriter(snapshot, requirements)
        operands = []
        for source in sources:
            if type(source) is Node:
                operands.append(writer.variable(source) + ".copy()" * (source.kind is Kind.NUMPY))
            else:
                with jax.core.eval_context():
                    operands.append(writer.constant(source if values.is_array(source) else jax.device_put(source)))
                self.stored_bytes += source.nbytes if type(source) is np.ndarray else 0
        self.stored_bytes += sum(n.value.nbytes for n in snapshot.of_kind(Kind.NUMPY) if n not in by_type)
        if not self.is_plain:
            references = "".join(f"{writer.variable(node)}, " for node in attempt.references)
            operands = ["fun", "args", "kwargs", f"({references})", *operands]
        self.guard = writer.guard(operands)
        self.direct_source = writer.direct_source(operands) if self.is_plain else None
        return None


def _like_arrays(traced: Tracing) -> set[Node]:
    """A step counter starts as a Python 0 and comes back as an array. One entry serves both."""
    if traced.request.transform.sees_scalars:
        return set()
    attempt = traced.attempt
    return {node for node in attempt.arguments if node.kind is Kind.SCALAR}.difference(attempt.references)


def _swappable(traced: Tracing, sources: list[Any]) -> list[Node]:
    """Arrays that could not be replaced by tracers, but whose value is known to have reached only JAX."""
    if traced.fingerprint.has_sealed_arrays:
        return []
    arrays, used = _constant_arrays(traced), {source for source in sources if type(source) is Node}
    names = collections.Counter(id(node.value) for node in arrays)
    unambiguous = [node for node in arrays if node in used and node.kind is Kind.ARRAY and names[id(node.value)] == 1]
    return [
        node
        for node in unambiguous
        if not traced.needs_value(node) and hoisting.may_swap_const(traced.request.snapshot, node)
    ]
