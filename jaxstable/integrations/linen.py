"""Flax linen: modules are plain dataclasses until they are bound, and then keep counters that branches must not see."""

import contextlib
import functools
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

from jaxstable.capture import objects, rules
from jaxstable.capture.calls import Keywords
from jaxstable.capture.journal import Change
from jaxstable.capture.rules import Barrier, ClassRule, LibraryRule
from jaxstable.capture.sources import ATTR, Step

_MODULE = "flax.linen.module"
_CLASS_BOOKKEEPING = ("parent", "name", "scope", "_state", "_parent_ref", "_compact_name_scope_methods")
_SCOPE = Step(ATTR, "scope")
_NAME_COUNTERS = Step(ATTR, "autoname_cursor")


class LinenModule(ClassRule):
    """`flax.linen.Module`."""

    has_plain_attributes = False
    may_trace_numbers = False  # its counters name submodules and derive random keys

    def applies_to(self, cls: type) -> bool:
        return rules.is_subclass(cls, _MODULE, "Module")

    def is_class_bookkeeping(self, name: str) -> bool:
        return name in _CLASS_BOOKKEEPING

    def unread_attributes(self, instance: object) -> Collection[str]:
        return ("_id", "_state") if _is_unbound(instance) else ()

    def has_fixed_fields(self, instance: object) -> bool:
        return _is_unbound(instance)


def _is_unbound(module: object) -> bool:
    return vars(module).get("scope") is None


class LinenScope(ClassRule):
    """The variables and random streams of a bound module."""

    may_trace_numbers = False

    def applies_to(self, cls: type) -> bool:
        return rules.is_subclass(cls, "flax.core.scope", "Scope")

    def barrier(self, instance: Any) -> Barrier:
        reason = "belongs to a bound Flax module; call `apply` on the unbound module instead"
        return Barrier(reason, must_inline=instance.mutable is not False or bool(instance.rngs))


class LinenModuleState(ClassRule):
    """What a module remembers while it runs."""

    # A compact method makes its submodules anew on each call, so nothing reads those of the last one.
    write_only_attribute = Step(ATTR, "children")

    def applies_to(self, cls: type) -> bool:
        return rules.is_subclass(cls, _MODULE, "_ModuleInternalState")


class Linen(LibraryRule):
    """Control flow inside the methods of a module."""

    def running_objects(self) -> Sequence[object]:
        """A new submodule attaches itself to the last of these."""
        linen = sys.modules.get(_MODULE)
        return [module for module in linen._context.module_stack if module is not None] if linen else []

    def tidy_up(self, changes: Callable[[], Sequence[Change]]) -> None:
        """After a compact method, linen swaps in an emptied scope and name counters. Empty the old ones instead."""
        if not self.running_objects():
            return
        for change in changes():
            rule = rules.for_value(change.record.target)
            if isinstance(rule, LinenModule) and _SCOPE in change.steps:
                _restore_scope(change)
            elif isinstance(rule, LinenModuleState) and _NAME_COUNTERS in change.steps:
                _restore_name_counters(change)

    def rewriting_methods(self, rewrite: Callable[[Callable], Callable]) -> contextlib.AbstractContextManager:
        def intercept(method: Callable, args: tuple, kwargs: Keywords, context: Any) -> object:
            original = getattr(context.orig_method, "func", context.orig_method)
            is_last_interceptor = type(method) is functools.partial and method.func is original
            return (rewrite(method) if is_last_interceptor else method)(*args, **kwargs)

        linen = sys.modules.get(_MODULE)
        return linen.intercept_methods(intercept) if linen else contextlib.nullcontext()


def _restore_scope(change: Change) -> None:
    old, new = change.before.get(_SCOPE), change.after.get(_SCOPE)
    if old is not None and new is not None and new.rng_counters is old.rng_counters and not new.reservations:
        old.reservations.clear()
        objects.write(change.record.target, _SCOPE, old)


def _restore_name_counters(change: Change) -> None:
    old = change.before.get(_NAME_COUNTERS)
    if old is not None and not change.after.get(_NAME_COUNTERS):
        old.clear()
        objects.write(change.record.target, _NAME_COUNTERS, old)


RULES = [LinenModule(), LinenScope(), LinenModuleState(), Linen()]
