"""Keeps the predicates of a jaxpr's conds out of `vmap`, so that its derivative can be batched and then transposed.

JAX batches a cond by stopping the gradient of its operands in the lanes that skip an arm. A custom derivative is
batched after it is taken, and there that cannot be transposed. So this stops those gradients beforehand.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import batching, mlir

from jaxstable.compat import equations, originals, primitives
from jaxstable.compat.classes import Aval, Equation, Primitive
from jaxstable.programs import jaxprs
from jaxstable.programs.interpreter import Arrays, Interpreter

# Whether a flag is set in any lane of any `vmap` around it.
any_lane_p = Primitive("jaxstable_any_lane")
any_lane_p.def_impl(lambda flag: flag)
any_lane_p.def_abstract_eval(lambda flag: flag)
mlir.register_lowering(any_lane_p, lambda _, flag: [flag])
batching.primitive_batchers[any_lane_p] = lambda flags, _: (any_lane_p.bind(jnp.any(flags[0])), None)


def only_where(flag: jax.Array, function: Callable[..., Arrays], operands: Arrays, otherwise: Arrays) -> Arrays:
    """`function(*operands) if flag else otherwise`. It is skipped if no lane needs it."""

    def run() -> Arrays:
        results = function(*(_select(flag, x, lax.stop_gradient(x)) if _has_gradient(x) else x for x in operands))
        return [_select(flag, new, old) for new, old in zip(results, otherwise)]

    return originals.cond(any_lane_p.bind(flag), run, lambda: list(otherwise))


def _has_gradient(value: jax.Array) -> bool:
    aval = jax.typeof(value)
    return isinstance(aval, Aval) and jnp.issubdtype(aval.dtype, jnp.inexact)


def _select(flag: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    chosen = lax.select_n(flag, old, new)
    return jaxprs.with_dtype(chosen, chosen.dtype, jax.typeof(new).weak_type)


class Unbatched(Interpreter):
    """Evaluates each cond as one `only_where` for each arm."""

    def apply(self, eqn: Equation, operands: Arrays) -> Arrays:
        if not equations.can_enter(eqn) or not jaxprs.contains([eqn], primitives.COND):
            return equations.bind(eqn, operands)
        if equations.name_of(eqn) != primitives.COND:
            return self.enter(eqn, operands)
        index, *rest = operands
        results: Sequence[jax.Array] = [jaxprs.zeros(equations.aval_of(var)) for var in eqn.outvars]
        results = [jaxprs.vary(each, jaxprs.varying_axes(index)) for each in results]
        for position, arm in enumerate(equations.branches_of(eqn)):
            results = only_where(index == position, functools.partial(self.run, arm), rest, list(results))
        return list(results)
