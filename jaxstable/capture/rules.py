"""How a library differs from plain Python. `jaxstable.integrations` registers the rules; the core only asks them.

Every default here describes plain Python, so a rule overrides only what is special. A rule never imports its
library. It looks in `sys.modules`, where the library is only if the user has imported it.
"""

import ast
import contextlib
import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxstable import origins
from jaxstable.capture.sources import Step

if TYPE_CHECKING:
    from jaxstable.capture.journal import Change
    from jaxstable.capture.snapshot import Node, Snapshot


class Barrier(NamedTuple):
    """Why the walk of a call must not enter an object, so that the call cannot be guarded."""

    reason: str  # follows the object's name in a sentence
    must_inline: bool  # using the object changes it, so the call cannot even be traced by itself


class ClassRule:
    """How the instances of a library's class, and of its subclasses, are read, copied and merged."""

    # False if reading an attribute runs the library's code, so that all attributes count as read.
    has_plain_attributes = True
    # The trace may change a copy of it, and each call repeats that on the original. It is never taken for a pytree.
    is_stateful = False
    # Attributes that are no part of its contents: they are never compared, copied or merged.
    hidden_attributes: Collection[str] = ()
    # The slot of a stateful object whose contents are traced as an argument would be.
    value_slot: Step | None = None
    # A slot with a table that `holds_only_flags`, as a rule.
    flags_slot: Step | None = None
    # The attribute with a dict of constants that is the whole state of the object, and can be compared with `==`.
    table_attribute: Step | None = None
    # An attribute that the library writes and never reads again, so that branches need not agree on it.
    write_only_attribute: Step | None = None
    # Whether Python numbers inside it may become tracers where branches meet. None: only in a class of the user's.
    may_trace_numbers: bool | None = None
    # A pytree whose Python scalars stay Python's when they come back in the field in which they went in.
    returns_scalars_unchanged = False
    # It has `__func__` and `__self__`, and calling it means what calling a bound method does.
    is_bound_method = False
    # A wrapper of it is a pytree too, as that of the library's own `jit` is.
    stays_a_tree_when_wrapped = False
    # It may stand in `in_shardings` and `out_shardings` for a whole stateful object. See `spread`.
    is_sharding_prefix = False

    def applies_to(self, cls: type) -> bool:
        raise NotImplementedError

    def is_class_bookkeeping(self, name: str) -> bool:
        """Whether the library puts a member of this name on the user's subclass, for its own use."""
        return False

    def unread_attributes(self, instance: object) -> Collection[str]:
        """Attributes that are copied, but that cannot affect a trace."""
        return ()

    def has_fixed_fields(self, instance: object) -> bool:
        """Whether its attributes always come in one order, so that a guard need only count them."""
        return False

    def barrier(self, instance: object) -> Barrier | None:
        return None

    def scalars_are_settings(self, instance: object) -> bool:
        """Whether the Python scalars in this pytree node stay Python's in a result, wherever they came from."""
        return False

    def spread(self, prefix: object, value: object) -> Iterable[tuple[object, object]]:
        """Each array in the value, with the sharding that this prefix gives it."""
        raise NotImplementedError

    # A stateful object knows which trace may change it.

    def adopt(self, instance: object) -> None:
        """Let the current trace change the instance."""

    def can_update(self, instance: object) -> bool:
        return True

    def require_can_update(self, instance: object) -> None:
        """Raise the library's own error unless the current trace may change the instance."""


class Flags(NamedTuple):
    """A library's process-wide settings."""

    table: dict[str, Any]  # the live table
    names: Sequence[str] | None  # those that the call can read. None for all


class DefaultSigns(NamedTuple):
    """Cheap reads which show, on one thread, that a library's thread-local state is at its defaults."""

    thread: int
    items: Sequence[tuple[Any, object, object]]  # container, key, and the object that is there by default
    empty: Sequence[Collection]


class ThreadState(NamedTuple):
    """A library's thread-local settings, which JAX's own cache key leaves out."""

    label: str
    read: Callable[[], object]  # gives None where all are at their defaults
    signs: Callable[[Collection[str]], DefaultSigns | None]  # given the modules that the call reaches


