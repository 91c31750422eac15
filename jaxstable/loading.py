"""What only a miss needs is imported at its first use, as it would double the time that importing jaxstable takes."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def modules() -> Iterator[None]:
    """For such an import. It makes no garbage, but enough objects to set off a collection that takes as long again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
