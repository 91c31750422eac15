"""Passes the Python floats of a piece to its program as one array.

Each separate one is a transfer, which costs a third of a small call. Floats that stay the same need none at all.
"""

import array
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxstable.capture import values
from jaxstable.capture.building import picker
from jaxstable.programs import jaxprs
from jaxstable.programs.program import Program

_REPEATS_BEFORE_PLACING = 4  # as placing them costs more than passing them once


def executor(program: Program, operands: Sequence[object]) -> Callable:
    """Takes what the program takes. `operands` show which of those are Python floats."""
    positions = tuple(position for position, operand in enumerate(operands) if type(operand) is float)
    if len(positions) < 2:  # a NumPy array costs more than one float
        return program.jitted
    if positions not in program.variants:
        program.variants[positions] = _packed(program, positions, len(operands))
    return program.variants[positions]


def _packed(program: Program, positions: tuple[int, ...], count: int) -> Callable:
    pick_floats, pick_others = picker(positions), picker([n for n in range(count) if n not in positions])
    aval = jax.typeof(0.0)
    dtype = aval.dtype

    def unpacked(floats: jax.Array, *others: object) -> object:
        operands = list(others)
        for index, position in enumerate(positions):
            operands.insert(position, jaxprs.conform(jax.lax.index_in_dim(floats, index, keepdims=False), aval))
        return program.jitted(*operands)

    jitted = program.jit_part(unpacked, ("packed", positions), program.signature.out_tree).run
    latest: tuple[bytes, int, object] = b"", 0, None  # the floats, how often they have come in a row, and their array

    def run(*operands: object) -> object:
        nonlocal latest
        data = array.array(dtype.char, pick_floats(operands)).tobytes()
        known, count, floats = latest
        if data != known:
            floats = np.frombuffer(data, dtype)
            latest = data, 1, floats
        elif count <= _REPEATS_BEFORE_PLACING:
            placed = jax.device_put(floats) if count == _REPEATS_BEFORE_PLACING else floats
            latest = data, count + 1, placed if values.is_concrete_array(placed) else floats
        return jitted(floats, *pick_others(operands))

    return run
