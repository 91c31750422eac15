"""The result of a walk: every value that a call can read, and how it was reached."""

import enum
from collections.abc import Callable, Iterable
from typing import Any

from jaxstable.capture.objects import ATTR, CONTENTS, ITEM, READ, SLOT, Step


class Kind(enum.Enum):
    CONSTANT = enum.auto()  # compared by type and value
    FLAT = enum.auto()  # a container of constants, compared in one go
    IDENTITY = enum.auto()  # library code, a class or a sentinel
    TRUSTED = enum.auto()  # a class or library module that other nodes have already identified
    ALIAS = enum.auto()  # an object that was reached before
    ARRAY = enum.auto()  # a captured JAX array, tracer or Ref
    NUMPY = enum.auto()
    FUNCTION = enum.auto()
    CELL = enum.auto()
    NAMESPACE = enum.auto()  # the globals of a module
    MODULE = enum.auto()
    METHOD = enum.auto()  # a function of a class, bound to the parent node
    OBJECT = enum.auto()
    OPAQUE = enum.auto()
    INPUT = enum.auto()  # an array among the arguments
    SCALAR = enum.auto()  # a Python scalar among the arguments
    TREE = enum.auto()  # a pytree node among the arguments

    __hash__ = object.__hash__  # Enum's own is written in Python


BRANCH = "branch"  # a step to a child of a registered pytree node
METADATA: Step = (READ, "metadata")


class Node:
    __slots__ = (
        "by_identity",
        "children",
        "depth",
        "fixed",
        "globals",
        "index",
        "is_converted",
        "is_counted",
        "is_direct",
        "is_operand",
        "kind",
        "may_be_float",
        "name",
        "parent",
        "path",
        "stateful",
        "step",
        "target",
        "value",
        "whole",
        "written",
    )

    def __init__(self, index: int, value: Any, parent: "Node | None", step: Step, name: str | None) -> None:
        self.index, self.value, self.parent, self.step, self.name = index, value, parent, step, name
        self.kind = Kind.OPAQUE
        self.target = self
        self.children: dict[Step, Node] = {}
        self.globals: list[Node] = []  # the entries of a namespace that this function or module gives access to
        self.written: tuple[Step, ...] = ()
        self.whole = False  # every part is read, so parts that come or go matter too
        self.fixed = False  # cannot be replaced in a copy of its parent
        self.by_identity = False
        self.may_be_float = False  # an int that means the same as the equal float
        self.is_direct = True  # flows only into JAX operations
        self.is_operand = False
        self.is_converted = False  # to a Python or NumPy value, on some path through the code
        self.stateful: bool = parent.stateful if parent else False  # belongs to an NNX object
        self.is_counted: bool = parent.is_counted and not parent.stateful if parent else True  # by the budget
        self.depth: int = parent.depth + 1 if parent else 0
        # Names the same place across calls. A collision only misleads a heuristic or an explanation.
        key = step[1] if type(step[1]) in (str, int) else len(parent.children) if parent else name
        self.path: int = hash((parent.path if parent else name, step[0], key))

    @property
    def label(self) -> str:
        """The expression by which the user would name this value."""
        suffixes, node = [], self
        while node.name is None and node.parent is not None:
            suffixes.append(_suffix(node.parent, node.step))
            node = node.parent
        return (node.name or "") + "".join(reversed(suffixes))


def _suffix(parent: Node, step: Step) -> str:
    kind, key = step
    if kind == ITEM:
        fields = getattr(type(parent.value), "_fields", None)
        if fields and type(key) is int:
            return f".{fields[key]}"
        return f'["{key}"]' if type(key) is str else f"[{key!r:.40}]"
    hidden = step == CONTENTS or key in ("__func__", "__self__", "__wrapped__", "__dict__", "_raw_value")
    return f".{key}" if kind in (ATTR, SLOT) and not hidden else ""


class Snapshot:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.roots: dict[str, Node] = {}
        self.obstacle: str | None = None  # why no guard can be built
        self.consumable: Node | None = None  # an iterator or generator, which reading changes
        self.scratch: set[Node] = set()  # cells whose changes mean nothing, and so are made on copies and dropped
        self.over_budget = False
        self.must_inline = False  # part of a running linen module
        self.may_use_flax = False
        self.may_use_nnx = False
        self.may_write = False
        self.tests_identity = False
        self.catches_errors = False
        self.overloads_operators = False
        self.evaluates_early = False

    def of_kind(self, *kinds: Kind) -> list[Node]:
        return [node for node in self.nodes if node.kind in kinds]

    def rebinds_a_global_that_it_reads(self) -> bool:
        namespaces = self.of_kind(Kind.NAMESPACE)
        return any(step in node.children for node in namespaces for step in node.written)

    def pinned(self) -> set[Node]:
        """The nodes that the function also reaches through something that cannot be copied."""
        return _closure([node for node in self.nodes if node.fixed], _holds)

    def holders(self, nodes: Iterable[Node]) -> set[Node]:
        """These nodes, and all that must be copied in order to replace them."""
        held_by: dict[Node, list[Node]] = {}
        for holder in self.nodes:
            for node in _holds(holder):
                held_by.setdefault(node, []).append(holder)
        return _closure(list(nodes), lambda node: held_by.get(node, ()))


def _holds(node: Node) -> list[Node]:
    # Functions share a namespace, but each holds only the entries that it names.
    children = [child for child in node.children.values() if child.kind is not Kind.NAMESPACE]
    if node.kind is Kind.ALIAS and node.target.kind is not Kind.NAMESPACE:
        return [node.target]
    return [] if node.kind is Kind.NAMESPACE else children + node.globals


def _closure(pending: list[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found = set(pending)
    while pending:
        for node in neighbours(pending.pop()):
            if node not in found:
                found.add(node)
                pending.append(node)
    return found
