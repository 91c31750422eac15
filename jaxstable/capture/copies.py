"""The template for a copy of a call with some values replaced. Making the copy touches none of the user's objects."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxstable import collector
from jaxstable.capture import forms, kinds, objects
from jaxstable.capture.building import Builder
from jaxstable.capture.calls import Call
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.capture.sources import ARGS, DICT, FUN, GLOBALS, ITEM, KWARGS, METADATA, Step
from jaxstable.capture.templates import Const, Leaf, New, Part, Parts, Template


class CopiedCall(NamedTuple):
    """A call whose replaced values are the leaves, and the copy of each object that had to be copied for that."""

    call: Call
    copies: dict[Node, object]
    lent: dict[Node, object]  # what belongs in each lent place that leads to a replaced value


@collector.paused()
def copy_call(snapshot: Snapshot, replaced: Sequence[Node], leaves: Sequence[object], pinned: set[Node]) -> CopiedCall:
    """Copies only the pytrees of the arguments, what leads to a replaced value, and what the trace may change."""
    changeable = [node for node in snapshot.of_kind(Kind.OBJECT, Kind.FLAT) if node.stateful] + [*snapshot.scratch]
    changed = snapshot.holders([*replaced, *(node for node in changeable if node not in pinned)])
    if changed and (rebound := snapshot.rebound_globals):
        users = [node for node in snapshot.of_kind(Kind.FUNCTION) if not rebound.isdisjoint(node.globals)]
        changed |= snapshot.holders(users)
    lent = [node for node in snapshot.lent if node.target in changed]
    writer = _TemplateWriter(replaced, changed, snapshot.rebound_globals)
    template = writer.template([*(snapshot.roots[source] for source in (FUN, ARGS, KWARGS)), *lent])
    (fun, args, kwargs, *stand_ins), made = Builder(template).build_and_list(leaves)
    copies = {node: made[new] for node, new in writer.new.items() if not _is_functions_own(node)}
    return CopiedCall(Call(fun, args, kwargs), copies, dict(zip(lent, stand_ins)))


def _is_functions_own(node: Node) -> bool:
    """As in JAX, the pytrees of the arguments are. One inside a stateful object is part of its state."""
    return node.kind is Kind.TREE and not node.stateful and not (node.is_callers_own and node.parent)


class _TemplateWriter:
    """Makes each `New` first and its parts later, so that it never recurses."""

    def __init__(self, replaced: Sequence[Node], changed: set[Node], rebound_globals: set[Node]) -> None:
        self._leaves = {node: Leaf(position) for position, node in enumerate(replaced)}
        self._changed = changed
        self._rebound_globals = rebound_globals
        self.new: dict[Node, New] = {}
        self._without_parts: list[Node] = []

    def template(self, roots: Sequence[Node]) -> Template:
        parts = {Step(ITEM, position): self._part(root) for position, root in enumerate(roots)}
        while self._without_parts:
            node = self._without_parts.pop()
            self.new[node].parts = self._parts(node)
        return Template(New(forms.FrozenInstance(tuple), parts))

    def _part(self, node: Node) -> Part:
        node = node.target
        if node in self._leaves:
            return self._leaves[node]
        if node.kind is Kind.TREE and node.parent is None and not node.children:
            return Const(node.value)  # no arguments, or no keywords
        if node.kind is Kind.TREE or (node in self._changed and node.kind is not Kind.METHOD):
            return self._copy(node)
        return Const(node.value)

    def _copy(self, node: Node) -> New:
        if node not in self.new:
            self.new[node] = New(_form(node))
            self._without_parts.append(node)
        return self.new[node]

    def _parts(self, node: Node) -> Parts:
        if node.kind is Kind.TREE:
            return self._tree_parts(node)
        if node.kind is Kind.MODULE:
            return self._changed_parts(node.children[DICT].target)
        if node.kind is Kind.NAMESPACE:
            return self._changed_parts(node)
        parts: Parts = {step: Const(value) for step, value in objects.contents(node.value).items()}
        parts.update(self._changed_parts(node))
        if any(self._is_replaced(entry) or entry in self._rebound_globals for entry in node.globals):
            parts[GLOBALS] = self._copy(node.children[GLOBALS].target)
        return parts

    def _changed_parts(self, node: Node) -> Parts:
        return {step: self._part(child) for step, child in node.children.items() if self._is_replaced(child)}

    def _is_replaced(self, part: Node) -> bool:
        """In the copy of its parent."""
        return part in self._changed and not part.is_detached

    def _tree_parts(self, node: Node) -> Parts:
        branches = {branch.step: self._part(branch) for branch in node.branches()}
        if _keeps_order(node):
            steps = [Step(ITEM, key) for key in kinds.keys_in_jaxs_order(node.value)]
            as_it_is = {step: Const(value) for step, value in objects.contents(node.value).items()}
            return {**as_it_is, **dict(zip(steps, branches.values()))}
        if METADATA in node.children:
            return {METADATA: self._part(node.children[METADATA]), **branches}
        keys = [step.key for step in branches] if type(node.value) is dict else None
        return {METADATA: Const(keys), **branches}


def _keeps_order(node: Node) -> bool:
    return node.is_callers_own and isinstance(node.value, dict)


def _form(node: Node) -> forms.Form:
    if node.kind is Kind.TREE and not _keeps_order(node):
        return forms.PytreeNode(type(node.value))
    if node.kind is Kind.MODULE:
        return forms.Namespace(vars(node.value), node.value.__name__)
    if node.kind is Kind.NAMESPACE:
        return forms.Namespace(node.value)
    return forms.form_of(node.value)
