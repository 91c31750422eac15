"""What the checks of a plan expect, in words. Unlike the plan, these keep none of the user's objects alive."""

import enum
import functools
import hashlib
import types
from collections.abc import Mapping
from typing import assert_never

import numpy as np

from jaxstable import origins
from jaxstable.capture import values
from jaxstable.capture.sources import COMPUTED, LITERAL, Source
from jaxstable.compat import config
from jaxstable.guards import plan
from jaxstable.guards.explanation import Expectation, ExpectedType, Fact, Facts, Topic
from jaxstable.guards.plan import Plan

_MAX_SHOWN_ELEMENTS = 8
_MAX_LISTED_CHARACTERS = 40
_SYMBOLS = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=",
}  # fmt: skip


def facts_of(guard_plan: Plan, labels: Mapping[Source, str], numbers: Mapping[Source, object] = {}) -> Facts:
    """`numbers` has the values of the captured numbers that are inputs."""
    facts: Facts = {}
    for check in guard_plan.checks:
        if isinstance(check, plan.SurroundingsCheck):
            facts.update(_settings_in(check))
        elif check.source.step.how == COMPUTED:
            facts.update(_condition_in(check, labels))
        elif (expected := _expected_by(check, guard_plan, labels)) is not None:
            earlier = facts.get(check.source)
            label = labels[check.source] if check.source in labels else labels[check.source.parent]
            if isinstance(earlier and earlier.expected, ExpectedType):
                continue  # an input whose address is kept too
            expected = expected if earlier is None else _both(earlier.expected, expected)
            seen = _constant(numbers[check.source]) if check.source in numbers else None
            facts[check.source] = Fact(label, expected, seen)
    return facts


def settings_facts(settings: Mapping[str, object]) -> Facts:
    return {name: Fact(name, Expectation(Topic.SETTING, f"{value!r:.200}")) for name, value in settings.items()}


@functools.lru_cache(16)
def _context_facts(check: plan.SameContext) -> Facts:
    return settings_facts({**config.named_settings(check.context), "jax_default_prng_impl": check.prng_impl})


def _settings_in(check: plan.SurroundingsCheck) -> Facts:
    if isinstance(check, plan.SameContext):
        return _context_facts(check)
    if isinstance(check, plan.SameFlags):
        return settings_facts(check.expected)
    return {}


def _condition_in(
    check: plan.ValueCheck | plan.ContainerCheck | plan.ArrayCheck, labels: Mapping[Source, str]
) -> Facts:
    """A comparison of numbers that the guard computes. Other formulas may take any value."""
    if not isinstance(check, plan.SameValue):
        return {}
    return {check.source: Fact(_formula_text(check.source, labels), _constant(check.expected))}


def _formula_text(source: Source, labels: Mapping[Source, str]) -> str:
    how, key = source.step
    if how not in (COMPUTED, LITERAL):
        return labels[source]
    if how == LITERAL:
        return key[1]
    name, operands = key[0].__name__.strip("_"), [_formula_text(operand, labels) for operand in key[1:]]
    return f"({f' {_SYMBOLS[name]} '.join(operands)})" if name in _SYMBOLS else f"{name}({', '.join(operands)})"


def _both(first: Expectation | ExpectedType, second: Expectation | ExpectedType) -> Expectation:
    """Such as "dict" and "with keys ['a']"."""
    assert isinstance(first, Expectation) and isinstance(second, Expectation), "an input has one check"
    text = f"{first.text} {second.text}".strip() if second.topic is Topic.STRUCTURE else second.text
    return Expectation(second.topic, text, (first.detail, second.detail))


