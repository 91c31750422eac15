"""Finds what a callable can read, following only the paths that its bytecode names.

`state.Walk` makes the nodes and keeps a queue of demands. `follow` hands each demand to the module for its kind of
value, which makes more. So the walk is breadth first, and never recurses.
"""

import dataclasses
from collections.abc import Collection, Iterable, Sequence

from jaxstable.capture import rules, sources
from jaxstable.capture.calls import Call
from jaxstable.capture.snapshot import Snapshot
from jaxstable.capture.sources import Source, Step
from jaxstable.capture.usage import CALLED, WHOLE, Usage
from jaxstable.capture.walk import arguments, follow, places
from jaxstable.capture.walk.state import Walk

_OVERDRAFT = 20


@dataclasses.dataclass
class Hints:
    """What earlier traces have shown about what a function changes."""

    read: set[tuple[Source, Step]] = dataclasses.field(default_factory=set)  # the old value matters, though unnamed
    lent: set[Source] = dataclasses.field(default_factory=set)  # see `Snapshot.lent`
    draws_from_remote: bool = False  # it draws from a random generator of an installed package
    may_overdraw: bool = True  # to find its writes, the walk may go past its budget
    shares_containers: bool = False  # see `Transform.shares_containers`


def snapshot_of_call(
    call: Call,
    usage: Usage,
    name: str,
    parameter_names: Sequence[str],
    static: Collection[int | str],
    budget: int,
    hints: Hints | None = None,
) -> Snapshot:
    """All that a trace of the call can depend on. `usage` is what the wrapper does with `call.fun`."""
    hints = hints or Hints()
    walk = Walk(budget, is_for_branch=False, also_read=hints.read)
    walk.draws_from_remote = hints.draws_from_remote
    walk.shares_containers = hints.shares_containers
    walk.overdraft = _OVERDRAFT if hints.may_overdraw else 0
    walk.add_root(sources.FUN, call.fun, usage, name)
    callee = walk.snapshot.roots[sources.FUN] if usage is CALLED else None
    arguments.add_arguments(walk, call, callee, parameter_names, static)
    follow.finish(walk)
    snapshot = walk.snapshot
    # Past an obstacle, the call may reach any library.
    for library in rules.libraries if snapshot.obstacle else snapshot.libraries():
        snapshot.must_inline |= library.must_inline()
        state = library.thread_state()
        if state is not None and (settings := state.read()) is not None:
            walk.add_root(sources.start(sources.RESULT, state.read), settings, WHOLE, state.label)
            follow.finish(walk)
    places.settle(walk, hints.lent)
    return snapshot


def snapshot_of_branch(functions: Iterable[object], data: object, budget: int) -> Snapshot:
    """All that some functions can change when they are given `data`, the state of libraries' running objects too."""
    walk = Walk(budget, is_for_branch=True)
    for position, function in enumerate(functions):
        walk.add_root(sources.start(sources.ROOT, f"code{position}"), function, CALLED, "")
    walk.add_root(sources.start(sources.ROOT, "data"), data, WHOLE, "an argument")
    walk.add_root(sources.start(sources.ROOT, "running"), tuple(rules.running_objects()), WHOLE, "the running module")
    follow.finish(walk)
    return walk.snapshot


def snapshot_of_contents(keyed: object, budget: int) -> Snapshot:
    """All that can be changed inside an instance of a class that `key_by` keeps the other walks out of."""
    walk = Walk(budget, is_for_branch=True)
    walk.enters_keyed = True
    walk.add_root(sources.start(sources.ROOT, "data"), keyed, WHOLE, "")
    follow.finish(walk)
    return walk.snapshot
