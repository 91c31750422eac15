"""Whose code is this: the user's, an installed library's, JAX's or ours?"""

import functools
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

_OWN = os.path.dirname(__file__) + os.sep
_JAX = os.path.dirname(importlib.util.find_spec("jax").origin) + os.sep  # type: ignore[union-attr, arg-type, operator, type-var]
# Known to keep no settings in module globals, beyond those that the guards check by name.
_STATELESS = frozenset({"jax", "jaxlib", "jaxstable", "flax", "optax", "equinox", "numpy", "scipy", "wrapt"})


@functools.cache
def _library_roots() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    roots = {paths[name] for name in ("stdlib", "platstdlib", "purelib", "platlib")}
    roots.update(site.getsitepackages(), [site.getusersitepackages()])
    return tuple(root + os.sep for root in roots)


def is_own_file(filename: str) -> bool:
    return filename.startswith((_OWN, "<jaxstable "))


def is_jax_file(filename: str) -> bool:
    return filename.startswith(_JAX)


@functools.lru_cache(4096)
def is_library_file(filename: str) -> bool:
    return (
        filename.startswith(("<frozen ", *_library_roots()))
        or is_own_file(filename)
        or is_jax_file(filename)
        or not {"site-packages", "dist-packages"}.isdisjoint(filename.split(os.sep))
    )


def is_library_module(module: ModuleType) -> bool:
    namespace = vars(module)
    name, filename = namespace.get("__name__", ""), namespace.get("__file__")
    if name == "__main__":
        return False
    if isinstance(filename, str):
        return is_library_file(filename)
    paths = list(namespace.get("__path__", ()))
    return is_stateless_package(name) or (bool(paths) and all(is_library_file(p + os.sep) for p in paths))


def is_library_function(function: FunctionType) -> bool:
    return is_library_file(function.__code__.co_filename) and function.__globals__.get("__name__") != "__main__"


def is_stateless_package(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    return package in _STATELESS or package in sys.stdlib_module_names


def is_library_export(value: Any) -> bool:
    """Whether an installed library defines this very object under its own name."""
    try:
        module_name = value.__module__
        qualname = getattr(value, "__qualname__", None) or value.__name__
        found = sys.modules[module_name]
        if not is_library_module(found):
            return False
        for name in qualname.split("."):
            found = vars(found)[name]
    except Exception:
        return False
    return found is value or (type(found) in (staticmethod, classmethod) and found.__func__ is value)


def is_library_class(cls: type) -> bool:
    heap_type = 1 << 9
    if not cls.__flags__ & heap_type or is_library_export(cls):
        return True
    # Libraries also make classes at run time around the user's code (`nn.vmap`). Those are walked.
    return is_extension_class(cls)


def is_extension_class(cls: type) -> bool:
    """Whether instances may hold state that Python attributes do not show."""
    heap_type, immutable_type = 1 << 9, 1 << 8
    if cls.__module__ == "typing":
        return False
    made_in_c = type(vars(cls).get("__new__")) is type(len)
    return made_in_c or cls.__flags__ & (heap_type | immutable_type) != heap_type


class Site(NamedTuple):
    filename: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.filename}:{self.line}"


def frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """The call stack, innermost first."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def site_of(frame: FrameType) -> Site:
    return Site(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)


def user_site() -> Site:
    """The innermost line of the user's that is running, or failing that of a library other than JAX."""
    fallback = None
    for frame in frames():
        filename = frame.f_code.co_filename
        if not is_library_file(filename):
            return site_of(frame)
        if fallback is None and not is_own_file(filename) and not is_jax_file(filename):
            fallback = site_of(frame)
    return fallback or Site("<unknown>", 0, "")
