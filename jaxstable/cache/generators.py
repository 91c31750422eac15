"""Notices draws from a global random generator, which a trace freezes."""

import pickle
import random

import numpy as np

from jaxstable.capture.snapshot import Snapshot

_STATES = {
    "random": random.getstate,
    "numpy.random": lambda: pickle.dumps(np.random.get_state(legacy=False)),
}


class GlobalGenerators:
    """The states of those that a call can reach, from before it is traced."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._states = {name: read() for name, read in _STATES.items() if name in snapshot.library_modules}

    def drawn_from(self) -> str | None:
        """The module of one that has been used since."""
        return next((name for name, state in self._states.items() if _STATES[name]() != state), None)
