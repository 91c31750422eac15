"""Runs a call whose operands JAX refuses only because we have made operands of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax

from jaxstable.cache.entry import Invocation
from jaxstable.capture import values
from jaxstable.compat import devices

if TYPE_CHECKING:
    from jaxstable.programs.program import Signature


def with_explicit_transfers(invocation: Invocation) -> Invocation | None:
    """To `jax.jit` a captured number is a constant, which no transfer guard sees. None if there is no such operand."""
    count = invocation.entry.program.signature.argument_count
    arguments, captured = invocation.operands[:count], invocation.operands[count:]
    if all(map(values.is_array, captured)):
        return None
    uploaded = [x if values.is_array(x) else devices.upload(x, jax.typeof(x)) for x in captured]
    return invocation.with_operands([*arguments, *uploaded])


def apart_from_donated(operands: Sequence[object], signature: Signature) -> list[object]:
    """Copy the captured arrays that are also donated: XLA refuses to read a buffer that it may overwrite."""
    donated = {id(operands[position]) for position in signature.donated}
    arguments, captured = operands[: signature.argument_count], operands[signature.argument_count :]
    return [*arguments, *(_copy(x) if id(x) in donated and values.is_array(x) else x for x in captured)]


def _copy(array: jax.Array) -> jax.Array:
    return array if values.is_tracer(array) else devices.copy_in_place(array)
