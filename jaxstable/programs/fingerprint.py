"""Reduces a jaxpr to a key that leaves out the values of its constants."""

import dataclasses
import hashlib
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxstable import origins
from jaxstable.capture import values
from jaxstable.compat import equations, wide
from jaxstable.compat.classes import (
    JAXPR_CLASSES,
    AnyJaxpr,
    Atom,
    Aval,
    Equation,
    KeyArray,
    Literal,
    Var,
    is_other_jax_type,
)
from jaxstable.compat.equations import ParameterRole


class CapturedInput(NamedTuple):
    """An input of the jaxpr that stands for a captured value."""

    position: int


class ConstArray(NamedTuple):
    """An array that is a const of the jaxpr, or a literal in it."""

    holder: object  # the `Literal`, or the const itself
    value: Any
    aval: Aval


# An array that the program takes in addition to the caller's arguments.
ExtraInput = CapturedInput | ConstArray


@dataclasses.dataclass
class Fingerprint:
    """Two jaxprs with one `key` compute the same, given the same literals, extra inputs, callbacks and rules."""

    key: Hashable = None
    literals: list[Literal] = dataclasses.field(default_factory=list)  # the scalar ones, in order of use
    extra_inputs: list[ExtraInput] = dataclasses.field(default_factory=list)  # in order of first use
    callbacks: list[object] = dataclasses.field(default_factory=list)
    rules: list[object] = dataclasses.field(default_factory=list)  # code that runs only under a transformation
    has_sealed_arrays: bool = False  # consts inside an equation that cannot be entered, which are part of the key

    @property
    def const_arrays(self) -> list[ConstArray]:
        return [extra for extra in self.extra_inputs if isinstance(extra, ConstArray)]

    def literal_values(self) -> list[bytes]:
        return [literal_array(literal).tobytes() for literal in self.literals]


class _ByIdentity:
    """A key for a value that equals only itself."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


class FixedRule(_ByIdentity):
    """The key of a library's derivative rule, which has no effect on an executable."""


def literal_array(literal: Literal) -> Any:
    return wide.constant(literal.val, equations.aval_of(literal).dtype)


def digest(array: jax.Array | np.ndarray) -> Hashable:
    if isinstance(array, jax.core.Tracer) or type(array) is jax.Ref or is_other_jax_type(type(array)):
        return _ByIdentity(array)
    if type(array) is KeyArray:
        with jax.core.eval_context():
            array = jax.random.key_data(array)
    return hashlib.blake2b(np.asarray(jax.device_get(array)).tobytes()).digest()


def of(closed: AnyJaxpr, argument_count: int | None, ignore_rules: bool) -> Fingerprint:
    """Inputs after the arguments are keyed like consts: in order of first use, if they are used.

    With `ignore_rules`, the program will drop the user's derivative rules, so constants can be passed past them.
    """
    return _Reader(closed, argument_count, ignore_rules).fingerprint


_inner_with_rules: weakref.WeakKeyDictionary[AnyJaxpr, Fingerprint] = weakref.WeakKeyDictionary()
_inner_without_rules: weakref.WeakKeyDictionary[AnyJaxpr, Fingerprint] = weakref.WeakKeyDictionary()


def of_inner(jaxpr: AnyJaxpr, ignore_rules: bool) -> Fingerprint:
    """The fingerprint of a jaxpr inside an equation. JAX reuses most of those, and so do we."""
    known = _inner_without_rules if ignore_rules else _inner_with_rules
    found = known.get(jaxpr)
    if found is None:
        found = known[jaxpr] = of(jaxpr, None, ignore_rules)
    return found


