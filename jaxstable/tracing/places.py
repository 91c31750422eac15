"""Finds, after a trace, the places that the next walk must treat differently."""

import collections
import importlib
import sys
from collections.abc import Iterator

import jax

from jaxstable import origins
from jaxstable.capture import generators, kinds, objects
from jaxstable.capture.snapshot import Kind, Node, reachable
from jaxstable.capture.sources import ALL_ITEMS, Step
from jaxstable.capture.values import MISSING, is_tracer
from jaxstable.tracing import leaks, writes
from jaxstable.tracing.attempt import Recording
from jaxstable.tracing.effects import Effects
from jaxstable.tracing.history import is_number
from jaxstable.tracing.request import Request


def unread_but_needed(request: Request, recording: Recording) -> Iterator[tuple[Node, Step]]:
    """Places that the code only writes, and whose old value has shaped the trace all the same."""
    effects, known = recording.effects, None
    has_paths = recording.has_branched or effects.unconditional is not None
    for node in request.snapshot.nodes:
        for step in () if node.whole else node.written:
            if step == ALL_ITEMS:
                if _hides_additions(request, effects, node, has_paths):
                    yield node, step
            elif step in node.children:
                continue
            elif _may_be_lost_assignment(request, effects, node, step):
                yield node, step
            elif (node, step) in effects.standing:
                continue
            elif has_paths:  # a path that does not write it keeps what is there
                yield node, step
            elif (node, step) not in effects.repeated:
                # Storing the object that is there already changes nothing, and so would not be repeated.
                known = known or writes.callers_objects(request)
                if id(objects.read_stored(node.value, step)) in known:
                    yield node, step


def _hides_additions(request: Request, effects: Effects, node: Node, has_paths: bool) -> bool:
    """Whether what a call adds to this container must be repeated, and cannot be told from how the trace left it."""
    if type(node.value) is collections.deque:
        return bool(node.children)  # the code reads `maxlen`, so the bound had to stay on
    if type(node.value) is not set:
        return False
    # Adding a member that is there already leaves no sign.
    if has_paths or any(holder is node for holder, _ in effects.repeated):
        return True
    return not writes.callers_objects(request).keys().isdisjoint(map(id, node.value))


def _may_be_lost_assignment(request: Request, effects: Effects, node: Node, step: Step) -> bool:
    """Whether each call should assign it, and would not. Assigning the constant that is there leaves no sign."""
    if not effects.repeated or (node, step) in effects.repeated or (node, step) not in request.snapshot.assigned:
        return False
    value = objects.read_stored(node.value, step)
    is_shared_value = value is not MISSING and kinds.kind_of(value) in (Kind.CONSTANT, Kind.IDENTITY)
    return is_shared_value or (node, step) in effects.standing


def rewritten(recording: Recording) -> list[Node]:
    """The values that the function reads, and replaces."""
    written = recording.effects.repeated | recording.effects.standing
    return [child for holder, step in written for child in holder.children_at(step)]


def stays_a_number(recording: Recording, node: Node) -> bool:
    """Whether the function replaces this number by another, and not by an array."""
    return (node.parent, node.step.key) in recording.effects.new_numbers


def holds_input(node: Node) -> bool:
    """Whether the value, or something in it, could be an input of the program."""
    inside = reachable([node.target], lambda each: [child.target for child in each.children.values()])
    return is_number(node) or any(each.kind is Kind.ARRAY for each in inside)


def restore_idle_generators(request: Request) -> list[Node]:
    """Returns those that the trace drew from after all."""
    idle = request.snapshot.idle_generators
    used = [node for node, state in idle.items() if generators.state_of(node.value) != state]
    for node in used:
        generators.restore(node.value, idle[node])
    return used


def newly_imported(request: Request) -> list[str]:
    return sorted(name for name in request.snapshot.unimported if name in sys.modules)


def reload_if_traced(name: str) -> None:
    """A module that was first imported under a trace holds tracers where it meant to build arrays."""
    module = sys.modules[name]
    if origins.is_stateless_package(name):
        return
    if any(is_tracer(each.value) for each in leaks.held_by(vars(module))):
        with jax.core.eval_context():
            importlib.reload(module)
