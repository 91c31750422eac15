"""The result of a walk: every value that a call can read, and how it was reached."""

import contextlib
import enum
import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jaxstable.capture import rules
from jaxstable.capture.sources import (
    ALL_ITEMS,
    ATTR,
    CONTENTS,
    DICT,
    FUNC,
    ITEM,
    MEMBER,
    METADATA,
    READ,
    SELF,
    SLOT,
    WRAPPED,
    Source,
    Step,
)

_UNSPOKEN_STEPS = (CONTENTS, FUNC, SELF, WRAPPED, DICT)


class Kind(enum.Enum):
    """How a value is compared, and whether the walk looks inside it."""

    CONSTANT = enum.auto()  # compared by type and value
    FLAT = enum.auto()  # a container of constants, compared in one go
    IDENTITY = enum.auto()  # library code, a class or a sentinel
    KNOWN = enum.auto()  # the one node through which the parts of such an object are read, wherever it was found
    ALIAS = enum.auto()  # an object that was reached before
    ARRAY = enum.auto()  # a captured JAX array, tracer or Ref
    NUMPY = enum.auto()
    FUNCTION = enum.auto()
    CELL = enum.auto()
    NAMESPACE = enum.auto()  # the globals of a module
    MODULE = enum.auto()
    METHOD = enum.auto()  # a function of a class, bound to the parent node
    OBJECT = enum.auto()
    OPAQUE = enum.auto()  # it keeps its state where Python cannot see it
    KEYED = enum.auto()  # it is not looked into, but compared by the key that is its only child, or else by identity
    INPUT = enum.auto()  # an array among the arguments
    SCALAR = enum.auto()  # a Python scalar among the arguments
    TREE = enum.auto()  # a pytree node among the arguments

    __hash__ = object.__hash__  # Enum's own is written in Python


