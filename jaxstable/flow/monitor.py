"""Stops a trace before it touches the world, so that the effect happens once, when the call is run on the host.

Rewritten code shows each function to the monitor before it calls it. Other code, such as a generator or a property, is
watched through Python's profile hook, but only where the walk has found a way for it to reach outside.
"""

import contextlib
import functools
import os
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from jaxstable import origins
from jaxstable.capture import generators, values, world
from jaxstable.capture.profiling import is_watched, profiling
from jaxstable.capture.snapshot import Kind, Snapshot
from jaxstable.capture.world import Touch
from jaxstable.compat import traces
from jaxstable.flow import session, type_tests
from jaxstable.flow.session import TouchesWorld

_FLOW = os.path.dirname(__file__)
# With a frame from one of these on the stack, the user's line stands in a branch or a loop.
_RUN_BLOCKS = tuple(os.path.join(_FLOW, "runtime", name) for name in ("branches.py", "loops.py"))
_REGISTRY = "__warningregistry__"
_PRINT_LATER = "Return the values, and write them after the call."
_REMEDIES = {
    Touch.OUTPUT: 'With mode="device", the program does that itself.',
    Touch.INPUT: "Pass the value in as an argument, or draw it with jax.random and a key.",
    Touch.OTHER: "Move it out of the function.",
    Touch.WAIT: "Move it out of the function.",
}


class Monitor:
    """Of one attempt. With `has_host` Python can run the call instead. A piece may touch nothing at all."""

    def __init__(self, snapshot: Snapshot | None = None, has_host: bool = False, is_piece: bool = False) -> None:
        self.has_host = has_host
        self.is_piece = is_piece
        self.may_read_floats = True  # under eager `grad` only the host knows whether `float(x)` raises
        self.has_read_arrays = False  # with that, or with `int`, `item` or `math`
        self.held: list[Callable[[], object]] = []  # the output that belongs to the trace, as it does under `jax.jit`
        self.has_let_through = False  # something that a direct call would have done on the host
        self._surroundings = _surroundings()
        self._written_late: dict[int, object] = {}  # the files of the output that the program makes, by their ids
        self._has_obstacle = snapshot is not None and snapshot.obstacle is not None
        self._must_watch = snapshot is not None and (self._has_obstacle or world.may_be_reached_by(snapshot))
        self._checks_types = snapshot is not None and type_tests.may_be_reached(snapshot)
        lists = () if snapshot is None or self._has_obstacle else snapshot.of_kind(Kind.OBJECT)
        # The ids of those that the function only appends to.
        self.unread_lists = {id(x.value) for x in lists if type(x.value) is list and not x.whole and not x.children}
        modules = () if snapshot is None else snapshot.library_modules
        self._may_draw = any(module.startswith(("numpy.random", "scipy.stats")) for module in modules)

    # Rewritten code

    def replacement(self, function: Callable, stage_output: Callable | None = None) -> Callable | None:
        """What to call in place of a function that touches the world. None for any other."""
        touch = world.touch_of(function)
        if self.has_host and world.cleans_up_later(function):
            self._stop(f"the generator `{function.__name__}` has a `try` or `with`, which only Python ends in time.")
        if touch is Touch.OUTPUT and not self.is_piece:
            return functools.partial(self._output, stage_output, function)
        if self._written_late and self._is_written_late(function):
            self._stop(f"`{function.__name__}` would miss what the program prints into this file. {_PRINT_LATER}")
        if touch is not None:
            self._judge(touch, world.name_of(function))
        return None if touch is None else function

    def _is_written_late(self, method: Callable) -> bool:
        file = getattr(method, "__self__", None)
        return file is not None and id(file) in self._written_late and method.__name__ not in ("flush", "isatty")

    def note_write_in_place(self, which: str) -> None:
        """Into a NumPy array, in a way that the program would not follow."""
        self.note_host_step(f"this writes into the NumPy array {which}. Use a JAX array and `.at`.")

    def note_host_step(self, reason: str) -> None:
        """Without a host, the trace goes on as it would under `jax.jit`."""
        if self.has_host:
            self._stop(reason)
        self.has_let_through = True

    def _output(self, stage: Callable | None, function: Callable, /, *args: object, **kwargs: object) -> object:
        current, caller = session.current(), sys._getframe(1)
        is_constant = all(values.is_constant(each) or values.is_inert(each) for each in (*args, *kwargs.values()))
        # Constant output must not overtake that of the program.
        if not is_constant or self._written_late or _is_conditional(current, caller):
            self._judge(Touch.OUTPUT, world.name_of(function))
            if stage is not None:
                if _surroundings() != self._surroundings:
                    self._stop(f"the program would write this after the `with` around it has ended. {_PRINT_LATER}")
                self._written_late[id(kwargs.get("file"))] = kwargs.get("file")
                return stage(_caller_like(caller), function, args, kwargs)
        call = functools.partial(_caller_like(caller), function, args, kwargs)
        if not self.has_host:
            return call()
        if not current.current_path.script:  # or else the first path has held it already
            self.held.append(call)
        return None

    def _judge(self, touch: Touch, name: str) -> None:
        """Returns if the trace may make the call."""
        if touch is Touch.WAIT and not self.is_piece:
            return
        if self.has_host or touch is Touch.INPUT:
            self._stop(reason_for(touch, name))
        self.has_let_through = True

    def _stop(self, reason: str) -> NoReturn:
        raise TouchesWorld(f"{origins.user_site()}: {reason}")

    # Other code

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        # NumPy's generator is compiled code, whose calls Python does not report.
        state = generators.state_of(np.random) if self._may_draw else None
        try:
            with profiling(self._on_event) if self._must_watch or self._checks_types else contextlib.nullcontext():
                yield
        finally:
            if state is not None and generators.state_of(np.random) != state:
                generators.restore(np.random.rand.__self__, state)  # type: ignore[attr-defined]
                self._stop(reason_for(Touch.INPUT, "numpy.random"))

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call" and self._checks_types and is_watched(frame):
            type_tests.check(frame)
        if not self._must_watch:
            return
        caller = frame if event == "c_call" else frame.f_back if event == "call" else None
        if caller is None or not is_watched(caller):
            return
        if event == "c_call":
            touch, name = world.touch_of(argument), argument.__name__
        else:
            touch, name = self._touch_of_frame(frame), frame.f_code.co_name
        if touch is None or (touch is Touch.OUTPUT and not self.is_piece and _is_traced_once()):
            return
        if not origins.is_library_file(caller.f_code.co_filename) or (
            self.has_host and (self._has_obstacle or _matters_in_a_library(touch, name))
        ):
            self._judge(touch, name)

    def _touch_of_frame(self, frame: FrameType) -> Touch | None:
        if origins.is_library_file(frame.f_code.co_filename) and is_watched(frame):
            return Touch.OTHER if self._has_obstacle and self.has_host else None  # the walk could not follow it
        return world.touch_of_frame(frame)


