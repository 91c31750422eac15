"""Whose code is this: the user's, an installed library's, JAX's or ours?"""

import functools
import importlib.util
import os
import site
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

OWN_FOLDER = os.path.dirname(__file__) + os.sep
GENERATED_FILE = "<jaxstable "  # how the file name of generated code starts
# The free variables through which a function that runs on the host reaches our caches.
HOST_VARIABLE, SITES_VARIABLE = "_jaxstable_host", "_jaxstable_sites"
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8  # bits of a class's `__flags__`
# Known to keep no settings in module globals, beyond those that the guards check by name. Library rules add to these.
_stateless_packages = {"jax", "jaxlib", "jaxstable", "ml_dtypes", "numpy", "opt_einsum", "scipy", "wrapt"}


def _jax_folder() -> str:
    """Found without importing JAX, which `python -m jaxstable` leaves to the script."""
    spec = importlib.util.find_spec("jax")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("jaxstable needs jax, which is not installed.", name="jax")
    return os.path.dirname(spec.origin) + os.sep


_JAX = _jax_folder()


@functools.cache
def _library_roots() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    roots = {paths[name] for name in ("stdlib", "platstdlib", "purelib", "platlib")}
    roots.update(site.getsitepackages(), [site.getusersitepackages()])
    return tuple(root + os.sep for root in roots)


def is_own_file(filename: str) -> bool:
    return filename.startswith((OWN_FOLDER, GENERATED_FILE))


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


def is_trusted_function(function: FunctionType) -> bool:
    """Whether it belongs to a stateless package, so that its code need not be read."""
    return is_library_function(function) and is_stateless_package(module_name_of(function))


def module_name_of(value: Any) -> str:
    """The module that a value is, or in which it or its class was defined."""
    if type(value) is FunctionType:
        return value.__globals__.get("__name__") or ""
    if issubclass(type(value), ModuleType):
        return value.__name__
    return (value if issubclass(type(value), type) else type(value)).__module__


def package_of(module_name: str) -> str:
    return module_name.partition(".")[0]


def add_stateless_package(package: str) -> None:
    _stateless_packages.add(package)


def is_stateless_package(module_name: str) -> bool:
    package = package_of(module_name)
    return package in _stateless_packages or package in sys.stdlib_module_names


def is_local_definition(value: type | FunctionType) -> bool:
    """Whether a class or function was defined inside a function, and so may be made again and dropped."""
    return "<locals>" in value.__qualname__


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


def is_heap_class(cls: type) -> bool:
    """False for the classes that are built into Python or an extension, such as `dict`."""
    return bool(cls.__flags__ & _HEAP_TYPE)


def is_library_class(cls: type) -> bool:
    if not is_heap_class(cls) or is_library_export(cls):
        return True
    # Libraries also make classes at run time around the user's code. Those are walked.
    return is_extension_class(cls)


def is_third_party_class(cls: type) -> bool:
    return is_library_class(cls) and package_of(str(cls.__module__)) not in sys.stdlib_module_names


def is_installed_class(cls: type) -> bool:
    """Whether it is a class of a library that may keep state where no rule looks."""
    return is_library_class(cls) and not is_stateless_package(str(cls.__module__))


def is_extension_class(cls: type) -> bool:
    """Whether instances may hold state that Python attributes do not show."""
    if cls.__module__ == "typing":
        return False
    made_in_c = type(vars(cls).get("__new__")) is type(len)
    return made_in_c or not is_heap_class(cls) or bool(cls.__flags__ & _IMMUTABLE_TYPE)


class Site(NamedTuple):
    """A line of source, and the function that it is in."""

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


def only_relays(frame: FrameType) -> bool:
    """Whether it is Python's or NumPy's, and looks at a value on behalf of its caller, as `np.ndim` and `abc` do."""
    package = package_of(frame.f_globals.get("__name__", ""))
    return is_library_file(frame.f_code.co_filename) and (package == "numpy" or package in sys.stdlib_module_names)


def site_of(frame: FrameType) -> Site:
    return Site(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)


def sites_of(error: BaseException) -> list[Site]:
    """The lines in the traceback of an error that are not our own, outermost first."""
    return [
        Site(frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not is_own_file(frame.f_code.co_filename)
    ]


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
