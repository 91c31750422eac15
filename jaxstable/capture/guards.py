"""Chooses the checks that show a call to be like the one of which a snapshot was taken."""

import collections
import gc
import types
import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxstable import compat, origins
from jaxstable.capture import arguments, flax_rules, objects, values
from jaxstable.capture.graph import BRANCH, METADATA, Kind, Node, Snapshot
from jaxstable.capture.guard_code import GuardCode, small_bytes
from jaxstable.capture.objects import ATTR, CLOSURE, ITEM, READ, SLOT
from jaxstable.capture.values import MISSING
from jaxstable.capture.walk import DICT, KEYS

# Attributes that the walk itself follows. Written out, they are read three times faster than by getattr.
_OWN_ATTRIBUTES = frozenset(
    "cell_contents __defaults__ __kwdefaults__ __globals__ __dict__ __func__ __self__ __wrapped__ "  # noqa: SIM905
    "func args keywords _raw_value _var_metadata".split()
)
_READ_ONCE = (Kind.CONSTANT, Kind.IDENTITY, Kind.ALIAS, Kind.CELL)


class Requirements(NamedTuple):
    """What a guard checks besides the snapshot itself."""

    by_type: Collection[Node]  # inputs of the program, which may take any value of their type
    checked_by_program: Collection[Node]  # those of them whose type the program can check
    like_arrays: Collection[Node]  # Python scalars that an array of the same type may replace
    top_level_only: bool
    witnesses: Sequence[tuple[types.CellType, Any]]  # cells that code in the program reads late


def _holds_only_flags(table: dict) -> bool:
    """Flax marks functions and Variables with tables of bools, which only it reads, and only for their truth."""
    return table.keys() <= flax_rules.FLAGS and all(type(item) is bool for item in table.values())


