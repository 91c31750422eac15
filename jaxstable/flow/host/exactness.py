"""Whether the trace of a piece does just what its steps would do in Python, on every call."""

import types

from jaxstable.capture import forms, kinds, objects, values
from jaxstable.capture.snapshot import Kind
from jaxstable.capture.templates import Const, New
from jaxstable.tracing.call import TracedCall


def why_not_repeatable(traced: TracedCall) -> str | None:
    """None if the templates make anew all that the steps make, and all their writes."""
    effects = traced.recording.effects
    if effects.has_standing_writes:
        name = f"`{effects.read_back.label}`" if effects.read_back else "an object"
        return f"it changes {name} in a way that only Python can repeat"
    if effects.obstacle is not None:
        return effects.obstacle
    for template in traced.recording.results.templates:
        for part in template.all_parts():
            if isinstance(part, Const) and not _may_be_shared(part.value):
                return f"it makes a {type(part.value).__name__}, which only Python can make again"
            # The function would close over copies of the variables, and the NumPy array may be a view.
            if isinstance(part, New) and isinstance(part.form, forms.Function | forms.Buffer):
                return "it makes a function or a NumPy array, which only Python can make again"
    return None


def _may_be_shared(value: object) -> bool:
    if kinds.kind_of(value) in (Kind.CONSTANT, Kind.IDENTITY) or values.is_concrete_array(value):
        return True
    is_fixed = issubclass(type(value), tuple) or type(value) is types.MethodType
    return is_fixed and all(map(_may_be_shared, objects.contents(value).values()))
