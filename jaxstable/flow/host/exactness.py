"""Whether the trace of a piece does just what its steps would do in Python, on every call."""

import types

import jax
import jax.numpy as jnp
import numpy as np

from jaxstable.capture import forms, kinds, objects, values
from jaxstable.capture.snapshot import Kind
from jaxstable.capture.templates import Const, New
from jaxstable.compat import equations, primitives
from jaxstable.compat.classes import Atom, Equation, Literal
from jaxstable.flow.regions.function import TracedFunction
from jaxstable.programs import jaxprs
from jaxstable.tracing.call import TracedCall


def has_inexact_numbers(function: TracedFunction, traced: TracedCall) -> bool:
    """A Python number that has become a tracer has 32 bits, so it must not leave the piece.

    Inside, an int may count. A float may be scaled, as a step size is, which rounds no worse than the array it meets.
    """
    jaxpr = traced.recording.jaxpr
    if function.has_narrowed:
        return True
    # No type shows which scalars were computed from such a number alone, and so are Python's on its path.
    is_mixed = function.has_mixed_numbers or (function.has_traced_numbers and _may_meet_numpy(traced))
    if is_mixed and any(getattr(aval, "shape", None) == () for aval in jaxpr.out_avals):
        return True
    if not function.has_traced_numbers:
        return False
    computes = (eqn for eqn in jaxprs.nested_equations(jaxpr.eqns) if _is_pythons_arithmetic(eqn))
    return any(map(_is_weak_scalar, jaxpr.out_avals)) or not all(map(_is_harmless, computes))


def _may_meet_numpy(traced: TracedCall) -> bool:
    """With a NumPy scalar a Python number gives another, but its tracer gives a JAX array."""
    if not any(issubclass(type(node.value), np.generic) for node in traced.request.snapshot.nodes):
        return False
    operands = (atom for eqn in traced.recording.jaxpr.eqns if not jaxprs.has_subjaxprs(eqn) for atom in eqn.invars)
    return any(_is_weak_scalar(atom.aval) and not isinstance(atom, Literal) for atom in operands)


def _is_weak_scalar(aval: object) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and aval.weak_type and not aval.shape


def _is_pythons_arithmetic(eqn: Equation) -> bool:
    if equations.name_of(eqn) in primitives.MOVE_DATA or jaxprs.has_subjaxprs(eqn) or not eqn.invars:
        return False
    return all(_is_weak_scalar(atom.aval) for atom in eqn.invars)


def _is_harmless(eqn: Equation) -> bool:
    name = equations.name_of(eqn)
    if not all(jnp.issubdtype(equations.aval_of(atom).dtype, jnp.integer) for atom in eqn.invars):
        return name == primitives.MULTIPLY or (name == primitives.DIVIDE and _is_nonzero_literal(eqn.invars[1]))
    if name in primitives.COMPARISONS:
        return True
    return name in primitives.STEPS and any(map(_is_small_literal, eqn.invars))


def _is_nonzero_literal(atom: Atom) -> bool:
    return isinstance(atom, Literal) and bool(atom.val)


def _is_small_literal(atom: Atom) -> bool:
    return isinstance(atom, Literal) and abs(int(atom.val)) <= 1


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