class GuardWriter(GuardCode):
    def __init__(self, snapshot: Snapshot, requirements: Requirements) -> None:
        super().__init__()
        self._snapshot, self._by_type = snapshot, requirements.by_type
        self._loaded: set[Node] = set()
        self._fields: dict[Node, str] = {}
        self._skipped: set[Node] = set()
        self._inlined: dict[Node, str] = {}
        self._settled: set[Node] = set()  # known to be the very objects that were traced
        self._checked_by_program, self._like_arrays = requirements.checked_by_program, requirements.like_arrays
        context = self.constant(compat.trace_context())
        self._check(f"(context := trace_context()) != {context}", "context", when_direct="False")
        self._check(f"prng_impl.value != {self.constant(compat.default_prng_impl.value)}", "prng_impl.value")
        if requirements.top_level_only:
            self._check("not is_top_level()", "None")
        if snapshot.may_use_flax and "flax_settings" not in snapshot.roots:
            self._check(flax_rules.ambient_test(self.constant), "None")
        if snapshot.may_use_flax and flax_rules.flags():
            self._check(flax_rules.flags_test(self.constant, snapshot.may_use_nnx), "None")
        for cell, held in requirements.witnesses:
            self._check(f"{self.constant(cell)}.cell_contents is not {self.constant(held)}", "None")
        for node in snapshot.nodes:
            if node not in self._skipped:
                self._load(node)
                self._guard(node)
        self._check_distinct()

    def variable(self, node: Node) -> str:
        if node.kind is Kind.TRUSTED:
            return self._identity(node.value)
        if node in self._settled:
            return self.constant(node.value)
        return node.step[1] if node.parent is None else self._inlined.get(node, f"v{node.index}")

    def _identity(self, value: Any) -> str:
        """An expression for this very object, which keeps a short-lived class or function no longer alive."""
        if isinstance(value, type | types.FunctionType) and "<locals>" in value.__qualname__:
            return f"{self.constant(weakref.ref(value))}()"
        return self.constant(value)

    def _load(self, node: Node) -> None:
        parent, (how, key), name = node.parent, node.step, self.variable(node)
        if parent is None and key == "flax_settings":
            self._assign("flax_settings = ambient()")
        if parent is None or node in self._loaded:
            return
        if parent in self._settled and node.kind in (Kind.CELL, Kind.NAMESPACE):
            self._settled.add(node)  # a function cannot be given other cells or globals
            return
        owner, is_absent = self.variable(parent), node.value is MISSING
        if how == (SLOT if parent.kind is Kind.TRUSTED else ATTR) and parent in self._fields:
            expression = f"{self._fields[parent]}[{self.constant(key)}]"
        elif how == READ:
            expression = f"{self.constant(key)}({owner})"
        elif how == CLOSURE:
            expression = f"{owner}.__closure__[{key}]"
        elif is_absent:
            expression = f"read({owner}, {self.constant(node.step)})"
        elif how == ITEM:
            expression = f"{owner}[{self.constant(key)}]"
        elif key in _OWN_ATTRIBUTES:
            expression = f"{owner}.{next(own for own in _OWN_ATTRIBUTES if own == key)}"
        else:
            expression = f"getattr({owner}, {self.constant(key)})"
        if node.kind is Kind.FUNCTION and self._is_method_of_lasting_class(node):
            self._check(f"{expression} is not {self.constant(node.value)}", "None")
            self._settled.add(node)
        elif node.kind in _READ_ONCE and node not in self._by_type:
            self._inlined[node] = expression
        else:
            self._assign(f"{name} = {expression}")

    def _is_method_of_lasting_class(self, node: Node) -> bool:
        """Such a function is not made again, and is cheaper to check as itself than by its content."""
        parent = node.parent
        assert parent is not None
        if parent.kind is Kind.CELL:  # behind a library's decorator
            return parent in self._settled and origins.is_library_function(parent.parent.value)  # type: ignore[union-attr]
        return parent.kind is Kind.TRUSTED and "<locals>" not in getattr(parent.value, "__qualname__", "<locals>")

    def _guard(self, node: Node) -> None:
        name, value, kind = self.variable(node), node.value, node.kind
        is_numpy_scalar = kind is Kind.INPUT and isinstance(value, np.generic)
        if node.by_identity:
            self._check(f"{name} is not {self.constant(value)}", "None")
        if value is MISSING and node.step[0] == ITEM and node.parent and type(node.parent.value) is dict:
            self._check(f"{self.constant(node.step[1])} in {self.variable(node.parent)}", "None")
        elif node.step == DICT and kind is Kind.OBJECT and node.whole and _holds_only_flags(value):
            self._check(f"{name} != {self.constant(dict(value))}", "None")
            self._skipped.update(node.children.values())
        elif (kind in (Kind.CONSTANT, Kind.SCALAR) or is_numpy_scalar) and node not in self._by_type:
            constant = self.constant(value)
            is_singleton = value is None or value is MISSING or type(value) is bool
            failed = f"{name} is not {constant}" + f" and differs({name}, {constant})" * (not is_singleton)
            if node.may_be_float:
                failed += f" and differs({name}, {self.constant(float(value))})"
            self._check(failed, name)
        elif node in self._like_arrays:
            cls, aval = self.constant(type(value)), self.constant(jax.typeof(value))
            self._check(f"type({name}) is not {cls} and input_differs({name}, {aval})", f"type({name})")
        elif kind is Kind.IDENTITY:
            expected = self._identity(value)
            self._check(f"{name} is not {expected}" + f" or {name} is None" * expected.endswith("()"), name)
        elif kind is Kind.ALIAS:
            self._check(f"{name} is not {self.variable(node.target)}", "None")
        elif kind in (Kind.INPUT, Kind.ARRAY, Kind.NUMPY):
            self._guard_array(node, name)
        elif kind is Kind.FUNCTION:
            code = self.constant(value.__code__)
            if node not in self._settled:
                self._check(f"type({name}) is not FunctionType", f"type({name})")
            elif origins.is_library_function(value):
                return
            self._check(f"{name}.__code__ is not {code} and {name}.__code__ != {code}", f"{name}.__code__")
        elif kind is Kind.METHOD:
            assert node.parent is not None
            owner = self.variable(node.parent)
            self._check(f"type({name}) is not MethodType or {name}.__self__ is not {owner}", "None")
        elif kind is Kind.NAMESPACE and node.whole:
            self._check(f"tuple({name}) != {self.constant(tuple(value))}", "None")
        elif kind is Kind.TRUSTED and node.whole:
            self._guard_members(node, name)
        elif kind not in (Kind.TRUSTED, Kind.NAMESPACE, Kind.CELL):
            if node.parent is not None or kind is not Kind.TREE:
                self._check(f"type({name}) is not {self._identity(type(value))}", f"type({name})")
            if kind is Kind.TREE:
                self._guard_tree(node, name)
            elif kind is Kind.FLAT:
                self._guard_flat(node, name)
            elif kind is Kind.OBJECT:
                self._guard_object(node, name)

    def _guard_members(self, node: Node, name: str) -> None:
        members = vars(node.value)
        if isinstance(node.value, type) and "<locals>" not in node.value.__qualname__:
            # The dict behind a class's read-only view of it. It is never replaced, and is quicker to read.
            self._fields[node] = self.constant(gc.get_referents(members)[0])
        else:
            self._fields[node] = f"members{node.index}"
            self._assign(f"members{node.index} = {name}.__dict__")
        self._check(f"len({self._fields[node]}) != {len(members)}", "None")

    def _guard_array(self, node: Node, name: str) -> None:
        value, cls = node.value, type(node.value)
        if node not in self._by_type and cls is np.ndarray:
            self._check(f"numpy_differs({name}, {self.constant(value.copy())})", "None")
            return
        aval = self.constant(jax.typeof(value))
        if node not in self._by_type:
            same, contents = self.constant(values.reference(value)), self.constant(small_bytes(value))
            self._check(
                f"({name} is not {same}() or {name} is None) and contents_differ({name}, {aval}, {contents})", "None"
            )
            return
        if cls is np.ndarray:
            shape, dtype = self.constant(value.shape), self.constant(value.dtype)
            quick = f"type({name}) is not {self.constant(cls)} or {name}.shape != {shape} or {name}.dtype != {dtype}"
        elif cls is compat.KeyArray:
            data = self.constant(compat.key_data_aval(value))
            quick = f"type({name}) is not {self.constant(cls)} or key_data_aval({name}) != {data}"
        else:
            quick = f"type({name}) is not ArrayImpl or {name}.aval is not {aval}"
        thorough = {Kind.INPUT: "input_differs", Kind.ARRAY: "array_differs"}.get(node.kind)
        when_direct = None
        if thorough and cls is compat.ArrayImpl and node in self._checked_by_program:
            when_direct = f"type({name}) is not ArrayImpl and {thorough}({name}, {aval})"
        self._check(f"({quick}) and {thorough}({name}, {aval})" if thorough else quick, name, when_direct)

    def _unpack(self, nodes: Sequence[Node | None], iterable: str) -> None:
        if any(nodes):
            self._loaded.update(filter(None, nodes))
            self._assign("".join(f"{self.variable(n) if n else '_'}, " for n in nodes) + f"= {iterable}")

    def _guard_tree(self, node: Node, name: str) -> None:
        branches = arguments.branches(node)
        if METADATA in node.children:
            self._loaded.add(node.children[METADATA])
            flatten = self.constant(compat.flattener(node.value))
            self._assign(f"items, {self.variable(node.children[METADATA])} = {flatten}({name})")
            name = "items"
            if not branches:
                self._check("tuple(items)", "None")
        else:
            self._check(f"len({name}) != {len(branches)}" if branches else name, f"len({name})")
        if type(node.value) is not dict or any(branch.step[0] == BRANCH for branch in branches):
            self._unpack(branches, name)

    def _guard_flat(self, node: Node, name: str) -> None:
        value, kinds = node.value, flax_rules.attribute_kinds(node.value)
        if kinds is not None:
            self._check(f"{name}._mapping != {self.constant(dict(kinds))}", "None")
        elif node.step == (SLOT, "_var_metadata") and _holds_only_flags(value):
            self._check(f"{name} != {self.constant(dict(value))}", "None")
        else:
            keys = tuple(value) if type(value) is dict else None
            items = tuple(value.values() if type(value) is dict else value)
            self._check(f"flat_differs({name}, {self.constant(keys)}, {self.constant(items)})", "None")

    def _guard_object(self, node: Node, name: str) -> None:
        value, cls = node.value, type(node.value)
        if cls in objects.OPTIONS:
            options = objects.OPTIONS[cls]
            self._check(f"{self.constant(options)}({name}) != {self.constant(options(value))}", "None")
        layout = objects.layout_of(cls)
        if not node.whole or layout is None:
            return
        if layout.is_mapping:
            self._guard_mapping(node, name, value, layout.base, ITEM)
        elif layout.is_sequence:
            size = layout.base.__len__(value)
            items = name if cls is layout.base else f"tuple({self.constant(layout.base.__iter__)}({name}))"
            self._check(f"len({items}) != {size}", f"len({items})")
            self._unpack([node.children.get((ITEM, n)) for n in range(size)], items)
        if layout.has_dict:
            is_custom = type(objects.class_attribute(cls, "__getattribute__")) is types.FunctionType
            fields, held = f"fields{node.index}", objects.instance_dict(value)
            self._assign(f"{fields} = instance_dict({name})" if is_custom else f"{fields} = {name}.__dict__")
            if flax_rules.is_unbound_linen_module(value):  # a dataclass, so the order of its fields is fixed
                self._check(f"len({fields}) != {len(held)}", "None")
                self._fields[node] = fields
            else:
                self._guard_mapping(node, fields, held, dict, ATTR)

    def _guard_mapping(self, node: Node, name: str, mapping: Any, base: Any, how: str) -> None:
        keys, is_exact = tuple(base.keys(mapping)), type(mapping) is base
        found = f"tuple({name if is_exact else f'{self.constant(base.keys)}({name})'})"
        if not keys and is_exact:
            self._check(name, "None")
        elif all(type(key) is str for key in keys):
            self._check(f"{found} != {self.constant(keys)}", found)
        elif KEYS not in node.children:
            self._check(f"differs({found}, {self.constant(keys)})", found)
        items = f"{name}.values()" if is_exact else f"{self.constant(base.values)}({name})"
        self._unpack([node.children.get((how, key)) for key in keys], items)

    def _check_distinct(self) -> None:
        """Objects that were two must not have become one, where the code could tell."""
        groups, tests_identity = collections.defaultdict(list), self._snapshot.tests_identity
        written = {type(node.value) for node in self._snapshot.nodes if node.written}
        for node in self._snapshot.nodes:
            cls = type(node.value)
            if node.kind is Kind.FUNCTION:
                groups[id(node.value.__code__)].append(node)
            elif node.kind in (Kind.ARRAY, Kind.NUMPY) and tests_identity:
                groups[0].append(node)
            elif node.kind in (Kind.OBJECT, Kind.FLAT) and objects.is_mutable(node.value):
                is_container = (cls in (list, dict, set) or node.kind is Kind.FLAT) and cls not in written
                if tests_identity or not is_container or (node.stateful and node.kind is Kind.OBJECT):
                    groups[id(cls)].append(node)
        for group in groups.values():
            names = [self.variable(node) for node in group]
            if len(names) == 2:
                self._check(f"{names[0]} is {names[1]}", "None")
            elif len(names) > 2:
                count = len({id(node.value) for node in group})
                self._check(f"len(set(map(id, ({', '.join(names)})))) != {count}", "None")
