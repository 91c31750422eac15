"""JAX's classes that have no public name, or whose public module is slow to import.

`jax.extend` exports several of these, but importing it loads Pallas, which takes half as long as all of jaxstable.
"""

from typing import TYPE_CHECKING, NoReturn, TypeAlias

from jax._src import core, shard_map
from jax._src.random import prng
from jaxlib import _jax

from jaxstable.compat import version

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

INFER_SPECS = shard_map.Infer  # the default of `in_specs`


class NumberTracer(core.Tracer):
    """A scalar of no running transformation. JAX captures it as a const, as it does a tracer of an outer trace."""

    __slots__ = ()
    _never_ends = core.Trace()

    def __init__(self, aval: Aval) -> None:
        super().__init__(self._never_ends, aval)

    def need(self) -> NoReturn:
        """Report that only the real number will do."""
        raise NotImplementedError
