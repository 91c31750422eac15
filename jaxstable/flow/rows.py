"""The values that a rolled loop has appended. They stay in one stacked array until each is needed by itself."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxstable.compat.classes import Aval, DeferredTracer


class RowTracer(DeferredTracer):
    """`stack[position]`."""

    __slots__ = ("position", "stack")

    def __init__(self, stack: jax.Array, position: int, aval: Aval) -> None:
        super().__init__(aval)
        self.stack = stack
        self.position = position

    def resolve(self) -> jax.Array:
        return take(self.stack, self.position)

    def tracers(self) -> list[jax.Array]:
        return [self.stack]


def take(stack: jax.Array, position: int) -> jax.Array:
    return lax.index_in_dim(stack, position, keepdims=False)


def root_of(value: Any) -> Any:
    """The outermost stack of a row, or any other value itself."""
    return root_of(value.stack) if type(value) is RowTracer else value


def of(stack: jax.Array) -> list[RowTracer]:
    whole = jax.typeof(stack)
    sharding = whole.sharding.update(spec=jax.sharding.PartitionSpec(*tuple(whole.sharding.spec)[1:]))
    aval = whole.update(shape=whole.shape[1:], sharding=sharding)
    return [RowTracer(stack, position, aval) for position in range(stack.shape[0])]


def unstack(stack: Any) -> Sequence[Any]:
    """After the program has run. XLA takes ten times as long to compile one with an output for each row."""
    if type(stack) is jax.ShapeDtypeStruct:
        return [jax.ShapeDtypeStruct(stack.shape[1:], stack.dtype, weak_type=stack.weak_type)] * stack.shape[0]
    return list(stack)


def stacked(items: Sequence[Any]) -> jax.Array:
    """`jnp.stack(items)`, for items of one shape and dtype, with no equation for each row."""
    stacks = {id(each.stack): each.stack for each in items if type(each) is RowTracer}
    loose = [each for each in items if type(each) is not RowTracer]
    sizes = [len(loose), *(stack.shape[0] for stack in stacks.values())]
    starts, loose_positions = dict(zip(stacks, itertools.accumulate(sizes))), iter(range(len(loose)))
    order = [
        starts[id(each.stack)] + each.position if type(each) is RowTracer else next(loose_positions) for each in items
    ]
    whole = lax.concatenate([*(lax.expand_dims(each, [0]) for each in loose), *stacks.values()], 0)
    if order == list(range(order[0], order[0] + len(order))):
        return lax.slice_in_dim(whole, order[0], order[0] + len(order))
    return jnp.take(whole, np.array(order, np.int32), axis=0, mode="clip")
