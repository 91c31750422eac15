"""Keeps a captured NumPy array on the device for as long as it does not change."""

import weakref
from typing import NamedTuple

import jax
import numpy as np

from jaxstable.capture import values
from jaxstable.compat import devices
from jaxstable.compat.classes import Aval


class _Frozen(NamedTuple):
    """The copy of an array that is known by its identity."""

    original: weakref.ref
    on_device: jax.Array


class _Compared(NamedTuple):
    """The copy of an array that may be written to. On the CPU, both of these are one piece of memory."""

    saved: np.ndarray
    on_device: jax.Array


class Mirror:
    """Gives the JAX array for the NumPy array that is at one source now. It remembers only the latest."""

    def __init__(self, aval: Aval) -> None:
        self._aval = aval
        self._latest: list[_Frozen | _Compared | None] = [None]  # a list, which the original's death can empty

    def read(self, array: np.ndarray) -> jax.Array:
        latest = self._latest[0]
        if type(latest) is _Frozen:
            if latest.original() is array and not array.flags.writeable:
                return latest.on_device
        elif type(latest) is _Compared and not values.numpy_differs(array, latest.saved):
            return latest.on_device
        return self._copy(array)

    def _copy(self, array: np.ndarray) -> jax.Array:
        saved, slot = array.copy(), self._latest
        on_device = devices.upload(saved, self._aval)
        if values.is_frozen_table(array):
            slot[0] = _Frozen(weakref.ref(array, lambda _: slot.__setitem__(0, None)), on_device)
        else:
            slot[0] = _Compared(saved, on_device)
        return on_device
