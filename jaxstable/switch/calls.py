"""Tells calls apart by JAX's own key, so that the switch traces a function only where JAX would."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax

from jaxstable.cache import attribution
from jaxstable.cache.runner import runner_of
from jaxstable.capture.calls import Call, Keywords
from jaxstable.compat import config, jits, traces
from jaxstable.diagnostics.recorder import recorder
from jaxstable.programs import fresh
from jaxstable.programs.running import NotStored, WrongProgram, same_on_every_process
from jaxstable.switch import changes
from jaxstable.switch.as_jax import Plain
from jaxstable.switch.first_trace import first_trace
from jaxstable.switch.known import Known, OwnProgram
from jaxstable.switch.reading import OwnReference
from jaxstable.switch.sharing import SharingRunner

_LEFT_TO_JAX = Known()


class Calls:
    """What JAX would have cached for one function object, or for the several that one call of `lax` takes.

    It holds none of those, and ends with the first of them.
    """

    def __init__(self, fun: Any, transform: Plain) -> None:
        runner = runner_of(fun, transform)
        assert isinstance(runner, SharingRunner)
        self._runner = runner
        self._statics = transform.static_argnums, transform.static_argnames
        self._known: dict[Hashable, Known] = {}
        self._compiled_by_jax: set[Hashable] = set()  # the keys of calls that have been lowered ahead of time
        self._only: tuple[Hashable, OwnProgram] | None = None
        _all.add(self)

    @classmethod
    def of(cls, fun: Any, transform: Plain) -> "Calls":
        each = fun if type(fun) is tuple else (fun,)
        try:
            key = type(transform), transform.key, *map(OwnReference, each)
            found = _by_function.get(key)
        except TypeError:  # it has no hash, or no weak reference
            return cls(fun, transform)
        if found is None:
            if len(_by_function) >= _MAX_KEPT:  # a callback in a program can keep its function alive
                _by_function.pop(next(iter(_by_function)), None)
            forget = _by_function.pop  # the global is gone while Python exits
            key = *key[:2], *(OwnReference(function, lambda _: forget(key, None)) for function in each)
            found = _by_function[key] = cls(fun, transform)
        return found

    def run(self, fun: Any, plain: Callable, args: tuple, kwargs: Keywords) -> Any:
        """`plain` is JAX's own way to make the call."""
        if (only := self._only) is None or not traces.is_top_level():
            return self._look_up_and_run(fun, plain, args, kwargs)
        # Most functions have one key. Its program checks the types and the context, as JAX's dispatch does anyway.
        structure, known = only
        try:
            found, leaves = jits.flatten_call(args, kwargs, *self._statics)
            is_same = found == structure
        except Exception:
            is_same = False
        watch = known.watch
        if is_same and (watch is None or watch.guard(fun, args, kwargs, known.has_same_arrays) is True):
            try:
                return known.run(fun, plain, args, kwargs, leaves)
            except WrongProgram:
                pass
        self._only = None
        return self._look_up_and_run(fun, plain, args, kwargs)

    def _look_up_and_run(self, fun: Any, plain: Callable, args: tuple, kwargs: Keywords) -> Any:
        if not traces.executes() or fresh.is_active() or config.jit_is_disabled():
            return plain(*args, **kwargs)
        try:
            structure, leaves = jits.flatten_call(args, kwargs, *self._statics)
            key = jits.key_of_call(structure, leaves)
            known = self._known.get(key)
        except Exception:  # JAX has the words for what is wrong
            known, leaves = _LEFT_TO_JAX, []
        if known is None:
            result = self._run_first(key, Call(fun, args, kwargs), plain, leaves)
            self._expect_only(structure, key)
            return result
        watch = known.watch
        if watch is not None and watch.guard(fun, args, kwargs, known.has_same_arrays) is not True:
            known = self._known[key] = changes.after_change(self._runner, known, Call(fun, args, kwargs), plain, leaves)
            self._only = None
        try:
            return known.run(fun, plain, args, kwargs, leaves)
        except NotStored:
            pass
        except WrongProgram:  # the key has left out a part of some argument's type
            return plain(*args, **kwargs)
        return self._run_without(known, key, Call(fun, args, kwargs), plain, leaves)

    def _run_without(self, loaded: Known, key: Hashable, call: Call, plain: Callable, leaves: Sequence[object]) -> Any:
        """The disk cache has no executable for these shardings."""
        assert loaded.prepared is not None and loaded.prepared.shareable.loaded_from is not None
        self._runner.refuse(loaded.prepared.shareable.loaded_from)
        return self._run_first(key, call, plain, leaves)

    def _expect_only(self, structure: Hashable, key: Hashable) -> None:
        """A program refuses a call by an exception, which is too slow for calls that alternate."""
        known = self._known.get(key)
        if len(self._known) == 1 and isinstance(known, OwnProgram) and known.checks_types() and traces.is_top_level():
            self._only = structure, known

    def _run_first(self, key: Hashable, call: Call, plain: Callable, leaves: Sequence[object]) -> Any:
        shared = self._runner.find(call)
        prepared = shared or first_trace(self._runner, call, plain, leaves)
        if len(self._known) >= _MAX_KEPT:
            self._known.pop(next(iter(self._known)), None)
        if prepared is None or key in self._compiled_by_jax:
            self._known[key] = Known(prepared)
            return plain(*call.args, **call.kwargs)
        # To an eager loop, other bounds or another type of predicate are only other operands.
        program = prepared.shareable.program
        is_jaxs_hit = self._runner.transform.is_eager and any(
            isinstance(known, OwnProgram) and known.program is program for known in list(self._known.values())
        )
        known = self._known[key] = OwnProgram(prepared, leaves)
        compiles_before = recorder.compiles_on_this_thread()
        try:
            with attribution.after_trace(None if shared else program), same_on_every_process():
                result = known.run(call.fun, plain, call.args, call.kwargs, leaves)
        except NotStored:
            return self._run_without(known, key, call, plain, leaves)
        if recorder.compiles_on_this_thread() == compiles_before and not is_jaxs_hit:
            recorder.note_saved_compile()
        return result

    def ahead_of_time(self, traced: jax.stages.Traced, args: tuple, kwargs: Keywords) -> jax.stages.Traced:
        """JAX compiles once for a call and for its stages, whichever come first."""
        if not traces.is_top_level():
            return traced
        structure, leaves = jits.flatten_call(args, kwargs, *self._statics)
        key = jits.key_of_call(structure, leaves)
        known = self._known.get(key)
        if known is None:
            self._compiled_by_jax.add(key)
        elif isinstance(known, OwnProgram) and known.takes_only_arguments() and not self._runner.has_gone_stale:
            return jits.with_program_of(traced, known.program.jitted.trace(*leaves))
        return traced

    def count_own(self) -> int:
        return sum(type(known) is not Known for known in self._known.values())

    def clear(self) -> None:
        self._only = None
        self._known.clear()
        self._compiled_by_jax.clear()

    def clear_with_programs(self) -> None:
        self.clear()
        self._runner.function.clear()


_MAX_KEPT = 4096  # and calls of each, which is twice what JAX's own caches keep
_by_function: dict[Hashable, Calls] = {}
_all: weakref.WeakSet[Calls] = weakref.WeakSet()


class _AllCalls:
    """What `jax.clear_caches()` sees of the switch."""

    def cache_clear(self) -> None:
        for calls in list(_all):
            calls.clear()


_all_calls = _AllCalls()  # JAX holds it only weakly
config.register_cache(_all_calls, "jaxstable.install")
