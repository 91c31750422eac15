"""A call as JAX tells calls apart, once it has been traced: how it runs, and what it watches."""

import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxstable.capture import values
from jaxstable.capture.calls import Keywords
from jaxstable.capture.sources import Source
from jaxstable.compat import devices
from jaxstable.switch.prepared import Prepared
from jaxstable.switch.state import Watch

_copies: dict[int, tuple[weakref.ref, jax.Array]] = {}  # by the id of the original, for as long as that lives


class Known:
    """A call that has been traced, with the watch over its state. This base class leaves running it to JAX."""

    harmless: frozenset[Source] = frozenset()  # the variables that have changed once, to no effect

    def __init__(self, prepared: Prepared | None = None) -> None:
        self.prepared = prepared
        self.watch: Watch | None = prepared.shareable.watch if prepared else None
        self.arrays = prepared.arrays if prepared else ()

    def has_same_arrays(self, *arrays: object) -> bool:
        return not arrays or all(map(operator.is_, arrays, self.arrays))

    def run(self, fun: object, plain: Callable, args: tuple, kwargs: Keywords, leaves: Sequence[object]) -> Any:
        return plain(*args, **kwargs)


class OwnProgram(Known):
    """A known call that runs a program of ours, which other functions may share."""

    prepared: Prepared

    def __init__(self, prepared: Prepared, leaves: Sequence[object]) -> None:
        super().__init__(prepared)
        self.program, self._out_tree, self._forwarded, borrowed, *_ = prepared.shareable
        self._captured = [_lasting(x) if n in borrowed else x for n, x in enumerate(prepared.captured)]
        self._execute = self.program.executor_for([*leaves, *self._captured])

    def checks_types(self) -> bool:
        return self.program.signature.checked_argument_count == self.program.signature.argument_count

    def takes_only_arguments(self) -> bool:
        """Whether the program is just what JAX would have made."""
        return not self._captured and not self.program.has_dropped_rules and not self.program.is_loaded

    def run(self, fun: object, plain: Callable, args: tuple, kwargs: Keywords, leaves: Sequence[object]) -> Any:
        result = self._execute(*leaves, *self._captured)
        if self._out_tree is None:
            return result
        for position in self._forwarded:
            result[position] = leaves[position]
        return self._out_tree.unflatten(result)


def _lasting(array: jax.Array) -> jax.Array:
    """JAX's program would hold a copy of a captured array, and so go on working once that is donated or deleted."""
    key, forget = id(array), _copies.pop
    if key in _copies:
        return _copies[key][1]
    if values.is_tracer(array) or not array.is_fully_addressable or not devices.is_embedded(array):
        return array
    with jax.core.eval_context():
        copy = devices.copy_in_place(array)
    _copies[key] = weakref.ref(array, lambda _: forget(key, None)), copy
    return copy
