"""What a wrapper tells the cache: how to run the user's function under a trace, and with which options."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeAlias

import jax

from jaxstable import origins
from jaxstable.capture.calls import Call, Selection
from jaxstable.capture.usage import CALLED, Usage
from jaxstable.compat import pytrees

if TYPE_CHECKING:
    from jaxstable.capture.snapshot import Node, Snapshot
    from jaxstable.capture.templates import Leaf, Part
    from jaxstable.programs.program import Program
    from jaxstable.tracing.call import TracedCall
    from jaxstable.tracing.driver import Correction
    from jaxstable.tracing.numbers import Ledger

# A sharding or partition spec, None, or a pytree of those that is a prefix of some value.
Shardings: TypeAlias = Any


class Policy:
    """How to run a program whose first output, the selector, chooses a result or a failure."""

    def executor(self, program: Program) -> Callable:
        """What to call in place of the program's own `jax.jit`."""
        raise NotImplementedError

    def runs_eagerly(self, operands: Sequence[object]) -> bool:
        """Under a transformation: whether to call the plain function instead of the program."""
        raise NotImplementedError

    def select(
        self, selector: jax.Array, rerun: Callable[[], object] | None, has_writes: bool, has_left_mark: bool
    ) -> int | None:
        """The position of the ending, or None if Python must make the call instead.

        `rerun` calls the plain function, if that is harmless. A program `has_left_mark` by its effects or by donation.
        """
        raise NotImplementedError

    def difference(self) -> str:
        """Why there are several results."""
        raise NotImplementedError


class Staged(NamedTuple):
    """What a function returned under a trace. With a `policy`, there may be several endings to choose from."""

    endings: Sequence[Callable[[], object]]  # each makes the writes that are its own, and gives its result
    selector: jax.Array | None = None
    policy: Policy | None = None
    has_branched: bool = False  # on a traced condition


class Stager:
    """Runs the function under our trace. One serves for all attempts that trace the same values."""

    def __init__(self, transform: Transform) -> None:
        self._transform = transform

    def stand_in(self, node: Node, tracer: jax.Array, ledger: Ledger) -> jax.Array:
        """What the function gets in place of one input of the trace."""
        return tracer

    def stage(self, call: Call) -> Staged | Correction:
        result = self._transform.call(call)
        return Staged([lambda: result])

    def apply(self, correction: Correction) -> None:
        """Take up a correction that `stage` returned."""
        raise NotImplementedError


class Trial:
    """All the attempts of one miss."""

    has_host = False  # if they fail, Python will run the call, so they must leave no mark
    is_hopeless = False  # the latest attempt would have failed whichever values were concrete
    condition: Callable[[], bool] | None = None  # what must hold wherever the entry is used

    def __init__(self, transform: Transform) -> None:
        self.transform = transform

    def stager(self, snapshot: Snapshot) -> Stager:
        return Stager(self.transform)

    def accept(self, traced: TracedCall) -> None:
        """Has the last word before a program is made, and raises if there must be none."""

    def executor(self, program: Program, policy: Policy | None, operands: Sequence[object]) -> Callable:
        """What the entry calls with operands like these."""
        return program.executor_for(operands) if policy is None else policy.executor(program)


