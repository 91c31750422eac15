"""`key_by`."""

import types
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

from jaxstable import origins
from jaxstable.cache import functions
from jaxstable.capture import keys

T = TypeVar("T")
_ALWAYS_WALKED = (object, type, tuple, list, dict, types.FunctionType, types.MethodType, types.ModuleType, np.ndarray)


def key_by(cls: type[T], key: Callable[[T], object] | None = None) -> None:
    """Compare the instances of a class by `key(instance)`, or by identity, and do not look inside them.

    Use it for an object that keeps a function on retraces, such as a tokenizer or a simulator with state in C. It is a
    promise: two instances with the same key must give the same trace, or answers go stale.

    Args:
        cls: The class. Its subclasses are keyed too.
        key: Gives anything that can be compared by content, such as a tuple of settings. It runs on every call.

    Example:
        >>> from jaxstable import stable_jit
        >>> class Tokenizer:
        ...     def __init__(self, size):
        ...         self.size, self.words = size, iter(())
        >>> key_by(Tokenizer, lambda tokenizer: tokenizer.size)
        >>> scale = stable_jit(lambda x, tokenizer: x * len(list(tokenizer.words)) + tokenizer.size)
        >>> [int(scale(1, Tokenizer(size))) for size in (5, 5, 7)], scale.cache_info().hits
        ([5, 5, 7], 1)
    """
    if not isinstance(cls, type):
        raise TypeError(f"{origins.user_site()}: key_by takes a class, not {cls!r:.80}. Pass type(instance).")
    if cls in _ALWAYS_WALKED or issubclass(cls, jax.Array):
        raise ValueError(
            f"{origins.user_site()}: key_by({cls.__name__}) would hide the state of nearly every function. "
            "Key the class of the object that holds it instead."
        )
    if key is not None and not callable(key):
        raise TypeError(f"{origins.user_site()}: the key must be a function of an instance, or None, not {key!r:.80}.")
    was_keyed = keys.is_keyed(cls)
    keys.register(cls, key)
    if was_keyed:  # the guards so far rest on the old key
        functions.clear_all()
