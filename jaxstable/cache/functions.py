"""The per-function state of the cache: counters, programs, limits, and the registry that finds it."""

import collections
import functools
import logging
import threading
import types
import warnings
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax

from jaxstable import compat, origins, settings
from jaxstable.cache import misses
from jaxstable.cache.entry import Entry
from jaxstable.cache.programs import Programs
from jaxstable.capture import objects
from jaxstable.errors import RecompileWarning

_COMPILES_BEFORE_WARNING = 8
_CALLS_COMPARED = 16
_MAX_FUNCTIONS = 8192
_HEAVY_BYTES, _MAX_HEAVY = 1 << 20, 4

# Guards the bookkeeping only. Nothing is traced, compiled or run while it is held.
lock = threading.RLock()


class CacheInfo(NamedTuple):
    hits: int
    retraces: int
    compiles: int


def identify(fun: Any) -> tuple[types.CodeType | None, type | None]:
    """The first code object of the user's behind a callable, and the type of its `self`."""
    pending, owner, fallback = collections.deque([fun]), None, None
    for _ in range(64):
        if not pending:
            break
        fun = pending.popleft()
        cls = type(fun)
        if cls is types.FunctionType:
            wrapped, is_users = vars(fun).get("__wrapped__"), not origins.is_library_function(fun)
            if wrapped is not None:
                pending.appendleft(wrapped)
            elif is_users:
                return fun.__code__, owner
            else:
                fallback = fallback or fun.__code__
                pending += filter(callable, (objects.read(c, objects.CONTENTS) for c in fun.__closure__ or ()))
        elif cls is types.MethodType:
            owner = owner or type(fun.__self__)
            pending.appendleft(fun.__func__)
        elif cls is tuple:
            pending += fun
        elif issubclass(cls, functools.partial):
            pending.appendleft(fun.func)
        elif cls in objects.WRAPPERS:
            pending.appendleft(objects.read(fun, objects.WRAPPERS[cls].steps[0]))
        elif issubclass(cls, jax.custom_jvp | jax.custom_vjp):
            pending.appendleft(fun.fun)
        elif callable(fun):
            owner = owner or (fun if issubclass(cls, type) else cls)
            pending.append(objects.class_attribute(cls, "__call__") if not issubclass(cls, type) else None)
    return fallback, owner


class Function:
    """What all wrappers of one function share."""

    def __init__(self, code: types.CodeType | None, owner: type | None) -> None:
        self.name = code.co_name if code else getattr(owner, "__name__", "function")
        self.title = f"{owner.__name__}.{self.name}" if owner and code else self.name
        self.source = f"{self.name} at {code.co_filename}:{code.co_firstlineno}" if code else self.name
        self.tables: dict[Any, Any] = {}
        self.programs = Programs()
        self._reset()

    def _reset(self) -> None:
        self.settled_hits = self.retraces = self.compiles = 0
        self.reason: misses.Reason | None = None
        self.recent_facts: collections.deque[misses.Facts] = collections.deque(maxlen=_CALLS_COMPARED)
        self.has_evicted = self.has_warned = False

    def entries(self) -> list[Entry]:
        return [entry for table in list(self.tables.values()) for entry in table.entries]

    def info(self) -> CacheInfo:
        return CacheInfo(self.settled_hits + sum(entry.hits for entry in self.entries()), self.retraces, self.compiles)

    def explain(self) -> str:
        return str(self.reason) if self.reason else f"{self.title} has not been traced yet."

    def record(self, compiled: bool, facts: misses.Facts, obstacle: str | None) -> None:
        with lock:
            earlier = list(reversed(self.recent_facts))
            self.recent_facts += [facts] * bool(facts)
        self.report(misses.Reason(self.title, compiled, facts, earlier, obstacle, self.has_evicted))

    def report(self, reason: misses.Reason) -> None:
        with lock:
            self.reason = reason
            self.compiles += reason.compiled
            self.retraces += not reason.compiled
            should_warn = self.compiles >= _COMPILES_BEFORE_WARNING and not self.has_warned
            self.has_warned |= should_warn
        if misses.logger.isEnabledFor(logging.INFO):
            misses.logger.info(str(reason))
        if should_warn:
            site = origins.user_site()
            message = f"{self.title} has been compiled {self.compiles} times. {reason}"
            warnings.warn_explicit(message, RecompileWarning, site.filename, site.line)

    def clear(self) -> None:
        with lock:
            for entry in self.entries():
                _ranking.pop(entry, None)
            for table in self.tables.values():
                table.reset()
            self.programs.clear()
            _with_programs.pop(self, None)
            self._reset()


_functions: collections.OrderedDict[Hashable, Function] = collections.OrderedDict()
# Least recently used first. A hit only counts; the order catches up when something must go.
_ranking: collections.OrderedDict[Entry, Any] = collections.OrderedDict()
_with_programs: collections.OrderedDict[Function, int] = collections.OrderedDict()
shortcuts: list[dict] = []  # lookup tables of the wrappers, emptied when a function is forgotten


def function_of(fun: Any) -> Function:
    code, owner = identify(fun)
    # Equal code counts as the same, so that a notebook cell can be run again under a new file name.
    in_notebook = code is not None and (code.co_filename.startswith("<") or "ipykernel" in code.co_filename)
    key = (code, code and not in_notebook and code.co_filename, owner and (owner.__module__, owner.__qualname__))
    function = _functions.get(key)
    if function is None:
        with lock:
            function = _functions.setdefault(key, Function(code, owner))
            if len(_functions) > _MAX_FUNCTIONS:
                _functions.popitem(last=False)[1].clear()
                for shortcut in shortcuts:
                    shortcut.clear()
    return function


def _evict_one(candidates: list[Entry]) -> None:
    for entry in candidates:
        if entry.hits == entry.hits_when_ranked and entry is not candidates[-1]:
            break
        entry.hits_when_ranked = entry.hits
        _ranking.move_to_end(entry)
    else:
        entry = candidates[0]
    table = _ranking.pop(entry)
    table.remove(entry)
    table.function.settled_hits += entry.hits
    table.function.has_evicted = True


def admit_entry(table: Any, entry: Entry) -> None:
    with lock:
        table.add(entry)
        _ranking[entry] = table
        function = table.function
        if entry.stored_bytes > _HEAVY_BYTES:  # each holds copies of large NumPy arrays
            heavy = [each for each in function.entries() if each.stored_bytes > _HEAVY_BYTES]
            if len(heavy) > _MAX_HEAVY:
                _evict_one(heavy)
        while len(function.entries()) > settings.max_per_function():
            _evict_one([each for each, owner in _ranking.items() if owner.function is function])
        while len(_ranking) > settings.max_total():
            _evict_one(list(_ranking))


def note_programs(function: Function) -> None:
    """Bring the number of programs over all functions within the limit."""
    with lock:
        _with_programs[function] = len(function.programs)
        _with_programs.move_to_end(function)
        for _ in range(sum(_with_programs.values()) - settings.max_total()):
            oldest = next(each for each, count in _with_programs.items() if count)
            oldest.programs.drop_oldest()
            _with_programs[oldest] -= 1
            oldest.has_evicted = True
        for emptied in [each for each, count in _with_programs.items() if not count]:
            del _with_programs[emptied]


class _Everything:
    def cache_clear(self) -> None:
        with lock:
            for function in {*_functions.values(), *_with_programs, *(t.function for t in _ranking.values())}:
                function.clear()


_everything = _Everything()
compat.register_cache(_everything, "jaxstable")