def _expected_by(
    check: plan.ValueCheck | plan.ContainerCheck | plan.ArrayCheck, guard_plan: Plan, labels: Mapping[Source, str]
) -> Expectation | ExpectedType | None:
    match check:
        case plan.ArrayOfType() | plan.NumpyOfType():
            return ExpectedType(check.aval)
        case plan.ScalarOfType():
            return ExpectedType(check.aval, issubclass(check.cls, values.PYTHON_SCALARS))
        case plan.SameValue():
            # A library may have replaced it by an equivalent, which is no change of the user's.
            return _constant((check.expected, *check.equivalents)[-1])
        case plan.IsAbsent():
            return _constant(values.MISSING)
        case plan.SameItems():
            return _constant(list(check.items) if check.keys is None else dict(zip(check.keys, check.items)))
        case plan.EqualTable():
            return _constant(check.expected)
        case plan.SameBuffer():
            digest = hashlib.blake2b(check.saved.tobytes()).digest()
            return Expectation(Topic.CONTENTS, _array_text(check.saved), digest)
        case plan.SameArray():
            return _array_contents(check)
        case plan.SameObject():
            return Expectation(Topic.CODE, _name_of(check.expected.get()), id(check.expected.get()))
        case plan.SameCode():
            code = check.expected
            return Expectation(
                Topic.CODE, f"{code.co_qualname} (line {code.co_firstlineno})", values.without_lines(code)
            )
        case plan.HasMembers():
            cls = guard_plan.known[check.source].get()
            return Expectation(Topic.CODE, _name_of(cls), (id(cls), check.size))
        case plan.SameAs():
            # Which functions share their globals means nothing to the user.
            name = labels[check.earlier]
            return Expectation(Topic.STRUCTURE, f"the same object as {name}") if name else None
        case plan.HasType():
            return Expectation(Topic.STRUCTURE, check.expected.get().__name__, id(check.expected.get()))
        case plan.SameOptions():
            return Expectation(Topic.STRUCTURE, "", check.expected)
        case plan.HasLength():
            return Expectation(Topic.STRUCTURE, f"of length {check.length}")
        case plan.Flattens():
            return Expectation(Topic.STRUCTURE, f"of length {check.size}")
        case plan.HasKeys() | plan.HasKeySet():
            return None if check.keys is None else _keys(check.keys)
        case plan.HasAttributes():
            return _attributes(check.names)
        case plan.HeldByProgram() | plan.BoundToParent():
            return None
        case _:
            assert_never(check)


def _constant(value: object) -> Expectation:
    text = repr(value)
    topic = Topic.CHOICE if type(value) in (bool, str) else Topic.VALUE
    return Expectation(topic, text[:80], (type(value), hash(text)))


def _keys(keys: tuple) -> Expectation:
    text = repr(list(keys))
    return Expectation(Topic.STRUCTURE, f"with keys {text:.80}" if keys else "", hash(text))


def _attributes(names: tuple[str, ...]) -> Expectation:
    """A long list, as a library's module has, would hide what has changed."""
    listed = repr(list(names))
    text = f"with attributes {listed}" if len(listed) <= _MAX_LISTED_CHARACTERS else f"with {len(names)} attributes"
    return Expectation(Topic.STRUCTURE, text if names else "", hash(listed))


def _name_of(value: object) -> str:
    """It reads no attribute of an instance, which could run any code."""
    if issubclass(type(value), enum.Enum):
        return value.name  # type: ignore[attr-defined]
    if issubclass(type(value), type | types.ModuleType) or origins.is_library_export(value):
        return getattr(value, "__qualname__", None) or value.__name__  # type: ignore[attr-defined]
    return value.__qualname__ if type(value) is types.FunctionType else type(value).__name__


def _array_text(array: np.ndarray) -> str:
    if array.size > _MAX_SHOWN_ELEMENTS:
        return values.type_text(array.dtype, array.shape)
    return " ".join(str(array).split())


def _array_contents(check: plan.SameArray) -> Expectation:
    aval = check.aval
    if check.contents is None:
        return Expectation(Topic.CONTENTS, values.type_text(aval.dtype, aval.shape), id(check.reference()))
    array = np.frombuffer(check.contents.data, aval.dtype).reshape(aval.shape)
    return Expectation(Topic.CONTENTS, _array_text(array), (aval, check.contents))
