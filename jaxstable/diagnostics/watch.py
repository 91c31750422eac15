"""`watch` and `assert_no_compiles`. What they need is imported at their first use, as few programs call them."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jaxstable import origins

if TYPE_CHECKING:
    from jaxstable.diagnostics.report import Report


@contextlib.contextmanager
def watch() -> Iterator["Report"]:
    """Record every XLA compile in the block, from plain JAX too and on any thread.

    Printed, the report is a table of call sites by time lost, with what would help at each. The lines that
    `cond_dispatch` and `stable_shard_map` ran on the host follow it, and so does what `install` has done.

    Example:
        >>> import jax
        >>> with watch() as report:
        ...     for scale in (1.0, 2.0):
        ...         _ = jax.jit(lambda x: x * scale)(1.0)
        >>> report.compiles
        2
    """
    from jaxstable.diagnostics.recorder import recording
    from jaxstable.diagnostics.report import Report

    with recording(Report()) as report:
        yield report


@contextlib.contextmanager
def assert_no_compiles(allow: int = 0) -> Iterator["Report"]:
    """Raise an AssertionError, naming each file, line and cause, if the block compiles more than `allow` times."""
    __tracebackhide__ = True
    if type(allow) is not int or allow < 0:
        raise ValueError(f"{origins.user_site()}: allow must be a count of compiles, zero or more, not {allow!r}.")
    with watch() as report:
        yield report
    if report.compiles > allow:
        raise AssertionError(f"Expected {f'at most {allow}' if allow else 'no'} compiles, but saw {report}")
