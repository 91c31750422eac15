"""Objects in the folder. Each names the installed packages under which it was made, and is void under others."""

import contextlib
import functools
import logging
import pickle
import zlib
from collections.abc import Iterator
from typing import Any

import jax

from jaxstable.cache.disk import folder, packages
from jaxstable.cache.disk.folder import Folder, digest
from jaxstable.compat import config

_KEY_SIZE = 64
_logger = logging.getLogger("jaxstable")


class NotStorable(Exception):
    """Its message is a clause that says why an entry is not stored."""


class Records:
    """The pickled objects of one folder. Their list of packages is long, so it has a file of its own."""

    def __init__(self, files: Folder) -> None:
        self._folder = files
        self._is_current: dict[str, bool] = {}  # for each list that has been checked
        self._own_list: tuple[object, str, bytes] = None, "", b""

    def read(self, key: str, kind: str) -> Any:
        data = self._folder.read(f"{key}.{kind}")
        if data is None or not self._has_same_packages(data[:_KEY_SIZE].decode()):
            return None
        return pickle.loads(memoryview(data)[_KEY_SIZE:])

    def write(self, key: str, kind: str, value: object) -> None:
        list_key, listed = self._list_of_packages()
        self._write(f"{key}.{kind}", list_key.encode() + pickle.dumps(value))
        if self._folder.read(f"{list_key}.packages") is None:
            self._write(f"{list_key}.packages", listed)

    def _write(self, name: str, data: bytes) -> None:
        if (problem := self._folder.write(name, data)) is not None:
            raise NotStorable(problem)

    def _list_of_packages(self) -> tuple[str, bytes]:
        try:
            found = packages.loaded()
        except packages.ChangedWhileRunning as change:
            raise NotStorable(str(change)) from None
        if found is not self._own_list[0]:
            self._own_list = found, digest(repr(found)), zlib.compress(pickle.dumps(found))
        return self._own_list[1:]

    def _has_same_packages(self, list_key: str) -> bool:
        listed = self._folder.read(f"{list_key}.packages")  # each time, which keeps it from being evicted first
        if listed is None:
            return False
        if list_key not in self._is_current:
            self._is_current[list_key] = packages.are_unchanged(pickle.loads(zlib.decompress(listed)))
        return self._is_current[list_key]


def current() -> Records | None:
    """None if the disk cache is off."""
    # A warm process would meet a cold one's collectives early, and only one of them would join in a compile.
    if jax.distributed.is_initialized() or config.runs_step_by_step() or (in_use := folder.current()) is None:
        return None
    return _records_in(in_use)


_records_in = functools.cache(Records)


@contextlib.contextmanager
def forgiving() -> Iterator[None]:
    """An error in the block makes a miss."""
    try:
        yield
    except Exception:
        _logger.debug("The disk cache has passed over an error.", exc_info=True)


def why_not(error: Exception) -> str:
    return str(error) if isinstance(error, NotStorable) else f"saving it raised {error!r:.200}"
