"""Says what keeps two outcomes from being merged."""

import types
from collections.abc import Sequence

import jax

from jaxstable.capture import values
from jaxstable.capture.sources import CONTENTS, ITEM, Step
from jaxstable.capture.templates import Const, Part, Parts
from jaxstable.flow.regions.sketches import original_of
from jaxstable.flow.text import TextTracer

RESULT = "the result"
DIFFERENT_EXITS = "one path leaves the block and another does not"


class Mismatch(Exception):
    """Some outcomes have no common structure. The text is a clause about "one path" and "another"."""


class OtherSize(Mismatch):
    """A list has more items on one path."""


def about(label: str, complaint: str, cls: type[Mismatch] = Mismatch) -> Mismatch:
    subject = label if label.startswith(RESULT) else f"`{label}`"
    return cls(f"{subject} {complaint}")


def between_values(label: str, parts: Sequence[Part]) -> Mismatch:
    first, *others = dict.fromkeys(_describe(part) for part in parts)
    return about(
        label, f"is {first} on one path and {others[0] if others else 'something else of that sort'} on another"
    )


def between_contents(label: str, first: Parts, other: Parts, holder: object) -> Mismatch:
    def describe(parts: Parts) -> str:
        if type(holder) is types.CellType:
            return _describe(parts.get(CONTENTS, Const(values.MISSING)))
        if isinstance(holder, list | tuple | set):
            return f"of length {len(parts)}"
        return f"made of {[step.key for step in parts]!r:.100}"

    cls = OtherSize if type(holder) is list else Mismatch
    return about(label, f"is {describe(first)} on one path and {describe(other)} on another", cls)


def label_of_part(label: str, step: Step) -> str:
    if step.how == ITEM:
        return f"{label}[{step.key!r:.40}]"
    return f"{label}.{step.key}" if type(step.key) is str and step != CONTENTS else label


def _describe(part: Part) -> str:
    value = original_of(part)
    if value is values.MISSING:
        return "not defined"
    if type(value) is TextTracer:
        return "a string"
    if values.is_tracer(value) and not hasattr(jax.typeof(value), "dtype"):
        return str(jax.typeof(value))
    if values.is_array(value) or values.is_numeric_numpy(value):
        return values.type_text(value.dtype, value.shape)
    if type(value) in (list, tuple):
        return f"a {type(value).__name__} of length {len(value)}"
    if type(value) is dict:
        return f"a dict with keys {list(value)!r:.80}"
    if values.is_constant(value):
        return f"{value!r:.60}"
    return getattr(value, "__name__", None) or f"a {type(value).__name__}"
