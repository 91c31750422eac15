"""Turns checks into straight-line functions.

The source holds only numbered variables. The user's keys, names and values reach it as its globals.
"""

import builtins
import functools
import itertools
import linecache
import operator
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxstable import compat
from jaxstable.capture import flax_rules, objects, values
from jaxstable.capture.values import MISSING

_SMALL_ARRAY_BYTES = 256
_MAX_DIRECT_LINES = 200  # beyond this, the saving is lost in the cost of the checks

_GUARD = """\
def guard(fun, args, kwargs, then):
    try:
{checks}
    except Exception:
        return Miss(0, None)
    return then({operands})
"""

# A whole call in one Python frame. It leaves to the program what JAX's dispatch checks anyway.
_DIRECT = """\
def direct(fun, /, *args, **kwargs):
    while True:
        try:
{checks}
        except Exception:
            break
        try:
            result = program({operands})
        except ValueError as error:
            failure = error
        else:
            counter.hits += 1
            return result
        return on_error(failure, counter, fun, args, kwargs)
    return on_miss(fun, args, kwargs)
"""


class Miss:
    """Which check failed, and the value that failed it."""

    __slots__ = ("check", "found")

    def __init__(self, check: int, found: Any) -> None:
        self.check, self.found = check, found


def _input_differs(value: Any, aval: Any) -> bool:
    if type(value) is compat.ArrayImpl and value.aval.shape != aval.shape:
        return True
    is_input = values.is_array(value) or values.is_numeric_numpy(value) or type(value) is jax.ShapeDtypeStruct
    return not is_input or jax.typeof(value) != aval


def _array_differs(value: Any, aval: Any) -> bool:
    return not values.is_array(value) or jax.typeof(value) != aval


def small_bytes(array: Any) -> bytes | None:
    readable = type(array) is compat.ArrayImpl and array.is_fully_addressable and not array.is_deleted()
    return np.asarray(array).tobytes() if readable and array.nbytes <= _SMALL_ARRAY_BYTES else None


def _contents_differ(array: Any, aval: Any, contents: bytes | None) -> bool:
    return contents is None or _array_differs(array, aval) or small_bytes(array) != contents


def _flat_differs(found: Any, keys: tuple | None, items: tuple) -> bool:
    if keys is not None:
        if _flat_differs(found.keys(), None, keys):
            return True
        found = found.values()
    if len(found) != len(items):
        return True
    return not all(map(operator.is_, found, items)) and values.differs(tuple(found), items)


_HELPERS = {
    "__builtins__": builtins,  # NumPy imports through the caller's frame
    "Miss": Miss,
    "MISSING": MISSING,
    "ArrayImpl": compat.ArrayImpl,
    "FunctionType": types.FunctionType,
    "MethodType": types.MethodType,
    "trace_context": compat.trace_context,
    "prng_impl": compat.default_prng_impl,
    "is_top_level": compat.is_top_level,
    "key_data_aval": compat.key_data_aval,
    "ambient": flax_rules.ambient,
    "differs": values.differs,
    "numpy_differs": values.numpy_differs,
    "input_differs": _input_differs,
    "array_differs": _array_differs,
    "contents_differ": _contents_differ,
    "flat_differs": _flat_differs,
    "instance_dict": objects.instance_dict,
    "read": objects.read,
}
_serial = itertools.count()


@functools.lru_cache(128)
def _compile(source: str) -> types.CodeType:
    filename = f"<jaxstable guard {next(_serial)}>"
    code = next(c for c in compile(source, filename, "exec").co_consts if isinstance(c, types.CodeType))
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    weakref.finalize(code, linecache.cache.pop, filename, None).atexit = False
    return code


def _function(source: str, names: dict[str, Any]) -> Callable:
    shared = _compile(source)
    # Python specialises a code object for one set of globals, so each function gets its own copy.
    return types.FunctionType(shared.replace(), {**names, "source": shared})


def direct_form(source: str, guard: Callable, **names: Any) -> Callable:
    """`names` gives the program, counter, on_error and on_miss of `_DIRECT`."""
    return _function(source, {**guard.__globals__, **names})


class GuardCode:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._direct_lines: list[str] = []
        self._constants: dict[str, Any] = {}
        self._names: dict[int, str] = {}

    def constant(self, value: Any) -> str:
        if value is None or value is True or value is False:
            return repr(value)
        if id(value) not in self._names:
            name = self._names[id(value)] = f"c{len(self._names)}"
            self._constants[name] = value
        return self._names[id(value)]

    def _assign(self, statement: str) -> None:
        self._lines.append(statement)
        self._direct_lines.append(statement)

    def _check(self, failed: str, found: str, when_direct: str | None = None) -> None:
        self._lines.append(f"if {failed}: return Miss({len(self._lines) + 1}, {found})")
        self._direct_lines.append(f"if {when_direct or failed}: break")

    def guard(self, operands: Sequence[str]) -> Callable:
        """`guard(fun, args, kwargs, then)`, which returns a `Miss` or else `then(*operands)`."""
        checks = "\n".join(" " * 8 + line for line in self._lines)
        return _function(_GUARD.format(checks=checks, operands=", ".join(operands)), {**_HELPERS, **self._constants})

    def direct_source(self, operands: Sequence[str]) -> str | None:
        """For `direct_form`, which is not worth compiling until there has been a hit."""
        if len(self._lines) > _MAX_DIRECT_LINES:
            return None
        checks = "\n".join(" " * 12 + line for line in self._direct_lines)
        return _DIRECT.format(checks=checks, operands=", ".join(operands))
