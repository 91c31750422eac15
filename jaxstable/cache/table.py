"""The entries of one function under one set of options, and the path of a call through the three rungs."""

import functools
import inspect
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jaxstable import compat, fresh, origins, settings
from jaxstable.cache import entry as entries
from jaxstable.cache import functions, misses, placement, programs
from jaxstable.cache.attempt import Request
from jaxstable.cache.entry import Entry
from jaxstable.cache.hoisting import Lessons
from jaxstable.cache.tracing import Tracing
from jaxstable.cache.transform import Transform
from jaxstable.capture import flax_rules, values
from jaxstable.capture.arguments import CallWalk
from jaxstable.capture.graph import Kind, Snapshot
from jaxstable.capture.guard_code import Miss, direct_form

COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
_EMPTY = Entry()
_MAX_DETOURS = 1024
_SHORT_WALK = 200
_MAX_TABLES = 256


def _collect(*operands: Any) -> tuple:
    return operands


def _hint(miss: Miss) -> Hashable:
    """Names a way of failing a guard. Only a shortcut, since the entry that it leads to has its own."""
    found = miss.found
    if type(found) is compat.ArrayImpl:
        return miss.check, id(found.aval)  # JAX interns them
    if values.is_array(found) or type(found) is np.ndarray:
        return miss.check, found.shape, found.dtype
    if type(found) is tuple and not values.is_constant(found):  # a trace context
        return miss.check, tuple(map(id, found))
    try:
        return miss.check, hash(found) if values.is_constant(found) else id(found)
    except TypeError:  # such as a slice
        return miss.check


def _remember(shortcuts: dict[Hashable, Entry], hint: Hashable, entry: Entry) -> None:
    if len(shortcuts) > _MAX_DETOURS:
        shortcuts.clear()
    shortcuts[hint] = entry


