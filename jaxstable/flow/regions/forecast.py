"""Runs on the host those numbers of a long loop that depend on nothing traced.

That gives the length of a `while`, and leaves the counters Python's own after the loop, as they were before it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxstable.capture import values
from jaxstable.compat import equations, primitives
from jaxstable.compat.classes import Atom, Equation, Literal, Var
from jaxstable.flow.numbers import maths
from jaxstable.flow.numbers.python_operators import OPERATORS
from jaxstable.flow.paths import Path

_MAX_STEPS = 2_000_000  # operations in all, which take about a second
_CASTS = {"b": bool, "i": int, "f": float}


class Forecast(NamedTuple):
    """How many iterations there will be, and the last value of each leaf of the carry that Python can compute."""

    iterations: int
    values: dict[int, Any]


def _function(eqn: Equation) -> Callable | None:
    """What Python does in place of this equation."""
    if equations.name_of(eqn) != primitives.EXACT or eqn.params["mapped"] or equations.aval_of(eqn.outvars[0]).shape:
        return None
    kernel, options = eqn.params["kernel"], eqn.params["options"]
    if kernel == "python":
        name, dtype = options
        if name == "power":  # of which there is one equation for ints and one for floats
            return math.pow if dtype.kind == "f" else None
        return OPERATORS.get(name) or getattr(math, maths.name_in_math(name), None)
    return _CASTS[options[0].kind] if kernel == "cast" and options[0] in ("bool", "int64", "float64") else None


def of(
    path: Path, carried: Mapping[int, jax.Array], first: Mapping[int, Any], after: Mapping[int, Any], count: int | None
) -> Forecast | None:
    """The mappings go by position in the carry, whose first leaf says whether to go on. None if the count is unknown.

    They have the tracer with which the path starts, the value before the loop, and what the path leaves there.
    """
    jaxpr = equations.open_jaxpr(path.jaxpr)
    variables = {id(const): var for var, const in zip(jaxpr.constvars, equations.consts_of(path.jaxpr))}
    inputs = {position: variables.get(id(tracer)) for position, tracer in carried.items()}
    outputs = {
        position: jaxpr.outvars[path.output_positions[id(value)]] if id(value) in path.output_positions else value
        for position, value in after.items()
    }
    known = {
        position for position, value in first.items() if not values.is_array(value) and not values.is_host_number(value)
    }
    while True:  # until each known leaf depends only on known leaves
        steps, computed = _steps(jaxpr.eqns, {inputs[position] for position in known})
        still_known = {position for position in known if _is_known(outputs[position], computed)}
        if still_known == known:
            break
        known = still_known
    goes_on = outputs[0] if count is None else True
    if not _is_known(goes_on, computed):
        return None
    state = {position: np.asarray(first[position]).item() for position in known}
    try:
        return _run(steps, inputs, outputs, state, goes_on, count)
    except (ArithmeticError, ValueError, TypeError):  # the program's own checks will find it too
        return None if count is None else Forecast(count, {})


def _steps(eqns: Sequence[Equation], given: set) -> tuple[list[tuple[Callable, Sequence[Atom], Var]], set]:
    steps: list[tuple[Callable, Sequence[Atom], Var]] = []
    computed = set(given)
    for eqn in eqns:
        if all(_is_known(atom, computed) for atom in eqn.invars) and (function := _function(eqn)) is not None:
            steps.append((function, eqn.invars, eqn.outvars[0]))
            computed.add(eqn.outvars[0])
    return steps, computed


def _is_known(atom: Any, computed: set) -> bool:
    if isinstance(atom, Var):
        return atom in computed
    value = atom.val if isinstance(atom, Literal) else atom
    return not values.is_array(value) and not values.is_host_number(value) and not np.ndim(value)


def _run(
    steps: Sequence, inputs: Mapping, outputs: Mapping, state: dict[int, Any], goes_on: Any, count: int | None
) -> Forecast | None:
    limit, env = _MAX_STEPS // (len(steps) + 1), {}
    if count is not None and count > limit:
        return Forecast(count, {})

    def place(atom: Any) -> int:
        if not isinstance(atom, Var):
            env[id(atom)] = np.asarray(atom.val if isinstance(atom, Literal) else atom).item()
        return id(atom)

    actions = [(function, list(map(place, atoms)), id(result)) for function, atoms, result in steps]
    moves, test = [(position, id(inputs[position]), place(outputs[position])) for position in state], place(goes_on)
    for done in range(1, limit + 1):
        env.update((start, state[position]) for position, start, _ in moves)
        for function, operands, result in actions:
            env[result] = function(*[env[each] for each in operands])
        state = {position: env[end] for position, _, end in moves}
        if done == count or not env[test]:
            return Forecast(done, state)
    return None