class _Reader:
    """Reads one jaxpr, from its first equation to its last."""

    def __init__(self, closed: AnyJaxpr, argument_count: int | None, ignore_rules: bool) -> None:
        jaxpr, consts = equations.open_jaxpr(closed), equations.consts_of(closed)
        self.fingerprint = Fingerprint()
        self._ignore_rules = ignore_rules
        self._extra_numbers: dict[Hashable, int] = {}
        self._extras: dict[Var, ExtraInput] = {
            var: ConstArray(const, const, equations.aval_of(var)) for var, const in zip(jaxpr.constvars, consts)
        }
        if argument_count is not None:
            for position in range(argument_count, len(jaxpr.invars)):
                self._extras[jaxpr.invars[position]] = CapturedInput(position)
        parameters = [*jaxpr.constvars[len(consts) :], *jaxpr.invars[:argument_count]]
        self._numbers: dict[Var, Hashable] = {var: number for number, var in enumerate(parameters)}

        key: list[Hashable] = [tuple(var.aval for var in parameters)]
        for position, eqn in enumerate(jaxpr.eqns):
            operands, results = tuple(map(self._atom, eqn.invars)), tuple(var.aval for var in eqn.outvars)
            key.append((eqn.primitive, operands, self._parameters(eqn), results, equations.settings_of(eqn)))
            for number, var in enumerate(eqn.outvars):
                self._numbers[var] = (position, number)
        key.append(tuple(map(self._atom, jaxpr.outvars)))
        self.fingerprint.key = tuple(key)

    def _extra_number(self, extra: ExtraInput) -> int:
        identity = extra if isinstance(extra, CapturedInput) else id(extra.holder)
        if identity not in self._extra_numbers:
            self._extra_numbers[identity] = len(self.fingerprint.extra_inputs)
            self.fingerprint.extra_inputs.append(extra)
        return self._extra_numbers[identity]

    def _atom(self, atom: Atom) -> Hashable:
        aval = equations.aval_of(atom)
        if not isinstance(atom, Literal):
            if atom in self._extras:
                return "extra", self._extra_number(self._extras[atom]), aval
            return self._numbers[atom]
        if isinstance(aval, Aval) and aval.dtype == jax.dtypes.float0:
            return "zero", aval
        if not isinstance(aval, Aval) or aval.shape or values.is_array(atom.val):
            return "extra", self._extra_number(ConstArray(atom, atom.val, aval)), aval
        self.fingerprint.literals.append(atom)
        return aval

    def _parameters(self, eqn: Equation) -> Hashable:
        is_open = equations.can_enter(eqn) or (self._ignore_rules and equations.has_users_derivative(eqn))
        key: list[tuple[str, object]] = []
        for role, name, value in equations.parameters_of(eqn):
            if role is ParameterRole.RULE:
                self.fingerprint.rules.append(value)
            elif role is ParameterRole.CALLBACK:
                self.fingerprint.callbacks.append(value)
            elif role is ParameterRole.FIXED_RULE:
                key.append((name, FixedRule(value)))
            else:
                key.append((name, self._value(value, is_open)))
        return tuple(key)

    def _value(self, value: object, is_open: bool) -> object:
        cls = type(value)
        if value is None or cls in (int, bool, str):
            return cls, value
        if isinstance(value, JAXPR_CLASSES):
            return self._inner(of_inner(value, self._ignore_rules), is_open)
        if isinstance(value, tuple | list):
            return cls, *(self._value(item, is_open) for item in value)
        if type(value) is dict:
            return cls, *(self._value(item, is_open) for item in value.items())
        if isinstance(value, float | complex):
            return cls, repr(value)
        if isinstance(value, np.ndarray | np.generic):
            return value.dtype, value.shape, value.tobytes()
        if callable(value) and not _is_fixed_callable(value):
            return object()  # equal to no other key: it may run at lowering, and read whatever its closure holds then
        try:
            hash(value)
        except TypeError:
            return _ByIdentity(value)
        return cls, value

    def _inner(self, inner: Fingerprint, is_open: bool) -> Hashable:
        outer = self.fingerprint
        outer.callbacks += inner.callbacks
        outer.rules += inner.rules
        outer.has_sealed_arrays |= inner.has_sealed_arrays or (not is_open and bool(inner.extra_inputs))
        if not is_open:  # nothing can be passed into it, so its constants are part of the program
            return inner.key, *inner.literal_values(), *(digest(array.value) for array in inner.const_arrays)
        outer.literals += inner.literals
        return inner.key, *map(self._extra_number, inner.extra_inputs)


def _is_fixed_callable(value: object) -> bool:
    return values.is_constant(value) or isinstance(value, type) or origins.is_library_export(value)
