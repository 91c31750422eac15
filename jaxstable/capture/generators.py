"""The state of a random generator of the host."""

import pickle
import random
import sys
from collections.abc import Collection
from typing import Any

import numpy as np

CLASSES = (random.Random, np.random.Generator, np.random.RandomState)
_HAVE_A_GLOBAL_GENERATOR = ("numpy.random", "random")


def state_of(generator: Any) -> bytes:
    """Also of the modules `random` and `numpy.random`, which stand for their global generators."""
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    return pickle.dumps(generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False))


def restore(generator: Any, state: bytes) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = pickle.loads(state)
    elif isinstance(generator, random.Random):
        generator.setstate(pickle.loads(state))
    else:
        generator.set_state(pickle.loads(state))


def global_states(modules: Collection[str] = _HAVE_A_GLOBAL_GENERATOR) -> dict[str, bytes]:
    """The state of the global generator of each of these modules that has one, and is loaded."""
    loaded = (name for name in _HAVE_A_GLOBAL_GENERATOR if name in modules and name in sys.modules)
    return {name: state_of(sys.modules[name]) for name in loaded}
