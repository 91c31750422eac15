"""A call as JAX tells calls apart, once it has been traced: how it runs, and what it watches."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from jaxstable.cache import relocation
from jaxstable.capture.calls import Keywords
from jaxstable.capture.sources import Source
from jaxstable.switch.sharing import Prepared
from jaxstable.switch.state import Watch


class Known:
    """By itself, it leaves the call to JAX."""

    harmless: frozenset[Source] = frozenset()  # the variables that have changed once, to no effect

    def __init__(self, prepared: Prepared | None = None) -> None:
        self.prepared = prepared
        self.watch: Watch | None = prepared.watch if prepared else None
        self.arrays = prepared.arrays if prepared else ()

    def has_same_arrays(self, *arrays: object) -> bool:
        return not arrays or all(map(operator.is_, arrays, self.arrays))

    def run(self, fun: object, plain: Callable, args: tuple, kwargs: Keywords, leaves: Sequence[object]) -> Any:
        return plain(*args, **kwargs)


class OwnProgram(Known):
    """It runs a program that other functions may share."""

    prepared: Prepared

    def __init__(self, prepared: Prepared, leaves: Sequence[object]) -> None:
        super().__init__(prepared)
        program = prepared.program
        self._out_tree, self._captured = prepared.out_tree, prepared.captured
        if program.signature.donated:  # JAX's program would have a copy of its own, which outlives the call
            self._captured = relocation.apart_from_donated([*leaves, *self._captured], program.signature)[len(leaves) :]
        self._execute = program.executor_for([*leaves, *self._captured])

    def checks_types(self) -> bool:
        signature = self.prepared.program.signature
        return signature.checked_argument_count == signature.argument_count

    def takes_only_arguments(self) -> bool:
        """Whether the program is just what JAX would have made."""
        return not self._captured and not self.prepared.program.has_dropped_rules

    def run(self, fun: object, plain: Callable, args: tuple, kwargs: Keywords, leaves: Sequence[object]) -> Any:
        result = self._execute(*leaves, *self._captured)
        return result if self._out_tree is None else self._out_tree.unflatten(result)
