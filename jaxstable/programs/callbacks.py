"""Code that a program runs after the trace is over: callbacks and derivative rules.

It reads the closure that was traced, not the caller's, so a program can serve another closure only
where the two are interchangeable.
"""

import gc
import types
from collections.abc import Collection, Iterable, Sequence

import jax

from jaxstable import origins
from jaxstable.capture import kinds, objects, values
from jaxstable.capture.bytecode import summarize
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.capture.sources import CONTENTS, DICT, KEYWORD_DEFAULTS, PARTIAL_KEYWORDS, READ
from jaxstable.capture.values import MISSING
from jaxstable.compat import functions

_MAX_OBJECTS = 50_000  # the rules of one Diffrax solve hold about 6,000
_Pairs = list[tuple[object, object]]


class Holdings:
    """Everything that some callbacks or rules hold. It does not look inside the objects whose ids are `known`."""

    def __init__(self, code: Iterable[object], known: Collection[int]) -> None:
        self.objects: dict[int, object] = {}
        self.cells: list[tuple[types.CellType, object]] = []  # only read, so their contents are what counts
        self.is_complete = True
        pending = list(code)
        while pending:
            value = pending.pop()
            if id(value) in self.objects or values.is_constant(value):
                continue
            if len(self.objects) > _MAX_OBJECTS:
                self.is_complete = False
                return
            self.objects[id(value)] = value
            if type(value) is types.FunctionType:
                pending += self._held_by_function(value)
            elif id(value) not in known and _may_hold_state(value):
                pending += gc.get_referents(value)

    def _held_by_function(self, function: types.FunctionType) -> list[object]:
        if origins.is_library_export(function):
            return []
        is_users = not origins.is_library_function(function)
        held: list[object] = [function.__defaults__, function.__kwdefaults__]
        for cell, is_written in zip(function.__closure__ or (), _written_cells(function)):
            contents = objects.read(cell, CONTENTS)
            held.append(contents)
            if is_written:
                self.objects[id(cell)] = cell
            elif is_users and contents is not MISSING:
                self.cells.append((cell, contents))
        if is_users:
            for name, usage in summarize(function.__code__).globals.items():
                found = function.__globals__.get(name, MISSING)
                held.append(found)
                # It goes on reading this namespace, whatever another one with the same contents holds.
                if usage.is_written or not (found is MISSING or kinds.kind_of(found) is Kind.IDENTITY):
                    self.objects[id(function.__globals__)] = function.__globals__
        return held


def _written_cells(function: types.FunctionType) -> list[bool]:
    names = function.__code__.co_freevars
    if origins.is_library_function(function):
        return [False for _ in names]
    variables = summarize(function.__code__).variables
    return [variables[name].is_written for name in names]


def _may_hold_state(value: object) -> bool:
    is_closed = issubclass(type(value), type | types.ModuleType | jax.core.Trace)
    return not (is_closed or values.is_jax_value(value) or values.is_inert(value))


def mutable_nodes(snapshot: Snapshot) -> dict[int, Node]:
    """The objects of a snapshot that callbacks could share with the caller, by id."""
    always = (Kind.NUMPY, Kind.CELL, Kind.NAMESPACE, Kind.MODULE, Kind.OPAQUE, Kind.ARRAY)
    return {
        id(node.value): node
        for node in snapshot.nodes
        if node.kind in always
        or (node.kind in (Kind.OBJECT, Kind.FLAT) and objects.is_mutable(node.value) and not _is_wiring(node))
    }


def _is_wiring(node: Node) -> bool:
    """JAX's own callables, such as a `custom_vjp`, the tables of a function's attributes and keywords, and views."""
    if node.step.how == READ:
        return True
    if functions.is_jaxs_callable(node.value) or node.step in (DICT, KEYWORD_DEFAULTS, PARTIAL_KEYWORDS):
        return True
    cell = node.parent
    if type(node.value) is not set or cell is None or cell.kind is not Kind.CELL or cell.parent is None:
        return False
    return origins.module_name_of(cell.parent.value).startswith("jax.")  # the names in a checkpoint policy


def are_interchangeable(kept: Sequence[object], new: Sequence[object]) -> bool:
    """Whether calling the kept callbacks now does just what calling the new ones would."""
    pending, compared = list(zip(kept, new, strict=True)), set()
    while pending:
        a, b = pending.pop()
        if a is b or (id(a), id(b)) in compared:
            continue
        compared.add((id(a), id(b)))
        if values.is_constant(b):
            if values.differs(a, b):
                return False
        elif type(a) is not type(b) or (pairs := _part_pairs(a, b)) is None:
            return False
        else:
            pending += pairs
    return True


def _part_pairs(a: object, b: object) -> _Pairs | None:
    """The parts on which two objects of one type must agree, or None if they are just different."""
    if type(a) is types.FunctionType and type(b) is types.FunctionType:
        return _function_pairs(a, b)
    if not objects.can_take_apart(a) or (objects.is_mutable(a) and not functions.is_jaxs_callable(a)):
        return None
    first, second = objects.contents(a), objects.contents(b)
    if list(first) != list(second):
        return None
    return [
        (_items(first[step]), _items(second[step])) if step == PARTIAL_KEYWORDS else (first[step], second[step])
        for step in first
    ]


def _function_pairs(a: types.FunctionType, b: types.FunctionType) -> _Pairs | None:
    if values.code_differs(a.__code__, b.__code__) or a.__globals__ is not b.__globals__:
        return None
    pairs: _Pairs = [(a.__defaults__, b.__defaults__), (_items(a.__kwdefaults__), _items(b.__kwdefaults__))]
    for cell_a, cell_b, is_written in zip(a.__closure__ or (), b.__closure__ or (), _written_cells(a)):
        if is_written and cell_a is not cell_b:
            return None
        held_a, held_b = objects.read(cell_a, CONTENTS), objects.read(cell_b, CONTENTS)
        is_jaxs_own_table = origins.is_jax_file(a.__code__.co_filename) and type(held_a) is type(held_b) is dict
        pairs.append((_items(held_a), _items(held_b)) if is_jaxs_own_table else (held_a, held_b))
    return pairs


def _items(table: dict | None) -> tuple:
    return tuple((table or {}).items())
