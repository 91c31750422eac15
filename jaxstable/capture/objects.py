"""Taking Python objects apart one level, and putting them together again, without running their code."""

import abc
import collections
import functools
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from jaxstable import compat, origins
from jaxstable.capture import flax_rules
from jaxstable.capture.values import MISSING

# A step leads from an object to one of its parts.
Step = tuple[str, Any]
ATTR = "attr"  # getattr(parent, key); in `contents`, an entry of the instance's __dict__
SLOT = "slot"  # a name in __slots__
ITEM = "item"  # parent[key], or the position in a set
CLOSURE = "closure"  # parent.__closure__[key]
READ = "read"  # key(parent)
CONTENTS: Step = (SLOT, "cell_contents")
Parts = dict[Step, Any]

_MAPPINGS = (collections.OrderedDict, collections.defaultdict, dict)
_SEQUENCES = (list, tuple, collections.deque, set, frozenset)
_BASES = (*_MAPPINGS, *_SEQUENCES, types.SimpleNamespace, functools.partial, object)


class Layout(NamedTuple):
    """Where instances of a class keep their state."""

    base: Any  # the built-in class that it extends
    slots: dict[str, Any]
    has_dict: bool

    @property
    def is_mapping(self) -> bool:
        return self.base in _MAPPINGS

    @property
    def is_sequence(self) -> bool:
        return self.base in _SEQUENCES


class Wrapper(NamedTuple):
    """An immutable callable or descriptor that is made from a few other objects."""

    steps: tuple[Step, ...]
    make: Callable[..., Any] | None = None  # from the original and new parts; None if it cannot be copied


def _proxied(proxy: Any) -> Any:
    return dict(proxy)


def _referent(reference: Any) -> Any:
    return reference()


WRAPPERS: dict[type, Wrapper] = {
    types.MethodType: Wrapper(((ATTR, "__func__"), (ATTR, "__self__")), lambda _, *p: types.MethodType(*p)),
    compat.JitFunction: Wrapper(((READ, compat.jit_target),), compat.jit_like),
    property: Wrapper(((ATTR, "fget"), (ATTR, "fset"))),
    staticmethod: Wrapper(((ATTR, "__func__"),)),
    classmethod: Wrapper(((ATTR, "__func__"),)),
    types.BuiltinMethodType: Wrapper(((ATTR, "__name__"), (ATTR, "__self__"))),
    types.MethodWrapperType: Wrapper(((ATTR, "__name__"), (ATTR, "__self__"))),
    types.MappingProxyType: Wrapper(((READ, _proxied),)),
    jax.tree_util.PyTreeDef: Wrapper(((READ, compat.tree_nodes),)),
    weakref.ReferenceType: Wrapper(((READ, _referent),)),
}
# What else tells two wrappers of one type apart, as a value that is safe to compare with `==`.
OPTIONS: dict[type, Callable[[Any], Any]] = {compat.JitFunction: compat.jit_options}
PARTIAL_STEPS: tuple[Step, ...] = ((SLOT, "func"), (SLOT, "args"), (SLOT, "keywords"))
DEFAULTS: Step = (ATTR, "__defaults__")
KEYWORD_DEFAULTS: Step = (ATTR, "__kwdefaults__")

_layouts: weakref.WeakKeyDictionary[type, Layout | None] = weakref.WeakKeyDictionary()


def layout_of(cls: type) -> Layout | None:
    """None for a class whose instances keep state in C."""
    try:
        return _layouts[cls]
    except KeyError:
        layout = _find_layout(cls)
        # Slot descriptors refer to their class, and would keep a short-lived one alive.
        if layout is None or not layout.slots or "<locals>" not in cls.__qualname__:
            _layouts[cls] = layout
        return layout
    except TypeError:  # its metaclass does not hash
        return _find_layout(cls)


def _find_layout(cls: type) -> Layout | None:
    if any(origins.is_extension_class(base) and base not in _BASES for base in cls.__mro__):
        return None
    slots: dict[str, Any] = {
        name: member
        for base in cls.__mro__
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType and not name.startswith("__")
    }
    base = next(base for base in _BASES if issubclass(cls, base))
    if base is collections.deque:
        slots["maxlen"] = collections.deque.maxlen
    return Layout(base, slots, cls.__dictoffset__ != 0)


def instance_dict(value: Any) -> dict[str, Any]:
    return object.__getattribute__(value, "__dict__")


def attribute_count(value: Any) -> int:
    return len(value.__dict__)


def virtual_subclass_count(cls: type) -> int:
    """How many classes have been passed to `cls.register`."""
    return len(abc._get_dump(cls)[0])  # type: ignore[attr-defined]


def class_attribute(cls: type, name: str) -> Any:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), MISSING)


def read(parent: Any, step: Step) -> Any:
    kind, key = step
    if kind == READ:
        return key(parent)
    if kind == CLOSURE:
        return parent.__closure__[key]
    try:
        return parent[key] if kind == ITEM else getattr(parent, key)
    except (LookupError, AttributeError, ValueError):
        return MISSING


def can_take_apart(value: Any) -> bool:
    cls = type(value)
    return cls in (types.CellType, types.FunctionType) or cls in WRAPPERS or layout_of(cls) is not None


def can_copy(value: Any) -> bool:
    cls = type(value)
    if cls in WRAPPERS:
        return WRAPPERS[cls].make is not None
    return can_take_apart(value) and not hasattr(cls, "__del__")


