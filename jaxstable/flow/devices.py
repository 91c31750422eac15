"""What control flow must know about `shard_map` and `pmap`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching, mlir

from jaxstable import compat, jaxprs
from jaxstable.errors import ControlFlowError
from jaxstable.flow import permutes
from jaxstable.flow.session import Refusal

_LOCAL = frozenset({"pvary", "axis_index", "reduced_vary_cast", "vary_unreduced_cast", "reduced_cast"})


def manual_axes() -> frozenset:
    return frozenset(jax.sharding.get_abstract_mesh().manual_axes)


def untyped_axes() -> frozenset:
    """The mesh axes on which a value may vary without its type saying so."""
    return frozenset() if compat.checks_vma() else manual_axes()


def ordered(axes: frozenset) -> tuple:
    return tuple(sorted(axes, key=str))


class Collectives(NamedTuple):
    axes: frozenset
    first: Any  # an equation

    def complaint(self, where: str) -> str:
        name = self.first.primitive.name.removesuffix("_invariant").replace("psum", "psum (or pmean)")
        return (
            f"{where}: devices can disagree on this condition, and it guards the collective {name} at "
            f"{compat.equation_site(self.first)}, which waits along {ordered(self.axes)}. Devices that skip it would "
            "leave the others waiting for ever. Move the collective out of the branch or loop, or make the devices "
            "agree first, for example with lax.pmax of the condition."
        )


def collectives(eqns: Sequence[Any], over: frozenset) -> Collectives | None:
    axes, first = frozenset(), None  # type: ignore[var-annotated]
    for eqn in jaxprs.nested_equations(eqns) if over else ():
        named = eqn.params.get("axis_name", eqn.params.get("axes", ()))
        used = over.intersection(named if isinstance(named, tuple | frozenset) else [named])
        if (permute := permutes.unavoidable(eqn)) is not None:
            used, eqn = over, permute
        if used and eqn.primitive.name not in _LOCAL:
            axes, first = axes | used, first or eqn
    return None if first is None else Collectives(axes, first)


def refuse_divergent(eqns: Sequence[Any], axes: frozenset, where: str) -> None:
    if found := collectives(eqns, axes):
        raise Refusal(found.complaint(where))


def agree(index: Any, found: Collectives, where: str) -> tuple[Any, Any, ControlFlowError]:
    """An index that all devices share, whether it differs from theirs, and the error to raise if so."""
    index, axes = index.astype(jnp.int32), ordered(found.axes)
    highest, negated_lowest = lax.pmax(jnp.stack([index, -index]), axes)
    return -negated_lowest, highest != -negated_lowest, ControlFlowError(found.complaint(where))


def highest(value: Any) -> Any:
    """The largest value on any device, the same on all."""
    axes = untyped_axes() | jaxprs.varying_axes(value)
    return lax.pmax(value, ordered(axes)) if axes else value


def earliest_failure(code: Any, axes: frozenset) -> Any:
    """The lowest nonzero code on any device. A failure that makes devices disagree is numbered before that."""
    if not axes:
        return code
    none = jnp.iinfo(jnp.int32).max
    lowest = lax.pmin(jnp.where(code == 0, none, code), ordered(axes))
    return jnp.where(lowest == none, 0, lowest)


def vary_differentiable(value: Any, axes: frozenset) -> Any:
    """Cast before a branch, so that the `psum` in the gradient of the cast comes after it."""
    if not isinstance(value, jax.core.Tracer) or not isinstance(aval := jax.typeof(value), jax.core.ShapedArray):
        return value
    return jaxprs.vary(value, axes) if jnp.issubdtype(aval.dtype, jnp.inexact) else value


# Changes the varying axes of a type with no communication, in the gradient too.
retype_p = compat.Primitive("jaxstable_retype")
retype_p.def_impl(lambda x, **_: x)
retype_p.def_abstract_eval(lambda x, *, new, old: x.update(manual_axis_type=x.mat.update(varying=new)))
mlir.register_lowering(retype_p, lambda _, x, **__: [x])
ad.deflinear2(retype_p, lambda cotangent, _, *, new, old: [retype_p.bind(cotangent, new=old, old=new)])
batching.defvectorized(retype_p)


def retype(value: Any, axes: frozenset) -> Any:
    old = jaxprs.varying_axes(value)
    return value if old == axes else retype_p.bind(value, new=axes, old=old)
