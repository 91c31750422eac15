"""What only a miss needs is imported at its first use, as it would double the time that importing jaxstable takes."""

import contextlib
import gc
from collections.abc import Iterator


def modules() -> contextlib.AbstractContextManager:
    """For such an import. It makes no garbage, but enough objects to set off a collection that takes as long again."""
    return collector_paused()


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
