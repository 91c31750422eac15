"""What all wrappers of one function share, and the registry that finds it."""

import collections
import functools
import logging
import types
import warnings
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import jax

from jaxstable import origins
from jaxstable.cache import store
from jaxstable.cache.counts import CacheInfo, Counts
from jaxstable.cache.reasons import DiskEvents, HostLines, Reason
from jaxstable.cache.table import Row
from jaxstable.capture import objects, rules, values
from jaxstable.capture.layouts import COMPOSITES
from jaxstable.capture.sources import CONTENTS
from jaxstable.compat import config
from jaxstable.errors import RecompileWarning
from jaxstable.guards import explanation
from jaxstable.programs.collection import ProgramCollection

if TYPE_CHECKING:
    from jaxstable.cache.runner import Runner
    from jaxstable.guards.explanation import Facts

# A function gets its warning when this many misses have come with few hits between them.
_MISSES_BEFORE_WARNING = 8
_HEALTHY_HITS_PER_MISS = 4
_CALLS_COMPARED = 16
_MAX_HEAVY_CALLS = 64
_MAX_FUNCTIONS = 8192
_MAX_LAYERS_SEARCHED = 64
_logger = logging.getLogger("jaxstable")


class FunctionCache:
    """The programs, counters and latest reason of one function, under whatever options it is wrapped."""

    def __init__(self, code: types.CodeType | None, owner: type | None) -> None:
        self.name = code.co_name if code else getattr(owner, "__name__", "function")
        self.title = f"{owner.__name__}.{self.name}" if owner and code else self.name
        self.bytecode = code.co_code if code else b""
        self.has_prefetched = False  # from the disk cache
        self.runners: dict[tuple, Runner] = {}
        self.programs = ProgramCollection()
        self._reset_records()

    def _reset_records(self) -> None:
        self.reason: Reason | None = None
        self.host_lines = HostLines(self.title)
        self.counts = Counts()
        self._recent_facts: collections.deque[Facts] = collections.deque(maxlen=_CALLS_COMPARED)
        self._has_evicted = False
        self._heavy_calls: collections.deque[int] = collections.deque(maxlen=_MAX_HEAVY_CALLS)  # hashes of their facts
        self.heavy_entries_made_again = 0
        self._hits_at_misses: collections.deque[int] = collections.deque(maxlen=_MISSES_BEFORE_WARNING)
        self._has_warned = False
        self._warned_of: set[Hashable] = set()

    def name_of(self, fun: object) -> str:
        """What JAX would call this form of the function in a module or a profile."""
        while isinstance(fun, functools.partial) and "__name__" not in vars(fun):
            fun = fun.func
        is_function = isinstance(fun, types.FunctionType | types.MethodType | functools.partial)
        return getattr(fun, "__name__", self.name) if is_function else self.name

    def definition_of(self, fun: object) -> str:
        """Where this form of the function stands. A notebook's cell may have moved it."""
        code, _ = identify(fun)
        return f"{self.name} at {code.co_filename}:{code.co_firstlineno}" if code else self.name

    def rows(self) -> list[Row]:
        return [row for runner in list(self.runners.values()) for row in runner.table.rows]

    def info(self) -> CacheInfo:
        counts = self.counts
        served = counts.served_by_evicted_rows + sum(row.served for row in self.rows())
        served += counts.loads - counts.refused_loads
        served += counts.host_calls - counts.host_calls_retraced - counts.host_calls_compiled
        return CacheInfo(
            hits=served - counts.resharded_after_guard,
            retraces=counts.found_programs - counts.resharded_after_trace + counts.host_calls_retraced,
            compiles=counts.compiles,
        )

    def explain(self) -> str:
        parts = [str(part) for part in (self.reason, self.host_lines) if part]
        return "\n".join(parts) or f"{self.title} has not been traced yet."

    def note_trace(self, is_new_program: bool, facts: "Facts", obstacle: str | None, may_warn: bool = True) -> None:
        with store.lock:
            if is_new_program:
                self.counts.new_programs += 1
            else:
                self.counts.found_programs += 1
            earlier = list(reversed(self._recent_facts))
            if facts:
                self._recent_facts.append(facts)
        self._report(Reason(self.title, is_new_program, facts, earlier, obstacle, self._has_evicted), may_warn)

    def note_resharding(self, placement: "Facts", before: "Facts", was_traced: bool) -> None:
        with store.lock:
            if was_traced:
                self.counts.resharded_after_trace += 1
            else:
                self.counts.resharded_after_guard += 1
        self._report(Reason(self.title, True, placement, [before]))

    def note_load(self, facts: "Facts") -> None:
        """An entry has come from the disk cache. Its call counts as a hit."""
        with store.lock:
            self.counts.loads += 1
            self._recent_facts.append(facts)
        self._report(Reason(self.title, False, facts, (), is_loaded=True), may_warn=False)

    def note_refused_load(self) -> None:
        """The trace that follows differs from that entry in nothing that its facts show."""
        with store.lock:
            self.counts.refused_loads += 1
            self._recent_facts.clear()

    def note_spared_compile(self) -> None:
        """The latest trace made a new program, whose executable the disk cache had all the same."""
        with store.lock:
            if self.reason is not None and self.reason.compiled:
                self.counts.new_programs -= 1
                self.counts.found_programs += 1
                self.reason = self.reason._replace(compiled=False, is_executable_loaded=True)

    def note_not_stored(self, problem: str | None) -> None:
        if problem is not None and self.reason is not None:
            self.reason = self.reason._replace(not_stored=problem)
            if (listener := DiskEvents.listener) is not None:
                listener.note_not_stored(self.title, problem)

    def note_heavy_entry(self, facts: "Facts") -> None:
        """Before the store takes an entry that keeps large arrays."""
        call = explanation.hash_of(facts)
        with store.lock:
            if call not in self._heavy_calls:
                self._heavy_calls.append(call)
            elif self._has_evicted and self.heavy_entries_made_again < _MAX_HEAVY_CALLS:
                self.heavy_entries_made_again += 1

    def note_eviction(self) -> None:
        self._has_evicted = True

    def drop_oldest_program(self) -> None:
        self.programs.drop_oldest()
        self._has_evicted = True

    def note_frozen_draw(self, module: str) -> None:
        self.warn_once(
            "draws",
            f"{self.title} draws from the global generator of `{module}`. As under jax.jit, the draw was made "
            "once, while tracing, and every call repeats it. Use jax.random with a key, or pass the draw in.",
        )

    def note_compared_table(self, name: str) -> None:
        self.warn_once(
            "tables",
            f"{self.title} reads `{name}`, a large NumPy array that can be written to, so every call compares all of "
            f"it with a copy. Make it a JAX array with jnp.asarray. Or, if it never changes, make it read-only with "
            f"`{name}.flags.writeable = False`, and likewise any array of which it is a view.",
        )

    def has_warned_of(self, topic: Hashable) -> bool:
        return topic in self._warned_of

    def warn_once(self, topic: Hashable, message: str) -> None:
        with store.lock:
            has_warned = topic in self._warned_of
            self._warned_of.add(topic)
        if not has_warned:
            _warn(message, UserWarning)

    def _report(self, reason: Reason, may_warn: bool = True) -> None:
        with store.lock:
            self.reason = reason
            should_warn = may_warn and not self._has_warned and self._keeps_missing()
            self._has_warned |= should_warn
        if _logger.isEnabledFor(logging.INFO):
            _logger.info(str(reason))
        if should_warn:
            _, retraces, compiles = self.info()
            done = f"compiled {compiles}" if compiles > retraces else f"traced {compiles + retraces}"
            _warn(f"{self.title} has been {done} times. {reason}", RecompileWarning)

    def _keeps_missing(self) -> bool:
        """To be called once for each miss."""
        hits = self._hits_at_misses
        hits.append(self.info().hits)
        return len(hits) == _MISSES_BEFORE_WARNING and hits[-1] - hits[0] < _HEALTHY_HITS_PER_MISS * len(hits)

    def clear(self) -> None:
        with store.lock:
            store.forget(self)
            for runner in self.runners.values():
                runner.reset()
            self.programs.clear()
            self._reset_records()


