"""Reading and writing the parts of Python objects, one level deep, without running their code."""

import collections
import enum
import threading
import types
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from jaxstable import origins
from jaxstable.capture import rules, values
from jaxstable.capture.layouts import COMPOSITES, Layout, known_layout, layout_of
from jaxstable.capture.sources import (
    ALL_ITEMS,
    ATTR,
    CLOSURE,
    CONTENTS,
    DEFAULTS,
    ITEM,
    KEYWORD_DEFAULTS,
    READ,
    SLOT,
    Step,
)
from jaxstable.capture.values import MISSING
from jaxstable.compat import jits

Contents: TypeAlias = dict[Step, Any]
_MAXLEN = Step(SLOT, "maxlen")

# What can be done with an object


def can_take_apart(value: object) -> bool:
    cls = type(value)
    if jits.has_lost_its_options(value):
        return False
    return cls in (types.CellType, types.FunctionType) or cls in COMPOSITES or layout_of(cls) is not None


def can_copy(value: object) -> bool:
    cls = type(value)
    if cls in COMPOSITES:
        return COMPOSITES[cls].remake is not None and can_take_apart(value)
    return can_take_apart(value) and not hasattr(cls, "__del__") and not issubclass(cls, threading.local)


def is_ordinary(value: object) -> bool:
    """Whether a copy can serve for it: it is no array, class, module or other thing that is known by its identity."""
    return not (
        issubclass(type(value), type | types.ModuleType | enum.Enum)
        or values.is_array(value)
        or values.is_host_number(value)
        or values.is_inert(value)
        or not can_copy(value)
        or (callable(value) and origins.is_library_export(value))
    )


def is_mutable(value: object) -> bool:
    """Whether `overwrite` applies to it. Such objects can be made empty and filled in later."""
    cls = type(value)
    if cls is types.CellType:
        return True
    layout = layout_of(cls)
    return layout is not None and layout.is_mutable


def is_data(value: object) -> bool:
    """Whether an ordinary object is a container, or an instance of one of the user's classes."""
    cls = type(value)
    is_container = issubclass(cls, list | dict | set | collections.deque | types.SimpleNamespace)
    return is_container or not origins.is_library_class(cls)


# Reading


def instance_dict(value: object) -> dict[str, Any]:
    base: Any = threading.local if issubclass(type(value), threading.local) else object
    return base.__getattribute__(value, "__dict__")


def class_attribute(cls: type, name: str) -> Any:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), MISSING)


def overrides(cls: type, special_method: str) -> bool:
    """Whether the class has this method written in Python."""
    return type(class_attribute(cls, special_method)) is types.FunctionType


def read(parent: Any, step: Step) -> Any:
    """One part, as the user's code would find it, or MISSING."""
    how, key = step
    if how == READ:
        return key(parent)
    if how == CLOSURE:
        return parent.__closure__[key]
    try:
        return parent[key] if how == ITEM else getattr(parent, key)
    except (LookupError, AttributeError, ValueError, NameError):  # from an empty cell, or a lazy annotation
        return MISSING


def read_stored(parent: Any, step: Step) -> Any:
    """One part as it is stored, without running a descriptor or `__missing__`."""
    if isinstance(parent, type | types.ModuleType) or step.how == ATTR:
        return vars(parent).get(step.key, MISSING)
    if step.how == ITEM and issubclass(type(parent), dict):
        return dict.get(parent, step.key, MISSING)
    return read(parent, step)


def contents(value: object) -> Contents:
    """The parts of an object that `can_take_apart`, in order."""
    if type(value) is types.CellType:
        held = read(value, CONTENTS)
        return {} if held is MISSING else {CONTENTS: held}
    if type(value) is types.FunctionType:
        cells: Contents = {Step(CLOSURE, n): cell for n, cell in enumerate(value.__closure__ or ())}
        return {**cells, DEFAULTS: value.__defaults__, KEYWORD_DEFAULTS: value.__kwdefaults__}
    if type(value) in COMPOSITES:
        return {step: read(value, step) for step in COMPOSITES[type(value)].steps}
    return _instance_contents(value, known_layout(type(value)))