class Transform:
    """The behaviour of `stable_jit`, which the other wrappers override in part. It never changes once it is made.

    Two transforms of one class with equal `key`s must behave alike, as they share their entries.
    """

    name = "stable_jit"
    key: Hashable = ()
    usage: Usage = CALLED  # of the object that is passed as `fun`
    parameter_names: Sequence[str] | None = None  # where they are not those of `fun`
    static = Selection()
    donated = Selection()
    in_shardings: Shardings = None
    out_shardings: Shardings = None
    shardings_word = "shardings"  # as in the names of the user's options
    jit_options: Mapping[str, Hashable] = {}
    # Whether the shardings are the specs of the function's own `shard_map`, into which captured arrays must be passed.
    is_mapped = False
    # Whether Python ints and bools stay Python under an outer trace, where they cost no compile.
    keeps_integers = False
    sees_scalars = False  # whether its stager treats a Python scalar, or 64-bit NumPy data, unlike a JAX array
    carries_scalars = False  # whether Python scalars are mostly a loop's state, which must be traced
    # Whether a list or dict argument is the caller's own, and dicts keep their order. In JAX neither holds.
    shares_containers = False
    # Whether the call stands for some lines of its caller: no write is left to the trace, and Python's values in the
    # result stay Python's.
    is_piece = False
    follows_python = False  # under eager `grad`: whether it stores tracers in the user's objects, as Python would
    # Whether captured arrays are constants, as under `jax.jit`. To eager code they are operands, which place the call.
    embeds_constants = False
    hides_unused_donations = False  # no warning where XLA cannot reuse a donated buffer
    inlines_when_staged = False  # an outer `jit` or loop gets its equations, and no call
    repeats_structure = True  # whether new attributes of stateful objects reach the caller, as new values do
    takes_self = False  # whether `in_shardings` may start with an entry for the instance of a bound method

    def describe(self) -> dict[str, object]:
        """The options by the names that the user knows, for explaining a miss."""
        return {"the wrapper": self.name}

    def lasting_key(self) -> Hashable:
        """The `key` for the disk cache, where all the transforms of one class meet."""
        return self.key

    def own_objects(self) -> Sequence[object]:
        """Those that its templates refer to, and that each process has its own of."""
        return ()

    def decorator(self) -> Callable[[Callable], Callable]:
        """The public function with these options. A pickled wrapper names only that."""
        raise NotImplementedError

    def require_suitable(self, fun: Callable) -> None:
        """Raise at once for a function that no call could use."""
        if inspect.isgeneratorfunction(fun) and (self.is_mapped or not self.follows_python):
            raise TypeError(
                f"{origins.user_site()}: {self.name} expected a function, but got a generator function, whose body "
                "would run only after the trace. Return a list or an array instead."
            )

    def is_about_self(self, method: Callable) -> bool:
        """Whether the options ask for something to be done with the arrays in the instance of this bound method."""
        if 0 in self.static or not pytrees.is_node_class(type(method.__self__)):  # type: ignore[attr-defined]
            return False
        given = self.in_shardings
        if type(given) is tuple and given and given[0] is not None and not self.is_mapped:
            positions = range(len(inspect.signature(method).parameters) + 1)
            if len(given) == sum(position not in self.static for position in positions):
                return True
        return 0 in self.donated

    def bound(self) -> Self:
        """The same options for a method, whose first argument has become part of the callable."""
        bound = copy.copy(self)
        bound.key = self.key, "bound"
        bound.static, bound.donated = self.static.after_binding(), self.donated.after_binding()
        bound.takes_self = 0 not in self.static
        return bound

    def call(self, call: Call) -> Any:
        """Run the function as it would run without jaxstable."""
        return call.run()

    def rerun(self, call: Call) -> None:
        """The program has found that this call raises. Run it in Python, for its writes and its real message."""
        self.call(call)

    def call_on_host(self, call: Call) -> Any:
        """The program has found that it cannot give the result of this call."""
        return self.call(call)

    def joins_outer_trace(self) -> bool:
        """Whether this call is part of another wrapper's work, and so skips the cache."""
        return False

    def call_inline(self, call: Call) -> Any:
        """Run the function with no cache and no trace of our own."""
        return self.call(call)

    def why_not_stored(self, tracer: jax.Array) -> str:
        """Why no one array can stand for this one in the user's objects after the call. Empty if one can."""
        return ""

    def trial(self) -> Trial:
        return Trial(self)

    def runner_class(self) -> type | None:
        """A subclass of `Runner`, if this transform needs its own."""
        return None

    def captured_shardings(self, snapshot: Snapshot) -> dict[Node, Shardings]:
        """For the captured arrays that are passed in as an argument would be."""
        return {}

    def holder_of(self, tracer: jax.Array, output: Callable[[object, Shardings], Leaf]) -> Part | None:
        """What stands for this tracer after the call, if a plain array cannot."""
        return None

    def enclose(
        self, body: Callable, inputs: Sequence[jax.Array], shardings: Sequence[Shardings], argument_count: int
    ) -> list[jax.Array]:
        """Call `body`, which returns flat outputs and their shardings. Captured inputs follow the arguments."""
        return body(*inputs)[0]
