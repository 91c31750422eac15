"""JAX's own transforms, as the cache sees them."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax

from jaxstable.api.jit import StableJit
from jaxstable.cache.runner import Runner, runner_of
from jaxstable.capture.calls import Call, Keywords, Selection
from jaxstable.capture.usage import each_called
from jaxstable.compat import jits, originals
from jaxstable.compat.classes import ClosedJaxpr, JitFunction
from jaxstable.programs import jaxprs
from jaxstable.switch.as_jax import Plain
from jaxstable.switch.sharing import SharingRunner


class _Shared(Plain):
    """A transform whose programs and traces a `SharingRunner` keeps."""

    def runner_class(self) -> type:
        return SharingRunner


class PlainJit(_Shared):
    """`jax.jit` with some options."""

    name = "jax.jit"

    def __init__(self, jitted: JitFunction, options: Keywords) -> None:
        self._options = options
        self.static_argnums, self.static_argnames = jits.statics_of(jitted)
        self.static = Selection([*self.static_argnums, *self.static_argnames])
        self.jit_options = {
            name: tuple(value.items()) if isinstance(value, dict) else value
            for name, value in sorted(options.items())
            if name in ("keep_unused", "inline", "compiler_options") and value is not None
        }
        self.key = jits.options_of(jitted)

    def jitted(self, plain: Any) -> JitFunction:
        return plain

    def stable_runner(self, fun: Any) -> Runner | None:
        return runner_of(fun, StableJit(fun, self._options))


class PlainLax(_Shared):
    """One function of `jax.lax`, outside any trace. The `fun` of its calls is a tuple of the user's functions."""

    is_eager = True

    def __init__(self, name: str, run: Callable, count: int, traced: Sequence[str], static: Sequence[str] = ()) -> None:
        """`run` takes the `count` functions, then the `traced` parameters, then the `static` ones."""
        self.name = self.program_name = name
        self.run = run
        self._has_carry = traced[0].startswith("init")
        self.key = name, count
        self.usage = each_called(count)
        self.parameter_names = [*traced, *static]
        self.static_argnums = tuple(range(len(traced), len(self.parameter_names)))
        self.static = Selection(self.static_argnums)

    def forwarded(self, closed: ClosedJaxpr, call: Call) -> Collection[int]:
        """A loop hands back what its body leaves as it is, even a Python number or a NumPy array."""
        if not self._has_carry:
            return ()
        carry = range(len(jax.tree.leaves(call.args[0])))
        return [position for position in carry if jaxprs.forwards(closed, position)]

    def jitted(self, plain: Callable) -> JitFunction:
        return originals.jit(plain, static_argnums=self.static_argnums)
