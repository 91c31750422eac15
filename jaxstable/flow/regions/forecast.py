"""Runs on the host those numbers of a long loop that depend on nothing traced.

That gives the length of a `while`, and says which iterations append. And the counters are Python's own after the loop,
as they were before it.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxstable.capture import values
from jaxstable.compat import equations, primitives
from jaxstable.compat.classes import AnyJaxpr, Atom, Equation, Literal, Var
from jaxstable.flow.numbers import maths
from jaxstable.flow.numbers.python_operators import OPERATORS

_MAX_OPERATIONS = 2_000_000  # in all, which take about a second
_CASTS = {"bool": bool, "int32": int, "int64": int, "float64": float}
_ON_FLAGS: dict[str, Callable] = {"and": operator.and_, "or": operator.or_, "not": operator.not_, "eq": operator.eq}


class Forecast(NamedTuple):
    """A loop's length, and the values in it that Python can compute, by position among an iteration's outputs."""

    iterations: int
    last: Mapping[int, Any]  # of the carry
    each: Mapping[int, Sequence[Any]]  # of the outputs after the carry, for each iteration


def _is_plain(value: object) -> bool:
    return not values.is_array(value) and not values.is_host_number(value) and not np.ndim(value)  # type: ignore[arg-type]


def _function(eqn: Equation) -> Callable | None:
    """What Python does in place of this equation on scalars."""
    name, params = equations.name_of(eqn), eqn.params
    if len(eqn.outvars) != 1 or equations.aval_of(eqn.outvars[0]).shape:
        return None
    dtype = equations.aval_of(eqn.outvars[0]).dtype
    if name == primitives.SELECT:
        return lambda index, *options: options[index]
    if name == primitives.CLAMP and dtype == np.int32:  # the index of a switch
        return lambda low, index, high: min(max(index, low), high)
    if name == primitives.CONVERT:  # of the index of a cond, and of nothing that JAX would round
        return _CASTS.get(str(dtype)) if equations.aval_of(eqn.invars[0]).dtype in (np.bool_, dtype) else None
    if name != primitives.EXACT:
        return _ON_FLAGS.get(name) if dtype == np.bool_ else None
    if params["kernel"] == "cast":
        return _CASTS.get(str(dtype)) if dtype != np.int32 else None
    if params["kernel"] != "python":
        return None
    ufunc = params["options"][0]
    if ufunc == "power":  # of which one equation is for ints, and another for floats
        return math.pow if dtype.kind == "f" else None
    return OPERATORS.get(ufunc) or getattr(math, maths.name_in_math(ufunc), None)


class _Program:
    """The part of a jaxpr that follows from some of its inputs. Each value has a place in one list."""

    def __init__(self, closed: AnyJaxpr, are_known: Sequence[bool]) -> None:
        jaxpr = equations.open_jaxpr(closed)
        self._start: list[Any] = [None] * len(are_known)
        self._places: dict[Var, int] = {var: n for n, var in enumerate(jaxpr.invars) if are_known[n]}
        self._actions: list[tuple[Callable, list[int], Sequence[int]]] = []  # each function gives a list of results
        self.size = 1
        for eqn in jaxpr.eqns:
            self._add(eqn, [self._place(atom) for atom in eqn.invars])
        self._outputs = [self._place(atom) for atom in jaxpr.outvars]
        self.knows = [place is not None for place in self._outputs]

    def _new_place(self, value: object = None) -> int:
        self._start.append(value)
        return len(self._start) - 1

    def _place(self, atom: Atom) -> int | None:
        if isinstance(atom, Literal):
            return self._new_place(np.asarray(atom.val).item()) if _is_plain(atom.val) else None
        return self._places.get(atom)

    def _add(self, eqn: Equation, operands: Sequence[int | None]) -> None:
        if equations.name_of(eqn) == primitives.COND and operands[0] is not None:
            arms = [_Program(arm, [each is not None for each in operands[1:]]) for arm in equations.branches_of(eqn)]
            action: Callable = functools.partial(_run_arm, arms)
            knows = [all(each) for each in zip(*(arm.knows for arm in arms))]
            self.size += max(arm.size for arm in arms)
        elif None not in operands and (function := _function(eqn)) is not None:
            action, knows = lambda *given: [function(*given)], [True]
            self.size += 1
        else:
            return
        results = [self._new_place() for _ in eqn.outvars]
        self._places.update((var, place) for var, place, is_known in zip(eqn.outvars, results, knows) if is_known)
        self._actions.append((action, [self._new_place() if each is None else each for each in operands], results))

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """An input or output that is not known is None."""
        found = [*inputs, *self._start[len(inputs) :]]
        for action, operands, results in self._actions:
            for place, value in zip(results, action(*[found[each] for each in operands])):
                found[place] = value
        return [None if place is None else found[place] for place in self._outputs]


def _run_arm(arms: Sequence[_Program], index: int, *operands: object) -> list[Any]:
    return arms[index].run(operands)


def of(step: AnyJaxpr, first: Sequence[Any], skipped: int, count: int | None) -> Forecast | None:
    """`step` takes the carry, and gives it after `skipped` other outputs. Its first leaf says whether to go on.

    `first` has None for each leaf that is no Python number. The result is None if the length cannot be found.
    """
    known = [value is not None and _is_plain(value) for value in first]
    while True:  # until each known leaf depends only on known leaves
        program = _Program(step, known)
        still_known = [before and after for before, after in zip(known, program.knows[skipped:])]
        if still_known == known:
            break
        known = still_known
    without_values = None if count is None else Forecast(count, {}, {})
    limit, size = _MAX_OPERATIONS // program.size, len(first)
    if not program.knows[skipped] if count is None else count > limit:
        return without_values
    state = [np.asarray(value).item() if is_known else None for value, is_known in zip(first, known)]
    each: dict[int, list] = {n: [] for n, is_known in enumerate(program.knows[skipped:]) if is_known and n >= size}
    for done in range(1, limit + 1):
        try:
            outputs = program.run(state)[skipped:]
        except (ArithmeticError, ValueError, TypeError):  # the program's own checks will find it too
            return without_values
        state = outputs[:size]
        for position, found in each.items():
            found.append(outputs[position])
        if done == count or (count is None and not outputs[0]):
            return Forecast(done, {n: value for n, value in enumerate(state) if known[n]}, each)
    return None
