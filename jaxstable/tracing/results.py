"""Splits what a traced function returned and updated into outputs of the program, and templates for the rest.

A template refers to the caller's own objects by their place in the snapshot, so that each caller gets its own back.
"""

import dataclasses
import types
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
from jax.sharding import PartitionSpec
from jax.tree_util import PyTreeDef

from jaxstable import origins
from jaxstable.capture import forms, kinds, objects, rules, values
from jaxstable.capture.journal import Change
from jaxstable.capture.snapshot import Kind, Node
from jaxstable.capture.sources import BRANCH, METADATA, Step
from jaxstable.capture.templates import Const, Disassembler, Given, Leaf, New, Part, Template, Write
from jaxstable.compat import pytrees
from jaxstable.tracing import shardings
from jaxstable.tracing.request import Request
from jaxstable.tracing.transform import Policy, Shardings, Staged

_MAX_DEPTH = 100
# The objects of these nodes are never handed back as the caller's own.
_NOT_GIVEN = (Kind.CONSTANT, Kind.SCALAR, Kind.TREE, Kind.INPUT, Kind.ALIAS, Kind.KNOWN)


@dataclasses.dataclass(frozen=True)
class Results:
    """How the outputs of a program become the result of a call.

    If `is_plain`, the program returns the result itself. Otherwise it returns a tuple of plain pytrees, which are the
    leaves of each template. With a `policy`, the first of those is the selector.
    """

    is_plain: bool
    templates: Sequence[Template]  # one for each result that the policy can choose
    policy: Policy | None
    given: Sequence[Node]  # the caller's objects that the templates refer to
    updated: Sequence[Node]  # those of them that the function changes
    constants: Sequence[str]  # the `repr` of each constant in the templates, for JAXSTABLE_VERIFY
    out_tree: PyTreeDef
    out_shardings: Sequence[Shardings]  # one for each flat output


def describe(
    request: Request,
    staged: Staged,
    updates: Sequence[Change],
    copies: Mapping[Node, object],
    tracers: Mapping[Node, jax.Array],
) -> tuple[list[jax.Array], Results]:
    """The flat outputs of the program, and what becomes of them."""
    splitter = _Splitter(request, copies, tracers)
    if staged.policy is not None:
        splitter.output(staged.selector, splitter.default_sharding)
    parts = [splitter.result(result, request.transform.out_shardings) for result in staged.results]
    updates = [change for change in updates if not _only_reorders_attributes(change)]
    writes = [splitter.update(change) for change in updates] + splitter.donated_values(updates)
    is_plain = staged.policy is None and not writes and splitter.is_plain(staged.results[0])
    outputs, out_tree = jax.tree.flatten(splitter.outputs[0] if is_plain else tuple(splitter.outputs))
    return outputs, Results(
        is_plain=is_plain,
        templates=[Template(part, writes) for part in parts],
        policy=staged.policy,
        given=list(splitter.given),
        updated=[change.record.node for change in updates],
        constants=splitter.constants,
        out_tree=out_tree,
        out_shardings=splitter.out_shardings,
    )


def _only_reorders_attributes(change: Change) -> bool:
    """As a library may do when it takes its object apart. That is not worth repeating on every call."""
    if not rules.is_stateful(change.record.target) or change.before.keys() != change.after.keys():
        return False
    return all(change.before[step] is change.after[step] for step in change.steps)


def _jax_can_build(value: object) -> bool:
    if kinds.is_builtin_tree_node(value) or pytrees.is_unregistered_namedtuple(type(value)):
        return all(map(_jax_can_build, pytrees.children_of(value)))
    return value is None or values.is_jax_value(value)


def _returned_scalars(request: Request, tracers: Mapping[Node, jax.Array]) -> dict[tuple[type, int, int], Node]:
    """The Python scalars that stay Python's if they come back in the field they came in, where an array would not do.

    Otherwise `model = step(model)` would work once, and then fail on a flag that has become an array.
    """
    found = {}
    for holder in request.snapshot.of_kind(Kind.TREE):
        if holder.parent is None:
            continue
        keeps_all = rules.for_value(holder.value).returns_scalars_unchanged
        for position, node in enumerate(holder.branches()):
            if node.kind is Kind.SCALAR and (keeps_all or node not in tracers):
                found[type(holder.value), position, id(tracers.get(node, node.value))] = node
    return found


