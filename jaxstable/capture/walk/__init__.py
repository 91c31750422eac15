"""Finds what a callable can read, following only the paths that its bytecode names.

`state.Walk` makes the nodes and keeps a queue of demands. `follow` hands each demand to the module for its kind of
value, which makes more. So the walk is breadth first, and never recurses.
"""

from collections.abc import Collection, Iterable, Sequence

from jaxstable.capture import rules, sources
from jaxstable.capture.calls import Call
from jaxstable.capture.snapshot import Snapshot
from jaxstable.capture.usage import CALLED, WHOLE, Usage
from jaxstable.capture.walk import arguments, follow
from jaxstable.capture.walk.state import Walk


def snapshot_of_call(
    call: Call, usage: Usage, name: str, parameter_names: Sequence[str], static: Collection[int | str], budget: int
) -> Snapshot:
    """All that a trace of the call can depend on. `usage` is what the wrapper does with `call.fun`."""
    walk = Walk(budget, is_for_branch=False)
    walk.add_root(sources.FUN, call.fun, usage, name)
    arguments.add_arguments(walk, call, parameter_names, static)
    follow.finish(walk)
    snapshot = walk.snapshot
    # Past an obstacle, the call may reach any library.
    for library in rules.libraries if snapshot.obstacle else snapshot.libraries():
        state = library.thread_state()
        if state is not None and (settings := state.read()) is not None:
            walk.add_root(sources.start(sources.RESULT, state.read), settings, WHOLE, state.label)
            follow.finish(walk)
            snapshot.must_inline |= bool(rules.running_objects())
    return snapshot


def snapshot_of_branch(functions: Iterable[object], data: object, budget: int) -> Snapshot:
    """All that some functions can change when they are given `data`, the state of libraries' running objects too."""
    walk = Walk(budget, is_for_branch=True)
    for position, function in enumerate(functions):
        walk.add_root(sources.start(sources.ROOT, f"code{position}"), function, CALLED, "")
    walk.add_root(sources.start(sources.ROOT, "data"), data, WHOLE, "an argument")
    walk.add_root(sources.start(sources.ROOT, "running"), rules.running_objects(), WHOLE, "the running module")
    follow.finish(walk)
    return walk.snapshot
