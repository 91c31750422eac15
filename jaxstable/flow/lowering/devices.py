"""What control flow must know about `shard_map` and `pmap`."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching, mlir

from jaxstable.capture import values
from jaxstable.compat import config, equations, primitives, traces
from jaxstable.compat.classes import Aval, Equation, Primitive
from jaxstable.errors import ControlFlowError
from jaxstable.flow import failures
from jaxstable.flow.lowering import permutes
from jaxstable.flow.session import DevicesDisagree
from jaxstable.programs import jaxprs


def manual_axes() -> frozenset:
    return frozenset(jax.sharding.get_abstract_mesh().manual_axes)


def untyped_axes() -> frozenset:
    """The mesh axes on which a value may vary without its type saying so."""
    return frozenset() if config.checks_vma() else manual_axes()


def may_differ(value: jax.Array) -> bool:
    """Whether each device may have its own."""
    return bool(jaxprs.varying_axes(value) or untyped_axes())


class Collectives(NamedTuple):
    """The collectives in some code: all the axes along which they wait, and the first of them."""

    axes: frozenset
    first: Equation

    def complaint(self, where: str) -> str:
        return (
            f"{where}: devices can disagree on this condition, and it guards the collective "
            f"{equations.collective_name(self.first)} at {equations.users_line(self.first)}, which waits along "
            f"{jaxprs.ordered(self.axes)}. Devices that skip it would leave the others waiting for ever. Move the "
            "collective out of the branch or loop, or make the devices agree first, for example with lax.pmax of the "
            "condition."
        )


def collectives(eqns: Sequence[Equation], over: frozenset) -> Collectives | None:
    """Those that wait along any of these axes."""
    if not over:
        return None
    axes: frozenset = frozenset()
    first = None
    for eqn in jaxprs.nested_equations(eqns):
        used = over.intersection(equations.named_axes(eqn))
        if (permute := permutes.unavoidable(eqn)) is not None:
            axes, first = over, first or permute  # it waits for the whole mesh
        elif used and equations.name_of(eqn) not in primitives.NAME_AN_AXIS_LOCALLY:
            axes, first = axes | used, first or eqn
    return None if first is None else Collectives(axes, first)


def refuse_divergent(eqns: Sequence[Equation], axes: frozenset, where: str) -> None:
    if found := collectives(eqns, axes):
        raise DevicesDisagree(found.complaint(where))


class Agreement(NamedTuple):
    """Both are the same on all devices."""

    lowest: jax.Array  # on any device
    differs: jax.Array  # whether some device has another


def agreement(index: jax.Array, axes: frozenset) -> Agreement:
    """Compare a condition or an index across devices, with one collective."""
    index = index.astype(jnp.int32)
    highest, negated_lowest = lax.pmax(jnp.stack([index, -index]), jaxprs.ordered(axes))
    return Agreement(-negated_lowest, highest != -negated_lowest)


def require_agreement(index: jax.Array, axes: frozenset, problem: str) -> tuple[jax.Array, jax.Array]:
    """An index that all devices share, and a failure code that reports the problem if it was not their own."""
    shared, differs = agreement(index, axes)
    return shared, failures.code_if(differs, ControlFlowError(problem))


def earliest_failure(code: jax.Array, axes: frozenset) -> jax.Array:
    """The lowest nonzero code on any device. A failure that makes devices disagree is numbered before that."""
    if not axes:
        return code
    none = jnp.iinfo(jnp.int32).max
    lowest = lax.pmin(jnp.where(code == 0, none, code), jaxprs.ordered(axes))
    return jnp.where(lowest == none, 0, lowest)


def vary_differentiable(value: jax.Array, axes: frozenset) -> jax.Array:
    """Cast before a branch, so that the `psum` in the gradient of the cast comes after it."""
    if not values.is_tracer(value) or not isinstance(aval := jax.typeof(value), Aval):
        return value
    if not jnp.issubdtype(aval.dtype, jnp.inexact):
        return value
    return jaxprs.vary(value, axes - traces.reduction_axes_of_type(aval))


# Changes the varying axes of a type with no communication, in the gradient too.
retype_p = Primitive("jaxstable_retype")
retype_p.def_impl(lambda x, **_: x)
retype_p.def_abstract_eval(lambda x, *, new, old: traces.with_varying_axes(x, new))
mlir.register_lowering(retype_p, lambda _, x, **__: [x])
ad.deflinear2(retype_p, lambda cotangent, _, *, new, old: [retype_p.bind(cotangent, new=old, old=new)])
batching.defvectorized(retype_p)


def retype(value: jax.Array, axes: frozenset) -> jax.Array:
    old = jaxprs.varying_axes(value)
    return value if old == axes else retype_p.bind(value, new=axes, old=old)
