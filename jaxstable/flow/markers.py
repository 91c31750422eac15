"""Equations that tracing leaves in a path's jaxpr for `lowering` to find."""

import jax

from jaxstable.compat import equations, originals
from jaxstable.compat.classes import Equation, Primitive


def _marker(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda operand: [])
    return primitive


# The point at which Python was given an answer for its operand.
decision_p = _marker("jaxstable_decision")
# The point after which nothing more may happen if its operand, a failure code, is not zero.
abort_p = _marker("jaxstable_abort")


def jaxstable_gate(flag: jax.Array) -> jax.Array:
    return flag


# An identity that enclosing branches find by name, and narrow to the lanes of a `vmap` that took them.
gate = originals.jit(jaxstable_gate)


def is_gate(eqn: Equation) -> bool:
    return equations.jit_name(eqn) == jaxstable_gate.__name__
