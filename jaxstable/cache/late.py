"""Code that a program runs after the trace is over: callbacks and derivative rules.

It reads the closure that was traced, not the caller's, so a program can serve another closure only
where the two are interchangeable.
"""

import gc
import types
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import jax

from jaxstable import origins
from jaxstable.capture import objects, sorts, values
from jaxstable.capture.bytecode import Use, summarize
from jaxstable.capture.graph import Kind
from jaxstable.capture.values import MISSING

_MAX_OBJECTS = 5_000


def _written_cells(function: Any) -> list[bool]:
    names = function.__code__.co_freevars
    if origins.is_library_function(function):
        return [False] * len(names)
    variables = summarize(function.__code__).variables
    return [Use.WRITTEN in variables[name].uses for name in names]


class Reach:
    """Everything that late code holds, not looking inside the objects whose ids are in `known`."""

    def __init__(self, code: Iterable[Any], known: Collection[int]) -> None:
        self.objects: dict[int, Any] = {}
        self.cells: list[tuple[types.CellType, Any]] = []  # only read, so their contents are what counts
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

    def _held_by_function(self, function: Any) -> list[Any]:
        if origins.is_library_export(function):
            return []
        held, is_users = [function.__defaults__, function.__kwdefaults__], not origins.is_library_function(function)
        for cell, is_written in zip(function.__closure__ or (), _written_cells(function)):
            held.append(contents := objects.read(cell, objects.CONTENTS))
            if is_written:
                self.objects[id(cell)] = cell
            elif is_users and contents is not MISSING:
                self.cells.append((cell, contents))
        if is_users:
            for name, usage in summarize(function.__code__).globals.items():
                held.append(found := function.__globals__.get(name, MISSING))
                # It goes on reading this namespace, whatever another one with the same contents holds.
                if Use.WRITTEN in usage.uses or not (found is MISSING or sorts.kind_of(found) is Kind.IDENTITY):
                    self.objects[id(function.__globals__)] = function.__globals__
        return held


def _may_hold_state(value: Any) -> bool:
    closed = type | types.ModuleType | jax.core.Trace
    return not (issubclass(type(value), closed) or values.is_array(value) or values.is_inert(value))


def interchangeable(kept: Sequence[Any], new: Sequence[Any]) -> bool:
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


def _part_pairs(a: Any, b: Any) -> list[tuple[Any, Any]] | None:
    """The parts on which two objects of one type must agree, or None if they are just different."""
    cls = type(a)
    if cls is types.FunctionType:
        if a.__code__ != b.__code__ or a.__globals__ is not b.__globals__:
            return None
        pairs = [(a.__defaults__, b.__defaults__), (_items(a.__kwdefaults__), _items(b.__kwdefaults__))]
        for x, y, is_written in zip(a.__closure__ or (), b.__closure__ or (), _written_cells(a)):
            if is_written and x is not y:
                return None
            held = [objects.read(cell, objects.CONTENTS) for cell in (x, y)]
            is_jaxs_own_table = origins.is_jax_file(a.__code__.co_filename) and type(held[0]) is type(held[1]) is dict
            pairs.append((_items(held[0]), _items(held[1])) if is_jaxs_own_table else (held[0], held[1]))
        return pairs
    is_jaxs_own = cls.__module__.startswith("jax.") and callable(a)
    if not objects.can_take_apart(a) or (objects.is_mutable(a) and not is_jaxs_own):
        return None
    first, second = objects.contents(a), objects.contents(b)
    if list(first) != list(second):
        return None
    keywords = objects.PARTIAL_STEPS[2]
    return [
        (_items(x), _items(y)) if step == keywords else (x, y) for (step, x), y in zip(first.items(), second.values())
    ]


def _items(table: dict | None) -> tuple:
    return tuple((table or {}).items())
