"""Names the static argument, or the static field of a pytree, that made plain JAX compile a function again."""

import dataclasses
import types
from collections.abc import Iterator, Mapping

import jax

from jaxstable.capture import kinds, values
from jaxstable.compat import pytrees

_MAX_DEPTH = 8
_NEW_OBJECT = "Make it once, outside the loop. Or use stable_jit, which compares it by content, as --fix does."
_NEW_VALUE = "Each value has a program of its own. If only JAX operations use it, pass it as an array."


def of_arguments(arguments: Mapping[str, object], static: set[str]) -> dict[str, object]:
    """All that JAX compares by `==` in these arguments, by the user's name for it."""
    found = {name: value for name, value in arguments.items() if name in static}
    for name, value in arguments.items():
        if name not in static:
            found.update(_static_fields(name, value))
    return found


def _static_fields(label: str, node: object) -> Iterator[tuple[str, object]]:
    if not pytrees.is_node_class(type(node)) or node is None:
        return
    children, metadata = pytrees.flatten_one_level(node)
    children = list(children)
    if isinstance(node, dict):
        yield f"the keys of {label}", tuple(node if not kinds.sorts(node) else kinds.keys_in_jaxs_order(node))
    elif isinstance(node, tuple | list):
        yield f"the length of {label}", len(node)
    else:
        # The fields go first, as they have the better names. The metadata holds them again.
        fields = getattr(node, "__dict__", {}).items()
        held = set(map(id, children))
        yield from ((f"{label}.{name}", value) for name, value in fields if id(value) not in held and _is_static(value))
        yield f"a static part of {label}", metadata
    for step, child in zip(pytrees.child_labels(node), children):
        yield from _static_fields(label + step, child)


def _is_static(value: object) -> bool:
    return not any(map(values.is_array, jax.tree.leaves(value)))


def change(old: Mapping[str, object], new: Mapping[str, object]) -> str | None:
    """The first one that differs, and the remedy."""
    for label, value in new.items():
        if label in old and _differs(old[label], value):
            label, before, after = _innermost(label, old[label], value, _MAX_DEPTH)
            if values.is_constant(after) and values.is_constant(before):
                return f"{label} is static, and changed: {before!r:.40} -> {after!r:.40}. {_NEW_VALUE}"
            return f"{label} is static, and is a new {_kind(after)} that does not equal the last. {_NEW_OBJECT}"
    return None


def _differs(old: object, new: object) -> bool:
    try:
        return old is not new and (type(old) is not type(new) or bool(old != new))
    except Exception:  # JAX has compared them already, so this is a field that it does not look at
        return False


def _innermost(label: str, old: object, new: object, depth: int) -> tuple[str, object, object]:
    """The part of two different values in which they differ."""
    before, after = _parts(old), _parts(new)
    if depth and type(old) is type(new) and before.keys() == after.keys() and not values.is_constant(new):
        for suffix, part in after.items():
            if _differs(before[suffix], part):
                return _innermost(label + suffix, before[suffix], part, depth - 1)
    return label, old, new


def _parts(value: object) -> dict[str, object]:
    if type(value) is tuple or type(value) is list:
        return {f"[{position}]": item for position, item in enumerate(value)}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {
            f".{field.name}": getattr(value, field.name, None) for field in dataclasses.fields(value) if field.compare
        }
    return {}


def _kind(value: object) -> str:
    if isinstance(value, types.FunctionType | types.MethodType):
        return f"function ({value.__qualname__})"
    return type(value).__name__
