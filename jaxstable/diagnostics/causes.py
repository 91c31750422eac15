"""Reads from the call stack why plain JAX is compiling, and which wrapper would help."""

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

from jaxstable import compat, origins
from jaxstable.capture import objects
from jaxstable.origins import Site

_LAX_WRAPPERS = {name: f"stable_{name}" for name in ("scan", "while_loop", "fori_loop", "cond", "switch", "map")}
_EAGER_SHARD_MAP = "shard_map outside jit compiles its operations one by one. Use stable_shard_map."
_AHEAD_OF_TIME = "Compiled ahead of time. Keep the result of compile(), or use the precompile of stable_jit."
TRANSFORMED = "A vmap or grad around the wrapper has its own program for each shape. Put the wrapper outermost."
# The eager primitives that run a function's derivative, by when the function's own call has returned.
_PRIMITIVE_WRAPPERS = {"scan": "stable_scan", "while": "stable_while_loop", "cond": "stable_cond"}


class Call(NamedTuple):
    """The plain JAX call that is compiling."""

    wrapper: str | None  # None for a single eager operation
    function: Any
    types: tuple[tuple[str, str], ...]  # the name and type of each argument
    advice: str  # where it does not depend on earlier calls
    site: Site


def current_call(compiled_name: str) -> Call:
    wrapper, function, outer_site, is_eager, is_ahead_of_time = None, None, None, False, False
    types: tuple[tuple[str, str], ...] = ()
    for frame in origins.frames():
        code = frame.f_code
        if is_eager and not origins.is_library_file(code.co_filename):
            outer_site = origins.site_of(frame)
            break
        if not origins.is_jax_file(code.co_filename):
            continue
        is_eager |= code.co_name == "_shard_map_impl"
        is_ahead_of_time |= code.co_qualname == "Lowered.compile"
        name = code.co_name.removeprefix("_")
        if "control_flow" in code.co_filename and name in _LAX_WRAPPERS:
            wrapper = _LAX_WRAPPERS[name]
        elif function is None and (dispatched := compat.python_dispatch_in(frame)):
            function, types = dispatched
            wrapper = None if is_jaxs_operation(function) else "stable_jit"
            wrapper = "stable_shard_map" if _is_shard_map(function) else wrapper
        elif function is None and (staged := compat.staged_call_in(frame)):
            filename, types = staged
            wrapper = None if origins.is_library_file(filename) else "stable_jit"
    advice = _EAGER_SHARD_MAP if is_eager else _AHEAD_OF_TIME * is_ahead_of_time
    wrapper = wrapper or _PRIMITIVE_WRAPPERS.get(compiled_name)
    return Call(wrapper, function, types, advice, outer_site or origins.user_site())


def is_jaxs_operation(function: Any) -> bool:
    module = getattr(function, "__module__", None) or ""
    return getattr(function, "_apply_primitive", False) or (
        module.startswith("jax.") and not hasattr(function, "__wrapped__")
    )


def _is_shard_map(function: Any) -> bool:
    """`jax.shard_map` returns its own function behind the one that filters tracebacks."""
    cells = getattr(function, "__closure__", None) or ()
    inner = [getattr(objects.read(cell, objects.CONTENTS), "__code__", None) for cell in cells]
    return any(code and origins.is_jax_file(code.co_filename) and "shard_map" in code.co_qualname for code in inner)


class Advisor:
    """Compares each compile with the earlier ones at its line."""

    def __init__(self) -> None:
        self._earlier: dict[Hashable, tuple[Any, dict[tuple, None]]] = {}

    def advise(self, call: Call, name: str) -> str:
        if call.advice or call.wrapper is None:
            return call.advice
        reference, seen = self._earlier.get((call.site, name), (None, {}))
        previous, is_repeat = next(reversed(seen), None), call.types in seen
        seen[call.types] = None
        try:
            self._earlier[call.site, name] = weakref.ref(call.function), seen
        except TypeError:
            self._earlier[call.site, name] = None, seen
        if previous is None:
            return f"First compile here. If the function is made again on each call, use {call.wrapper}."
        if not is_repeat:
            changes = [f"{label}: {old} -> {new}" for (_, old), (label, new) in zip(previous, call.types) if old != new]
            cause = "; ".join(changes[:3]) or "The arguments changed"
            return f"{cause}. Keep shapes and dtypes fixed, by padding if need be."
        if call.wrapper == "stable_jit" and reference is not None and reference() is call.function:
            return "A static argument, a sharding or a setting changed. stable_jit can explain() which."
        return f"The function is a new object on each call, so JAX has never seen it. Use {call.wrapper}."


def slow_dispatch_advice(jaxpr: Any) -> str:
    if jaxpr.effects:
        why = "it has side effects, such as jax.debug.print, a callback or a Ref"
    else:
        why = "it is made again, or gets an argument that C++ cannot read, such as an array subclass"
    return f"Misses JAX's C++ fast path on every call, without compiling: {why}."
