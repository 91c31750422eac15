"""Watches a trace for reads of the world. Each new process would make those again, so none may come from the disk."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from types import BuiltinMethodType, FrameType, MethodType
from typing import Any

from jaxstable import origins
from jaxstable.capture import generators, rules, world
from jaxstable.capture.profiling import is_watched, profiling
from jaxstable.capture.snapshot import Kind, Snapshot
from jaxstable.capture.world import Touch
from jaxstable.programs import fresh

_READ_VARIABLE, _LIST_VARIABLES = (vars(type(os.environ))[name].__code__ for name in ("__getitem__", "__iter__"))
_HARMLESS = ("getenv", "Lock", "RLock", "acquire", "allocate_lock", "release")  # the first becomes part of the key
# What an installed package asks of these concerns only its own running.
_HOUSEKEEPING = ("gc", "linecache", "logging", "posixpath", "sys", "threading", "traceback", "warnings", "weakref")
_LOOK_FOR_PACKAGES = ("importlib.metadata", "importlib.resources", "importlib.util")
# Besides those that libraries' rules list. A module that is missing here costs only the time of the hook.
_COMPUTING_MODULES = ("jax.", "jaxlib.", "jaxstable.", "numpy._core", "numpy.dtypes", "numpy.fft", "numpy.linalg")


class Witness:
    """The record of what one trace has done outside its function.

    Environment variables can be part of a key. Output is left to the trace, and any other call is a `problem`.
    """

    def __init__(self) -> None:
        self.problem: str | None = None
        self.has_seen_output = False
        self.variables: set[str] = set()

    @contextlib.contextmanager
    def watching(self, snapshot: Snapshot) -> Iterator[None]:
        """The profile hook slows a trace, so it is left out where the walk has found only code that computes."""
        for node in snapshot.of_kind(Kind.KNOWN):
            is_method = type(node.value) in (MethodType, BuiltinMethodType)
            if is_method and issubclass(type(node.value.__self__), generators.CLASSES):
                self._note(f"it uses `{node.label}` of a global random generator")
        if not _may_reach_outside(snapshot):
            yield
            return
        before = generators.global_states()
        with profiling(self._on_event), fresh.retracing_wrappers():
            yield
        if any(state != before[name] for name, state in generators.global_states(before).items()):
            self._note("it draws from a global random generator")
        for node in snapshot.of_kind(Kind.IDENTITY) if self.has_seen_output else ():
            if issubclass(type(node.value), io.IOBase) and node.value not in (sys.stdout, sys.stderr):
                self._note(f"it may print to `{node.label}`, which a warm start would leave out")

    def _note(self, problem: str) -> None:
        self.problem = self.problem or problem

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "c_call":
            if argument is open:
                self._note_read("opens a file", frame)
            elif argument is os.urandom:
                if not _is_listed_as_computing(_module_of(frame)):  # such a module only makes itself an id
                    self._note_read("makes an unseeded random generator", frame)
            elif is_watched(frame):
                self._judge(frame, world.touch_of(argument), str(argument.__module__), argument.__name__)
        elif event == "call" and frame.f_code is _READ_VARIABLE:
            caller = _on_behalf_of(frame)
            if is_watched(caller) or _reads_environment(_module_of(caller)):
                self.variables.add(frame.f_locals["key"])
        elif event == "call" and frame.f_code is _LIST_VARIABLES:
            self._note_read("goes through the environment", frame)
        elif event == "call" and frame.f_back is not None and is_watched(frame.f_back):
            module = _module_of(frame)
            touch = Touch.OTHER if module.startswith(_LOOK_FOR_PACKAGES) else world.touch_of_frame(frame)
            self._judge(frame.f_back, touch, module, frame.f_code.co_name)

    def _note_read(self, what: str, frame: FrameType) -> None:
        """Whoever makes it, unless that is JAX for its own use, or a library while it is imported."""
        if origins.package_of(_module_of(_on_behalf_of(frame))) in ("jax", "jaxlib", "jaxstable"):
            return
        for each in origins.frames(frame):
            if is_watched(each) or each.f_code.co_name == "<module>":
                if is_watched(each):
                    self._note(f"it {what} at {origins.site_of(each)}, which another process must do again")
                return

    def _judge(self, caller: FrameType, touch: Touch | None, module: str, name: str) -> None:
        if touch is Touch.OUTPUT or (touch is Touch.OTHER and name in world.LOG_LEVELS):
            self.has_seen_output = True
            return
        is_housekeeping = origins.is_library_file(caller.f_code.co_filename) and module.lstrip("_") in _HOUSEKEEPING
        if touch is Touch.INPUT or (touch is Touch.OTHER and name not in _HARMLESS and not is_housekeeping):
            self._note(f"it calls `{name}` at {origins.site_of(caller)}, which another process must do again")


def _module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def _on_behalf_of(frame: FrameType) -> FrameType:
    return next((each for each in origins.frames(frame) if not origins.only_relays(each)), frame)


def _reads_environment(module: str) -> bool:
    return any(library.reads_environment for library in rules.for_module(module))


def _may_reach_outside(snapshot: Snapshot) -> bool:
    if not all(map(_only_computes, snapshot.library_modules)):
        return True
    return world.may_be_reached_by(snapshot) or world.holds_a_path(snapshot)


def _only_computes(module: str) -> bool:
    """But for the functions that `world` knows by name, such as `numpy.load`. It knows all of Python's library."""
    package = origins.package_of(module)
    if package in sys.stdlib_module_names:
        return package != "importlib"
    return _is_listed_as_computing(module)


def _is_listed_as_computing(module: str) -> bool:
    listed = (
        *_COMPUTING_MODULES,
        *(each for library in rules.for_module(module) for each in library.computing_modules),
    )
    return module.startswith(listed) or module in map(origins.package_of, listed)
