"""The state of one walk: its nodes, its budget, and the demands that are yet to be followed."""

import collections
import enum
import sys
import types
from collections.abc import Callable, Collection
from typing import NamedTuple

import jax

from jaxstable import origins
from jaxstable.capture import kinds, members, objects, rules, sources, values
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.capture.sources import ITEM, MEMBER, Source, Step
from jaxstable.capture.usage import WHOLE, Usage, Use
from jaxstable.capture.values import MISSING
from jaxstable.compat.classes import TraceState, is_other_jax_type

MAX_DEPTH = 200
# Arrays are cheap to guard and dear to retrace, so they take less of the budget.
ARRAYS_PER_OBJECT = 10
# Past an obstacle, this many objects that are `is_remote` are still followed.
_REMOTE_ALLOWANCE = 500


class Demand(NamedTuple):
    """The code of the function `user` uses the value of `node` in this way."""

    node: Node
    usage: Usage
    user: Node | None


class Walk:
    """Builds one `Snapshot`. Each object gets one node with children, and each demand is queued once.

    A walk for a branch looks for what can be changed, so it also passes the barriers of library rules.
    """

    def __init__(self, max_objects: int, is_for_branch: bool, also_read: Collection[tuple[Source, Step]] = ()) -> None:
        self.snapshot = Snapshot()
        self.is_for_branch = is_for_branch
        self.enters_keyed = False
        self.shares_containers = False  # the lists and dicts among the arguments are the caller's own
        self.draws_from_remote = is_for_branch  # from a random generator that `is_remote`
        self.overdraft = 0  # how many more budgets it may spend on code that writes
        self.max_objects = max_objects
        self.queue: collections.deque[Demand] = collections.deque()
        self.named_by_user: set[str] = set()  # every name and string in the user's code
        self.opaque: list[Node] = []  # whose treatment is yet to be settled
        self.global_writes: list[tuple[Node, Node, Step]] = []  # function or module, namespace, and entry
        self._also_read = also_read
        self._named: set[str] = set()  # the same for all code that has been read
        self._unnamed: dict[str, list[Callable[[], None]]] = {}
        self._read: set[object] = set()
        self._budget = max_objects * ARRAYS_PER_OBJECT
        self._remote_allowance = _REMOTE_ALLOWANCE
        self._demanded: set[tuple[Node, Usage, Node | None]] = set()
        # Nodes by the id of their value. A dict of globals may be in all three.
        self._objects: dict[int, Node] = {}
        self._namespaces: dict[int, Node] = {}
        self._known: dict[int, Node] = {}
        self._known_names: dict[str, int] = {}

    @property
    def is_over_budget(self) -> bool:
        return self._budget < 0

    def can_afford(self, node: Node) -> bool:
        """Whether to follow a demand. Once there can be no guard, that serves only to find what the code writes."""
        if node.stateful or not node.is_counted:  # or their updates would be lost
            return True
        if node.is_remote and (self.snapshot.obstacle or self.is_over_budget):
            cost = len(node.value) + 1 if type(node.value) in (list, tuple, dict) else 1
            is_affordable = cost <= self._remote_allowance
            self._remote_allowance -= cost if is_affordable else 0
            return is_affordable
        overdraft = self.overdraft if self.snapshot.may_write else 0
        return self._budget >= -overdraft * self.max_objects * ARRAYS_PER_OBJECT

    def is_first_read(self, what: object) -> bool:
        is_first = what not in self._read
        self._read.add(what)
        return is_first

    def access(self, holder: Node, step: Step, usage: Usage) -> Usage | None:
        """Note whether the code writes this part. Returns how it reads it, or None if the old value goes nowhere."""
        if usage.is_written:
            holder.note_write(step)
            if Use.ASSIGNED in usage.uses:
                self.snapshot.assigned.add((holder, step))
            if Use.COUNTED in usage.uses:
                self.snapshot.counted.add((holder, step))
            if self.must_read(holder, step):
                return WHOLE
            if Use.COUNTED in usage.uses and not _is_tally(holder.value, step):
                return WHOLE
        return usage if usage.is_read else None

    def must_read(self, holder: Node, step: Step) -> bool:
        """Whether an earlier trace has shown that the old value of this written part matters."""
        return (holder.source, step) in self._also_read

    def when_named(self, name: str, action: Callable[[], None]) -> None:
        """Act once some code has this name or string in it, or a string in the call's state spells it."""
        if name in self._named:
            action()
        else:
            self._unnamed.setdefault(name, []).append(action)

    def read_if_named(self, holder: Node, step: Step) -> None:
        def read() -> None:
            value = vars(holder.value)[step.key] if step.how == MEMBER else objects.read(holder.value, step)
            self.demand(self.child(holder, step, value, fixed=holder.kind is Kind.KNOWN), WHOLE)

        self.when_named(step.key, read)

    def note_names(self, names: frozenset[str]) -> None:
        names |= {members.READERS[name] for name in members.READERS if name in names}
        self._named |= names
        for name in sorted(names.intersection(self._unnamed)):
            for action in self._unnamed.pop(name, ()):
                action()

    def demand(self, node: Node, usage: Usage, user: Node | None = None) -> None:
        key = node, usage, user
        if key not in self._demanded and not (self.is_for_branch and _is_only_bookkeeping(node)):
            self._demanded.add(key)
            self.queue.append(Demand(*key))

    def refuse(self, node: Node | None, reason: str) -> None:
        """Note why there can be no guard. The walk goes on, as a trace needs its nodes all the same."""
        if self.snapshot.obstacle is None:
            self.snapshot.obstacle = f"`{node.label}` {reason}" if node else reason

    # Making nodes

    def new_root(self, source: Source, value: object, name: str) -> Node:
        node = Node(value, None, source.step, source, name)
        self.snapshot.nodes.append(node)
        return node

    def add_root(self, source: Source, value: object, usage: Usage, name: str) -> None:
        node = self.snapshot.roots[source] = self.new_root(source, value, name)
        node.fixed = source.step.how == sources.RESULT  # a library would go on using the original
        self.demand(self.classify(node), usage)

    def new_child(self, parent: Node, step: Step, value: object, name: str | None = None) -> Node:
        """A node that is not yet classified."""
        node = parent.children[step] = Node(value, parent, step, parent.source.then(step), name)
        self.snapshot.nodes.append(node)
        return node

    def child(self, parent: Node, step: Step, value: object, name: str | None = None, fixed: bool = False) -> Node:
        """The node that stands for this part of the parent, made if need be."""
        node = parent.children.get(step)
        if node is None:
            node = self.new_child(parent, step, value, name)
            node.fixed = fixed
            self.classify(node)
        return node.target

    def read_child(self, parent: Node, step: Step, name: str | None = None, fixed: bool = False) -> Node:
        return self.child(parent, step, objects.read(parent.value, step), name, fixed)

    def entry(self, mapping: Node, key: object, position: int, value: object) -> Node:
        """`child` for a mapping whose key may be any object."""
        step = Step(ITEM, key)
        if step not in mapping.children:
            node = self.new_child(mapping, step, value)
            node.source = mapping.source.then(sources.step_to_entry(key, position))
            self.classify(node)
        return mapping.children[step].target

    def classify(self, node: Node) -> Node:
        """Settle how a new node is compared. Returns the node that stands for its object."""
        value = node.value
        node.kind = kind = kinds.kind_of(value)
        if kind is Kind.KEYED and self.enters_keyed and objects.can_take_apart(value):
            node.kind = kind = Kind.OBJECT
        elif kind is Kind.OPAQUE and node.stateful and not self.is_for_branch and _is_passed_hijax_value(node):
            node.kind = kind = Kind.INPUT
        elif kind is Kind.IDENTITY and values.is_host_number(value) and not self.is_for_branch:
            value.need()  # a wrapper inside a trace keys on the number, so it must be a real one
        if node.is_counted:
            self._budget -= 1 if kind is Kind.ARRAY else ARRAYS_PER_OBJECT
        if node.depth > MAX_DEPTH:
            self.refuse(node, f"is nested more than {MAX_DEPTH} deep")
            node.kind = Kind.OPAQUE
        elif kind is Kind.KEYED:
            node.fixed = True
        elif kind in (Kind.FUNCTION, Kind.CELL, Kind.MODULE, Kind.OBJECT) or type(value) is jax.Ref:
            # Tuples and bound methods are made and dropped freely, so their identity means nothing.
            if type(value) not in (tuple, types.MethodType):
                node.target = self._objects.setdefault(id(value), node)
            if node.target is not node:
                node.kind = Kind.ALIAS
            elif kind is Kind.OBJECT:
                node.fixed |= not objects.can_copy(value)
                is_container = type(value) in (list, dict, tuple)
                node.stateful = node.stateful if is_container else rules.is_stateful(value)
            else:
                node.stateful = False
        return node.target

    def known(self, value: object) -> Node:
        """The node for the parts of an object whose identity other nodes have settled, such as a class."""
        node = self._known.get(id(value))
        if node is None:
            name = _importable_name(value)
            serial = self._known_names[name] = self._known_names.get(name, -1) + 1
            label = "" if type(value) is dict else getattr(value, "__name__", type(value).__name__)
            node = self._known[id(value)] = self.new_root(sources.start(sources.KNOWN, (name, serial)), value, label)
            node.kind, node.fixed, node.is_remote = Kind.KNOWN, True, _is_installed(value)
        return node

    def demand_class_of(self, value: object) -> None:
        self.demand(self.known(type(value)), WHOLE)

    def namespace(self, owner: Node, step: Step) -> Node:
        """The globals of a function or module."""
        node = owner.children.get(step)
        if node is None:
            namespace = objects.read(owner.value, step)
            node = self.new_child(owner, step, namespace, "")
            node.target = self._namespaces.setdefault(id(namespace), node)
            node.kind = Kind.NAMESPACE if node.target is node else Kind.ALIAS
            node.depth = 0
        return node.target

    def global_variable(self, owner: Node, step: Step, name: str, label: str) -> Node:
        namespace = self.namespace(owner, step)
        target = self.child(namespace, Step(ITEM, name), namespace.value.get(name, MISSING), label)
        owner.globals.append(namespace.children[Step(ITEM, name)])
        return target


