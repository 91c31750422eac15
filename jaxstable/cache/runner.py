"""Takes a call down the rungs: the latest entry, then the others, then a trace."""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Collection, Hashable
from typing import TYPE_CHECKING, Any, NoReturn

from jaxstable import collector, settings
from jaxstable.cache import attribution, functions, relocation, store, table
from jaxstable.cache.entry import Entry, Invocation
from jaxstable.cache.functions import FunctionCache
from jaxstable.cache.table import Row, Table
from jaxstable.cache.verdicts import VerdictOf
from jaxstable.capture.calls import Call, Keywords
from jaxstable.capture.sources import Source
from jaxstable.compat import config, error_kinds, traces
from jaxstable.guards.miss import RECOVERABLE, Miss, argument_hint
from jaxstable.programs import fresh
from jaxstable.programs.running import NotStored, WrongProgram, same_on_every_process
from jaxstable.tracing.transform import Transform, Trial

if TYPE_CHECKING:
    from jaxstable.cache.compile import Compiled, Compiler

_MAX_RUNNERS = 256  # for one function, after which those without entries are dropped


class Runner:
    """Serves the calls of one function under one set of options.

    Wrappers call `call(fun, *args, **kwargs)`. It leads to `_call_recent`, or to the direct form of the recent row's
    guard, and only if those fail to `_search`. The routes differ in nothing but speed. On the fast ones each Python
    frame is 1% of a call, which is why they repeat a few lines.
    """

    max_rows: int | None = None  # below the limit for its function

    def __init__(self, function: FunctionCache, transform: Transform) -> None:
        self.function = function
        self.transform = transform
        # A partial can be pointed at another function, at no cost to a call.
        self.call = functools.partial(self._call_recent)
        self._bound: dict[Hashable, Runner] = {}
        self.latest_bound: tuple[Callable[[], type | None], Runner] = (lambda: None, self)  # with its instance's class
        self.reset()

    def reset(self) -> None:
        self.table = Table()
        self._recent: Row | None = None
        self._telling_position: int | None = None  # of the argument by which the latest rows have differed
        self._rows_by_argument: dict[Hashable, Row] = {}  # which row to try first, by the hint of that argument
        self._is_uniform = True  # all calls so far had one trace context and the same argument types
        self._compiler: Compiler | None = None
        self.refused: set[str] = set()  # the keys of entries on disk that will not do, as a jaxpr is needed
        self._route_to(self._call_recent)

    def for_method(self, method: types.MethodType) -> "Runner":
        """The runner for this function once it is bound. This one, if the instance must stay an argument."""
        owner = type(method.__self__)
        key = owner.__module__, owner.__qualname__
        if key not in self._bound:
            is_argument = self.transform.is_about_self(method)
            self._bound[key] = self if is_argument else runner_of(method, self.transform.bound())
        self.latest_bound = weakref.ref(owner), self._bound[key]
        return self._bound[key]

    def related_functions(self) -> list[FunctionCache]:
        """This function, and its bound forms if it is a method."""
        return [self.function, *(runner.function for runner in self._bound.values() if runner is not self)]

    # The fast routes

    def _route_to(self, route: Callable) -> None:
        self.call.__setstate__((route, (), None, None))  # type: ignore[attr-defined]

    def _call_recent(self, fun: object, /, *args: object, **kwargs: object) -> Any:
        row, position = self._recent, self._telling_position
        if position is not None and position < len(args):
            row = self._rows_by_argument.get(argument_hint(args[position]), row)
        if row is None:
            return self._search(Call(fun, args, kwargs))
        try:
            result = row.check(fun, args, kwargs, row.execute)
        except RECOVERABLE as error:
            failure = error
        else:
            if type(result) is Miss:
                return self._call_follower(row, result, fun, args, kwargs)
            row.served += 1
            if row is not self._recent:
                self._recent = row
            elif self._is_uniform and row.has_direct_form:
                self._go_direct(row)
            return result
        return self._recover(failure, row, fun, args, kwargs)

    def _call_follower(self, missed: Row, miss: Miss, fun: object, args: tuple, kwargs: Keywords) -> Any:
        """Try the row that took the call when this guard last failed in this way."""
        row = missed.followers.get(miss.hint())
        if row is None:
            return self._search_and_link(missed, miss, Call(fun, args, kwargs))
        try:
            result = row.check(fun, args, kwargs, row.execute)
        except RECOVERABLE as error:
            failure = error
        else:
            if type(result) is Miss:
                return self._search_and_link(missed, miss, Call(fun, args, kwargs))
            row.served += 1
            self._recent = row
            self._expect_for(args, row)
            return result
        return self._recover(failure, row, fun, args, kwargs)

    def _expect_for(self, args: tuple, row: Row) -> None:
        """Try this row first for the next call that is alike in the telling argument."""
        position = self._telling_position
        if position is not None and position < len(args) and (hint := argument_hint(args[position])) is not None:
            table.remember(self._rows_by_argument, hint, row)

    def _go_direct(self, row: Row) -> None:
        with store.lock:
            if row is self._recent:
                self._route_to(row.direct_form(on_error=self._recover, on_miss=self._leave_direct))

    def _leave_direct(self, fun: object, args: tuple, kwargs: Keywords) -> Any:
        self._route_to(self._call_recent)
        return self._call_recent(fun, *args, **kwargs)

    def _stay_indirect(self) -> None:
        """A program refuses a call by an exception, which is too slow for calls that alternate."""
        self._is_uniform = False
        self._route_to(self._call_recent)

    def _recover(self, error: Exception, row: Row, fun: object, args: tuple, kwargs: Keywords) -> Any:
        """After a guard has passed, and its entry has raised."""
        call = Call(fun, args, kwargs)
        if isinstance(error, WrongProgram):
            self._stay_indirect()
            error.__traceback__ = error.__cause__ = None  # its frames hold the arguments, in a cycle
            return self._search(call)
        if error_kinds.is_refused_transfer(error) and not isinstance(found := table.match(row.entry, call), Miss):
            return self._after_failed_run(error, found, call)
        self._raise_at_users_line(error, row.entry, call)

    def _after_failed_run(self, error: Exception, invocation: Invocation, call: Call) -> Any:
        if error_kinds.is_refused_transfer(error) and (uploaded := relocation.with_explicit_transfers(invocation)):
            return uploaded.run()
        self._raise_at_users_line(error, invocation.entry, call)

    def _raise_at_users_line(self, error: Exception, entry: Entry, call: Call) -> NoReturn:
        """Under `debug_nans`, JAX runs the Python function again, so that a debugger stops in its frame."""
        transform = self.transform
        is_harmless = not (transform.is_mapped or transform.is_piece) and (
            transform.follows_python or not entry.changes_objects
        )
        if is_harmless and error_kinds.is_invalid_value(error) and traces.is_top_level():
            try:
                transform.call(call)
            except FloatingPointError as in_python:
                raise in_python from None
            except Exception:  # as where it takes a Python scalar for an array
                pass
        raise error

    # The slow route

    def _search_and_link(self, missed: Row, miss: Miss, call: Call) -> Any:
        hint, position = miss.hint(), miss.position_in(call.args)
        result = self._search(call)
        with store.lock:  # so that an evicted row is not linked again
            if self._recent is not None and self._recent is not missed:
                table.remember(missed.followers, hint, self._recent)
                if position not in (None, self._telling_position):
                    self._telling_position, self._rows_by_argument = position, {}
                self._expect_for(call.args, self._recent)
        return result

    def _search(self, call: Call) -> Any:
        is_nested = fresh.is_active()
        if not (is_nested and self.transform.joins_outer_trace()):
            with fresh.suspended() if is_nested else contextlib.nullcontext():
                if (found := self._prepare(call)) is not None:
                    return self._run(call, *found)
        return self.transform.call_inline(call)

    def _run(self, call: Call, invocation: Invocation, was_traced: bool) -> Any:
        with attribution.after_trace(invocation.entry.program if was_traced else None), same_on_every_process():
            try:
                return invocation.run()
            except NotStored:
                self._do_without(invocation.entry)
            except RECOVERABLE as error:
                return self._after_failed_run(error, invocation, call)
        return self._search(call)

    def _do_without(self, loaded: Entry) -> None:
        """For an entry from the disk that this call was counted on, and cannot use after all."""
        assert loaded.loaded_from is not None
        self.function.note_refused_load()
        self.refuse(loaded.loaded_from)

    def refuse(self, key: str) -> None:
        """Trace the calls that this entry on disk would serve."""
        with store.lock:
            self.refused.add(key)
            for row in self.table.rows:
                if row.entry.loaded_from == key:
                    store.remove_row(row)

    def expect_to_vary(self, sources: Collection[Source]) -> None:
        """Make inputs of the numbers among these from the first trace on, which saves a compile."""
        self._get_compiler().expect_to_vary(sources)

    def prepare(self, call: Call, needs_jaxpr: bool = True) -> Invocation | None:
        """All that a call does before its program runs. None if it must run inline."""
        with fresh.suspended():
            while (found := self._prepare(call)) is not None and needs_jaxpr and found[0].entry.program.is_loaded:
                self._do_without(found[0].entry)
        return None if found is None else found[0]

    def _prepare(self, call: Call) -> tuple[Invocation, bool] | None:
        """Also says whether the call had to be traced."""
        if (invocation := self._look_up(call)) is not None:
            return invocation, False
        compiled = self._compile(call, self.transform.trial())
        return None if compiled is None else (compiled.invocation, True)

    def _look_up(self, call: Call) -> Invocation | None:
        if (found := self.table.find(call)) is None or fresh.must_retrace(found[0]):
            return None
        row, invocation = found
        row.served += 1
        if row.entry.expected is None:
            self._recent = row
        else:
            self._get_compiler().verify(row.entry.expected, call)
        return invocation

    def _compile(self, call: Call, trial: Trial, verdict_of: VerdictOf | None = None) -> "Compiled | None":
        """None if the call must run inline. With `verdict_of`, it may raise `Foregone`."""
        if config.jit_is_disabled():
            return None
        self.prefetch()
        if (compiled := self._get_compiler().compile(call, trial, self.refused, verdict_of)) is None:
            return None
        entry = compiled.invocation.entry
        if entry.guard is not None:
            if entry.stored_bytes > store.HEAVY_BYTES:
                self.function.note_heavy_entry(compiled.facts)
            self._admit(entry)
        if entry.loaded_from is not None:
            self.function.note_load(compiled.facts)
        else:
            self.function.note_trace(compiled.is_new_program, compiled.facts, compiled.obstacle)
            self.function.note_not_stored(compiled.not_stored)
        if compiled.frozen_generator is not None:
            self.function.note_frozen_draw(compiled.frozen_generator)
        if compiled.compared_table is not None:
            self.function.note_compared_table(compiled.compared_table)
        return compiled

    def prefetch(self) -> None:
        if not self.function.has_prefetched and settings.cache_dir() is not None:
            with collector.paused():
                from jaxstable.cache.disk import prefetch

            prefetch.start(self.function)

    def _get_compiler(self) -> "Compiler":
        if self._compiler is None:
            with collector.paused():
                from jaxstable.cache.compile import Compiler

            self._compiler = Compiler(self.function, self.transform)
        return self._compiler

    def _admit(self, entry: Entry) -> None:
        row = Row(entry)
        with store.lock:
            rows = self.table.rows
            if rows and entry.program.accepts != rows[0].entry.program.accepts:
                self._stay_indirect()
            self.table.add(row)
            if entry.expected is None:  # or else every hit must take the slow route, to be verified
                self._recent = row
            store.add_row(self, row)

    def remove(self, row: Row) -> None:
        self.table.remove(row)
        self._rows_by_argument.clear()
        if self._recent is row:
            self._recent = None
        self._route_to(self._call_recent)
        self.function.counts.served_by_evicted_rows += row.served


def runner_of(fun: object, transform: Transform) -> Runner:
    function = functions.function_of(fun)
    key = type(transform), transform.key
    runner = function.runners.get(key)
    if runner is None:
        with store.lock:
            if len(function.runners) >= _MAX_RUNNERS:
                function.runners = {each: kept for each, kept in function.runners.items() if kept.table.rows}
            runner = function.runners.setdefault(key, (transform.runner_class() or Runner)(function, transform))
    return runner
