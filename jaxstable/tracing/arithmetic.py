"""Finds hoisted floats and NumPy arrays with which Python itself would have computed, in its own precision."""

from collections.abc import Mapping
from typing import TypeAlias

import jax
import numpy as np

from jaxstable.capture import values
from jaxstable.capture.snapshot import Node
from jaxstable.compat import equations, primitives
from jaxstable.compat.classes import AnyJaxpr, Atom, Equation, Literal, Var
from jaxstable.programs import jaxprs
from jaxstable.tracing.numbers import HostNumber

# For a value that eager Python would hold outside JAX, the inputs behind it. None for a JAX array.
_Origin: TypeAlias = frozenset[Node] | None


def computed_by_python(closed: AnyJaxpr, host_inputs: Mapping[int, Node]) -> set[Node]:
    """`host_inputs` are the nodes of the floats and NumPy arrays, by their position among the inputs."""
    invars = equations.open_jaxpr(closed).invars
    found: set[Node] = set()
    _follow(closed, {invars[position]: frozenset([node]) for position, node in host_inputs.items()}, found)
    return found


def _follow(closed: AnyJaxpr, on_host: dict[Var, _Origin], found: set[Node]) -> list[_Origin]:
    """Adds to `found`, and returns the origin of each output."""
    jaxpr = equations.open_jaxpr(closed)
    for var, const in zip(jaxpr.constvars, equations.consts_of(closed)):
        if type(const) is HostNumber and const.may_be_array:  # JAX would have converted the number itself
            on_host[var] = frozenset([const.node] if isinstance(const.node.value, float) else [])
        elif not values.is_array(const):
            on_host[var] = frozenset()

    def origin(atom: Atom) -> _Origin:
        return frozenset() if isinstance(atom, Literal) else on_host.get(atom)

    for eqn in jaxpr.eqns:
        operands = [origin(atom) for atom in eqn.invars]
        involved = frozenset().union(*filter(None, operands))
        all_on_host = None not in operands
        if equations.name_of(eqn) in primitives.MOVE_DATA and len(operands) == 1 and all_on_host:
            on_host[eqn.outvars[0]] = involved
            if _changes_dtype(eqn):
                found.update(filter(_was_narrowed, involved))
        elif not involved:
            continue
        elif (bindings := equations.bindings(eqn)) is not None:
            for body, atoms in bindings:
                outputs = _follow(body, dict(zip(equations.open_jaxpr(body).invars, map(origin, atoms))), found)
                if equations.name_of(eqn) == primitives.JIT:  # as the operators of `jax.numpy` are
                    on_host.update(zip(eqn.outvars, outputs))
        elif all_on_host or jaxprs.has_subjaxprs(eqn):
            found.update(node for node in involved if node.is_operand)
    return [origin(atom) for atom in jaxpr.outvars]


def _changes_dtype(eqn: Equation) -> bool:
    return equations.aval_of(eqn.outvars[0]).dtype != equations.aval_of(eqn.invars[0]).dtype


def _was_narrowed(node: Node) -> bool:
    """As an input it is rounded to 32 bits first, and rounding twice can give another answer."""
    return np.asarray(node.value).dtype != jax.typeof(node.value).dtype