class Node:
    """One place that a call can read, the value that is there now, and what the code does with it.

    Nodes form a tree, and a parent comes before its children in the snapshot. An object that is reached twice has its
    children under the first node, which is the `target` of the second.
    """

    __slots__ = (
        "children",
        "depth",
        "escapes",
        "fixed",
        "globals",
        "is_callers_own",
        "is_counted",
        "is_detached",
        "is_direct",
        "is_only_staged",
        "is_operand",
        "is_remote",
        "item_keys",
        "kind",
        "name",
        "parent",
        "positions",
        "source",
        "stateful",
        "step",
        "target",
        "value",
        "whole",
        "written",
    )

    def __init__(self, value: object, parent: "Node | None", step: Step, source: Source, name: str | None) -> None:
        self.value: Any = value
        self.parent = parent
        self.step = step  # from the parent. It differs from the source's last only in a mapping with unusual keys
        self.source = source
        self.name = name  # its label. None until asked for, where that follows from the parent's
        self.kind = Kind.OPAQUE
        self.target = self
        self.children: dict[Step, Node] = {}
        self.globals: list[Node] = []  # the entries of a namespace that this function or module gives access to
        self.written: tuple[Step, ...] = ()  # the parts that the code assigns to
        self.whole = False  # every part is read, so parts that come or go matter too
        self.item_keys: tuple = ()  # of a container that is read whole, as the walk found them
        self.positions: tuple | None = ()  # all that a branch reads of a list, besides appending to it. None for more
        self.fixed = False  # it cannot be replaced in a copy of its parent
        self.is_detached = False  # it is replaced without a copy of its parent; see `Snapshot.lent`
        self.escapes = False  # to code that may do anything with it
        self.is_direct = True  # it flows only into JAX operations and arithmetic
        self.is_operand = False  # of arithmetic, which Python may do by itself
        self.is_only_staged = True  # each use gives a tracer, even where it is concrete, and never itself
        self.stateful = False  # it is, or belongs to, an object whose rule `is_stateful`
        self.is_callers_own = False  # a list or dict among the arguments, in which each call repeats every change
        self.is_counted = True  # by the budget of the walk
        self.is_remote = False  # reached from the definitions of an installed package, or through hidden state
        self.depth = 0
        if parent is not None:
            self.stateful = parent.stateful
            self.is_counted = parent.is_counted and not parent.stateful
            self.is_remote = parent.is_remote
            self.depth = parent.depth + 1

    @classmethod
    def of_formula(cls, source: Source, value: object) -> "Node":
        """For a number that the host computes from others. It is in no snapshot."""
        node = cls(value, None, source.step, source, "")
        node.kind = Kind.CONSTANT
        return node

    @property
    def label(self) -> str:
        """The expression by which the user would name this value."""
        if self.name is None:
            suffixes, node = [], self
            while node.name is None and node.parent is not None:
                suffixes.append(suffix(node.parent.value, node.step))
                node = node.parent
            self.name = (node.name or "") + "".join(reversed(suffixes))
        return self.name

    def children_at(self, step: Step) -> list["Node"]:
        """What the code has read from the place that a write at this step replaces."""
        steps = (step, Step(MEMBER, step.key)) if step.how == ATTR else (step,)
        return [self.children[each] for each in steps if each in self.children]

    def branches(self) -> list["Node"]:
        """The children of a pytree node."""
        return [child for step, child in self.children.items() if step != METADATA]

    @property
    def appends_and_names_items(self) -> bool:
        """Whether the code appends to this list, and also reads or assigns a position in it."""
        return ALL_ITEMS in self.written and any(
            step.how == ITEM and step != ALL_ITEMS for step in (*self.children, *self.written)
        )

    @property
    def is_behind_obstacle(self) -> bool:
        """Whether it was found only inside an object whose state is hidden."""
        return any(node.is_detached and node.step.how == READ for node in self.lineage())

    def lineage(self) -> Iterator["Node"]:
        """This node, its parent, and so on."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    def note_write(self, step: Step) -> None:
        if step not in self.written:
            self.written += (step,)


def suffix(parent: object, step: Step) -> str:
    """What this step adds to the label of the parent."""
    how, key = step
    if how == ITEM:
        fields = getattr(type(parent), "_fields", None)
        if fields and type(key) is int:
            return f".{fields[key]}"
        return f'["{key}"]' if type(key) is str else f"[{key!r:.40}]"
    if how not in (ATTR, SLOT, MEMBER) or step in _UNSPOKEN_STEPS or step == rules.for_value(parent).value_slot:
        return ""
    return f".{key}"


class Snapshot:
    """Everything that a walk found. Unless there is an `obstacle`, a trace can depend on nothing else."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.roots: dict[Source, Node] = {}
        self.obstacle: str | None = None  # why no guard can be built
        self.consumable: Node | None = None  # an iterator or generator, which reading changes
        self.scratch: set[Node] = set()  # cells whose changes mean nothing, and so are made on copies and dropped
        self.library_modules: set[str] = set()  # the names of those whose code can be reached
        self.unimported: set[str] = set()  # modules that the code may import, and whose data is not there yet
        self.trusted_names: dict[Source, object] = {}  # such as `jnp.sin`, which have no node and so no check
        # Places that the code writes, in objects that cannot be copied. A trace puts its stand-ins right there.
        self.lent: list[Node] = []
        # The places that the code assigns to, and those that it counts up. One place may be in both.
        self.assigned: set[tuple[Node, Step]] = set()
        self.counted: set[tuple[Node, Step]] = set()
        self.rebound_globals: set[Node] = set()  # written and read, so all who name one must share their globals
        self.addressed: set[Node] = set()  # objects whose `id` the code may see
        self.idle_generators: dict[
            Node, bytes
        ] = {}  # of installed packages, which are presumed unused, with their states
        self.oversized: set[Node] = set()  # containers with too many items to give each a node
        self.over_budget = False
        self.must_inline = False  # the call is part of a library's running method, and cannot be traced by itself
        # What any of the code that was reached may do:
        self.may_write = False
        self.tests_identity = False
        self.catches_errors = False
        self.overloads_operators = False
        self.reads_types = False  # with `type`, which no stand-in can answer for
        self.sees_addresses = False  # with `id` or `hash`
        self.evaluates_early = False  # with `jax.ensure_compile_time_eval`
        if _taken.nodes is not None:
            _taken.nodes.append(self.nodes)

    def note_import(self, name: str) -> None:
        if name not in sys.modules:
            self.unimported.add(name)

    def of_kind(self, *kinds: Kind) -> list[Node]:
        return [node for node in self.nodes if node.kind in kinds]

    def libraries(self) -> list[rules.LibraryRule]:
        """The libraries whose settings the call may read."""
        return [library for library in rules.libraries if library.may_be_used_by(self.library_modules)]

    def pinned(self) -> set[Node]:
        """The nodes that the function also reaches through something that cannot be copied."""
        return reachable([node for node in self.nodes if node.fixed], _held_by)

    def only_in_lent_places(self) -> set[Node]:
        return reachable(self.lent, _held_by) - reachable(self.roots.values(), _held_by)

    def holders(self, nodes: Iterable[Node]) -> set[Node]:
        """These nodes, and all that must be copied in order to replace them."""
        holders: dict[Node, list[Node]] = {}
        for holder in self.nodes:
            for node in _held_by(holder):
                holders.setdefault(node, []).append(holder)
        return reachable(nodes, lambda node: holders.get(node, ()))


class _Taken(threading.local):
    """The nodes of each snapshot that this thread has taken in its innermost `released` block."""

    nodes: list[list[Node]] | None = None


_taken = _Taken()


@contextlib.contextmanager
def released() -> Iterator[None]:
    """Unless the block raises, the snapshots that it takes let go of their values when it ends.

    Nodes refer to each other, so they would keep the user's arrays on the device until the next garbage collection.
    """
    outer, taken = _taken.nodes, list[list[Node]]()
    _taken.nodes = taken
    try:
        yield
    finally:
        _taken.nodes = outer
    for node in itertools.chain(*taken):
        node.value, node.item_keys = None, ()


def _held_by(node: Node) -> list[Node]:
    # Functions share a namespace, but each holds only the entries that it names.
    if node.target.kind is Kind.NAMESPACE:
        return []
    if node.kind is Kind.ALIAS:
        return [node.target]
    parts = (*node.children.values(), *node.globals)
    return [part for part in parts if part.kind is not Kind.NAMESPACE and not part.is_detached]


def reachable(start: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    pending = list(start)
    found = set(pending)
    while pending:
        for node in neighbours(pending.pop()):
            if node not in found:
                found.add(node)
                pending.append(node)
    return found
