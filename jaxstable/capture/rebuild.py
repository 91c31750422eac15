"""Copies a callable and its arguments with some values replaced. The user's objects are never touched."""

import types
from collections.abc import Mapping
from typing import Any

from jaxstable import compat
from jaxstable.capture import arguments, objects
from jaxstable.capture.graph import METADATA, Kind, Node, Snapshot
from jaxstable.capture.walk import DICT, GLOBALS

_MAX_RECURSION = 50


class Rebuild:
    """Copies only the objects that lead to a replaced value, and NNX objects, which the trace may change."""

    def __init__(self, snapshot: Snapshot, replacements: Mapping[Node, Any], pinned: set[Node]) -> None:
        stateful = [
            node
            for node in snapshot.nodes
            if node.stateful and node.kind in (Kind.OBJECT, Kind.FLAT) and node not in pinned
        ]
        self._changed = snapshot.holders([*replacements, *stateful, *(snapshot.scratch - pinned)])
        self._built: dict[Node, Any] = dict(replacements)
        self._unfilled: list[Node] = []
        self.copies: dict[Node, Any] = {}
        for node in reversed(snapshot.nodes):  # innermost first, so that the rest recurses only a little
            if node.depth > _MAX_RECURSION and node.kind is Kind.OBJECT and node in self._changed:
                self._build(node)

    def get(self, node: Node) -> Any:
        value = self._build(node)
        while self._unfilled:
            self._fill(self._unfilled.pop())
        return value

    def _build(self, node: Node) -> Any:
        node = node.target
        if node in self._built:
            return self._built[node]
        if node.kind is Kind.TREE:
            built = self._unflatten(node)
        elif node not in self._changed or node.kind is Kind.METHOD:
            return node.value
        else:
            built = self.copies[node] = self._copy(node)
        self._built[node] = built
        return built

    def _unflatten(self, node: Node) -> Any:
        cls, branches = type(node.value), arguments.branches(node)
        children = [self.get(branch) for branch in branches]
        if METADATA in node.children:
            return compat.unflatten_one_level(cls, self.get(node.children[METADATA]), children)
        if cls is dict:
            return {branch.step[1]: child for branch, child in zip(branches, children)}
        return cls(children) if cls in (tuple, list) else cls(*children)

    def _copy(self, node: Node) -> Any:
        value = node.value
        if node.kind is Kind.MODULE:
            self._unfilled.append(node)
            return types.ModuleType(value.__name__)
        if objects.is_mutable(value):
            self._unfilled.append(node)
            return objects.empty_like(type(value))
        namespace = None
        if any(entry in self._changed for entry in node.globals):
            namespace = self._namespace(node.children[GLOBALS].target)
        return objects.maker(value, namespace)(self._parts(node))

    def _namespace(self, node: Node) -> dict[str, Any]:
        if node not in self.copies:
            self.copies[node] = dict(node.value)
            self._unfilled.append(node)
        return self.copies[node]

    def _replaced(self, node: Node) -> objects.Parts:
        return {step: self._build(child) for step, child in node.children.items() if child in self._changed}

    def _parts(self, node: Node) -> objects.Parts:
        return {**objects.contents(node.value), **self._replaced(node)}

    def _fill(self, node: Node) -> None:
        if node.kind in (Kind.MODULE, Kind.NAMESPACE):
            namespace = node.children[DICT].target if node.kind is Kind.MODULE else node
            target = vars(self.copies[node]) if node.kind is Kind.MODULE else self.copies[node]
            target.update(namespace.value)
            target.update({name: value for (_, name), value in self._replaced(namespace).items()})
        else:
            objects.overwrite(self.copies[node], self._parts(node))
