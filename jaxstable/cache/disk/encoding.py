"""Values as text that is equal in two processes only if no trace could tell the values apart."""

import enum
import hashlib
import math
import re
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxstable import origins
from jaxstable.cache.disk import definitions
from jaxstable.cache.disk.folder import digest
from jaxstable.capture import layouts, objects, rules, values
from jaxstable.capture.sources import Source
from jaxstable.compat import devices, executables, pytrees
from jaxstable.compat.classes import ArrayImpl, Aval, KeyArray
from jaxstable.guards.plan import Identity
from jaxstable.programs.fingerprint import FixedRule

_SPELLED_BY_REPR = frozenset({bool, int, str, bytes, range, type(None), type(...), type(NotImplemented)})
_MAX_KEPT_LENGTH = 64  # longer text is replaced by its digest


class _Spelled(NamedTuple):
    """An object with its text, and why that text does not tell it from all others."""

    value: object  # to hold it keeps its id from being reused
    text: str
    problem: str | None = None


class Encoder:
    """Spells the values of one key. What has no text gets the name of its type, and is noted as a `problem`."""

    def __init__(self) -> None:
        self.problem: str | None = None  # the first, as a phrase such as "a Lock, which ..."
        self._texts: dict[int, _Spelled] = {}  # by the id of the object
        self._sources: dict[tuple, str] = {}
        self._namesakes: dict[str, int] = {}
        self._generated_prefixes = tuple(prefix for each in rules.libraries for prefix in each.generated_prefixes)
        self._generated: dict[str, int] = {}

    def text(self, value: Any) -> str:
        cls = type(value)
        if cls is str and value.startswith(self._generated_prefixes):
            return f"generated#{self._generated.setdefault(value, len(self._generated))}"
        if cls in _SPELLED_BY_REPR:
            return repr(value)
        if cls is Source:
            return self._source(value)
        if cls is Identity:
            return self.identity(value.get())
        return self._remembered(value, self._value)

    def identity(self, value: object) -> str:
        """For an object that a guard compares with `is`. Two that are defined alike are numbered."""

        def numbered(value: object) -> str:
            text = self.text(definitions.of(value, self))
            serial = self._namesakes[text] = self._namesakes.get(text, -1) + 1
            return f"{text}#{serial}"

        return self._remembered(value, numbered)

    def refuse(self, value: object) -> str:
        name = type(value).__name__
        self.note(f"a {name} that is known only by its identity")
        return name

    def note(self, problem: str) -> None:
        self.problem = self.problem or problem

    def _remembered(self, value: object, spell: Callable[[Any], str]) -> str:
        if id(value) not in self._texts:
            self._texts[id(value)] = _Spelled(value, f"cycle {getattr(type(value), '__name__', '')}")
            earlier, self.problem = self.problem, None
            text = spell(value)
            text = text if len(text) <= _MAX_KEPT_LENGTH else digest(text)
            self._texts[id(value)], self.problem = _Spelled(value, text, self.problem), earlier
        spelled = self._texts[id(value)]
        self.problem = self.problem or spelled.problem
        return spelled.text

    def _source(self, source: tuple) -> str:
        if source not in self._sources:
            start = self._source(source[:-1]) if len(source) > 1 else ""
            self._sources[source] = f"{start}/{source[-1].how} {self.text(source[-1].key)}"
        return self._sources[source]

    def _value(self, value: Any) -> str:
        cls = type(value)
        if cls is tuple or cls is list:
            return f"{cls.__name__}({','.join(map(self.text, value))})"
        if cls is float:
            return f"float({value!r},{math.copysign(1, value)})"
        if issubclass(cls, set | frozenset) and origins.is_library_class(cls):  # `sets` sees that no order matters
            return f"{cls.__name__}({','.join(sorted(map(self.text, value)))})"
        if (parts := _parts_of(value)) is not None:
            return f"{cls.__name__}{self.text(parts)}"
        if issubclass(cls, type | enum.Enum) or definitions.has_a_name(value):
            del self._texts[id(value)]
            return self.identity(value)
        if cls is not object and origins.is_library_class(cls) and layouts.layout_of(cls) is not None:
            return self.text((cls, [(step.key, part) for step, part in objects.contents(value).items()]))
        return self.refuse(value)


def _parts_of(value: Any) -> tuple | None:
    """Plainer values that stand for one of a type that is known here."""
    cls = type(value)
    if cls is Aval:
        layout = getattr(value, "layout", None)
        return (
            value.shape,
            value.dtype,
            value.weak_type,
            value.sharding,
            *map(repr, (value.mat, value.memory_space, layout)),
        )
    if cls is dict or cls is types.MappingProxyType:
        return tuple(value.items())
    if cls is types.CodeType:
        return _parts_of_code(value)
    if cls is FixedRule:
        return ()
    if cls is slice:
        return value.start, value.stop, value.step
    if cls is re.Pattern:
        return value.pattern, value.flags
    if cls is jax.tree_util.PyTreeDef:
        return pytrees.nodes_of(value)
    if cls is KeyArray:
        return value.dtype, jax.random.key_data(value)
    if cls is ArrayImpl:
        return jax.typeof(value), value.sharding, value.committed, jax.device_get(value)
    if issubclass(cls, np.ndarray | np.generic) and not value.dtype.hasobject:
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    if (impl := executables.name_of_key_kind(value)) is not None:
        return (impl,)
    return _parts_of_placement(value) or ((repr(value),) if values.is_constant(value) else None)


def _parts_of_code(code: types.CodeType) -> tuple:
    """All but its file and lines."""
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_name, code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    return counts, names, code.co_code, code.co_exceptiontable, code.co_consts


def _parts_of_placement(value: Any) -> tuple | None:
    """Their `repr` leaves out the devices, or their order."""
    cls = type(value)
    if issubclass(cls, jax.Device):
        return value.platform, value.client.platform_version, value.device_kind, value.id
    if issubclass(cls, jax.sharding.Mesh):
        return repr(value), list(value.devices.flat)
    if issubclass(cls, jax.sharding.NamedSharding):
        return repr(value), value.mesh
    if issubclass(cls, jax.sharding.Sharding) and origins.is_library_class(cls):
        return repr(value), list(devices.of_sharding(value) or ())
    return (repr(value), value.sharding) if values.is_constant(value) and hasattr(value, "sharding") else None
