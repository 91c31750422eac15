"""What a wrapper tells the cache: how to run the user's function under a trace, and with which options."""

import copy
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxstable.capture.bytecode import CALLED, Usage


class Policy:
    """How to run a program whose first output selects a result, or a failure."""

    def executor(self, program: Any) -> Callable:
        """What to call in place of the program's own `jax.jit`."""
        raise NotImplementedError

    def runs_eagerly(self, operands: Sequence[Any]) -> bool:
        """Whether to call the plain function instead of the program."""
        raise NotImplementedError

    def select(self, selector: Any, rerun: Callable[[], Any] | None) -> int:
        """The position of the result to return. `rerun` calls the plain function, if that is harmless."""
        raise NotImplementedError


class Staged(NamedTuple):
    results: Sequence[Any]
    selector: Any = None
    policy: Policy | None = None


class Transform:
    """The behaviour of `stable_jit`. The other wrappers override parts of it."""

    name = "stable_jit"
    key: Hashable = ()
    usage: Usage = CALLED  # of the object that is passed as `fun`
    parameter_names: Sequence[str] | None = None  # where they are not those of `fun`
    static: Collection[int | str] = ()
    donated: Collection[int | str] = ()
    in_places: Any = None  # pytree prefixes of shardings or partition specs
    out_places: Any = None
    places_name = "shardings"
    jit_options: Mapping[str, Any] = {}
    # Whether the places belong to the function's own `shard_map`, into which captured arrays must be passed.
    is_mapped = False
    # Whether Python ints and bools stay Python under an outer trace, where they cost no compile.
    keeps_integers = False
    sees_scalars = False  # whether `stage` treats the tracer of a Python scalar unlike that of an array
    carries_scalars = False  # whether Python scalars are mostly a loop's state, which must be traced
    takes_self = False  # whether `in_places` may start with an entry for the instance of a bound method

    def describe(self) -> dict[str, Any]:
        """The options by the names that the user knows, for explaining a miss."""
        return {"the wrapper": self.name}

    def bound(self) -> "Transform":
        """The same options for a method, whose first argument has become part of the callable."""
        bound = copy.copy(self)
        bound.key = (self.key, "bound")
        bound.static, bound.donated = (
            frozenset(key - 1 if type(key) is int and key > 0 else key for key in keys if key != 0)
            for keys in (self.static, self.donated)
        )
        bound.takes_self = 0 not in self.static
        return bound

    def without_option(self, name: str) -> "Transform":
        reduced = copy.copy(self)
        reduced.key = (self.key, "without", name)
        reduced.jit_options = {key: value for key, value in self.jit_options.items() if key != name}
        return reduced

    def call(self, fun: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Run the function as it would run without jaxstable."""
        return fun(*args, **kwargs)

    def joins_outer_trace(self) -> bool:
        """Whether this call is part of another wrapper's work, and so skips the cache."""
        return False

    def call_inline(self, fun: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Run the function with no cache and no trace of our own."""
        return self.call(fun, args, kwargs)

    def stage(self, fun: Any, args: tuple, kwargs: dict[str, Any], python_scalars: Sequence[Any]) -> Staged:
        """Run the function under our trace. `python_scalars` are the tracers that stand for such arguments."""
        return Staged([self.call(fun, args, kwargs)])

    def enclose(self, body: Callable, inputs: Sequence[Any], places: Sequence[Any], arguments: int) -> list[Any]:
        """Call `body`, which returns flat outputs and their places. Captured inputs follow the arguments."""
        return body(*inputs)[0]
