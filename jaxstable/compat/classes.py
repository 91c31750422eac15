"""JAX's classes that have no public name, or whose public module is slow to import.

`jax.extend` exports several of these, but importing it loads Pallas, which takes half as long as all of jaxstable.
"""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, TypeAlias

import jax
from jax._src import core, shard_map
from jax._src.random import prng
from jaxlib import _jax

from jaxstable.compat import version
from jaxstable.origins import package_of

if TYPE_CHECKING:
    from jax.extend.core import ClosedJaxpr
elif version.INSTALLED >= (0, 11):
    ClosedJaxpr = core.Jaxpr  # one class serves as both
else:
    ClosedJaxpr = core.ClosedJaxpr

Jaxpr: TypeAlias = core.Jaxpr
AnyJaxpr: TypeAlias = Jaxpr | ClosedJaxpr
JAXPR_CLASSES = (Jaxpr, ClosedJaxpr)
Equation: TypeAlias = core.JaxprEqn
Primitive: TypeAlias = core.Primitive
Var: TypeAlias = core.Var
Literal: TypeAlias = core.Literal
Atom: TypeAlias = Var | Literal
Aval: TypeAlias = core.ShapedArray
Trace: TypeAlias = core.Trace
TraceState: TypeAlias = core.OpaqueTraceState

ArrayImpl: TypeAlias = _jax.ArrayImpl
KeyArray: TypeAlias = prng.PRNGKeyArray
JitFunction: TypeAlias = _jax.PjitFunction

_HAVE_ARRAY_TYPES = ("builtins", "jax", "jaxlib", "ml_dtypes", "numpy")
_OTHER_TYPES = ("Token", "UnreducedArray", "EArray")
AbstractValue: TypeAlias = core.AbstractValue
INFER_SPECS = shard_map.Infer  # the default of `in_specs`


def is_other_jax_type(cls: type) -> bool:
    """Whether JAX can trace its instances though they are no arrays or numbers, as a token or a hijax value."""
    if cls not in core.pytype_aval_mappings:
        return False
    return (
        cls.__name__ in _OTHER_TYPES
        or cls.__module__ == "jax._src.hijax"
        or package_of(cls.__module__) not in _HAVE_ARRAY_TYPES
    )


class NumberTracer(core.Tracer):
    """A scalar of no running transformation. JAX captures it as a const, as it does a tracer of an outer trace."""

    __slots__ = ()
    _never_ends = core.Trace()

    def __init__(self, aval: Aval) -> None:
        super().__init__(self._never_ends, aval)

    def need(self) -> NoReturn:
        """Report that only the real number will do."""
        raise NotImplementedError


class DeferredTracer(core.Tracer):
    """An array that is put into a trace only when JAX stages an operation on it. Only JAX's own code must see it."""

    __slots__ = ()
    _never_ends = core.Trace()

    def __init__(self, aval: Aval, trace: Trace | None = None) -> None:
        super().__init__(trace or self._never_ends, aval)

    def resolve(self) -> jax.Array:
        """The array to use in its place."""
        raise NotImplementedError

    def tracers(self) -> list[jax.Array]:
        """The values that it is made of."""
        raise NotImplementedError

    @property
    def dimension_as_value(self) -> Callable | None:  # type: ignore[override]
        """JAX's hook for a symbolic size. Were it shown to any other code, this would pass for one in a shape."""
        return self.resolve if _is_asked_by("to_jaxpr_tracer") else None

    def to_concrete_value(self) -> object:
        """`jnp.asarray` and its kin hand a tracer back as it is, unless it claims to have a value."""
        return self if _is_asked_by("_convert_element_type", "array") else None


class ExactTracer(DeferredTracer):
    """One that stands for a Python or NumPy number, and computes as that does."""

    __slots__ = ()

    def need(self) -> NoReturn:
        """Report that only the real number will do."""
        raise NotImplementedError


def _is_asked_by(*functions: str) -> bool:
    """Whether one of those is the first function on the stack that does more than pass the question on."""
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_code.co_name in ("__getattribute__", "is_concrete", "to_concrete_value"):
        frame = frame.f_back
    return frame.f_code.co_name in functions
