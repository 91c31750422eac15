"""Watches a trace for reads of the world. Each new process would make those again, so none may come from the disk."""

import contextlib
import os
from collections.abc import Iterator
from types import FrameType
from typing import Any

from jaxstable import origins
from jaxstable.capture import generators, rules, world
from jaxstable.capture.profiling import is_watched, profiling
from jaxstable.capture.snapshot import Kind, Snapshot
from jaxstable.capture.world import Touch
from jaxstable.programs import fresh

_READ_VARIABLE = type(os.environ).__getitem__.__code__
_HARMLESS = ("getenv", "Lock", "RLock", "acquire", "allocate_lock", "release")  # the first becomes part of the key
_MAY_DRAW = ("numpy.random", "scipy")


class Witness:
    """Environment variables can be part of a key. Output is left to the trace, and any other call is a `problem`."""

    def __init__(self) -> None:
        self.problem: str | None = None
        self.has_seen_output = False
        self.variables: set[str] = set()

    @contextlib.contextmanager
    def watching(self, snapshot: Snapshot) -> Iterator[None]:
        """The profile hook slows a trace, so it is set only where the walk has found a way outside."""
        for node in snapshot.of_kind(Kind.KNOWN):
            if issubclass(type(getattr(node.value, "__self__", None)), generators.CLASSES):
                self._note(f"it uses `{node.label}` of a global random generator")
        if not _may_reach_outside(snapshot):
            yield
            return
        before = generators.global_states()
        with profiling(self._on_event), fresh.retracing_wrappers():
            yield
        if any(state != before[name] for name, state in generators.global_states(before).items()):
            self._note("it draws from a global random generator")

    def _note(self, problem: str) -> None:
        self.problem = self.problem or problem

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "c_call":
            if argument is open and is_watched(_on_behalf_of(frame)):
                self._note(f"it opens a file at {origins.site_of(_on_behalf_of(frame))}")
            elif is_watched(frame):
                self._judge(frame, world.touch_of(argument), argument.__name__)
        elif event == "call" and frame.f_code is _READ_VARIABLE:
            caller = _on_behalf_of(frame)
            if is_watched(caller) or _reads_environment(caller.f_globals.get("__name__", "")):
                self.variables.add(frame.f_locals["key"])
        elif event == "call" and frame.f_back is not None and is_watched(frame.f_back):
            self._judge(frame.f_back, world.touch_of_frame(frame), frame.f_code.co_name)

    def _judge(self, caller: FrameType, touch: Touch | None, name: str) -> None:
        # What else an installed package asks of `os` or `sys` is outside the promise, as it is in one process.
        is_users = not origins.is_library_file(caller.f_code.co_filename)
        self.has_seen_output |= touch is Touch.OUTPUT
        if touch is Touch.INPUT or (touch is Touch.OTHER and is_users and name not in _HARMLESS):
            self._note(f"it calls `{name}` at {origins.site_of(caller)}, which another process must do again")


def _on_behalf_of(frame: FrameType) -> FrameType:
    return next((each for each in origins.frames(frame) if not origins.only_relays(each)), frame)


def _reads_environment(module: str) -> bool:
    return any(library.reads_environment for library in rules.for_module(module))


def _may_reach_outside(snapshot: Snapshot) -> bool:
    for module in snapshot.library_modules:
        if module.startswith(_MAY_DRAW) or not origins.is_stateless_package(module) or _reads_environment(module):
            return True
    return world.may_be_reached_by(snapshot) or world.holds_a_path(snapshot)
