"""The installed code that a trace may have run. It is trusted in one process, and can be upgraded between two.

A package counts if the process had imported it, as trusted code calls other packages without the walk seeing that.
"""

import functools
import hashlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

from jaxstable import origins, settings
from jaxstable.cache.disk.folder import digest

_MAX_READ_BYTES = 1 << 22  # a larger file is a native library, for which its size and the package's version must do
_NATIVE = tuple(importlib.machinery.EXTENSION_SUFFIXES)


class Package(NamedTuple):
    """An installed package, by its loaded files and its metadata. Paths start at the folder it is imported from."""

    name: str
    files: tuple[str, ...]
    stamps: str  # quick to compare, but they also change when the same version is installed again
    contents: str


class ChangedWhileRunning(Exception):
    """The code that is loaded may not be that in the files."""


def loaded() -> Sequence[Package]:
    return _loaded(len(sys.modules))


@functools.lru_cache(1)
def _loaded(_module_count: int) -> Sequence[Package]:
    paths: dict[str, set[str]] = {}
    for module in list(sys.modules.values()):
        namespace = _namespace(module)
        spec, path = namespace.get("__spec__"), namespace.get("__file__")
        if spec is None or not isinstance(path, str) or namespace.get("__name__") == "__main__":
            continue
        name = origins.package_of(spec.name)
        if name not in sys.stdlib_module_names and (origins.is_library_file(path) or path.endswith(_NATIVE)):
            paths.setdefault(name, set()).add(path)
    return [package for name in sorted(paths) if (package := _package(name, paths[name])).files]


def _package(name: str, paths: Iterable[str]) -> Package:
    roots = _roots(name)
    files = {path.removeprefix(root) for root in roots for path in paths if path.startswith(root)}
    files.update(file for root in roots for file in _metadata(root, name))
    found = tuple(sorted(file for file in files if _find(roots, file) is not None))
    return Package(name, found, _stamps(roots, found), _contents(roots, found))


def are_unchanged(packages: Iterable[Package]) -> bool:
    """Whether each would be imported now as it was then."""
    for name, files, stamps, contents in packages:
        roots = _roots(name)
        is_there = all(_find(roots, file) is not None for file in files)
        if not is_there or (_stamps(roots, files) != stamps and _contents(roots, files) != contents):
            return False
    return True


def _namespace(module: object) -> dict[str, Any]:
    """A lazy module would load at a plain access."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def _roots(name: str) -> tuple[str, ...]:
    """A namespace package may have several."""
    spec = _namespace(sys.modules[name]).get("__spec__") if name in sys.modules else importlib.util.find_spec(name)
    if spec is None:
        return ()
    places = spec.submodule_search_locations or [spec.origin or ""]
    return tuple(os.path.dirname(place) + os.sep for place in places)


def _metadata(root: str, name: str) -> list[str]:
    return [
        os.path.join(each, "METADATA") for each in _distributions(root) if each.lower().startswith(f"{name.lower()}-")
    ]


@functools.cache
def _distributions(root: str) -> list[str]:
    return [each for each in os.listdir(root) if each.endswith(".dist-info")] if os.path.isdir(root) else []


def _find(roots: Sequence[str], file: str) -> str | None:
    return next((root + file for root in roots if _stamp(root + file) is not None), None)


def _stamps(roots: Sequence[str], files: Sequence[str]) -> str:
    return digest(repr([_stamp(_find(roots, file)) for file in files]))


def _contents(roots: Sequence[str], files: Sequence[str]) -> str:
    return digest(repr([_content(_find(roots, file)) for file in files]))


@functools.cache
def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    _require_older_than_the_process(path, status)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@functools.cache
def _content(path: str) -> bytes | int:
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        _require_older_than_the_process(path, status)
        return status.st_size if status.st_size > _MAX_READ_BYTES else hashlib.sha256(file.read()).digest()


def _require_older_than_the_process(path: str, status: os.stat_result) -> None:
    if status.st_ctime > settings.IMPORTED_AT:
        raise ChangedWhileRunning(f"{path} has changed since this process started")
