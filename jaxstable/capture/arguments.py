"""Walks the arguments of a call: pytrees as `jax.jit` sees them, and everything else as captured state."""

from collections.abc import Collection, Sequence
from typing import Any

import jax

from jaxstable import compat
from jaxstable.capture import flax_rules, values
from jaxstable.capture.bytecode import WHOLE
from jaxstable.capture.graph import BRANCH, METADATA, Kind, Node
from jaxstable.capture.objects import ITEM, READ
from jaxstable.capture.walk import Walk

_MAX_DEPTH = 200


def is_builtin_node(value: Any) -> bool:
    cls = type(value)
    return cls is tuple or cls is list or (cls is dict and all(type(key) is str for key in value))


class CallWalk(Walk):
    def arguments(
        self, args: tuple, kwargs: dict[str, Any], names: Sequence[str], static: Collection[int | str]
    ) -> None:
        positional = [(n, names[n] if n < len(names) else f"args[{n}]", arg) for n, arg in enumerate(args)]
        named = [(name, name, kwargs[name]) for name in sorted(kwargs)]
        for root_name, value, members in (("args", args, positional), ("kwargs", kwargs, named)):
            root = self.snapshot.roots[root_name] = self.new_node(value, None, (READ, root_name), root_name)
            root.kind = Kind.TREE
            for key, label, member in members:
                node = self.new_node(member, root, (ITEM, key), label)
                if key in static or (type(key) is int and key - len(args) in static):
                    self.demand(self.classify(node), WHOLE)
                else:
                    self._tree(node)

    def variable_value(self, node: Node) -> None:
        self._tree(node)

    def _tree(self, root: Node) -> None:
        pending = [root]
        while pending:
            node = pending.pop()
            value = node.value
            if node.depth > _MAX_DEPTH + root.depth:
                raise ValueError(
                    f"The argument `{root.label}` is nested more than {_MAX_DEPTH} deep, or contains itself. "
                    "Flatten it, or list it in static_argnums."
                )
            if values.is_python_scalar(value):
                node.kind = Kind.SCALAR
            elif values.is_jax_value(value) or type(value) is jax.ShapeDtypeStruct:
                node.kind = Kind.INPUT
            elif value is None or flax_rules.is_nnx_node(value) or not compat.is_tree_node(type(value)):
                self.demand(self.classify(node), WHOLE)
            else:
                node.kind = Kind.TREE
                pending += reversed(self._branches(node))

    def _branches(self, node: Node) -> list[Node]:
        value = node.value
        if is_builtin_node(value):
            keys = sorted(value) if type(value) is dict else range(len(value))
            return [self.new_node(value[key], node, (ITEM, key)) for key in keys]
        self.use_class_of(value)
        if compat.is_unregistered_namedtuple(type(value)):
            return [self.new_node(item, node, (ITEM, n)) for n, item in enumerate(value)]
        children, metadata = compat.flatten_one_level(value)
        self.demand(self.child(node, METADATA, metadata), WHOLE)
        labels = [node.label + label.replace("'", '"') for label in compat.child_labels(value)]
        return [self.new_node(item, node, (BRANCH, n), labels[n]) for n, item in enumerate(children)]


def branches(node: Node) -> list[Node]:
    return [child for step, child in node.children.items() if step != METADATA]
