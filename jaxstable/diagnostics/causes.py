"""Reads from the call stack why plain JAX is compiling, and which wrapper would help."""

import weakref
from collections.abc import Callable, Hashable
from typing import NamedTuple

from jaxstable import origins
from jaxstable.compat import config, frames, primitives
from jaxstable.compat.classes import ClosedJaxpr
from jaxstable.compat.frames import ArgumentType
from jaxstable.diagnostics import eager_loops, statics
from jaxstable.origins import Site

_EAGER_SHARD_MAP = "shard_map outside jit compiles its operations one by one. Use stable_shard_map."
_AHEAD_OF_TIME = "Compiled ahead of time. Keep the result of compile(), or use the precompile of stable_jit."
TRANSFORMED = "A vmap or grad around the wrapper has its own program for each shape. Put the wrapper outermost."
# The eager primitives that run a function's derivative, by when the function's own call has returned.
_PRIMITIVE_WRAPPERS = {
    primitives.SCAN: "stable_scan",
    primitives.WHILE: "stable_while_loop",
    primitives.COND: "stable_cond",
}
_MAX_CHANGES_SHOWN = 3


class PlainCall(NamedTuple):
    """The plain JAX call that is compiling."""

    wrapper: str | None  # that would help. None for a single eager operation
    function: Callable | None
    types: tuple[ArgumentType, ...]
    advice: str  # where it does not depend on earlier calls
    site: Site
    key: "_Key | None" = None


class _Key(NamedTuple):
    """What else a call of a jitted function is keyed on, by name."""

    statics: dict[str, object]
    shardings: dict[str, object]
    settings: dict[str, object]

    @classmethod
    def of(cls, call: frames.Dispatched) -> "_Key":
        found = statics.of_arguments(call.arguments, call.static)
        return cls(found, call.shardings, config.named_settings(config.trace_context()))

    def change_since(self, old: "_Key") -> str | None:
        if change := statics.change(old.statics, self.statics):
            return change
        for name, sharding in self.shardings.items():
            if old.shardings.get(name, sharding) != sharding:
                return f"The sharding of {name} changed. Place it the same way for every call with jax.device_put."
        for name, setting in self.settings.items():
            if old.settings.get(name, setting) != setting:
                return f"The setting {name} changed. Keep it the same from call to call."
        return None


def current_call(compiled_name: str) -> PlainCall:
    wrapper = function = key = None
    types: tuple[ArgumentType, ...] = ()
    advice, site = "", origins.user_site()
    for frame in origins.frames():
        code = frame.f_code
        if advice == _EAGER_SHARD_MAP and not origins.is_library_file(code.co_filename):
            site = origins.site_of(frame)  # of the `shard_map`, and not of one operation inside it
            break
        if not origins.is_jax_file(code.co_filename):
            continue
        if frames.is_eager_shard_map(code):
            advice = _EAGER_SHARD_MAP
        elif frames.is_ahead_of_time_compile(code):
            advice = advice or _AHEAD_OF_TIME
        elif (name := frames.control_flow_name(code)) is not None:
            wrapper = f"stable_{name}"
        elif function is None and (dispatched := frames.dispatched_call(frame)):
            function, types = dispatched
            wrapper = _wrapper_for(function)
        elif function is None and (staged := frames.staged_call(frame)):
            filename, types = staged
            wrapper = None if origins.is_library_file(filename) else "stable_jit"
        elif key is None and wrapper == "stable_jit" and (arguments := frames.dispatched_arguments(frame)):
            key = _Key.of(arguments)
    wrapper = wrapper or _PRIMITIVE_WRAPPERS.get(compiled_name)
    if wrapper is None and not advice:
        advice = eager_loops.advice()
    return PlainCall(wrapper, function, types, advice, site, key)


def _wrapper_for(jitted_function: Callable) -> str | None:
    if frames.is_shard_mapped(jitted_function):
        return "stable_shard_map"
    return None if frames.is_eager_operation(jitted_function) else "stable_jit"


class Advisor:
    """Compares each compile with the earlier ones at its line."""

    def __init__(self, suggests_switch: bool) -> None:
        self._or_fix = " Or run with --fix." if suggests_switch else ""
        self._earlier: dict[Hashable, tuple[weakref.ref | None, dict[tuple, _Key | None]]] = {}

    def advise(self, call: PlainCall, name: str) -> str:
        if call.advice or call.wrapper is None:
            return call.advice
        reference, seen = self._earlier.get((call.site, name), (None, {}))
        previous, is_repeat = next(reversed(seen), None), call.types in seen
        nearest = seen.get(call.types if is_repeat else previous or ())
        seen[call.types] = call.key
        try:
            self._earlier[call.site, name] = weakref.ref(call.function), seen
        except TypeError:
            self._earlier[call.site, name] = None, seen
        if previous is None:
            return f"First compile here. If the function is made again on each call, use {call.wrapper}."
        is_same_function = reference is not None and reference() is call.function
        change = call.key.change_since(nearest) if is_same_function and call.key and nearest else None
        if not is_repeat:
            changes = [f"{label}: {old} -> {new}" for (_, old), (label, new) in zip(previous, call.types) if old != new]
            if change and (not changes or len(previous) != len(call.types)):
                return change
            cause = "; ".join(changes[:_MAX_CHANGES_SHOWN]) or "The arguments changed"
            return f"{cause}. Keep shapes and dtypes fixed, by padding if need be. {change or ''}".rstrip()
        if call.wrapper == "stable_jit" and is_same_function:
            return change or "Its cache was cleared, or something else changed. stable_jit can explain() what."
        is_fixable = call.wrapper != "stable_shard_map" or call.function is not None
        advice = f"The function is a new object on each call, so JAX has never seen it. Use {call.wrapper}."
        return advice + self._or_fix if is_fixable else advice


def slow_dispatch_advice(jaxpr: ClosedJaxpr) -> str:
    if jaxpr.effects:
        why = "it has side effects, such as jax.debug.print, a callback or a Ref"
    else:
        why = "it is made again, or gets an argument that C++ cannot read, such as an array subclass"
    return f"Misses JAX's C++ fast path on every call, without compiling: {why}."
