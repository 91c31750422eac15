"""Operations on values that may each have several cases, among them a JAX array."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxstable.capture import values
from jaxstable.compat import originals
from jaxstable.flow.numbers import cases, numpy_data, python_operators
from jaxstable.flow.numbers.bounds import Bounds
from jaxstable.flow.numbers.cases import Case
from jaxstable.tracing.numbers import HostNumber

Cases: TypeAlias = Sequence[Case]
_BITS_OF_AN_EXPONENT = Bounds(0, 63)  # that JAX reads, for a base of integers


class TypesDiffer(Exception):
    """No one array can stand for all the cases of an operand here."""


def narrow_type(operand: Cases) -> jax.ShapeDtypeStruct:
    """Of the one array that stands for these cases."""
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*(map(_for_promotion, operand)))
    is_weak = all(case.is_weak for case in operand)
    return jax.ShapeDtypeStruct(operand[0].sort.shape, dtype, weak_type=is_weak)


def _for_promotion(case: Case) -> type | np.dtype:
    return (float if case.is_float else int) if case.is_weak else case.sort.narrow_dtype


def _narrow_type(case: Case) -> jax.ShapeDtypeStruct:
    sort = case.sort
    return jax.ShapeDtypeStruct(sort.shape, sort.narrow_dtype, weak_type=case.is_weak)


def narrowed(operand: Cases) -> jax.Array:
    common = narrow_type(operand)
    return cases.narrowed(operand, common.dtype, common.weak_type)


def require_one_type(function: Callable, operands: Sequence[Cases], others: Sequence[jax.Array] = ()) -> None:
    """Whichever case each operand is, JAX's function must give what it gives for their common types."""
    if all(len(operand) == 1 for operand in operands):
        return
    if len({*(case.sort.narrow_dtype for each in operands for case in each), *(each.dtype for each in others)}) == 1:
        return
    # Each case by itself, and then the narrowest and the widest of all operands together.
    common = [narrow_type(operand) for operand in operands]
    choices = [[*common[:n], _narrow_type(case), *common[n + 1 :]] for n, each in enumerate(operands) for case in each]
    choices += [common, *([_narrow_type(operand[end]) for operand in operands] for end in (0, -1))]
    try:
        found = [jax.tree.leaves(originals.eval_shape(lambda *each: function(*each), *types)) for types in choices]
    except Exception:
        raise TypesDiffer from None
    if len({tuple((leaf.shape, leaf.dtype) for leaf in leaves) for leaves in found}) > 1:
        raise TypesDiffer


def distribute(exactly: Callable[..., Cases], with_jax: Callable | None, *operands: Cases) -> list[Case]:
    """Applies `exactly` to each choice of cases. With `with_jax`, that serves instead for those that have an array."""
    results: list[Case] = []
    for choice in itertools.product(*operands):
        if with_jax is None or not any(case.sort.is_array for case in choice):
            # An array may belong to a `grad`, which must see that it is read.
            with contextlib.nullcontext() if any(case.sort.is_array for case in choice) else cases.staging():
                when = functools.reduce(cases.both, [case.when for case in choice])
                results += exactly(*(case._replace(when=when) for case in choice))
    has_array = [any(case.sort.is_array for case in operand) for operand in operands]
    if with_jax is not None and any(has_array):
        # Its other cases matter only where another operand is an array.
        needed = [
            operand if sum(has_array) > is_one else [case for case in operand if case.sort.is_array]
            for operand, is_one in zip(operands, has_array)
        ]
        require_one_type(with_jax, needed)
        array = with_jax(*map(_for_jax, needed))
        with cases.staging():
            when = jnp.logical_not(functools.reduce(jnp.logical_or, [x.when for x in results])) if results else True
        results.append(Case(jax.Array, array, Bounds.of_dtype(array.dtype), when))
    if len(results) == 1:
        return [results[0]._replace(when=True)]
    return cases.joined(results)


def _for_jax(operand: Cases) -> ArrayLike:
    first = operand[0]
    if (
        len(operand) == 1 and type(first.value) is not HostNumber and not values.is_array(first.value)
    ):  # a constant, on which JAX may specialise
        return first.value.item() if first.sort.is_python else np.array(first.value)[()]
    return narrowed(operand)


def operate(name: str, *operands: Cases) -> list[Case]:
    """One of Python's operators, by the name of its ufunc."""

    def exactly(*choice: Case) -> Cases:
        if all(case.sort.is_python for case in choice):
            return python_operators.apply(name, *choice)
        return [numpy_data.apply(name, *choice)]

    with_jax = python_operators.OPERATORS[name]
    if name == "power" and all(case.cls in (int, bool) for case in operands[1]):
        with_jax = functools.partial(_power, operands[1][0])
    return distribute(exactly, with_jax, *operands)


def _power(exact: Case, base: jax.Array, exponent: jax.Array) -> jax.Array:
    """As JAX computes it for an exponent that is a Python int."""
    if not values.is_array(exponent):
        return base**exponent
    if jnp.issubdtype(base.dtype, jnp.inexact):
        return _whole_power(base, exponent.astype(jnp.int32))
    if not exact.bounds.is_within(_BITS_OF_AN_EXPONENT):
        with cases.staging():
            is_beyond = cases.outside(exact, _BITS_OF_AN_EXPONENT)
            cases.cannot_show_if(exact, is_beyond, "this exponent is negative or large", "Make the base a float.")
    return base**exponent


@jax.custom_jvp
def _whole_power(base: jax.Array, exponent: jax.Array) -> jax.Array:
    return jnp.power(base, exponent)


@_whole_power.defjvp
def _differentiate_whole_power(primals: tuple, tangents: tuple) -> tuple:
    """JAX's own rule goes on to the exponent -1, and so makes the higher derivatives at 0 NaNs."""
    base, exponent = primals
    lower = _whole_power(base, jnp.where(exponent == 0, 0, exponent - 1))
    return _whole_power(base, exponent), tangents[0] * (exponent.astype(base.dtype) * lower)
