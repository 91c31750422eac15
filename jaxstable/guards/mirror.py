"""Keeps a captured NumPy array on the device for as long as it does not change."""

import weakref
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxstable.capture import values
from jaxstable.compat import devices
from jaxstable.compat.classes import Aval
from jaxstable.guards import comparisons


class _Frozen(NamedTuple):
    """The copy of an array that is known by its identity."""

    original: Callable[[], object]
    on_device: jax.Array | None


class _Compared(NamedTuple):
    """The copy of an array that may be written to. On the CPU, both of these are one piece of memory."""

    saved: np.ndarray
    on_device: jax.Array


_NOT_FROZEN = _Frozen(lambda: None, None)


class Mirror:
    """Gives the JAX array for the NumPy array that is at one source now. It remembers only the latest."""

    def __init__(self, aval: Aval) -> None:
        self._aval = aval
        self._compared: _Compared | None = None
        # A list, which the original's death can reset. A guard looks here itself, and calls `read` if that fails.
        self.frozen = [_NOT_FROZEN]

    def read(self, array: np.ndarray) -> jax.Array:
        compared, slot = self._compared, self.frozen
        if compared is not None and not values.numpy_differs(array, compared.saved):
            return compared.on_device
        saved = comparisons.saved_copy(array)
        on_device = devices.upload(saved, self._aval)
        if values.is_frozen_table(array):
            original = weakref.ref(array, lambda _: slot.__setitem__(0, _NOT_FROZEN))
            self._compared, slot[0] = None, _Frozen(original, on_device)
        else:
            self._compared, slot[0] = _Compared(saved, on_device), _NOT_FROZEN
        return on_device
