"""Finds what a callable can read, following only the paths that its bytecode names."""

import abc
import array
import builtins
import collections
import contextlib
import dataclasses
import enum
import functools
import importlib.util
import inspect
import queue
import random
import sys
import types
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxstable import compat, origins
from jaxstable.capture import flax_rules, objects, sorts, values
from jaxstable.capture.bytecode import CALLED, WHOLE, Name, Usage, Use, summarize
from jaxstable.capture.graph import Kind, Node, Snapshot
from jaxstable.capture.objects import ATTR, CLOSURE, CONTENTS, ITEM, READ, SLOT, Step
from jaxstable.capture.values import MISSING

GLOBALS: Step = (ATTR, "__globals__")
DICT: Step = (ATTR, "__dict__")
FUNC: Step = (ATTR, "__func__")
KEYS: Step = (READ, tuple)
_ATTRIBUTE_COUNT: Step = (READ, objects.attribute_count)
_VIRTUAL_SUBCLASSES: Step = (READ, objects.virtual_subclass_count)

_MAX_DEPTH = 200
_ARRAYS_PER_OBJECT = 10  # arrays are cheap to guard and dear to retrace, so they count for less
_REFLECTIVE = frozenset(
    map(id, (globals, locals, eval, exec, __import__, importlib.import_module, sys._getframe))
) | frozenset(map(id, (inspect.currentframe, inspect.stack)))
_CONVERSIONS = frozenset(map(id, (bool, int, float, complex, np.array, np.asarray)))
_CONSUMABLE = (
    Iterator,
    queue.SimpleQueue,
    array.array,
    bytearray,
    np.random.Generator,
    np.random.RandomState,
    random.Random,
)
_WRITE_ONLY_METHODS: dict[type, tuple[str, ...]] = {
    list: ("append", "extend"),
    set: ("add",),
    collections.deque: ("append",),
}
_TALLIES = (collections.Counter, collections.defaultdict, collections.OrderedDict)
_FLAX_FREE = frozenset({"jax", "jaxlib", "jaxstable", "numpy", "scipy", "optax", "equinox"})
_DESCRIPTIVE = frozenset({"__annotations__", "__doc__", "__type_params__", "__orig_class__", "_jit_info"})
_ENUM_BOOKKEEPING = frozenset({"_name_", "__objclass__", "_sort_order_", "_inverted_"})
_OPERATORS = frozenset(
    f"__{side}{name}__"
    for name in ("add", "sub", "mul", "truediv", "floordiv", "pow", "matmul", "lt", "le", "gt", "ge")
    for side in ("", "r", "i")
)
_ARRAY_METADATA = frozenset({"shape", "ndim", "size"})
_STAGED_ATTRIBUTES = _ARRAY_METADATA | {"T", "astype", "at", "dot", "dtype", "max", "mean", "reshape", "sum"}


