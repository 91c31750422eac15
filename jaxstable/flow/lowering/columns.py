"""The outputs of a joined region, for each of which every path must give a value of one type."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding
from jax.typing import ArrayLike

from jaxstable.capture import values
from jaxstable.compat import traces, wide
from jaxstable.flow.paths import Outcome
from jaxstable.programs import jaxprs


class LeafType(NamedTuple):
    """A type to which the values of several paths can all be converted without change."""

    shape: tuple[int, ...]
    dtype: np.dtype
    weak_type: bool


INT32 = LeafType((), np.dtype("int32"), weak_type=False)
BOOL = LeafType((), np.dtype("bool"), weak_type=False)
NO_ARRAY = LeafType((), np.dtype("void"), weak_type=False)  # such as a token, which is never converted


class Column(NamedTuple):
    """One output of the joined program."""

    type: LeafType
    values: Mapping[Outcome, ArrayLike]  # where an outcome has none, the output is never used
    axes: frozenset = frozenset()  # on which it varies across devices
    sharding: NamedSharding | None = None

    @classmethod
    def of(cls, leaf_type: LeafType, by_outcome: Mapping[Outcome, ArrayLike]) -> "Column":
        if leaf_type is NO_ARRAY:
            return cls(leaf_type, by_outcome)
        arrays = [value for value in by_outcome.values() if values.is_array(value)]
        shardings = (jax.typeof(array).sharding for array in arrays)
        split = next((sharding for sharding in shardings if traces.is_split(sharding.spec)), None)
        return cls(leaf_type, by_outcome, frozenset().union(*map(jaxprs.varying_axes, arrays)), split)

    def convert(self, value: ArrayLike | None, more_axes: frozenset = frozenset()) -> jax.Array:
        """Give a value the type of this column. None becomes zeros."""
        if self.type is NO_ARRAY and value is not None:
            return jaxprs.as_operand(value)
        shape, dtype, weak_type = self.type
        if value is None and wide.is_wide(dtype):
            value = lax.broadcast(wide.constant(0, dtype), shape)
        elif value is None:
            value = lax.full(shape, 0, dtype, sharding=self.sharding)
        elif not values.is_array(value) and not values.is_host_number(value):
            value = wide.constant(np.asarray(value).astype(dtype))
        array = jaxprs.with_dtype(value, dtype, weak_type)
        if self.sharding is not None and jax.typeof(value).sharding.spec != self.sharding.spec:
            array = jax.reshard(array, self.sharding)
        return jaxprs.vary(array, self.axes | more_axes)