def _is_passed_hijax_value(node: Node) -> bool:
    """Inside a stateful argument, JAX would trace it like the array of a Variable."""
    return is_other_jax_type(type(node.value)) and Source(node.source[:1]) in (sources.ARGS, sources.KWARGS)


def _is_installed(known: object) -> bool:
    if type(known) is dict:
        return origins.is_library_file(str(known.get("__file__")))
    return type(known) is types.FunctionType or (isinstance(known, type) and origins.is_installed_class(known))


def _is_tally(holder: object, step: Step) -> bool:
    """Whether this place holds a Python number, so that counting it up can stay a matter of the trace."""
    if isinstance(holder, collections.defaultdict | collections.Counter) and step.key not in holder:
        return getattr(holder, "default_factory", int) in (int, float)
    value = objects.read(holder, step)
    return value is MISSING or type(value) in values.PYTHON_SCALARS


def _is_only_bookkeeping(node: Node) -> bool:
    if type(node.value) is TraceState:
        return True
    return node.parent is not None and node.step == rules.for_value(node.parent.value).write_only_attribute


def _importable_name(value: object) -> str:
    """A name that is the same in every process. Two objects may share one."""
    if value is sys.modules:
        return "sys.modules"
    if type(value) is tuple:
        return _importable_name(value[0])
    if type(value) is dict:
        return f"globals of {value.get('__name__')}"
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, enum.Enum):
        return f"{_importable_name(type(value))}.{value.name}"
    return f"{origins.module_name_of(value)}.{getattr(value, '__qualname__', type(value).__qualname__)}"
