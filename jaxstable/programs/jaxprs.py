"""Making and searching jaxprs, and giving values the types that one expects."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np
from jax import lax
from jax.core import Tracer
from jax.typing import ArrayLike

from jaxstable.compat import equations, jits, primitives, trace_caches, traces, wide
from jaxstable.compat.classes import AnyJaxpr, Aval, ClosedJaxpr, Equation, Literal
from jaxstable.programs import fresh


def trace(function: Callable, *args: object) -> ClosedJaxpr:
    """The closed jaxpr of a function that is used for nothing else."""
    fresh.count_own_trace()
    reductions_before = trace_caches.reduction_traces()
    closed = None
    try:
        closed = jits.make_jaxpr(function, *args)
        return closed
    finally:
        if trace_caches.reduction_traces() != reductions_before and (closed is None or _has_users_reduction(closed)):
            fresh.count_hidden_trace()


def _has_users_reduction(closed: ClosedJaxpr) -> bool:
    return any(
        equations.name_of(eqn) in primitives.REDUCTIONS and has_subjaxprs(eqn) for eqn in nested_equations(closed.eqns)
    )


def has_subjaxprs(eqn: Equation) -> bool:
    return next(equations.subjaxprs(eqn), None) is not None


def nested_equations(eqns: Sequence[Equation]) -> Iterator[Equation]:
    """These equations and all those inside them."""
    pending, seen = [eqns], set()
    while pending:
        for eqn in pending.pop():
            yield eqn
            for inner in equations.subjaxprs(eqn):
                if id(inner) not in seen:
                    seen.add(id(inner))
                    pending.append(inner.eqns)


def contains(eqns: Sequence[Equation], primitive: str) -> bool:
    return any(equations.name_of(eqn) == primitive for eqn in nested_equations(eqns))


def depend_on_inputs(closed: ClosedJaxpr, outputs: Sequence[int]) -> bool:
    """Whether any of the outputs at these positions does."""
    jaxpr = equations.open_jaxpr(closed)
    captured = [var for var, const in zip(jaxpr.constvars, equations.consts_of(closed)) if isinstance(const, Tracer)]
    dependent = set(map(id, (*jaxpr.invars, *captured)))
    for eqn in jaxpr.eqns:
        if not dependent.isdisjoint(map(id, eqn.invars)):
            dependent.update(map(id, eqn.outvars))
    return any(id(jaxpr.outvars[position]) in dependent for position in outputs)


def forwards(closed: ClosedJaxpr, position: int) -> bool:
    """Whether its output at this position is its input there."""
    jaxpr = equations.open_jaxpr(closed)
    return jaxpr.outvars[position] is jaxpr.invars[position]


def outermost_literals(closed: ClosedJaxpr) -> set[int]:
    """The ids of those that are operands of its own equations."""
    return {id(atom) for eqn in closed.eqns for atom in eqn.invars if isinstance(atom, Literal)}


class Ancestry(NamedTuple):
    """How some outputs of a jaxpr are computed."""

    inputs: list[int]  # positions
    primitives: set[str]


def ancestry(closed: AnyJaxpr, outputs: Sequence[int], with_conditions: bool) -> Ancestry:
    """Of the outputs at these positions. Without conditions, what only chooses among values is left out."""
    jaxpr, names = equations.open_jaxpr(closed), set()
    behind = {id(jaxpr.outvars[position]) for position in outputs}
    for eqn in reversed(jaxpr.eqns):
        if not (used := [position for position, var in enumerate(eqn.outvars) if id(var) in behind]):
            continue
        name = equations.name_of(eqn)
        if name != primitives.JIT:
            names.add(name)
        if name == primitives.COND and with_conditions:
            behind.add(id(eqn.invars[0]))
        if name in (primitives.JIT, primitives.COND):  # each output of these may need only some of the operands
            for body, operands in equations.bindings(eqn) or ():
                inner = ancestry(body, used, with_conditions)
                names |= inner.primitives
                behind.update(id(operands[position]) for position in inner.inputs)
        elif name == primitives.SELECT and not with_conditions:
            behind.update(map(id, eqn.invars[1:]))
        else:
            behind.update(map(id, eqn.invars))
    return Ancestry([position for position, var in enumerate(jaxpr.invars) if id(var) in behind], names)


def varying_axes(value: ArrayLike) -> frozenset:
    """The mesh axes on which the type of this value lets it differ between devices."""
    return traces.varying_axes_of_type(jax.typeof(value))


def ordered(axes: frozenset) -> tuple:
    """Mesh axes in an order that every process agrees on."""
    return tuple(sorted(axes, key=str))


def as_operand(value: ArrayLike) -> jax.Array:
    """Changes only the declared type. JAX takes a NumPy value wherever it takes an array, as a literal."""
    return cast(jax.Array, value)


def as_array(value: jax.Array) -> jax.Array:
    """For the result of a jaxpr, which may be a literal. The user's code could change that in place."""
    is_literal = isinstance(value, np.ndarray | np.generic | int | float | complex)
    return jax.numpy.asarray(value) if is_literal and not wide.is_wide(jax.typeof(value).dtype) else value


def vary(value: ArrayLike, axes: frozenset) -> jax.Array:
    missing = axes - varying_axes(value)
    return lax.pcast(value, ordered(missing), to="varying") if missing else as_operand(value)


def with_dtype(value: ArrayLike, dtype: jax.typing.DTypeLike, weak_type: bool) -> jax.Array:
    have = jax.typeof(value)
    if (have.dtype, have.weak_type) == (dtype, weak_type):
        return as_operand(value)
    return traces.set_weak_type(value, dtype, weak_type)


def zeros(aval: Aval) -> jax.Array:
    if wide.is_wide(aval.dtype):
        return conform(lax.broadcast(wide.constant(0, aval.dtype), aval.shape), aval)
    is_split = traces.is_split(aval.sharding.spec)
    return conform(lax.full(aval.shape, 0, aval.dtype, sharding=aval.sharding if is_split else None), aval)


def conform(value: ArrayLike, aval: Aval) -> jax.Array:
    """Give a value the dtype, weak type and varying axes of `aval`."""
    return vary(with_dtype(value, aval.dtype, aval.weak_type), traces.varying_axes_of_type(aval))
