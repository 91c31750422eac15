"""Where the instances of a class keep their state."""

import collections
import contextvars
import functools
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxstable import origins
from jaxstable.capture.sources import ATTR, FUNC, READ, SELF, Step
from jaxstable.compat import jits, pytrees
from jaxstable.compat.classes import JitFunction

_MAPPINGS = (collections.OrderedDict, collections.defaultdict, dict)
_SEQUENCES = (list, tuple, collections.deque, set, frozenset)
_BASES = (*_MAPPINGS, *_SEQUENCES, types.SimpleNamespace, functools.partial, threading.local, object)
# Python describes the layout of a class with these, which look like slots.
_NOT_SLOTS = ("__dict__", "__weakref__", "__dictoffset__", "__weaklistoffset__", "__vectorcalloffset__")


class Layout(NamedTuple):
    """The state of an instance is the items of its base, its slots and its `__dict__`, and nothing else."""

    base: Any  # the built-in class that it extends
    slots: dict[str, Any]  # their descriptors, by name
    has_dict: bool

    @property
    def is_mapping(self) -> bool:
        return self.base in _MAPPINGS

    @property
    def is_sequence(self) -> bool:
        return self.base in _SEQUENCES

    @property
    def is_mutable(self) -> bool:
        return self.base not in (tuple, frozenset, functools.partial)


_layouts: weakref.WeakKeyDictionary[type, Layout | None] = weakref.WeakKeyDictionary()


def layout_of(cls: type) -> Layout | None:
    """None for a class whose instances keep state in C."""
    try:
        return _layouts[cls]
    except KeyError:
        layout = _find_layout(cls)
        # Slot descriptors refer to their class, and would keep a short-lived one alive.
        if layout is None or not layout.slots or not origins.is_local_definition(cls):
            _layouts[cls] = layout
        return layout
    except TypeError:  # its metaclass does not hash
        return _find_layout(cls)


def known_layout(cls: type) -> Layout:
    layout = layout_of(cls)
    assert layout is not None, f"{cls} keeps its state in C"
    return layout


def _find_layout(cls: type) -> Layout | None:
    if any(origins.is_extension_class(base) and base not in _BASES for base in cls.__mro__):
        return None
    slots: dict[str, Any] = {
        name: member
        for base in cls.__mro__
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType and name not in _NOT_SLOTS
    }
    base = next(base for base in _BASES if issubclass(cls, base))
    if base is collections.deque:
        slots["maxlen"] = collections.deque.maxlen
    return Layout(base, slots, cls.__dictoffset__ != 0 or base is threading.local)


class Composite(NamedTuple):
    """An immutable class, written in C or acting as a proxy, whose instances are made from a few other objects."""

    steps: tuple[Step, ...]
    # Makes another from the original and new parts. None if it cannot be copied.
    remake: Callable[..., object] | None = None
    # What else tells two instances apart, as a value that is safe to compare with `==`.
    options: Callable[[Any], object] | None = None
    # Calling it calls its first part, and does nothing else with an argument that is no pytree.
    passes_objects_on: bool = False


def referent(reference: weakref.ref) -> object:
    return reference()


def value_in_context(variable: contextvars.ContextVar) -> tuple:
    """Empty if it has none."""
    try:
        return (variable.get(),)
    except LookupError:
        return ()


_ARGUMENTS = Step(ATTR, "__args__")
_NAME = Step(ATTR, "__name__")
COMPOSITES: dict[type, Composite] = {
    types.MethodType: Composite((FUNC, SELF), lambda _, function, instance: types.MethodType(function, instance)),
    JitFunction: Composite((Step(READ, jits.function_of),), jits.jit_like, jits.options_of),
    property: Composite((Step(ATTR, "fget"), Step(ATTR, "fset"), Step(ATTR, "fdel"))),
    staticmethod: Composite((FUNC,)),
    classmethod: Composite((FUNC,)),
    types.BuiltinMethodType: Composite((_NAME, SELF)),
    types.MethodWrapperType: Composite((_NAME, SELF)),
    types.MappingProxyType: Composite((Step(READ, dict),)),
    jax.tree_util.PyTreeDef: Composite((Step(READ, pytrees.nodes_of),)),
    weakref.ReferenceType: Composite((Step(READ, referent),)),
    contextvars.ContextVar: Composite((Step(READ, value_in_context),)),
    types.GenericAlias: Composite((Step(ATTR, "__origin__"), _ARGUMENTS)),
    type(Callable[[], None]): Composite((_ARGUMENTS,)),
    types.UnionType: Composite((_ARGUMENTS,)),
}


def is_jitted(cls: type) -> bool:
    """Whether it is the class of JAX's jitted functions, or one that stands in for that."""
    return COMPOSITES.get(cls) is COMPOSITES[JitFunction]


def options_reader(cls: type) -> Callable[[Any], object] | None:
    return COMPOSITES[cls].options if cls in COMPOSITES else None


def step_to_callee(cls: type) -> Step | None:
    return COMPOSITES[cls].steps[0] if cls in COMPOSITES and COMPOSITES[cls].passes_objects_on else None
