"""Takes results and written values apart, into outputs of the program and parts of a template.

A template refers to the caller's own objects by their place in the snapshot, so that each caller gets its own back.
"""

import collections
import dataclasses
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxstable.capture import forms, kinds, objects, rules, values
from jaxstable.capture.journal import Change
from jaxstable.capture.snapshot import Kind, Node
from jaxstable.capture.sources import BRANCH, ITEM, METADATA, Step
from jaxstable.capture.templates import Append, Const, Disassembler, Given, Leaf, New, Part, Write
from jaxstable.compat import pytrees, traces
from jaxstable.tracing import shardings
from jaxstable.tracing.numbers import HostNumber
from jaxstable.tracing.request import Request
from jaxstable.tracing.transform import Shardings

_MAX_DEPTH = 100
# The objects of these nodes are never handed back as the caller's own.
_NOT_GIVEN = (Kind.CONSTANT, Kind.SCALAR, Kind.TREE, Kind.INPUT, Kind.ALIAS, Kind.KNOWN)
_MADE_ARRAYS = (Kind.CONSTANT, Kind.NUMPY)


def _is_update_of_state(change: Change) -> bool:
    return change.record.node.stateful and change.record.target is not change.record.node.value


def _may_carry_gradient(value: Any) -> bool:
    if values.is_host_number(value):
        return False
    return not values.is_array(value) or jnp.issubdtype(value.dtype, jnp.inexact)


def _is_out_of_order(value: object) -> bool:
    """Whether it is a dict that JAX would give back in another order."""
    is_sorted_by_jax = type(value) in (dict, collections.defaultdict)
    return is_sorted_by_jax and isinstance(value, dict) and (not kinds.sorts(value) or list(value) != sorted(value))


def _returned_scalars(request: Request, tracers: Mapping[Node, jax.Array]) -> dict[tuple[type, int, int], Node]:
    """The Python scalars that stay Python's if they come back in the field they came in, where an array would not do.

    Otherwise `model = step(model)` would work once, and then fail on a flag that has become an array.
    """
    found = {}
    for holder in dict.fromkeys(node.parent for node in request.snapshot.of_kind(Kind.SCALAR)):
        if holder is None or holder.parent is None:
            continue
        keeps_all = any(rules.for_value(each.value).returns_scalars_unchanged for each in holder.lineage())
        for position, node in enumerate(holder.branches()):
            if node.kind is Kind.SCALAR and (keeps_all or node not in tracers):
                found[type(holder.value), position, id(tracers.get(node, node.value))] = node
    return found