class Walk:
    """Builds a `Snapshot` breadth first, with no recursion.

    With `into_modules`, the walk also enters running linen modules, whose state a branch can change.
    """

    def __init__(self, budget: int, into_modules: bool = False) -> None:
        self.snapshot = Snapshot()
        self.into_modules = into_modules
        self._budget = self._limit = budget * _ARRAYS_PER_OBJECT
        self._seen: dict[int, Node] = {}
        self._trusted: dict[int, Node] = {}
        self._demanded: set[tuple[int, Usage, Node | None]] = set()
        # Data such as `__scales__` on a class is mostly some library's, so it counts only if the code names it.
        self._dunders: list[tuple[Node, str, Any]] = []
        self._named_dunders: set[str] = set()
        self._queue: collections.deque[tuple[Node, Usage, Node | None]] = collections.deque()

    def root(self, name: str, value: Any, usage: Usage = WHOLE, label: str | None = None) -> Node:
        node = self.snapshot.roots[name] = self.new_node(value, None, (READ, name), label or name)
        self.demand(self.classify(node), usage)
        return node

    def finish(self) -> Snapshot:
        while self._queue:
            node, usage, owner = self._queue.popleft()
            if self._budget >= 0 or node.stateful or not node.is_counted:
                self._apply(node, usage, owner)
            if self._named_dunders and not self._queue:
                self._read_named_dunders()
        if self._budget < 0:
            self.snapshot.over_budget = True
            self._refuse(None, f"it can reach more than {self._limit // _ARRAYS_PER_OBJECT:,} objects")
        return self.snapshot

    # Making nodes

    def new_node(self, value: Any, parent: Node | None, step: Step, name: str | None = None) -> Node:
        node = Node(len(self.snapshot.nodes), value, parent, step, name)
        self.snapshot.nodes.append(node)
        if parent is not None:
            parent.children[step] = node
        return node

    def child(self, parent: Node, step: Step, value: Any, name: str | None = None, fixed: bool = False) -> Node:
        node = parent.children.get(step)
        if node is None:
            node = self.new_node(value, parent, step, name)
            node.fixed = fixed
            self.classify(node)
        return node.target

    def classify(self, node: Node) -> Node:
        """Settle how a new node is compared. Returns the node that stands for its object."""
        value = node.value
        node.kind = kind = sorts.kind_of(value)
        if node.is_counted:
            self._budget -= 1 if kind is Kind.ARRAY else _ARRAYS_PER_OBJECT
        if node.depth > _MAX_DEPTH:
            self._refuse(node, f"is nested more than {_MAX_DEPTH} deep")
            node.kind = Kind.OPAQUE
        elif kind in (Kind.FUNCTION, Kind.CELL, Kind.MODULE, Kind.OBJECT) or type(value) is jax.Ref:
            # Tuples and bound methods are made and dropped freely, so their identity means nothing.
            if type(value) not in (tuple, types.MethodType):
                node.target = self._seen.setdefault(id(value), node)
            if node.target is not node:
                node.kind = Kind.ALIAS
            elif kind is Kind.OBJECT:
                node.fixed |= not objects.can_copy(value)
                is_container = type(value) in (list, dict, tuple)
                node.stateful = flax_rules.is_nnx_node(value) or (node.stateful and is_container)
            else:
                node.stateful = False
        return node.target

    def trusted(self, value: Any) -> Node:
        node = self._trusted.get(id(value))
        if node is None:
            name = "" if type(value) is dict else getattr(value, "__name__", type(value).__name__)
            node = self._trusted[id(value)] = self.new_node(value, None, (READ, None), name)
            node.kind, node.fixed = Kind.TRUSTED, True
        return node

    def _namespace(self, owner: Node, step: Step) -> Node:
        node = owner.children.get(step)
        if node is None:
            namespace = objects.read(owner.value, step)
            node = self.new_node(namespace, owner, step, "")
            # Kept apart from `_seen`: the same dict may also be reached as a plain value.
            node.target = self._seen.setdefault(-id(namespace), node)
            node.kind = Kind.NAMESPACE if node.target is node else Kind.ALIAS
            node.depth = 0
        return node.target

    def _global(self, owner: Node, step: Step, name: str, label: str) -> Node:
        namespace = self._namespace(owner, step)
        target = self.child(namespace, (ITEM, name), namespace.value.get(name, MISSING), label)
        owner.globals.append(namespace.children[ITEM, name])
        return target

    def _refuse(self, node: Node | None, reason: str) -> None:
        if self.snapshot.obstacle is None:
            self.snapshot.obstacle = f"`{node.label}` {reason}" if node else reason

    # Following uses

    def demand(self, node: Node, usage: Usage, owner: Node | None = None) -> None:
        """Note that the code of the function `owner` uses `node` in this way."""
        key = (node.index, usage, owner)
        if key not in self._demanded:
            self._demanded.add(key)
            self._queue.append((node, usage, owner))

    def _apply(self, node: Node, usage: Usage, owner: Node | None) -> None:
        self.snapshot.may_write |= usage.in_place and node.kind not in (Kind.CONSTANT, Kind.ARRAY)
        for alias in usage.aliases:
            self.demand(node, alias, owner)
        for name, slot in usage.passed_to:
            self._pass(self._resolve(owner, name), slot, node)
        uses, kind = usage.uses - {Use.WRITTEN}, node.kind
        if not uses and not usage.parts:
            return
        if kind in (Kind.CONSTANT, Kind.ARRAY, Kind.NUMPY):
            harmless = _STAGED_ATTRIBUTES if kind is Kind.ARRAY else _ARRAY_METADATA
            node.is_operand |= Use.OPERAND in uses
            node.is_converted |= (ATTR, "item") in usage.parts or (ATTR, "tolist") in usage.parts
            node.is_direct &= uses <= {Use.OPERAND} and all(
                key in harmless if how == ATTR else kind is Kind.ARRAY for how, key in usage.parts
            )
            if any(Use.WRITTEN in part.uses for part in usage.parts.values()):
                node.written += ((ITEM, ...),)
        elif kind is Kind.OPAQUE:
            self._use_opaque(node, usage)
        elif kind in (Kind.IDENTITY, Kind.TRUSTED):
            self._use_trusted(self.trusted(node.value), usage, owner, node)
        elif kind is Kind.MODULE:
            self._use_module(node, usage, owner)
        elif kind is Kind.FUNCTION:
            self._use_function(node, usage, owner)
        elif kind is Kind.METHOD:
            self._use_method(node, usage)
        elif kind is Kind.OBJECT:
            self._use_object(node, usage, owner)
        elif kind is Kind.CELL:
            self.demand(self.child(node, CONTENTS, objects.read(node.value, CONTENTS)), WHOLE)

    def _resolve(self, owner: Node | None, name: Name) -> Node | None:
        """The node of a callee that is named by a variable, or by attributes of modules."""
        if owner is None:
            return None
        first, *attributes = name.parts
        if name.is_global:
            node = self._global(owner, GLOBALS, first, first)
        else:
            node = self._free_variable(owner, owner.value.__code__.co_freevars.index(first))
        for attribute in attributes:
            if node.kind is Kind.MODULE:
                node = self._global(node, DICT, attribute, f"{node.label}.{attribute}")
            elif issubclass(type(node.value), types.ModuleType):
                node = self._library_attribute(self.trusted(node.value), attribute)
            else:
                return None
        return node

    def _pass(self, callee: Node | None, slot: int | str, node: Node) -> None:
        if callee is not None and type(callee.value) is types.MethodType:
            callee = self.child(callee, FUNC, callee.value.__func__, fixed=callee.kind is Kind.METHOD)
            slot = slot + 1 if isinstance(slot, int) else slot
        if callee is not None and not node.stateful and not values.is_tracer(node.value):
            function = vars(builtins).get(callee.step[1]) if callee.value is MISSING else callee.value
            node.fixed |= function is id and node.kind in (Kind.ARRAY, Kind.OBJECT)
            node.is_converted |= id(function) in _CONVERSIONS
        if callee is None:
            self.demand(node, WHOLE)
        elif callee.kind is Kind.FUNCTION and not origins.is_library_function(callee.value):
            self.demand(node, summarize(callee.value.__code__).parameter(slot), callee)
        elif node.kind not in (Kind.CONSTANT, Kind.ARRAY, Kind.NUMPY) or not sorts.takes_arrays(callee):
            self.demand(node, WHOLE)

    def _use_opaque(self, node: Node, usage: Usage) -> None:
        cls = type(node.value)
        if issubclass(cls, _CONSUMABLE):
            self.snapshot.consumable = node
            self._refuse(node, f"is a {cls.__name__}, which changes when it is used")
        else:
            self._refuse(node, f"is a {cls.__name__}, whose state is hidden from Python")

    # Libraries and classes

    def _note_package(self, module_name: Any) -> None:
        package = str(module_name).partition(".")[0]
        if package not in _FLAX_FREE and package not in sys.stdlib_module_names:
            self.snapshot.may_use_flax = True
            self.snapshot.may_use_nnx |= not str(module_name).startswith(flax_rules.LINEN_MODULES)

    def _library_attribute(self, holder: Node, name: str) -> Node:
        value = objects.read(holder.value, (ATTR, name))
        is_code = issubclass(type(value), types.ModuleType) or callable(value)
        is_users = sorts.kind_of(value) is not Kind.IDENTITY and not sorts.is_library_method(value)
        if is_code and not is_users and origins.is_stateless_package(sorts.module_name(holder.value)):
            return self.trusted(value)
        return self.child(holder, (ATTR, name), value, fixed=True)

    def _use_trusted(self, node: Node, usage: Usage, owner: Node | None, reached_as: Node) -> None:
        value, escapes = node.value, bool(usage.uses - {Use.WRITTEN})
        cls = type(value)
        if id(value) in _REFLECTIVE and not (value is locals and sorts.has_pytests_locals(owner)):
            self._refuse(reached_as, "gives access to variables that the code does not name")
        self.snapshot.evaluates_early |= value is jax.ensure_compile_time_eval or value is jax.core.eval_context
        if cls is abc.ABCMeta and reached_as is not node and Use.WHOLE in usage.uses:  # as by `isinstance`
            self.child(node, _VIRTUAL_SUBCLASSES, objects.virtual_subclass_count(value), fixed=True)
        if issubclass(cls, type) and not origins.is_library_class(value):
            self._use_class(node, usage, owner)
        elif issubclass(cls, enum.Enum):
            self.demand(self.trusted(cls), WHOLE)
            self.child(node, _ATTRIBUTE_COUNT, objects.attribute_count(value), fixed=True)
            for name, item in list(vars(value).items()):
                if name not in _ENUM_BOOKKEEPING:
                    self.demand(self.child(node, (ATTR, name), item, fixed=True), WHOLE)
        elif issubclass(cls, type | types.ModuleType) or value is jax.config:
            self._note_package(sorts.module_name(value))
            if issubclass(cls, types.ModuleType) and escapes and not origins.is_library_module(value):
                self._refuse(reached_as, "is a module of a custom type")
            for step, part in usage.parts.items():
                node.written += (step,) * (Use.WRITTEN in part.uses)
                if step[0] != ATTR or not part.is_read:
                    continue
                if value is jax.config and callable(objects.read(value, step)):
                    self._refuse(reached_as, "is read or changed through a method")
                else:
                    self.demand(self._library_attribute(node, step[1]), part, owner)
        elif not values.is_inert(value):
            self._note_package(getattr(value, "__module__", None))
            if cls is types.FunctionType:
                self._use_library_globals(value)

    def _use_library_globals(self, function: Any) -> None:
        """Guard the plain data in the globals of an unfamiliar library, such as the user's own package."""
        package = sorts.module_name(function).partition(".")[0]
        if origins.is_stateless_package(package):
            return
        namespace = self.trusted(function.__globals__)
        for name, usage in summarize(function.__code__).globals.items():
            value = function.__globals__.get(name)
            if type(value) is types.FunctionType and sorts.module_name(value).partition(".")[0] == package:
                self.demand(self.trusted(value), CALLED)
            elif sorts.is_plain_data(value):
                self.demand(self.child(namespace, (ITEM, name), value, name, fixed=True), usage)

    def _use_class(self, node: Node, usage: Usage, owner: Node | None) -> None:
        cls, whole = node.value, bool(usage.uses - {Use.WRITTEN})
        for step, part in usage.parts.items():
            node.written += (step,) * (Use.WRITTEN in part.uses)
            if not part.is_read:
                continue
            member = objects.class_attribute(cls, step[1]) if step[0] == ATTR else MISSING
            if member is MISSING or (sorts.is_descriptor(member) and type(member) not in sorts.PLAIN_DESCRIPTORS):
                whole = True
            else:
                self.demand(self.child(node, step, objects.read(cls, step), fixed=True), part, owner)
        if whole:
            for base in (*cls.__mro__, type(cls)):
                self._read_whole_class(self.trusted(base))

    def _read_whole_class(self, node: Node) -> None:
        cls = node.value
        if node.whole or origins.is_library_class(cls):
            self._note_package(cls.__module__ if not node.whole else "jax")
            return
        node.whole = True
        members = dict(vars(cls))
        self.snapshot.overloads_operators |= not _OPERATORS.isdisjoint(members)
        for name, member in members.items():
            if sorts.is_class_boilerplate(cls, name, member):
                if sorts.may_be_users_dunder(name, member):
                    self._dunders.append((node, name, member))
                continue
            child = self.child(node, (SLOT, name), member, fixed=True)
            if sorts.is_generated(member):
                child.kind = Kind.IDENTITY if child.parent is node else child.kind
            else:
                self.demand(child, WHOLE)
        for field in members.get("__dataclass_fields__", {}).values():
            factory = field.default_factory
            if factory is not dataclasses.MISSING and factory not in (list, dict, set):
                holder = self.trusted(field)
                self.demand(self.child(holder, (ATTR, "default_factory"), factory, fixed=True), CALLED)

    def _read_named_dunders(self) -> None:
        for node, name, member in self._dunders:
            if name in self._named_dunders:
                self.demand(self.child(node, (SLOT, name), member, fixed=True), WHOLE)

    def use_class_of(self, value: Any) -> None:
        self.demand(self.trusted(type(value)), WHOLE)

    # Modules and functions

    def _use_module(self, node: Node, usage: Usage, owner: Node | None) -> None:
        namespace, whole = self._namespace(node, DICT), bool(usage.uses - {Use.WRITTEN})
        for (how, name), part in usage.parts.items():
            namespace.written += ((ITEM, name),) * (Use.WRITTEN in part.uses)
            if how != ATTR or name == "__dict__" or (name not in namespace.value and "__getattr__" in namespace.value):
                whole = True
            elif part.is_read:
                self.demand(self._global(node, DICT, name, f"{node.label}.{name}"), part, owner)
        if whole and not namespace.whole:
            node.fixed = namespace.whole = True
            for name in list(namespace.value):
                if not name.startswith("__") or name == "__getattr__":
                    self.demand(self._global(node, DICT, name, f"{node.label}.{name}"), WHOLE)

    def _cell(self, function: Node, position: int) -> Node:
        name = function.value.__code__.co_freevars[position]
        is_scratch = compat.normalises(function.value, name)
        if origins.is_library_function(function.value):
            name = f"{function.label}.<{name}>" if function.depth < 8 else f"<{name}>"
        cell = self.child(function, (CLOSURE, position), function.value.__closure__[position], name)
        if is_scratch:
            self.snapshot.scratch.add(cell)
        return cell

    def _free_variable(self, function: Node, position: int) -> Node:
        cell = self._cell(function, position)
        return self.child(cell, CONTENTS, objects.read(cell.value, CONTENTS))

    def _use_function(self, node: Node, usage: Usage, owner: Node | None) -> None:
        function, is_library = node.value, origins.is_library_function(node.value)
        for step, part in usage.parts.items():
            node.written += (step,) * (Use.WRITTEN in part.uses)
            if step[1] in ("__globals__", "__closure__", "__builtins__"):
                self._refuse(node, f"is inspected through {step[1]}")
            elif step[0] == ATTR and part.is_read:
                self.demand(self.child(node, step, objects.read(function, step)), part, owner)
        if Use.WHOLE in usage.uses and not is_library:
            self.demand(self.child(node, DICT, vars(function)), WHOLE)
        if node.whole or not usage.uses - {Use.WRITTEN}:
            return
        node.whole = True
        if is_library:
            self._note_package(sorts.module_name(function))
            self._use_library_globals(function)
            for position in range(len(function.__closure__ or ())):
                self.demand(self._free_variable(node, position), WHOLE)
            for step in (objects.DEFAULTS, objects.KEYWORD_DEFAULTS):
                if (defaults := objects.read(function, step)) is not None:
                    self.demand(self.child(node, step, defaults), WHOLE)
        else:
            self._read_user_function(node)

    def _read_user_function(self, node: Node) -> None:
        function, snapshot = node.value, self.snapshot
        code, summary = function.__code__, summarize(function.__code__)
        snapshot.may_write |= summary.may_write
        snapshot.catches_errors |= summary.catches_errors
        snapshot.tests_identity |= summary.tests_identity
        self._named_dunders |= summary.dunders
        if summary.reads_frame:
            self._refuse(node, "calls vars(), which gives access to variables that the code does not name")
        for position, name in enumerate(code.co_freevars):
            usage = summary.variables[name]
            self._cell(node, position).written += (CONTENTS,) * (Use.WRITTEN in usage.uses)
            if usage.is_read:
                self.demand(self._free_variable(node, position), usage, node)
        for name, usage in summary.globals.items():
            self._namespace(node, GLOBALS).written += ((ITEM, name),) * (Use.WRITTEN in usage.uses)
            if not usage.is_read:
                continue
            found = self._global(node, GLOBALS, name, name)
            if found.value is MISSING and name in function.__builtins__:
                builtin = function.__builtins__[name]
                found = self.trusted(builtin)
                if sorts.kind_of(builtin) is not Kind.IDENTITY:
                    found = self.child(self.trusted(function.__builtins__), (ITEM, name), builtin, name, True)
            self.demand(found, usage, node)
        for name in summary.imports:
            self._use_import(node, name)
        defaults = function.__defaults__ or ()
        self._pass_items(node, objects.DEFAULTS, node, code.co_argcount - len(defaults))
        if code.co_kwonlyargcount:
            self._pass_items(node, objects.KEYWORD_DEFAULTS, node)

    def _use_import(self, function: Node, name: str) -> None:
        with contextlib.suppress(ImportError):
            name = importlib.util.resolve_name(name, function.value.__globals__.get("__package__"))
        module = sys.modules.get(name)
        if module is None:
            self._refuse(function, f"imports {name} as it runs")
        elif origins.is_library_module(module):
            self._note_package(name)
        else:
            for prefix in {name, name.partition(".")[0]}:
                holder = self.trusted(sys.modules)
                self.demand(self.child(holder, (ITEM, prefix), sys.modules[prefix], prefix, True), WHOLE)

    def _pass_items(self, holder: Node, step: Step, callee: Node, first_position: int = 0) -> None:
        """Follow the items of a tuple or dict of bound arguments into the parameters of `callee`."""
        bound = objects.read(holder.value, step)
        node = self.child(holder, step, bound)
        if node.kind is Kind.CONSTANT and any(type(item) is float for item in bound or ()):
            node.kind = Kind.OBJECT  # so that each float can become an input by itself
        if node.kind is Kind.OBJECT:
            node.whole = True
            for (_, key), item in objects.contents(bound).items():
                slot = key + first_position if type(key) is int else key
                name = sorts.parameter_name(callee.value, slot)
                self._pass(callee, slot, self.child(node, (ITEM, key), item, name))

    def _use_method(self, node: Node, usage: Usage) -> None:
        assert node.parent is not None
        function = self.child(node, FUNC, node.value.__func__, fixed=True)
        self.demand(function, CALLED if usage.uses == {Use.CALLED} and not usage.parts else WHOLE)
        self._pass(function, 0, node.parent)
        if usage.parts:
            self.demand(node.parent, WHOLE)

    # Instances and containers

    def _use_object(self, node: Node, usage: Usage, owner: Node | None) -> None:
        value, uses = node.value, usage.uses - {Use.WRITTEN}
        cls = type(value)
        if cls is types.MethodType and not usage.parts:
            function = self.child(node, FUNC, value.__func__)
            self.demand(function, CALLED)
            self._pass(
                function, 0, self.child(node, (ATTR, "__self__"), value.__self__, "self" * (not node.depth) or None)
            )
        elif cls in (functools.partial, jax.tree_util.Partial) and uses == {Use.CALLED} and not usage.parts:
            func, args, keywords = objects.PARTIAL_STEPS
            callee = self.child(node, func, objects.read(value, func))
            self.demand(callee, CALLED)
            self._pass_items(node, args, callee)
            self._pass_items(node, keywords, callee)
        elif uses - {Use.CALLED} or not sorts.has_plain_attributes(value):
            self._read_whole(node)
            for step, part in usage.parts.items() if cls is compat.JitFunction else ():
                if step[0] == ATTR and part.is_read and not hasattr(cls, step[1]):
                    self.demand(self.child(node, step, objects.read(value, step), fixed=True), part, owner)
        else:
            if uses:
                self._use_special_method(node, "__call__")
            for step, part in usage.parts.items():
                if not (self._use_item if step[0] == ITEM else self._use_attribute)(node, step, part, owner):
                    self._read_whole(node)

    def _use_special_method(self, node: Node, name: str) -> None:
        cls = type(node.value)
        method = objects.class_attribute(cls, name)
        if type(method) is not types.FunctionType or origins.is_library_function(method):
            self._read_whole(node)
            return
        function = self.child(self.trusted(cls), (ATTR, name), method, fixed=True)
        self.demand(function, CALLED)
        self._pass(function, 0, node)

    def _use_item(self, node: Node, step: Step, usage: Usage, owner: Node | None) -> bool:
        cls, key = type(node.value), step[1]
        is_tally = cls in _TALLIES and not usage.is_read
        if cls is not dict and not is_tally and not (cls in (list, tuple) and type(key) is int and key >= 0):
            return False
        node.written += (step,) * (Use.WRITTEN in usage.uses)
        if usage.is_read:
            self.demand(self.child(node, step, objects.read(node.value, step)), usage, owner)
        return True

    def _use_attribute(self, node: Node, step: Step, usage: Usage, owner: Node | None) -> bool:
        """Follow one attribute. Returns False if code that we cannot follow may run."""
        value, name = node.value, step[1]
        cls, layout = type(value), objects.layout_of(type(value))
        assert layout is not None
        if name in _WRITE_ONLY_METHODS.get(cls, ()):
            node.written += ((ITEM, ...),)
            return usage.uses == {Use.CALLED} or Use.WHOLE in usage.uses
        member = objects.class_attribute(cls, name)
        if name in layout.slots:
            step = (SLOT, name)
        elif type(member).__name__ == "_tuplegetter":
            step = (ITEM, cls._fields.index(name))
        elif type(member) is property and Use.WRITTEN not in usage.uses:
            holder = self.child(self.trusted(cls), step, member, fixed=True)
            getter = self.child(holder, (ATTR, "fget"), member.fget, fixed=True)
            self.demand(getter, CALLED)
            self._pass(getter, 0, node)
            # What the getter returns escapes from it, and so is read whole.
            return True
        elif sorts.is_descriptor(member) and type(member) not in sorts.PLAIN_DESCRIPTORS:
            return False
        if Use.WRITTEN in usage.uses:
            if type(objects.class_attribute(cls, "__setattr__")) is types.FunctionType:
                return False
            node.written += (step,)
        if not usage.is_read:
            return True
        on_instance = step[0] != ATTR or (layout.has_dict and name in objects.instance_dict(value))
        if not on_instance and member is MISSING and hasattr(cls, "__getattr__"):
            return False
        found = objects.read(value, step)
        if step not in node.children and not on_instance and type(member) is types.FunctionType:
            self.new_node(found, node, step).kind = Kind.METHOD
        self.demand(self.child(node, step, found, fixed=not on_instance), usage, owner)
        return True

    def _read_whole(self, node: Node) -> None:
        if (node.index, WHOLE, node) in self._demanded:
            return
        self._demanded.add((node.index, WHOLE, node))
        value = node.value
        cls, layout = type(value), objects.layout_of(type(value))
        if cls in objects.WRAPPERS:
            for step, part in objects.contents(value).items():
                self.demand(self.child(node, step, part), WHOLE)
            return
        assert layout is not None
        if flax_rules.is_scope(value) and not self.into_modules:
            self.snapshot.must_inline |= value.mutable is not False or bool(value.rngs)
            self._refuse(node, "belongs to a bound Flax module; call `apply` on the unbound module instead")
            return
        if cls not in (list, tuple, dict):
            self.use_class_of(value)
        node.whole = True
        if (layout.is_mapping or layout.is_sequence) and not self._read_items(node, layout):
            return
        if flax_rules.attribute_kinds(value) is not None and not node.children:
            node.kind = Kind.FLAT
            return
        ignored = flax_rules.LINEN_BOOKKEEPING if flax_rules.is_unbound_linen_module(value) else ()
        parts = {(SLOT, name): MISSING for name in layout.slots if not flax_rules.is_nnx_bookkeeping(name)}
        for step, part in {**parts, **objects.contents(value)}.items():
            if step[0] == ATTR and (step[1] in ignored or step[1] in _DESCRIPTIVE):
                continue
            if step == (SLOT, flax_rules.VARIABLE_VALUE) and flax_rules.is_variable(value):
                self.variable_value(self.new_node(part, node, step))
            else:
                self.demand(self.child(node, step, part, fixed=layout.base in (set, frozenset)), WHOLE)

    def variable_value(self, node: Node) -> None:
        self.demand(self.classify(node), WHOLE)

    def _read_items(self, node: Node, layout: objects.Layout) -> bool:
        """Returns whether the items need nodes of their own."""
        value, base = node.value, layout.base
        items = base.values(value) if layout.is_mapping else base.__iter__(value)
        size = base.__len__(value)
        if size * _ARRAYS_PER_OBJECT > self._limit and node.is_counted:
            sample = next(iter(base.values(value) if layout.is_mapping else base.__iter__(value)))
            if size > self._limit or not values.is_array(sample):
                self._refuse(node, f"has {size:,} entries, too many to compare on every call")
                node.whole = False  # nor to watch for writes
                return False
        plain_keys = not layout.is_mapping or all(map(values.is_constant, base.keys(value)))
        is_large = (size > 8 or node.stateful) and type(value) in (list, dict, set)
        if is_large and plain_keys and not node.children and all(map(values.is_constant, items)):
            node.kind = Kind.FLAT
            return False
        if not plain_keys:
            self.demand(self.child(node, KEYS, tuple(value), fixed=True), WHOLE)
        return True
