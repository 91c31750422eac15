"""Keeps XLA's collective-permute out of code that only some devices run.

Unlike other collectives, it waits for the whole mesh, whichever axis it is over. An all-gather does not.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstable import compat, jaxprs

# Along an Auto axis, the compiler does these by permutes.
_SHIFTS = frozenset(
    "concatenate conv_general_dilated dynamic_slice dynamic_update_slice pad reduce_window reduce_window_max "  # noqa: SIM905
    "reduce_window_min reduce_window_sum reshape rev slice split".split()
)


def _is_permute(eqn: Any) -> bool:
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return eqn.primitive.name == "ppermute" and any(axis in manual for axis in eqn.params["axis_name"])


def _is_shift(eqn: Any) -> bool:
    return eqn.primitive.name in _SHIFTS and _has_auto_axis() and any(atom.aval.size > 1 for atom in eqn.invars)


def _has_auto_axis() -> bool:
    mesh = jax.sharding.get_abstract_mesh()
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def unavoidable(eqn: Any) -> Any:
    """A permute inside this equation that `avoid` cannot be applied to, if there is one."""
    is_sealed = not jaxprs.can_enter(eqn) and any(jaxprs.subjaxprs(eqn))
    return next(filter(_is_permute, jaxprs.nested_equations([eqn])), None) if is_sealed else None


def needs_avoiding(eqn: Any) -> bool:
    """For this equation or one inside it. On a mesh of one axis, devices that disagree are refused instead."""
    if len(jax.sharding.get_abstract_mesh().axis_names) < 2:
        return False
    return any(_is_permute(each) or _is_shift(each) for each in jaxprs.nested_equations([eqn]))


def avoid(eqn: Any, operands: list[Any]) -> list[Any]:
    if _is_permute(eqn):
        return [_by_gathering(operand, eqn.params["axis_name"], eqn.params["perm"]) for operand in operands]
    if _is_shift(eqn):
        return list(map(_whole, compat.bind(eqn, map(_whole, operands))))
    return compat.bind(eqn, operands)


def _by_gathering(value: Any, axes: tuple, pairs: Any) -> Any:
    gathered = lax.all_gather(value, axes)
    sources = np.full(len(gathered), -1, np.int32)
    for source, destination in pairs:
        sources[destination % len(sources)] = source % len(sources)
    own = jnp.asarray(sources)[lax.axis_index(axes)]
    return jnp.where(own >= 0, gathered[own], jnp.zeros_like(value))


def _whole(value: Any) -> Any:
    """Replicated along the Auto axes."""
    return lax.with_sharding_constraint(value, jax.sharding.PartitionSpec()) if np.ndim(value) else value
