"""The classes that the user has passed to `key_by`."""

import weakref
from collections.abc import Callable
from typing import Any

Key = Callable[[Any], object]
_keys: weakref.WeakKeyDictionary[type, Key | None] = weakref.WeakKeyDictionary()  # None: by identity


def register(cls: type, key: Key | None) -> None:
    _keys[cls] = key


def _keyed_base(cls: type) -> type | None:
    return next((base for base in cls.__mro__ if type(base).__hash__ is not None and base in _keys), None)


def is_keyed(cls: type) -> bool:
    return bool(_keys) and _keyed_base(cls) is not None


def function_for(cls: type) -> Key | None:
    base = _keyed_base(cls)
    return None if base is None else _keys[base]


def key_of(instance: object) -> object:
    key = function_for(type(instance))
    assert key is not None
    return key(instance)
