"""What the caller of a program must know."""

import contextlib

import jax

from jaxstable.compat import config


class WrongProgram(ValueError):
    """A program was called in another trace context, or with arguments of other types.

    JAX's C++ dispatch compares both anyway and traces again if they differ, so a guard may leave them to it.
    """


class NotStored(WrongProgram):
    """A program that was loaded from disk has no executable there for these operands, and no jaxpr to compile."""


def same_on_every_process() -> contextlib.AbstractContextManager:
    """Collectives hang unless all processes compile the very same module, source locations included."""
    return config.without_source_locations() if jax.distributed.is_initialized() else contextlib.nullcontext()