def _instance_contents(value: object, layout: Layout) -> Contents:
    # Each container is listed at once, as another thread may be changing it.
    found: Contents = {}
    if layout.is_mapping:
        found = {Step(ITEM, key): item for key, item in list(layout.base.items(value))}
    elif layout.is_sequence:
        found = {Step(ITEM, n): item for n, item in enumerate(list(layout.base.__iter__(value)))}
    hidden = rules.for_value(value).hidden_attributes
    for name, member in layout.slots.items():
        try:
            if name not in hidden:
                found[Step(SLOT, name)] = member.__get__(value)
        except AttributeError:  # the slot is empty
            continue
    if layout.has_dict:
        for name, item in list(instance_dict(value).items()):
            if name not in hidden:
                found[Step(ATTR, name)] = item
    return found


def read_parts(target: object, steps: tuple[Step, ...] | None) -> Contents:
    """The parts at these steps that exist, or with None all of them. A NumPy array gives a copy of its buffer."""
    if type(target) is np.ndarray:
        return {ALL_ITEMS: target.copy()}
    if steps is None and issubclass(type(target), type | types.ModuleType):
        return {Step(ATTR, name): part for name, part in list(vars(target).items())}
    if steps is None:
        return contents(target)
    found = {step: part for step in steps if (part := read_stored(target, step)) is not MISSING}
    if len(found) > 1 and type(target) is dict:  # whose order shows which key was added first
        return {step: found[step] for key in list(target) if (step := Step(ITEM, key)) in found}
    if len(found) > 1 and all(step.how == ATTR for step in found):  # as does the order of `vars`
        return {step: found[step] for key in list(vars(target)) if (step := Step(ATTR, key)) in found}
    return found


# Writing


def write(target: Any, step: Step, value: object) -> None:
    """Set one part, or delete it if the value is MISSING."""
    how, key = step
    if isinstance(target, type):
        if value is MISSING:
            delattr(target, key)
        else:
            setattr(target, key, value)
    elif how == SLOT:
        if value is MISSING:
            object.__delattr__(target, key)
        else:
            object.__setattr__(target, key, value)
    else:
        holder = instance_dict(target) if how == ATTR or type(target) is types.ModuleType else target
        if value is MISSING:
            del holder[key]
        else:
            holder[key] = value


def write_parts(target: object, steps: tuple[Step, ...] | None, parts: Mapping[Step, object]) -> None:
    """The inverse of `read_parts`."""
    if type(target) is np.ndarray:
        target[...] = parts[ALL_ITEMS]
    elif steps is None and not issubclass(type(target), type | types.ModuleType):
        overwrite(target, parts)
    else:
        for step in {**parts, **dict.fromkeys(read_parts(target, None) if steps is None else steps)}:
            value = parts.get(step, MISSING)
            if read_stored(target, step) is not value:
                write(target, step, value)


def write_part(target: object, step: Step, value: object) -> None:
    """As `write`, unless that value is there already."""
    write_parts(target, (step,), {step: value})


def set_maxlen(deque: collections.deque, maxlen: int | None) -> None:
    collections.deque.__init__(deque, list(collections.deque.__iter__(deque)), maxlen)  # the only way to set it


def overwrite(target: object, parts: Mapping[Step, object]) -> None:
    """Make `parts` the whole contents of a mutable object."""
    layout, before = layout_of(type(target)), contents(target)
    if layout is not None and (layout.is_mapping or layout.is_sequence):
        _overwrite_items(target, layout, parts)
        if layout.base is collections.deque:
            before[_MAXLEN] = parts[_MAXLEN]
    for step in {**before, **parts}:
        if step.how != ITEM and before.get(step, MISSING) is not parts.get(step, MISSING):
            write(target, step, parts.get(step, MISSING))


def _overwrite_items(target: Any, layout: Layout, parts: Mapping[Step, Any]) -> None:
    base = layout.base
    items = {step.key: item for step, item in parts.items() if step.how == ITEM}
    if base is collections.deque and parts.get(_MAXLEN) != read(target, _MAXLEN):
        set_maxlen(target, parts[_MAXLEN])
    if layout.is_mapping:
        _overwrite_entries(target, base, items)
        return
    base.clear(target)
    if base is set:
        base.update(target, items.values())
    else:
        base.extend(target, items.values())


def _overwrite_entries(target: Any, base: Any, entries: dict) -> None:
    """Entries that stay are never removed meanwhile, as the mapping may be the globals of running code."""
    for key in [key for key in base.keys(target) if key not in entries]:
        base.__delitem__(target, key)
    if any(old is not new for old, new in zip(base.keys(target), entries)):
        base.clear(target)
    for key, item in entries.items():
        base.__setitem__(target, key, item)