class Splitter(Disassembler):
    """Takes pytrees apart as JAX would, in `result`, and other objects by their contents, in `part`."""

    def __init__(self, request: Request, copies: Mapping[Node, object], tracers: Mapping[Node, jax.Array]) -> None:
        super().__init__()
        self.outputs: list[object] = []  # plain pytrees
        self.out_shardings: list[Shardings] = []  # one for each of their leaves
        self.given: dict[Node, Given] = {}
        self.constants: list[str] = []
        self.stored: list[Leaf | Given] = []
        self.stores_differentiable = False
        self.default_sharding = PartitionSpec() if request.transform.is_mapped else None
        self._request = request
        self._copies = copies
        self._option = f"out_{request.transform.shardings_word}"
        self._scalars = _returned_scalars(request, tracers)
        # Past an obstacle, an object of unknown origin may be the user's own, and is then handed back as it is.
        self.knows_all_objects = request.snapshot.obstacle is None
        self._nodes = {id(node.value): node for node in reversed(request.snapshot.nodes) if node.kind not in _NOT_GIVEN}
        self._nodes.update({id(copy): node for node, copy in copies.items()})
        # An input that is only stored comes back as the caller's own, so that a Python number stays one. A captured
        # number or NumPy array is an input only if it flows into JAX, which may give the tracer back as its array.
        self._inputs = {
            id(tracer): node
            for node, tracer in tracers.items()
            if node not in request.donated and id(tracer) not in self._nodes and node.kind not in _MADE_ARRAYS
        }
        # The caller's containers that come back as they are. Donation or `out_shardings` needs new arrays.
        self._own_containers = {
            id(copy)
            for node, copy in copies.items()
            if node.is_callers_own and node not in request.donated and request.transform.out_shardings is None
        }
        self._is_storing = False
        self._sharding_of: Callable[[object], Shardings] = lambda _: None  # for the tracers that `part` comes upon

    def output(self, value: object, sharding: Shardings) -> Leaf:
        self.outputs.append(value)
        self.out_shardings += [each for _, each in shardings.of_leaves(sharding, value, self._option)]
        return Leaf(len(self.outputs) - 1)

    def _give(self, node: Node) -> Given:
        return self.given.setdefault(node, Given(len(self.given)))

    # Pytrees

    def is_plain(self, value: object) -> bool:
        """Whether the whole value can be one output of the program."""
        if self._request.transform.is_piece:
            return self._is_only_new_arrays(value)
        return self._jax_can_build(value) and not (self._scalars and self._holds_returned_scalar(value))

    def _jax_can_build(self, value: object) -> bool:
        if self._request.transform.shares_containers and (id(value) in self._own_containers or _is_out_of_order(value)):
            return False
        if kinds.is_builtin_tree_node(value) or pytrees.is_unregistered_namedtuple(type(value)):
            return all(map(self._jax_can_build, pytrees.children_of(value)))
        return value is None or values.is_jax_value(value)

    def _is_only_new_arrays(self, value: object) -> bool:
        if type(value) is tuple:
            return all(map(self._is_only_new_arrays, value))
        is_new = values.is_tracer(value) and id(value) not in self._inputs and id(value) not in self._nodes
        return is_new and not self._request.transform.is_mapped

    def _holds_returned_scalar(self, value: object) -> bool:
        if value is None or values.is_jax_value(value):
            return False
        return any(
            (type(value), position, id(child)) in self._scalars or self._holds_returned_scalar(child)
            for position, child in enumerate(pytrees.children_of(value))
        )

    def result(self, value: object, sharding: Shardings) -> Part:
        if self.is_plain(value):
            return self.output(value, sharding)
        if self._request.transform.is_piece:
            self._is_storing, self._sharding_of = True, lambda _: self.default_sharding
            return self.part(value)
        if id(value) in self._own_containers:
            return self._give(self._nodes[id(value)])
        keeps_order = self._request.transform.shares_containers and _is_out_of_order(value)
        if not kinds.is_tree_node(value) or (keeps_order and not kinds.sorts(value)):
            if shardings.is_leaf(sharding):
                self._sharding_of = lambda _: sharding
            else:
                by_leaf = {id(leaf): each for leaf, each in shardings.of_leaves(sharding, value, self._option)}
                self._sharding_of = lambda leaf: by_leaf.get(id(leaf))
            return self.part(value)
        children, metadata = pytrees.flatten_one_level(value)
        children = list(children)
        spread = shardings.split(sharding, value, len(children), self._option)
        branches = {Step(BRANCH, n): self._branch(value, n, child, spread[n]) for n, child in enumerate(children)}
        self._sharding_of = lambda _: None
        if keeps_order and isinstance(value, dict):
            items = {Step(ITEM, key): branch for key, branch in zip(sorted(value), branches.values())}
            contents = objects.contents(value).items()
            return New(forms.form_of(value), {step: items.get(step) or self.part(part) for step, part in contents})
        return New(forms.PytreeNode(type(value)), {METADATA: self.part(metadata), **branches})

    def _branch(self, parent: object, position: int, child: object, sharding: Shardings) -> Part:
        if (node := self._scalars.get((type(parent), position, id(child)))) is not None:
            return self._give(node)
        if type(child) in values.PYTHON_SCALARS and rules.for_value(parent).scalars_are_settings(parent):
            return self.part(child)
        return self.result(child, sharding)

    # Other objects

    def part(self, value: object, depth: int = 0) -> Part:
        if not self._is_storing:
            return super().part(value, depth)
        if values.is_tracer(value):
            value = traces.without_finished_derivatives(value)
        part = self._give(self._inputs[id(value)]) if id(value) in self._inputs else super().part(value, depth)
        if isinstance(part, Leaf | Given):
            self.stored.append(part)
            self.stores_differentiable |= _may_carry_gradient(value)
        return part

    def stop_at(self, value: object, depth: int) -> Part | None:
        if type(value) is HostNumber:
            if value.may_be_array and self._request.transform.is_piece:
                value.need()
            return self._give(value.node)
        if values.is_constant(value):
            self.constants.append(repr(value))
            return Const(value)
        if id(value) in self._nodes:
            return self._give(self._nodes[id(value)])
        if values.is_tracer(value):
            holder = self._request.transform.holder_of(value, self.output)
            return holder or self.output(value, self._sharding_of(value))
        if type(value) is np.ndarray and self.knows_all_objects:
            return New(forms.Buffer(value.copy()))
        return None if self._must_be_remade(value) else Const(value)

    def new_like(self, value: object) -> New:
        form = forms.form_of(value)
        if isinstance(form, forms.Function) and (namespace := self._original_globals(value)) is not None:
            form = dataclasses.replace(form, namespace=namespace)
        return New(form)

    def _original_globals(self, value: object) -> dict[str, object] | None:
        """For a function that the trace made under a copy of the user's globals, the original."""
        if type(value) is not types.FunctionType:
            return None
        node = self._nodes.get(id(value.__globals__))
        return None if node is None or node.value is value.__globals__ else node.value

    def _must_be_remade(self, root: object) -> bool:
        """Whether it holds something of this call's, or is a container that the caller could change."""
        pending, seen = [(root, 0, self.knows_all_objects)], set()
        while pending:
            value, depth, is_exposed = pending.pop()
            if id(value) in seen or values.is_constant(value):
                continue
            seen.add(id(value))
            node = self._nodes.get(id(value))
            is_stand_in = values.is_tracer(value) or values.is_host_number(value)
            if is_stand_in or (node is not None and node.kind is not Kind.IDENTITY):
                return True
            if self._original_globals(value) is not None:
                return True
            if node is not None or not objects.is_ordinary(value):
                continue
            if depth > _MAX_DEPTH:
                raise ValueError(f"The function returned an object that is nested more than {_MAX_DEPTH} deep.")
            if rules.is_stateful(value) or (is_exposed and objects.is_data(value)):
                return True
            exposes_parts = is_exposed and type(value) is tuple
            pending += [(part, depth + 1, exposes_parts) for part in objects.contents(value).values()]
        return False

    # Writes

    def update(self, change: Change) -> Write | Append:
        """Repeats on the caller's object what the trace did."""
        node = change.record.node
        self._is_storing = not _is_update_of_state(change)
        if self._is_storing:
            before = self.stores_differentiable
            write = self._plain_write(change)
            self.stores_differentiable = before if node.is_callers_own else self.stores_differentiable
            return write
        rule = rules.for_value(node.value)
        if rule.value_slot is not None and change.steps == [rule.value_slot]:
            return self._new_value(node, rule.value_slot, change.after[rule.value_slot])
        self._sharding_of = lambda _: self._in_sharding(node)
        if not rule.is_stateful:  # a list or dict inside such an object
            return Write(self._give(node), None, self.parts(change.after))
        changed = {step: change.after[step] for step in change.steps if step in change.after}
        return Write(self._give(node), tuple(change.steps), self.parts(changed))

    def _plain_write(self, change: Change) -> Write | Append:
        self._sharding_of = lambda _: self.default_sharding
        target = self._give(change.record.node)
        if (items := change.appended()) is not None:
            return Append(target, self.parts({Step(ITEM, position): item for position, item in enumerate(items)}))
        if not change.is_piecewise:
            return Write(target, None, self.parts(change.after))
        changed = {step: change.after[step] for step in change.steps if step in change.after}
        return Write(target, tuple(change.steps), self.parts(changed))

    def replaced_values(self, updates: Sequence[Change]) -> list[Write]:
        """Donation deletes the old value even where the function left it alone, so that must be written back too.

        So must one that a library's prefix has sharded, as its own `jit` does.
        """
        self._is_storing = False
        request, transform = self._request, self._request.transform
        is_resharded = transform.repeats_structure and shardings.has_library_prefix(transform.in_shardings)
        assigned = {(change.record.node, step) for change in updates for step in change.steps}
        writes = []
        for node, copy in self._copies.items():
            is_replaced = node in request.donated or (is_resharded and node in request.shardings)
            slot = rules.for_value(copy).value_slot if is_replaced else None
            if slot is not None and (node, slot) not in assigned:
                writes.append(self._new_value(node, slot, objects.read(copy, slot)))
        return writes

    def _new_value(self, node: Node, slot: Step, value: object) -> Write:
        return Write(self._give(node), (slot,), {slot: self.result(value, self._in_sharding(node))})

    def _in_sharding(self, node: Node) -> Shardings:
        """A new value is laid out like the one that it replaces."""
        slot = rules.for_value(node.value).value_slot
        sharding = self._request.shardings.get(node if slot is None else node.children.get(slot, node))
        return self.default_sharding if sharding is None else sharding
