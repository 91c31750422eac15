"""Sees the calls that running code makes, through Python's profile hook."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from jaxstable import collector, origins


def is_watched(frame: FrameType) -> bool:
    """Whether its code is the user's, or that of a package which is not known to be stateless."""
    return _is_watched(frame.f_code.co_filename, frame.f_globals.get("__name__", ""))


@functools.lru_cache(4096)
def _is_watched(filename: str, module: str) -> bool:
    return not origins.is_library_file(filename) or not origins.is_stateless_package(module)


@contextlib.contextmanager
def profiling(on_event: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    earlier: Any = sys.getprofile()

    def both(frame: FrameType, event: str, argument: Any) -> None:
        earlier(frame, event, argument)
        on_event(frame, event, argument)

    # What the collector runs is not the function's doing, and Python drops a hook that has raised there.
    with collector.paused():
        sys.setprofile(both if callable(earlier) else on_event)
        try:
            yield
        finally:
            sys.setprofile(earlier if callable(earlier) else None)
            if hasattr(earlier, "enable"):  # before Python 3.12, cProfile puts itself there
                earlier.enable()
