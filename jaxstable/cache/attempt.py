"""One trace of a call, with a chosen set of its values replaced by tracers."""

import dataclasses
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jaxstable import compat, fresh, jaxprs
from jaxstable.cache import places, results
from jaxstable.cache.transform import Policy, Transform
from jaxstable.capture import flax_rules, journal, sorts, values
from jaxstable.capture.graph import Kind, Node, Snapshot
from jaxstable.capture.journal import Change, Journal, Record
from jaxstable.capture.objects import CONTENTS, SLOT, Step
from jaxstable.capture.rebuild import Rebuild
from jaxstable.capture.values import MISSING


@dataclasses.dataclass
class Request:
    """A call that has missed the cache."""

    transform: Transform
    snapshot: Snapshot
    source: str  # "name at file:line"
    top_level: bool

    def __post_init__(self) -> None:
        self.pinned = self.snapshot.pinned()
        self.places = places.of_inputs(self.snapshot, self.transform)
        self.donated = places.donated_nodes(self.snapshot, self.transform)


class Attempt:
    """Keeps none of the trace's tracers, which `jax.checking_leaks` would report."""

    def __init__(self, request: Request, arguments: Sequence[Node], captured: Sequence[Node]) -> None:
        self.request, self.arguments, self.captured = request, arguments, captured
        self.inputs = [*arguments, *captured]
        self.read_back: Node | None = None  # something that the function both changes and reads
        self.has_writes = False
        self.updates: list[Callable[[results.Call], None]] = []
        self.updated: list[Node] = []
        self._undoable: list[Change] = []
        self._tallies: list[tuple[Record, Step, Any]] = []

    def trace(self) -> None:
        request = self.request
        in_places = [request.places.get(node) for node in self.inputs]

        def traced(*inputs: Any) -> list[Any]:
            return request.transform.enclose(self._body, inputs, in_places, len(self.arguments))

        compat.name_inputs(traced, request.source, [node.label for node in self.inputs])
        for node in request.snapshot.of_kind(Kind.NUMPY):
            if values.is_numeric_numpy(node.value):
                compat.refresh_narrowed_copy(node.value)
        with fresh.traces():
            self.jaxpr = jaxprs.trace(traced, *(node.value for node in self.inputs))

    def _body(self, *inputs: Any) -> tuple[list[Any], list[Any]]:
        request, transform = self.request, self.request.transform
        tracers = dict(zip(self.inputs, inputs))
        rebuild = Rebuild(request.snapshot, tracers, request.pinned)
        fun, args, kwargs = (rebuild.get(request.snapshot.roots[name]) for name in ("fun", "args", "kwargs"))
        stand_ins = {**rebuild.copies, **{node: tracers[node] for node in self.captured}}
        self.stand_in_ids = set(map(id, stand_ins.values()))
        log = Journal(request.snapshot, rebuild.copies)
        try:
            staged = transform.stage(
                fun, args, kwargs, [tracers[node] for node in self.arguments if node.kind is Kind.SCALAR]
            )
        finally:
            updates = self._sort_changes(log.changes(), stand_ins)
        describer = results.Describer(request.snapshot, rebuild.copies, f"out_{transform.places_name}")
        describer.hand_back_scalars(tracers)
        self.policy: Policy | None = staged.policy
        if staged.policy is not None:
            describer.output(staged.selector, self._own_place(None))
        self.recipes = [describer.result(result, transform.out_places) for result in staged.results]
        self._describe_updates(describer, updates, rebuild.copies)
        self.is_plain = staged.policy is None and not self.updates and describer.is_plain(staged.results[0])
        self.references, self.out_places = describer.references, describer.places
        self.constants = [repr(value) for value in describer.constants if values.is_constant(value)]
        leaves, self.out_tree = jax.tree.flatten(describer.outputs[0] if self.is_plain else tuple(describer.outputs))
        return leaves, describer.places

    def _sort_changes(self, changes: list[Change], stand_ins: Mapping[Node, Any]) -> list[Change]:
        """Returns the changes to NNX objects, which every call must repeat."""
        originals, updates = {id(stand_in): node.value for node, stand_in in stand_ins.items()}, []
        for change in changes:
            node = change.record.node
            is_copy = change.record.target is not node.value
            if node.stateful and is_copy:
                updates.append(change)
                continue
            if is_copy and node in self.request.snapshot.scratch:
                continue
            if _is_schedule_length(change):
                node.children[CONTENTS].may_be_float = True
                continue
            self.has_writes = True
            if change.is_read_back:
                self.read_back = self.read_back or node.children.get(change.steps[0], node)
                # With no code that could have made the change, it was another thread's.
                could_write = bool(node.written) if node.kind is Kind.CELL else self.request.snapshot.may_write
                is_ours = could_write or threading.active_count() == 1
                self._undoable += [change] * (is_ours and not is_copy)
            for step in change.steps if is_copy else ():
                value = change.after.get(step, MISSING)
                self._tallies.append((change.record._replace(target=node.value), step, originals.get(id(value), value)))
        return updates

    def _own_place(self, place: Any) -> Any:
        return jax.sharding.PartitionSpec() if place is None and self.request.transform.is_mapped else place

    def _describe_updates(
        self, describer: results.Describer, changes: list[Change], copies: Mapping[Node, Any]
    ) -> None:
        request, value_step = self.request, (SLOT, flax_rules.VARIABLE_VALUE)

        def place_of(node: Node) -> Any:
            return self._own_place(request.places.get(node.children.get(value_step, node)))

        for change in changes:
            self.updates.append(describer.update(change, place_of(change.record.node)))
            self.updated.append(change.record.node)
        # Donation deletes the old value even of a Variable that the function left alone.
        assigned = {change.record.node for change in changes if value_step in change.steps}
        for node, copy in copies.items():
            if node in request.donated and node not in assigned and flax_rules.is_variable(copy):
                self.updates.append(describer.variable_update(node, copy.get_raw_value(), place_of(node)))

    def cached_a_tracer(self) -> bool:
        """Whether it filled an empty place, which it also reads, with something from inside the trace."""
        return any(
            any(map(values.is_tracer, jax.tree.leaves(change.after.get(step))))
            for change in self._undoable
            for step in change.steps
            if change.before.get(step) is None
        )

    def changed_buffers(self) -> list[Any]:
        return [change.record.target for change in self._undoable if change.record.node.kind is Kind.NUMPY]

    def undo(self) -> None:
        journal.undo(self._undoable)

    def redo(self) -> None:
        for change in self._undoable:
            change.record.write(change.after)

    def keep_tallies(self) -> None:
        """Move writes that are never read back, such as a trace counter, from copies to the user's objects."""
        for record, step, value in self._tallies:
            record.write_one(step, value)


def _is_schedule_length(change: Change) -> bool:
    """Optax's cosine schedule turns its length into a float when it first runs, before it reads it."""
    cell, before, after = change.record.node, change.before.get(CONTENTS), change.after.get(CONTENTS)
    became_float = (type(before), type(after)) == (int, float) and before == after and CONTENTS in cell.children
    return became_float and cell.parent is not None and sorts.module_name(cell.parent.value).startswith("optax.")


def argument_nodes(request: Request) -> list[Node]:
    return [node for node in request.snapshot.of_kind(Kind.INPUT, Kind.SCALAR) if node not in request.pinned]
