"""Numbers for the arguments that JAX narrows. The exact value is a further input, if Python computes with it."""

from typing import Any

import jax
import numpy as np

from jaxstable.capture import values
from jaxstable.capture.snapshot import Kind, Node
from jaxstable.compat import traces
from jaxstable.flow.numbers import kernels
from jaxstable.flow.numbers.bounds import Bounds
from jaxstable.flow.numbers.cases import DTYPES, Case, class_of
from jaxstable.flow.numbers.number import Number, NumpyArray
from jaxstable.tracing.numbers import Ledger


def stand_in(node: Node, tracer: jax.Array, ledger: Ledger) -> Any:
    """What the function gets in place of this input of its trace."""
    value = node.value
    is_pythons = node.kind is Kind.SCALAR and type(value) in DTYPES
    if node.stateful or not (is_pythons or (node.kind is Kind.INPUT and values.is_wide_numpy(value))):
        return tracer
    if type(value) is int:
        ledger.note_size(node)
    cls = class_of(value)

    def load() -> list[Case]:
        if cls is bool:
            return [Case(bool, tracer, Bounds(0, 1))]
        with traces.using(traces.trace_of(tracer)):
            if cls is int:
                return [Case(int, kernels.apply("cast", (DTYPES[int],), tracer), Bounds.of_dtype(tracer.dtype))]
            exact: Any = ledger.exact_value(node)
            known = Bounds.of_dtype(np.asarray(value).dtype)
            if tracer.ndim:  # which can never be concrete, and is too large to pass twice
                return [Case(cls, kernels.apply("cast", (exact.dtype,), exact), known)]
            return [Case(cls, kernels.apply("input", (), tracer, exact), known)]

    return (NumpyArray if tracer.ndim else Number)(load, given=tracer)
