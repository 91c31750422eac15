"""Lets `history.append(float(loss))` stay inside a piece. The list gets its number when the program has run."""

import ast
from typing import Any

import jax
import jax.numpy as jnp

from jaxstable.capture import layouts, values
from jaxstable.capture.sources import SLOT, Step
from jaxstable.flow import session

_CONVERT, _ARRAY = Step(SLOT, "convert"), Step(SLOT, "array")


class Reading:
    """`convert(array)`, yet to be done. It is only ever put into a list that the piece cannot look into."""

    __slots__ = ("array", "convert")

    def __init__(self, convert: type, array: jax.Array) -> None:
        self.convert = convert
        self.array = array


def is_appended_conversion(node: ast.AST) -> bool:
    """Whether it has the form `items.append(float(value))`, or the same with `int`."""
    match node:
        case ast.Call(ast.Attribute(attr="append"), [ast.Call(ast.Name("float" | "int"), [value], [])], []):
            return not isinstance(value, ast.Starred)
    return False


def can_wait(append: Any, convert: object, value: object) -> bool:
    """Whether the conversion cannot raise, and nothing can see the item before the piece has ended."""
    if not session.is_active() or not values.is_tracer(value) or value.shape or jax.typeof(value).weak_type:
        return False
    kinds = (jnp.integer, jnp.floating) if convert is float else (jnp.integer,) if convert is int else ()
    is_exact = any(jnp.issubdtype(value.dtype, kind) for kind in kinds)
    return is_exact and id(getattr(append, "__self__", None)) in session.current().unseen_lists


def _remake(_: object, convert: type, array: jax.Array) -> object:
    return Reading(convert, array) if values.is_tracer(array) else convert(values.read_scalar(array))


layouts.COMPOSITES[Reading] = layouts.Composite((_CONVERT, _ARRAY), _remake)
