"""The state of a random generator of the host."""

import pickle
import random
from typing import Any

import numpy as np

CLASSES = (random.Random, np.random.Generator, np.random.RandomState)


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
