"""Which calls touch the world outside a function, so that a trace must not make them.

Of Python's own library, only the modules that are listed here are known to leave it alone.
"""

import dis
import enum
import functools
import inspect
import io
import itertools
import logging
import pathlib
import random
import sys
import types
from typing import Any

import jax
import numpy as np

from jaxstable import origins
from jaxstable.capture import generators, objects, rules
from jaxstable.capture.snapshot import Kind, Snapshot


class Touch(enum.Enum):
    """What a call does. The value follows the function's name in a sentence."""

    OUTPUT = "writes output"
    INPUT = "gives another value on each call"
    OTHER = "may have an effect outside the function"
    WAIT = "waits for the devices, or changes a setting"  # which does nothing in a trace, and no harm


_SELF_CONTAINED = frozenset({
    "abc", "ast", "bisect", "builtins", "cmath", "collections", "contextlib", "contextvars", "copy", "copyreg",
    "dataclasses", "datetime", "decimal", "enum", "fractions", "frozen_importlib", "frozen_importlib_external",
    "functools", "hashlib", "heapq", "importlib", "inspect", "itertools", "json", "math", "numbers", "operator", "re",
    "statistics", "string", "struct", "textwrap", "thread", "types", "typing", "weakref", "weakrefset", "zlib",
})  # fmt: skip
_CLOCKS = frozenset({"time", "perf_counter", "monotonic", "process_time", "thread_time", "now", "today", "utcnow"})
LOG_LEVELS = frozenset({"debug", "info", "warning", "warn", "error", "exception", "critical", "fatal", "log"})
# In a package that is otherwise self-contained:
_HAVE_EFFECTS = frozenset({
    "acquire", "breakpoint", "dump", "fromfile", "fromregex", "genfromtxt", "input", "load", "loadmat", "loadtxt",
    "memmap", "open", "release", "save", "savemat", "savetxt", "savez", "savez_compressed",
    "set_printoptions", "seterr", "spawn", "tofile", "tree_deserialise_leaves", "tree_serialise_leaves",
})  # fmt: skip
_JAX_WAITS = frozenset({
    "block_until_ready", "breakpoint", "clear_caches", "device_get", "effects_barrier", "start_trace", "stop_trace",
})  # fmt: skip
_GLOBAL_GENERATORS = (random.random.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]
_METHODS = (types.MethodType, types.BuiltinMethodType)


def touch_of(function: Any) -> Touch | None:
    """None for one that is self-contained, and for code that is looked into instead: the user's, or an installed."""
    while issubclass(type(function), functools.partial):
        function = function.func
    owner = function.__self__ if issubclass(type(function), _METHODS) else None  # `FileIO.read` is of a subclass
    if type(function) is types.MethodType:
        function = function.__func__
    if type(function) is types.FunctionType:
        is_library = origins.is_library_function(function)
        return touch_by_name(origins.module_name_of(function), function.__name__, owner) if is_library else None
    if type(function) is types.BuiltinMethodType:
        module = function.__module__ or origins.module_name_of(owner)
        return touch_by_name(str(module), function.__name__, owner)
    cls = function if issubclass(type(function), type) else type(function)
    if not origins.is_library_class(cls) or cls in generators.CLASSES:
        has_finalizer = cls is function and hasattr(cls, "__del__")  # which would run when the trace lets go
        return Touch.OTHER if has_finalizer else None
    is_compiled_function = cls.__name__ == "cython_function_or_method"
    module, name = (function.__module__, function.__name__) if is_compiled_function else (cls.__module__, cls.__name__)
    return touch_by_name(str(module), name, owner)


def touch_of_frame(frame: types.FrameType) -> Touch | None:
    """The same for a function that has just started."""
    code, module = frame.f_code, frame.f_globals.get("__name__", "")
    if not origins.is_library_file(code.co_filename) or origins.is_own_file(code.co_filename):
        return None
    if module != "random":
        return touch_by_name(module, code.co_name, None)
    is_unseeded = code.co_name == "__init__" and frame.f_locals.get("x") is None
    return Touch.INPUT if is_unseeded else touch_by_name(module, code.co_name, frame.f_locals.get("self"))


def touch_by_name(module: str, name: str, owner: object) -> Touch | None:
    """`owner` is the `self` of a method."""
    package = origins.package_of(module).lstrip("_")
    if issubclass(type(owner), generators.CLASSES):  # any other is one that the function has made and seeded
        is_shared = any(owner is each for each in _GLOBAL_GENERATORS) or type(owner) is random.SystemRandom
        return Touch.INPUT if is_shared else None
    if issubclass(type(owner), io.IOBase):
        return Touch.OUTPUT if owner is sys.stdout or owner is sys.stderr else Touch.OTHER
    if (package, name) in (("builtins", "print"), ("warnings", "warn")):
        return Touch.OUTPUT
    if package == "logging":
        return Touch.OUTPUT if name in LOG_LEVELS else None if name == "getLogger" else Touch.OTHER
    if package in ("secrets", "uuid") or (package in ("time", "datetime") and name.removesuffix("_ns") in _CLOCKS):
        return Touch.INPUT
    if module == "numpy.random.mtrand" and name == "seed":
        return Touch.INPUT
    if package == "jax" and name in _JAX_WAITS:
        return Touch.WAIT
    if not origins.is_stateless_package(module):
        return None
    is_unknown = origins.package_of(module) in sys.stdlib_module_names and package not in _SELF_CONTAINED
    is_listed = any(module.startswith(library.outward_modules) for library in rules.for_module(module))
    return Touch.OTHER if is_unknown or is_listed or name in _HAVE_EFFECTS else None


def cleans_up_later(function: Any) -> bool:
    """Whether it is a generator of the user's that would run code when it is collected, after the trace."""
    plain = function.__func__ if type(function) is types.MethodType else function
    if type(plain) is not types.FunctionType or not plain.__code__.co_flags & inspect.CO_GENERATOR:
        return False
    has_handler = any(each.opname == "PUSH_EXC_INFO" for each in dis.get_instructions(plain))
    return has_handler and not origins.is_library_function(plain)


def may_be_reached_by(snapshot: Snapshot) -> bool:
    return any(may_lead_outside(node.value) for node in snapshot.of_kind(Kind.IDENTITY, Kind.KNOWN, Kind.OBJECT))


def holds_a_path(snapshot: Snapshot) -> bool:
    """A path is a constant, whose methods read files."""
    constants = jax.tree.leaves([node.value for node in snapshot.of_kind(Kind.CONSTANT)])
    tables = (node.value for node in snapshot.of_kind(Kind.FLAT))
    items = itertools.chain.from_iterable(objects.contents(table).values() for table in tables)
    return any(issubclass(type(each), pathlib.PurePath) for each in itertools.chain(constants, items))


def may_lead_outside(value: object) -> bool:
    """Whether code that can reach this value may come to make such a call."""
    if issubclass(type(value), types.ModuleType):
        name = origins.module_name_of(value)
        return name in ("datetime", "numpy.random") or touch_by_name(name, "", None) is not None
    if issubclass(type(value), logging.Logger | logging.LoggerAdapter | io.IOBase):
        return True
    is_in_module = issubclass(type(value), type) and value.__module__ in ("datetime", "random")
    return callable(value) and (is_in_module or touch_of(value) is not None)


def name_of(function: Any) -> str:
    while issubclass(type(function), functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)