def _surroundings() -> tuple:
    """What `redirect_stdout`, `catch_warnings` and `np.printoptions` change."""
    return id(sys.stdout), id(sys.stderr), id(warnings.filters), np.get_printoptions()


def reason_for(touch: Touch, name: str) -> str:
    subject = name if " " in name else f"`{name}`"
    return f"{subject} {touch.value}. {_REMEDIES[touch]}"


def _is_conditional(current: session.Session, caller: FrameType) -> bool:
    """Whether some call might not come to this line, or might come to it more than once."""
    path = current.current_path
    if path.parent is not None or path.decisions or current.failures:
        return True
    for frame in origins.frames(caller):
        if frame is current.root_frame or frame.f_code.co_filename in _RUN_BLOCKS:
            return frame is not current.root_frame
    return False


def _is_traced_once() -> bool:
    """Whether this is inside a `jit` or `scan` of the user's, where eager Python prints only while JAX traces too."""
    current = session.local.session
    *_, staging = traces.trace_stack()
    return current is not None and current.path is not None and staging is not current.path.trace


def _matters_in_a_library(touch: Touch, name: str) -> bool:
    """What an installed package reads of `os` or `sys` is outside the promise, and its warnings are about its use."""
    return touch is Touch.INPUT or name in ("open", "print", "write")


def _call(function: Callable, args: tuple, kwargs: dict) -> object:
    return function(*args, **kwargs)


def _caller_like(frame: FrameType) -> Callable:
    """A function that makes a call as if from this line, which warnings and log records name."""
    code = frame.f_code
    first_line = max(frame.f_lineno - 1, 1)  # the call stands one line below the `def`
    own = _call.__code__.replace(co_filename=code.co_filename, co_name=code.co_name, co_firstlineno=first_line)
    # Only what `warnings` reads, as a program may keep this function.
    namespace = {"__name__": frame.f_globals.get("__name__"), _REGISTRY: frame.f_globals.setdefault(_REGISTRY, {})}
    return types.FunctionType(own, {**namespace, "__builtins__": frame.f_builtins})