class LibraryRule:
    """What a library does beyond its classes. `modules` are the names of the library modules that a call reaches."""

    # A package whose code keeps no settings in module globals, beyond those that its rules name.
    stateless_package: str | None = None
    # The functions that this package jits take only arrays and constants, so JAX's cached traces of them stay right.
    jits_only_arrays = False
    # The starts of the names of its modules that show or store things, and so must not be called by a trace.
    outward_modules: tuple[str, ...] = ()
    # What it wraps around a function is a transformation, as the result of `jax.grad` is.
    has_transforms = False
    # While the switch is on, it also covers the transformations of other libraries that this one applies.
    switches_transforms = False
    # Its `try` and `with` blocks never swallow an exception.
    only_cleans_up = False
    # The keys of tables of bools that only the library reads, and only for their truth.
    flag_names: Collection[str] = ()
    # How the names of the environment variables start that change what it traces to.
    environment_prefixes: tuple[str, ...] = ()
    # How the names start that it gives to the variables of generated code, and that end in an address.
    generated_prefixes: tuple[str, ...] = ()
    # How the names of its modules start that read no file. Traces that reach others are watched, which is slower.
    computing_modules: tuple[str, ...] = ()
    # Its instances may look up any variable of the environment.
    reads_environment = False

    # Guards

    def may_be_used_by(self, modules: Collection[str]) -> bool:
        return False

    def flags(self, modules: Collection[str]) -> Flags | None:
        return None

    def thread_state(self) -> ThreadState | None:
        return None

    def must_inline(self) -> bool:
        """Whether the library is in the middle of something, so that a call into it cannot be traced by itself."""
        return False

    def only_checks_types(self, function: FunctionType) -> bool:
        """Whether this decorator passes its arguments on to `__wrapped__`, and looks at none without an annotation."""
        return False

    def owns_locals_call(self, global_names: Collection[str]) -> bool:
        """Whether the library put every `locals()` into a function with these globals, and it is harmless."""
        return False

    # Tracing

    def scalars_to_keep(self, snapshot: "Snapshot") -> Collection["Node"]:
        """Python scalars among the arguments that would mean something else as tracers."""
        return ()

    def is_normalisation(self, function: FunctionType, before: object, after: object) -> bool:
        """Whether the function replaced a variable of its closure by one that means the same, before reading it."""
        return False

    # Control flow

    def running_objects(self) -> Sequence[object]:
        """Objects whose methods are running, and which any code can change without naming them."""
        return ()

    def tidy_up(self, changes: Callable[[], Sequence["Change"]]) -> None:
        """At the end of a path, take back changes that mean nothing, so that paths can be merged."""

    def rewriting_methods(self, rewrite: Callable[[Callable], Callable]) -> contextlib.AbstractContextManager:
        """Inside the block, pass the user's methods through `rewrite` where the library calls them itself."""
        return contextlib.nullcontext()

    # Source

    def is_cell_file(self, filename: str) -> bool:
        """Whether code with this file name is a notebook cell, which gets a new one each time it is run."""
        return False

    def cell_as_python(self, text: str) -> str:
        return text

    def rewritten_module(self, code: CodeType, tree: ast.Module, text: str, filename: str) -> ast.Module | None:
        """If the library changed this code as it was imported: a copy of the file's tree, changed in the same way."""
        return None


PLAIN = ClassRule()
libraries: list[LibraryRule] = []
_class_rules: list[ClassRule] = []
_by_class: weakref.WeakKeyDictionary[type, ClassRule] = weakref.WeakKeyDictionary()


def register(*rules: ClassRule | LibraryRule) -> None:
    """Of the rules that apply to a class, the first to be registered counts."""
    for rule in rules:
        if isinstance(rule, ClassRule):
            _class_rules.append(rule)
            _by_class.clear()
        else:
            libraries.append(rule)
            if rule.stateless_package is not None:
                origins.add_stateless_package(rule.stateless_package)


def is_subclass(cls: type, module: str, name: str) -> bool:
    """`issubclass` for a class that may not have been imported. If its library has renamed it, that is an error."""
    packages = {origins.package_of(str(base.__module__)) for base in cls.__mro__}
    if origins.package_of(module) not in packages or module not in sys.modules:
        return False
    return issubclass(cls, getattr(sys.modules[module], name))


def for_class(cls: type) -> ClassRule:
    if not origins.is_heap_class(cls):
        return PLAIN
    try:
        return _by_class[cls]
    except KeyError:
        rule = _by_class[cls] = _find(cls)
        return rule
    except TypeError:  # its metaclass does not hash
        return _find(cls)


def _find(cls: type) -> ClassRule:
    return next((rule for rule in _class_rules if rule.applies_to(cls)), PLAIN)


def for_value(value: object) -> ClassRule:
    return for_class(type(value))


def is_stateful(value: object) -> bool:
    return for_class(type(value)).is_stateful


def running_objects() -> list[object]:
    return [running for library in libraries for running in library.running_objects()]


def holds_only_flags(table: dict) -> bool:
    names = {name for library in libraries for name in library.flag_names}
    return table.keys() <= names and all(type(flag) is bool for flag in table.values())


def for_module(module_name: str) -> list[LibraryRule]:
    package = origins.package_of(module_name)
    return [library for library in libraries if library.stateless_package == package]
