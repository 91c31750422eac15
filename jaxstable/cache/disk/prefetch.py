"""Starts to load the executable that a function ran first in the last process, on a thread of its own.

XLA takes longer to load one than Python takes to find out which is needed, and lets Python run meanwhile. A wrong guess
is dropped. This module is imported before the rest of a miss, so it must stay quick to import.
"""

import concurrent.futures
import weakref
from typing import NamedTuple

from jaxstable.cache.disk import machine, records
from jaxstable.cache.disk.folder import digest
from jaxstable.cache.disk.records import Records
from jaxstable.cache.functions import FunctionCache
from jaxstable.compat import executables, traces


class _Guess(NamedTuple):
    """The key of an executable, and the work of loading it."""

    key: str | None = None
    loading: concurrent.futures.Future | None = None


_guesses: weakref.WeakKeyDictionary[FunctionCache, _Guess] = weakref.WeakKeyDictionary()  # until they are settled


def _key_of_guess(function: FunctionCache) -> str:
    return digest(repr((function.title, function.bytecode, machine.describe())))


def start(function: FunctionCache) -> None:
    if function.has_prefetched or not traces.is_top_level() or (on_disk := records.current()) is None:
        return
    function.has_prefetched, _guesses[function] = True, _Guess()
    with records.forgiving():
        key = on_disk.read(_key_of_guess(function), "guess")
        if key is not None and (saved := on_disk.read(key, "executable")) is not None:
            thread = concurrent.futures.ThreadPoolExecutor(1, "jaxstable")
            _guesses[function] = _Guess(key, thread.submit(executables.load, saved))
            thread.shutdown(wait=False)


def settle(function: FunctionCache, key: str | None, on_disk: Records) -> executables.Loaded | None:
    """The function needs this executable, or none. Gives it if the guess was right, and otherwise corrects that."""
    guess = _guesses.pop(function, None)
    with records.forgiving():
        if guess is not None and guess.loading is not None and guess.key == key:
            return guess.loading.result()
        if guess is not None and guess.key != key:
            on_disk.write(_key_of_guess(function), "guess", key)
    return None