def _warn(message: str, category: type[Warning]) -> None:
    site = origins.user_site()
    warnings.warn_explicit(message, category, site.filename, site.line)


def identify(fun: Any) -> tuple[types.CodeType | None, type | None]:
    """The first code object of the user's behind a callable, and the type of its `self`."""
    pending = collections.deque([fun])
    owner = library_code = None
    for _ in range(_MAX_LAYERS_SEARCHED):
        if not pending:
            break
        fun = pending.popleft()
        cls = type(fun)
        if cls is types.FunctionType:
            if (wrapped := vars(fun).get("__wrapped__")) is not None:
                pending.appendleft(wrapped)
            elif not origins.is_library_function(fun):
                return fun.__code__, owner
            else:
                library_code = library_code or fun.__code__
                pending += filter(callable, (objects.read(cell, CONTENTS) for cell in fun.__closure__ or ()))
        elif cls is types.MethodType:
            owner = owner or type(fun.__self__)
            pending.appendleft(fun.__func__)
        elif cls is tuple:
            pending += fun
        elif issubclass(cls, functools.partial):
            pending.appendleft(fun.func)
        elif cls in COMPOSITES and objects.can_take_apart(fun):
            pending.appendleft(objects.read(fun, COMPOSITES[cls].steps[0]))
        elif issubclass(cls, jax.custom_jvp | jax.custom_vjp):
            pending.appendleft(fun.fun)
        elif issubclass(cls, type):
            owner = owner or fun
        elif callable(fun):
            owner = owner or cls
            pending.append(objects.class_attribute(cls, "__call__"))
    return library_code, owner


_functions: collections.OrderedDict[Hashable, FunctionCache] = collections.OrderedDict()
# The lookup tables of the wrappers, which are emptied when a function is forgotten.
shortcuts: list[dict] = []


@functools.lru_cache(1024)
def _is_notebook_cell(filename: str) -> bool:
    return filename.startswith("<") or any(library.is_cell_file(filename) for library in rules.libraries)


def function_of(fun: object) -> FunctionCache:
    code, owner = identify(fun)
    # In a notebook equal code counts as the same, so that a cell can be edited and run again under a new file name.
    is_in_file = code is not None and not _is_notebook_cell(code.co_filename)
    definition = code and ((code, code.co_filename) if is_in_file else values.without_lines(code))
    key = definition, owner and (owner.__module__, owner.__qualname__)
    function = _functions.get(key)
    if function is None:
        with store.lock:
            function = _functions.setdefault(key, FunctionCache(code, owner))
            if len(_functions) > _MAX_FUNCTIONS:
                _, oldest = _functions.popitem(last=False)
                oldest.clear()
                for shortcut in shortcuts:
                    shortcut.clear()
    return function


def clear_all() -> None:
    with store.lock:
        for function in {*_functions.values(), *store.functions_in_use()}:
            function.clear()


class _AllFunctions:
    """What `jax.clear_caches()` sees of us."""

    def cache_clear(self) -> None:
        clear_all()


_all_functions = _AllFunctions()  # JAX holds it only weakly
config.register_cache(_all_functions, "jaxstable")
