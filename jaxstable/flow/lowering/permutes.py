"""Keeps XLA's collective-permute out of code that only some devices run.

Unlike other collectives, it waits for the whole mesh, whichever axis it is over. An all-gather does not.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstable.compat import equations, primitives
from jaxstable.compat.classes import Equation
from jaxstable.programs import jaxprs
from jaxstable.programs.interpreter import Arrays


def _is_permute(eqn: Equation) -> bool:
    if equations.name_of(eqn) != primitives.PERMUTE:
        return False
    return any(axis in jax.sharding.get_abstract_mesh().manual_axes for axis in equations.named_axes(eqn))


def _is_shift(eqn: Equation) -> bool:
    if equations.name_of(eqn) not in primitives.SHIFTS or not _has_auto_axis():
        return False
    return any(equations.aval_of(atom).size > 1 for atom in eqn.invars)


def _has_auto_axis() -> bool:
    mesh = jax.sharding.get_abstract_mesh()
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def unavoidable(eqn: Equation) -> Equation | None:
    """A permute inside this equation that `avoid` cannot be applied to, if there is one."""
    is_sealed = not equations.can_enter(eqn) and jaxprs.has_subjaxprs(eqn)
    return next(filter(_is_permute, jaxprs.nested_equations([eqn])), None) if is_sealed else None


def needs_avoiding(eqn: Equation) -> bool:
    """For this equation or one inside it. On a mesh of one axis, devices that disagree are refused instead."""
    if len(jax.sharding.get_abstract_mesh().axis_names) < 2:
        return False
    return any(_is_permute(each) or _is_shift(each) for each in jaxprs.nested_equations([eqn]))


def avoid(eqn: Equation, operands: Arrays) -> Arrays:
    if _is_permute(eqn):
        return [_by_gathering(operand, equations.named_axes(eqn), equations.permute_pairs(eqn)) for operand in operands]
    if _is_shift(eqn):
        return list(map(_whole, equations.bind(eqn, map(_whole, operands))))
    return equations.bind(eqn, operands)


def _by_gathering(value: jax.Array, axes: tuple, pairs: Sequence[tuple[int, int]]) -> jax.Array:
    gathered = lax.all_gather(value, axes)
    senders = np.full(len(gathered), -1, np.int32)
    for sender, receiver in pairs:
        senders[receiver % len(senders)] = sender % len(senders)
    own_sender = jnp.asarray(senders)[lax.axis_index(axes)]
    return jnp.where(own_sender >= 0, gathered[own_sender], jnp.zeros_like(value))


def _whole(value: jax.Array) -> jax.Array:
    """Replicated along the Auto axes."""
    return lax.with_sharding_constraint(value, jax.sharding.PartitionSpec()) if np.ndim(value) else value