class _Splitter(Disassembler):
    """Takes pytrees apart as JAX would, in `result`, and other objects by their contents, in `part`."""

    def __init__(self, request: Request, copies: Mapping[Node, object], tracers: Mapping[Node, jax.Array]) -> None:
        super().__init__()
        self.outputs: list[object] = []  # plain pytrees
        self.out_shardings: list[Shardings] = []  # one for each of their leaves
        self.given: dict[Node, Given] = {}
        self.constants: list[str] = []
        self.default_sharding = PartitionSpec() if request.transform.is_mapped else None
        self._request = request
        self._copies = copies
        self._option = f"out_{request.transform.shardings_word}"
        self._scalars = _returned_scalars(request, tracers)
        # Past an obstacle, an object of unknown origin may be the user's own, and is then handed back as it is.
        self._knows_all_objects = request.snapshot.obstacle is None
        self._nodes = {id(node.value): node for node in reversed(request.snapshot.nodes) if node.kind not in _NOT_GIVEN}
        self._nodes.update({id(copy): node for node, copy in copies.items()})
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
        return _jax_can_build(value) and not (self._scalars and self._holds_returned_scalar(value))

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
        if not kinds.is_tree_node(value):
            by_leaf = {id(leaf): each for leaf, each in shardings.of_leaves(sharding, value, self._option)}
            self._sharding_of = lambda leaf: sharding if shardings.is_leaf(sharding) else by_leaf.get(id(leaf))
            return self.part(value)
        children, metadata = pytrees.flatten_one_level(value)
        children = list(children)
        spread = shardings.split(sharding, value, len(children), self._option)
        branches = {Step(BRANCH, n): self._branch(value, n, child, spread[n]) for n, child in enumerate(children)}
        self._sharding_of = lambda _: None
        return New(forms.PytreeNode(type(value)), {METADATA: self.part(metadata), **branches})

    def _branch(self, parent: object, position: int, child: object, sharding: Shardings) -> Part:
        if (node := self._scalars.get((type(parent), position, id(child)))) is not None:
            return self._give(node)
        if type(child) in values.PYTHON_SCALARS and rules.for_value(parent).scalars_are_settings(parent):
            return self.part(child)
        return self.result(child, sharding)

    # Other objects

    def stop_at(self, value: object, depth: int) -> Part | None:
        if values.is_constant(value):
            self.constants.append(repr(value))
            return Const(value)
        if id(value) in self._nodes:
            return self._give(self._nodes[id(value)])
        if values.is_tracer(value):
            return self.output(value, self._sharding_of(value))
        if type(value) is np.ndarray and self._knows_all_objects:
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
        pending, seen = [(root, 0, self._knows_all_objects)], set()
        while pending:
            value, depth, is_exposed = pending.pop()
            if id(value) in seen or values.is_constant(value):
                continue
            seen.add(id(value))
            node = self._nodes.get(id(value))
            if values.is_tracer(value) or (node is not None and node.kind is not Kind.IDENTITY):
                return True
            if self._original_globals(value) is not None:
                return True
            if node is not None or not objects.is_ordinary(value):
                continue
            if depth > _MAX_DEPTH:
                raise ValueError(f"The function returned an object that is nested more than {_MAX_DEPTH} deep.")
            cls = type(value)
            is_data = cls in (list, dict, set, types.SimpleNamespace) or not origins.is_library_class(cls)
            if rules.is_stateful(value) or (is_exposed and is_data):
                return True
            pending += [(part, depth + 1, is_exposed and cls is tuple) for part in objects.contents(value).values()]
        return False

    # Stateful objects

    def update(self, change: Change) -> Write:
        """Repeats, on the caller's object, what the trace did to its copy."""
        node = change.record.node
        rule = rules.for_value(node.value)
        if rule.value_slot is not None and change.steps == [rule.value_slot]:
            return self._new_value(node, rule.value_slot, change.after[rule.value_slot])
        self._sharding_of = lambda _: self._in_sharding(node)
        if not rule.is_stateful:  # a list or dict inside such an object
            return Write(self._give(node), None, self.parts(change.after))
        changed = {step: change.after[step] for step in change.steps if step in change.after}
        return Write(self._give(node), tuple(change.steps), self.parts(changed))

    def donated_values(self, updates: Sequence[Change]) -> list[Write]:
        """Donation deletes the old value even where the function left it alone, so that must be written back too."""
        assigned = {(change.record.node, step) for change in updates for step in change.steps}
        writes = []
        for node, copy in self._copies.items():
            slot = rules.for_value(copy).value_slot if node in self._request.donated else None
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
