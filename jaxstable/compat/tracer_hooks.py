"""Hooks into what Python asks of a tracer. JAX offers none, so each replaces a method while any thread needs it."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

import jax
from jax._src.interpreters.partial_eval import DynamicJaxprTracer

from jaxstable.compat.classes import Aval
from jaxstable.origins import is_jax_file

_FRAMES_FROM_REPR = 3  # the hook, `_pretty_print` and `__repr__`
_CONVERSIONS = frozenset({
    "__array__", "__bool__", "__complex__", "__float__", "__index__", "__int__", "_item", "concrete_or_error", "error",
    "meth", "tobytes", "tolist",
})  # fmt: skip


class _Patches:
    """Replaces methods while any thread is inside the block. Each hook is given the original first."""

    def __init__(self, hooks: dict[tuple[type, str], Callable]) -> None:
        self._hooks = hooks
        self._lock = threading.Lock()
        self._users = 0
        self._own_members: dict[tuple[type, str], object] = {}  # None for one that was inherited

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                for (cls, name), make_hook in self._hooks.items():
                    self._own_members[cls, name] = vars(cls).get(name)
                    setattr(cls, name, make_hook(getattr(cls, name)))

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for (cls, name), member in self._own_members.items():
                    if member is None:
                        delattr(cls, name)
                    else:
                        setattr(cls, name, member)


class BoolHook(_Patches):
    """Lets `answer` decide `bool(tracer)`. It returns None to leave a tracer to JAX."""

    def __init__(self, answer: Callable[[jax.Array], bool | None]) -> None:
        def around(original: Callable) -> Callable:
            def _bool(aval: Aval, tracer: jax.Array) -> bool:
                found = answer(tracer)
                return original(aval, tracer) if found is None else found

            return _bool

        super().__init__({(Aval, "_bool"): around})


class ValueHooks(_Patches):
    """Calls `on_error` as JAX words an error about a tracer that has no value, and `on_text` for a tracer's `repr`.

    For a traced mask, `on_error` gets None. `on_text` also gets the frame that asked.
    """

    def __init__(
        self, on_error: Callable[[jax.Array | None], None], on_text: Callable[[jax.Array, FrameType], None]
    ) -> None:
        def around_error(original: Callable) -> Callable:
            def _error_repr(tracer: jax.Array) -> str:
                on_error(tracer)
                return original(tracer)

            return _error_repr

        def around_text(original: Callable) -> Callable:
            def _short_repr(tracer: jax.Array) -> str:
                caller = sys._getframe(_FRAMES_FROM_REPR)
                on_text(tracer, sys._getframe(_FRAMES_FROM_REPR + 1) if caller.f_globals is globals() else caller)
                return original(tracer)

            return _short_repr

        def around_format(original: Callable) -> Callable:
            def __format__(tracer: jax.Array, spec: str) -> str:
                if spec:  # Python refuses, with an error of its own
                    on_error(tracer)
                    return original(tracer, spec)
                return str(tracer)

            return __format__

        def around_mask_error(original: Callable) -> Callable:
            def __init__(error: Exception, aval: Aval) -> None:
                on_error(None)
                original(error, aval)

            return __init__

        super().__init__(
            {
                (DynamicJaxprTracer, "_error_repr"): around_error,
                (DynamicJaxprTracer, "_short_repr"): around_text,
                (DynamicJaxprTracer, "__format__"): around_format,
                (jax.errors.NonConcreteBooleanIndexError, "__init__"): around_mask_error,
            }
        )


def only_converts(frame: FrameType) -> bool:
    """Whether it is one of JAX's frames between the code that asks a tracer for its value and the error."""
    if not is_jax_file(frame.f_code.co_filename):
        return frame.f_globals is globals()
    return frame.f_globals["__name__"] == "jax._src.errors" or frame.f_code.co_name in _CONVERSIONS


def origins_of(tracer: jax.Array) -> Iterator[jax.Array]:
    """The tracers that no equation made, and from which this one was computed. Literals and consts are left out."""
    pending: list[Any] = [tracer]
    seen = set()
    while pending:
        each = pending.pop()
        if id(each) in seen or type(each) is not DynamicJaxprTracer:
            continue
        seen.add(id(each))
        if each.parent is not None:
            pending += each.parent.in_tracers
        elif (const := each.get_const()) is None:
            yield each  # type: ignore[misc]
        else:
            pending.append(const)  # perhaps a tracer of the trace around it


class Definition(NamedTuple):
    """The equation that has made a tracer."""

    name: str
    params: Mapping[str, Any]
    operands: Sequence[Any]
    is_function: bool  # of its operands, with one result


def definition_of(value: Any) -> tuple[Any, Definition | None]:
    """The constant or outer tracer that a value stands for, or else itself, and the equation that has made that."""
    while type(value) is DynamicJaxprTracer and value.parent is None and (const := value.get_const()) is not None:
        value = const
    eqn = value.parent if type(value) is DynamicJaxprTracer else None
    if eqn is None:
        return value, None
    return value, Definition(eqn.primitive.name, eqn.params, eqn.in_tracers, len(eqn.outvars) == 1 and not eqn.effects)