def is_mutable(value: Any) -> bool:
    """Whether `overwrite` applies to it. Such objects can be made empty and filled in later."""
    cls = type(value)
    if cls is types.CellType:
        return True
    layout = layout_of(cls)
    return layout is not None and layout.base not in (tuple, frozenset, functools.partial)


def contents(value: Any) -> Parts:
    """The parts of an object that `can_take_apart`, in order."""
    cls = type(value)
    if cls is types.CellType:
        held = read(value, CONTENTS)
        return {} if held is MISSING else {CONTENTS: held}
    if cls is types.FunctionType:
        cells = {(CLOSURE, n): cell for n, cell in enumerate(value.__closure__ or ())}
        return {**cells, DEFAULTS: value.__defaults__, KEYWORD_DEFAULTS: value.__kwdefaults__}
    if cls in WRAPPERS:
        return {step: read(value, step) for step in WRAPPERS[cls].steps}
    layout = layout_of(cls)
    assert layout is not None
    parts: Parts = {}
    if layout.is_mapping:
        parts.update(((ITEM, key), item) for key, item in list(layout.base.items(value)))
    elif layout.is_sequence:
        parts.update(((ITEM, n), item) for n, item in enumerate(list(layout.base.__iter__(value))))
    for name, member in layout.slots.items():
        try:
            parts[SLOT, name] = member.__get__(value)
        except AttributeError:
            continue
    if layout.has_dict:
        parts.update(((ATTR, name), item) for name, item in list(instance_dict(value).items()))
    if flax_rules.is_nnx_node(value):
        return {step: item for step, item in parts.items() if not flax_rules.is_nnx_bookkeeping(step[1])}
    return parts


def empty_like(cls: Any) -> Any:
    if cls is types.CellType:
        return types.CellType()
    layout = layout_of(cls)
    assert layout is not None
    value = layout.base.__new__(cls)
    if flax_rules.is_nnx_node(value):
        flax_rules.adopt(value)
    return value


def write(target: Any, step: Step, value: Any) -> None:
    """Set one attribute or item, or delete it if the value is MISSING."""
    kind, key = step
    if type(target) is types.CellType:
        if value is MISSING:
            del target.cell_contents
        else:
            target.cell_contents = value
    elif kind == SLOT:
        if value is MISSING:
            object.__delattr__(target, key)
        else:
            object.__setattr__(target, key, value)
    else:
        holder = instance_dict(target) if kind == ATTR else target
        if value is MISSING:
            del holder[key]
        else:
            holder[key] = value


def overwrite(target: Any, parts: Mapping[Step, Any]) -> None:
    """Make `parts` the whole contents of a mutable object."""
    layout, before = layout_of(type(target)), contents(target)
    if layout is not None and (layout.is_mapping or layout.is_sequence):
        base = layout.base
        items = {key: item for (kind, key), item in parts.items() if kind == ITEM}
        if base is collections.deque and parts.get((SLOT, "maxlen")) != target.maxlen:
            base.__init__(target, (), parts[SLOT, "maxlen"])
            before = contents(target)
        base.clear(target)
        if layout.is_mapping:
            for key, item in items.items():
                base.__setitem__(target, key, item)
        else:
            (base.update if base is set else base.extend)(target, items.values())
    for step in (*before, *parts):
        if step[0] != ITEM and before.get(step, MISSING) is not parts.get(step, MISSING):
            write(target, step, parts.get(step, MISSING))
            before[step] = parts.get(step, MISSING)


def maker(original: Any, namespace: dict[str, Any] | None = None) -> Callable[[Parts], Any]:
    """A function that makes an immutable object like `original` from new parts."""
    cls = type(original)
    if cls is types.FunctionType:
        return _function_maker(original, original.__globals__ if namespace is None else namespace)
    if cls in WRAPPERS:
        make = WRAPPERS[cls].make
        assert make is not None
        model = None if cls is types.MethodType else original
        return lambda parts: make(model, *parts.values())
    return functools.partial(_make_immutable, cls)


def _make_immutable(cls: Any, parts: Parts) -> Any:
    if issubclass(cls, functools.partial):
        func, args, keywords = (parts[step] for step in PARTIAL_STEPS)
        made: Any = functools.partial.__new__(cls, len)
        made.__setstate__((func, args, keywords, None))
    else:
        base: Any = tuple if issubclass(cls, tuple) else frozenset
        made = base.__new__(cls, [item for (kind, _), item in parts.items() if kind == ITEM])
    for step, item in parts.items():
        if step[0] == ATTR:
            write(made, step, item)
    return made


def _function_maker(original: Any, namespace: dict[str, Any]) -> Callable[[Parts], Any]:
    code = original.__code__
    names = {name: getattr(original, name) for name in ("__name__", "__qualname__", "__module__", "__doc__")}
    attributes = dict(vars(original))

    def make(parts: Parts) -> Any:
        cells = tuple(cell for (kind, _), cell in parts.items() if kind == CLOSURE)
        function = types.FunctionType(code, namespace, None, parts[DEFAULTS], cells)
        function.__kwdefaults__ = parts[KEYWORD_DEFAULTS]
        vars(function).update(attributes)
        for name, value in names.items():
            setattr(function, name, value)
        for step, value in parts.items():
            if step[0] == ATTR and step not in (DEFAULTS, KEYWORD_DEFAULTS):
                setattr(function, step[1], value)
        return function

    return make
