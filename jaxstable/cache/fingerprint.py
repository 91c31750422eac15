"""Reduces a jaxpr to a key that leaves out the values of its constants."""

import dataclasses
import hashlib
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxstable import compat, jaxprs, origins
from jaxstable.capture import values

_RULE_PARAMS = {
    "custom_jvp_call": ("jvp_jaxpr_fun",),
    "custom_vjp_call": ("fwd_jaxpr_thunk", "bwd", "out_trees"),
    "custom_vmap_call": ("rule",),
    "remat2": ("policy",),
}


class Slot(NamedTuple):
    """An array that the program takes in addition to the caller's arguments."""

    source: Any  # the position of an input, or the const or Literal in the jaxpr
    value: Any
    aval: Any


@dataclasses.dataclass
class Fingerprint:
    key: Hashable = None
    literals: list[Any] = dataclasses.field(default_factory=list)
    slots: list[Slot] = dataclasses.field(default_factory=list)
    callbacks: list[Any] = dataclasses.field(default_factory=list)
    rules: list[Any] = dataclasses.field(default_factory=list)  # code that runs only under a transformation
    has_sealed_arrays: bool = False  # consts inside an equation that cannot be entered

    def marked(self, mark: str) -> "Fingerprint":
        return dataclasses.replace(self, key=(self.key, mark))


class _Same:
    """A key for a value that equals only itself."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return type(other) is _Same and other.value is self.value


def literal_bytes(literal: Any) -> bytes:
    return np.asarray(literal.val, literal.aval.dtype).tobytes()


def digest(array: Any) -> Any:
    if values.is_tracer(array) or type(array) is jax.Ref:
        return _Same(array)
    if type(array) is compat.KeyArray:
        with jax.core.eval_context():
            array = jax.random.key_data(array)
    return hashlib.blake2b(np.asarray(array).tobytes()).digest()


def has_users_rule(eqn: Any) -> bool:
    name = eqn.primitive.name
    return name == "custom_vjp_call" or (name == "custom_jvp_call" and compat.builtin_rule(eqn) is None)


_inner: dict[bool, weakref.WeakKeyDictionary] = {flag: weakref.WeakKeyDictionary() for flag in (False, True)}


def of_inner(jaxpr: Any, ignore_rules: bool) -> Fingerprint:
    """The fingerprint of a jaxpr inside an equation. JAX reuses most of those, and so do we."""
    found = _inner[ignore_rules].get(jaxpr)
    if found is None:
        found = _inner[ignore_rules][jaxpr] = of(jaxpr, None, ignore_rules)
    return found


def of(closed: Any, arguments: int | None, ignore_rules: bool) -> Fingerprint:
    """Inputs after the first `arguments` are keyed like consts: in order of first use, if they are used."""
    return _Reader(closed, arguments, ignore_rules).fingerprint


class _Reader:
    def __init__(self, closed: Any, arguments: int | None, ignore_rules: bool) -> None:
        jaxpr, consts = compat.open_jaxpr(closed)
        self.fingerprint, self._ignore_rules = Fingerprint(), ignore_rules
        self._slot_numbers: dict[Hashable, int] = {}
        self._unread = {var: Slot(const, const, var.aval) for var, const in zip(jaxpr.constvars, consts)}
        numbered = [*jaxpr.constvars[len(consts) :], *jaxpr.invars[:arguments]]
        if arguments is not None:
            captured = list(enumerate(jaxpr.invars))[arguments:]
            self._unread.update({var: Slot(position, None, var.aval) for position, var in captured})
        self._numbers: dict[Any, Hashable] = {var: n for n, var in enumerate(numbered)}
        key: list[Hashable] = [tuple(var.aval for var in numbered)]
        for position, eqn in enumerate(jaxpr.eqns):
            operands = tuple(map(self._atom, eqn.invars))
            key.append((eqn.primitive, operands, self._params(eqn), tuple(v.aval for v in eqn.outvars), eqn.ctx))
            for n, var in enumerate(eqn.outvars):
                self._numbers[var] = (position, n)
        key.append(tuple(map(self._atom, jaxpr.outvars)))
        self.fingerprint.key = tuple(key)

    def _slot(self, slot: Slot) -> Any:
        identity = ("input", slot.source) if type(slot.source) is int else id(slot.source)
        if identity not in self._slot_numbers:
            self._slot_numbers[identity] = len(self.fingerprint.slots)
            self.fingerprint.slots.append(slot)
        return "slot", self._slot_numbers[identity], slot.aval

    def _atom(self, atom: Any) -> Any:
        if not isinstance(atom, compat.Literal):
            return self._slot(self._unread[atom]) if atom in self._unread else self._numbers[atom]
        aval: Any = atom.aval
        if aval.dtype == jax.dtypes.float0:
            return "zero", atom.aval
        if aval.shape or values.is_array(atom.val):
            return self._slot(Slot(atom, atom.val, atom.aval))
        self.fingerprint.literals.append(atom)
        return atom.aval

    def _params(self, eqn: Any) -> Any:
        name, found, key = eqn.primitive.name, self.fingerprint, []
        is_open = jaxprs.can_enter(eqn) or (self._ignore_rules and has_users_rule(eqn))
        for param, value in sorted(eqn.params.items()):
            if name == "custom_jvp_call" and param in _RULE_PARAMS[name] and not has_users_rule(eqn):
                key.append(compat.builtin_rule(eqn))
            elif param in _RULE_PARAMS.get(name, ()) and value is not None and not origins.is_library_export(value):
                found.rules.append(value)
            elif param == "callback" and name in jaxprs.CALLBACKS:
                found.callbacks.append(value)
            elif (name, param) != ("reduce", "computation"):  # its jaxpr is a parameter too
                key.append((param, self._value(value, is_open)))
        return tuple(key)

    def _value(self, value: Any, is_open: bool) -> Any:
        cls = type(value)
        if value is None or cls in (int, bool, str):
            return cls, value
        if isinstance(value, compat.JAXPR_TYPES):
            return self._jaxpr(of_inner(value, self._ignore_rules), is_open)
        if isinstance(value, tuple | list):
            return cls, *(self._value(item, is_open) for item in value)
        if cls is dict:
            return cls, *(self._value(item, is_open) for item in value.items())
        if isinstance(value, float | complex):
            return cls, repr(value)
        if isinstance(value, np.ndarray | np.generic):
            return value.dtype, value.shape, value.tobytes()
        if callable(value) and not (
            values.is_constant(value) or isinstance(value, type) or origins.is_library_export(value)
        ):
            return object()  # it may run at lowering, and read whatever its closure holds then
        try:
            hash(value)
        except TypeError:
            return _Same(value)
        return cls, value

    def _jaxpr(self, inner: Fingerprint, is_open: bool) -> Any:
        found = self.fingerprint
        found.callbacks += inner.callbacks
        found.rules += inner.rules
        found.has_sealed_arrays |= inner.has_sealed_arrays or (not is_open and bool(inner.slots))
        if not is_open:  # nothing can be passed into it, so its constants are part of the program
            return inner.key, *map(literal_bytes, inner.literals), *(digest(slot.value) for slot in inner.slots)
        found.literals += inner.literals
        return inner.key, *map(self._slot, inner.slots)
