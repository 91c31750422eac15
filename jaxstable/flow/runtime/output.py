"""Output where there is no host: a callback makes the call, with real values, wherever its path is taken."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxstable.compat import wide
from jaxstable.flow import markers, session
from jaxstable.flow.lowering import devices
from jaxstable.flow.numbers import kernels
from jaxstable.flow.runtime import strings
from jaxstable.programs import jaxprs


def stage(call: Callable, function: Callable, args: tuple, kwargs: dict) -> None:
    """`call(function, args, kwargs)` makes the call as if from the user's line."""
    if function is print:  # an object may have changed by the time that the callback runs
        args = tuple(strings.made_by(str, each) for each in args)
    build, freezer = strings.frozen(call, (function, args, kwargs), {})
    # JAX would narrow a 64-bit operand of the callback.
    dtypes = [dtype if wide.is_wide(dtype := jax.typeof(each).dtype) else None for each in freezer.leaves]
    operands = [
        each if dtype is None else kernels.apply("bits", (), each) for each, dtype in zip(freezer.leaves, dtypes)
    ]

    def write_out(is_taken: jax.Array, *given: Any) -> None:
        if is_taken:
            build([each if dtype is None else np.array(each).view(dtype)[..., 0] for each, dtype in zip(given, dtypes)])

    axes, is_taken = devices.manual_axes(), jaxprs.as_operand(np.True_)
    is_shared = not session.current().devices_may_differ and not any(map(jaxprs.varying_axes, operands))
    if axes and is_shared and not devices.untyped_axes():  # eager Python would write it once
        is_taken = lax.axis_index(jaxprs.ordered(axes)) == 0
    jax.debug.callback(write_out, markers.gate(is_taken), *operands, ordered=not axes)