class Table:
    def __init__(self, function: functions.Function, transform: Transform) -> None:
        self.function, self.transform = function, transform
        self._names: dict[Any, Sequence[str]] = {}
        self._bound: dict[Hashable, Table] = {}
        # Wrappers hold `call`. It is a partial because that can be pointed at another function, at no cost to a call.
        self.call = functools.partial(self._call_recent)
        self.reset()

    def reset(self) -> None:
        self.recent = _EMPTY
        self.entries: tuple[Entry, ...] = ()
        self.lessons = Lessons()
        self._is_uniform = True  # all calls so far had one trace context and the same argument types
        self._direct_forms: dict[Entry, Callable] = {}
        self._route_to(self._call_recent)

    def _route_to(self, function: Callable) -> None:
        self.call.__setstate__((function, (), None, None))  # type: ignore[attr-defined]

    def _go_direct(self, entry: Entry, source: str) -> None:
        with functions.lock:
            if entry not in self._direct_forms and entry is self.recent:
                names = dict(program=entry.execute, counter=entry, on_error=self._recover, on_miss=self._leave_direct)
                self._direct_forms[entry] = direct_form(source, entry.guard, **names)
            self._route_to(self._direct_forms.get(entry, self._call_recent))

    def _leave_direct(self, fun: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        self._route_to(self._call_recent)
        return self._call_recent(fun, *args, **kwargs)

    def _stay_indirect(self) -> None:
        """A program refuses a call by an exception, which is too slow for calls that alternate."""
        self._is_uniform = False
        self._route_to(self._call_recent)

    def for_method(self, method: types.MethodType) -> "Table":
        """The table for this function once it is bound to an instance."""
        owner = type(method.__self__)
        key = owner.__module__, owner.__qualname__
        if key not in self._bound:
            self._bound[key] = table_of(method, self.transform.bound())
        return self._bound[key]

    def add(self, entry: Entry) -> None:
        if self.entries and entry.program.accepts != self.entries[0].program.accepts:
            self._stay_indirect()
        self.entries += (entry,)
        if entry.expected is None:
            self.recent = entry

    def remove(self, entry: Entry) -> None:
        self.entries = tuple(each for each in self.entries if each is not entry)
        self.recent = _EMPTY if self.recent is entry else self.recent
        if self._direct_forms.pop(entry, None):
            self._route_to(self._call_recent)
        for each in self.entries:
            each.detours.clear()
            each.followers.clear()

    def _call_recent(self, fun: Any, /, *args: Any, **kwargs: Any) -> Any:
        entry = self.recent
        try:
            result = entry.guard(fun, args, kwargs, entry.execute)
        except ValueError as error:
            failure = error
        else:
            if type(result) is Miss:
                return self._follow(entry, result, fun, args, kwargs)
            entry.hits += 1
            if self._is_uniform and entry.direct_source:
                self._go_direct(entry, entry.direct_source)
            return result
        return self._recover(failure, entry, fun, args, kwargs)

    def _follow(self, missed: Entry, miss: Miss, fun: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Try the entry that took the call when this guard last failed in this way."""
        hint = _hint(miss)
        entry = missed.followers.get(hint, _EMPTY)
        try:
            result = entry.guard(fun, args, kwargs, entry.execute)
        except ValueError as error:
            failure = error
        else:
            if type(result) is not Miss:
                entry.hits += 1
                self.recent = entry
                return result
            result = self._call_another(fun, args, kwargs)
            if missed is not _EMPTY and self.recent is not missed:
                with functions.lock:  # so that an evicted entry is not linked again
                    _remember(missed.followers, hint, self.recent)
            return result
        return self._recover(failure, entry, fun, args, kwargs)

    def _call_another(self, fun: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if not fresh.is_active():
            if (found := self.prepare(fun, args, kwargs)) is not None:
                return self._run(*found, fun, args, kwargs)
        elif not self.transform.joins_outer_trace():
            with fresh.suspended():
                if (found := self.prepare(fun, args, kwargs)) is not None:
                    return self._run(*found, fun, args, kwargs)
        return self.transform.call_inline(fun, args, kwargs)

    def _run(self, entry: Entry, operands: Sequence[Any], fun: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        try:
            with programs.same_on_every_process():
                return entry.execute(*operands)
        except ValueError as error:
            return placement.run_with_host_copies(error, entry, operands)

    def _recover(self, error: ValueError, entry: Entry, fun: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if type(error) is programs.WrongProgram:
            self._stay_indirect()
            error.__traceback__ = error.__cause__ = None  # its frames hold the arguments, in a cycle
            return self._call_another(fun, args, kwargs)
        return placement.run_with_host_copies(
            error, entry, placement.is_placement_error(error) and entry.guard(fun, args, kwargs, _collect)
        )

    def prepare(self, fun: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[Entry, Sequence[Any]] | None:
        """The entry for this call and the operands of its `execute`, or None if the call must run inline."""
        found = self._look_up(fun, args, kwargs)
        if found is None:
            return None if compat.jit_is_disabled() else self._trace(fun, args, kwargs)
        entry = found[0]
        entry.hits += 1
        if entry.expected is None:
            self.recent = entry
        else:
            self._verify(entry, fun, args, kwargs)
        return found

    def _look_up(self, fun: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[Entry, Sequence[Any]] | None:
        known = self.entries
        if not known:
            return None
        entry, tried = known[0], set()
        while entry not in tried:
            result = entry.guard(fun, args, kwargs, _collect)
            if type(result) is not Miss:
                return entry, result
            tried.add(entry)
            last, hint = entry, _hint(result)
            entry = entry.detours.get(hint, entry)
        for entry in reversed(known):
            if entry not in tried and type(result := entry.guard(fun, args, kwargs, _collect)) is not Miss:
                _remember(last.detours, hint, entry)
                return entry, result
        return None

    def related(self) -> list[functions.Function]:
        """This function, and its bound forms if it is a method."""
        return [self.function, *(table.function for table in self._bound.values())]

    def _parameter_names(self, fun: Any) -> Sequence[str]:
        if self.transform.parameter_names is not None:
            return self.transform.parameter_names
        shape = id(type(fun)), len(fun.args) if isinstance(fun, functools.partial) else 0
        if shape not in self._names:
            try:
                parameters = list(inspect.signature(fun).parameters.values())
            except (TypeError, ValueError):
                parameters = []
            self._names = {shape: [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]}
        return self._names.get(shape, ())

    def snapshot(self, fun: Any, args: tuple, kwargs: dict[str, Any]) -> Snapshot:
        budget, overruns = settings.max_walk(), self.lessons.overruns
        # After an overrun, the full walk is tried again only on calls 2, 4, 8 and so on.
        walk = CallWalk(min(budget, _SHORT_WALK) if overruns & (overruns + 1) else budget)
        walk.root("fun", fun, self.transform.usage, self.function.name)
        walk.arguments(args, kwargs, self._parameter_names(fun), self.transform.static)
        snapshot = walk.finish()
        if (snapshot.may_use_flax or snapshot.obstacle) and (ambient := flax_rules.ambient()) is not None:
            walk.root("flax_settings", ambient, label="Flax's axis rules and interceptors")
            walk.finish().must_inline |= bool(flax_rules.running_modules())
        return snapshot

    def _trace(self, fun: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[Entry, Sequence[Any]] | None:
        snapshot, function = self.snapshot(fun, args, kwargs), self.function
        if snapshot.must_inline:
            return None
        # A short walk could leave NNX objects unfound, and so without their updates.
        gave_up = snapshot.over_budget and not any(node.stateful for node in snapshot.nodes)
        self.lessons.overruns = (self.lessons.overruns + 1) * gave_up
        traced = Tracing(Request(self.transform, snapshot, function.source, compat.is_top_level()), self.lessons)
        if traced.overwrote_a_const():
            traced.attempt.undo()
            return None
        sources = entries.sources_of(traced)
        program, is_new = self._program(traced, sources)
        sources += program.scalars(traced.fingerprint)
        entry = Entry()
        entry.attach(traced, program)
        obstacle = entry.build_guard(traced, sources)
        if obstacle is None and type(entry.guard(fun, args, kwargs, _collect)) is Miss:
            obstacle = "something that it reads changed during the trace, or is made anew at every read"
        entry.table = self
        if obstacle is None:
            entry.guard.__globals__["entry"] = values.reference(entry)
            if settings.verify():
                entry.expected = {node.path for node in traced.attempt.inputs}, entries.summary_of(traced)
            functions.admit_entry(self, entry)
        wants_facts = is_new or obstacle is None
        facts = misses.facts_of(snapshot, set(traced.attempt.inputs), self.transform.describe()) if wants_facts else {}
        function.record(is_new, facts, obstacle)
        operands = placement.apart_from_donated(entries.operands_of(sources), program.signature)
        if not entry.is_plain:
            operands = [fun, args, kwargs, tuple(node.value for node in traced.attempt.references), *operands]
        return entry, operands

    def _program(self, traced: Tracing, sources: list[Any]) -> tuple[programs.Program, bool]:
        found, signature, function = traced.fingerprint, entries.signature_of(traced), self.function
        # Equal jaxprs can have different derivatives, which matters only under a transformation.
        ignore_rules = traced.request.top_level
        is_shareable = ignore_rules or not found.rules
        key = found if not found.rules else found.marked("without its rules")
        with functions.lock:
            program = function.programs.find(key, signature) if is_shareable else None
            if program is not None:
                return program, False
            program = function.programs.plan(function.name, key, signature)
        operands = entries.operands_of(sources) + program.scalars(found)
        has_scalar_buffers = any(not node.value.ndim for node in traced.request.snapshot.of_kind(Kind.NUMPY))
        program.stage(traced.attempt.jaxpr, found, operands, ignore_rules, has_scalar_buffers)
        _listen_for_compiles()
        if is_shareable:
            with functions.lock:
                if (rival := function.programs.find(key, signature)) is not None:
                    return rival, False
                function.programs.add(key, program, settings.max_per_function())
                functions.note_programs(function)
        return program, True

    def _verify(self, entry: Entry, fun: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        assert entry.expected is not None
        inputs, expected = entry.expected
        request = Request(self.transform, self.snapshot(fun, args, kwargs), self.function.source, entry.was_top_level)
        if entries.summary_of(Tracing(request, self.lessons, only=inputs)) != expected:
            raise AssertionError(
                f"JAXSTABLE_VERIFY: at {origins.user_site()}, a fresh trace of {self.function.title} differs from "
                "the cached program. If the function reads no clock, file, environment variable or global random "
                "state, this is a bug in jaxstable. Otherwise pass what it reads as an argument."
            )


def table_of(fun: Any, transform: Transform) -> Table:
    function = functions.function_of(fun)
    key = type(transform), transform.key
    table = function.tables.get(key)
    if table is None:
        with functions.lock:
            if len(function.tables) >= _MAX_TABLES:
                function.tables = {each: kept for each, kept in function.tables.items() if kept.entries}
            table = function.tables.setdefault(key, Table(function, transform))
    return table


def running_call() -> tuple[Entry, types.FrameType] | None:
    """The entry whose program this thread is running, and the frame that holds the call's arguments."""
    for frame in origins.frames():
        if frame.f_code is Table._run.__code__:
            return frame.f_locals["entry"], frame
        if frame.f_code.co_filename.startswith("<jaxstable guard") and (entry := frame.f_globals["entry"]()):
            return entry, frame
        if frame.f_code is Table._trace.__code__ or frame.f_code is Table._call_recent.__code__:
            break
    return None


@functools.cache
def _listen_for_compiles() -> None:
    jax.monitoring.register_event_duration_secs_listener(_on_duration)


def _on_duration(event: str, *_: Any, **__: Any) -> None:
    if event == COMPILE_EVENT:
        note_compile()


def note_compile() -> tuple[functions.Function, bool] | None:
    """The function whose program XLA is compiling, and whether that is for a transformation around a hit.

    Guards leave shardings to JAX, so only this sees them change.
    """
    found = running_call()
    if found is None:
        return None
    entry, frame = found
    table, program = entry.table, entry.program
    snapshot = table.snapshot(*(frame.f_locals[name] for name in ("fun", "args", "kwargs")))
    arrays = snapshot.of_kind(Kind.INPUT, Kind.ARRAY)
    was_hit = bool(entry.hits) or frame.f_code is not Table._run.__code__
    if any(values.is_tracer(node.value) for node in arrays):
        return table.function, was_hit
    if entry.run is program.jitted:
        before, program.placement = program.placement, misses.placement_of(snapshot)
        if before is not None and before != program.placement:
            if was_hit:
                table.function.settled_hits -= 1
            else:
                table.function.retraces -= 1
            table.function.report(misses.Reason(table.function.title, True, program.placement, [before]))
    return table.function, False
