"""What the code of a region can change, so that each path can start from the same state."""

import collections
import contextlib
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxstable import settings
from jaxstable.capture import journal, objects, rules, values, walk
from jaxstable.capture.journal import Journal
from jaxstable.capture.snapshot import Kind
from jaxstable.capture.sources import Step
from jaxstable.flow import failures, session
from jaxstable.flow.numbers import cases, number
from jaxstable.flow.paths import Exit, Outcome, Path
from jaxstable.flow.regions import stand_ins
from jaxstable.flow.regions.merged_values import may_differ_by_device
from jaxstable.flow.regions.sketches import Sketcher
from jaxstable.flow.session import Construct, NeedsValue
from jaxstable.flow.text import TextTracer
from jaxstable.tracing import leaks

_REMADE = (types.CellType, types.MethodType, tuple)  # each call has its own, so only what they hold tells them apart


class Scope:
    """The objects that some functions can reach. Unless its snapshot has an obstacle, they can change no others."""

    def __init__(self, functions: Sequence[object], data: object = None, inherits: "Scope | None" = None) -> None:
        self.snapshot = walk.snapshot_of_branch(functions, data, settings.max_walk())
        self.journal = Journal(self.snapshot)
        # The objects that exist before the code runs, by id.
        self.known = {id(node.value): node.value for node in self.snapshot.nodes if node.kind is not Kind.CONSTANT}
        self._variables: dict[int, str] = {}  # of the function in which the code stands, by the id of their cells
        for function in functions:
            if type(function) is types.FunctionType and session.RUNTIME in function.__code__.co_freevars:
                self._variables.update(zip(map(id, function.__closure__ or ()), function.__code__.co_freevars))
        if inherits is not None:
            self.known.update(inherits.known)
            self._variables.update(inherits._variables)
            self.journal.extend(inherits.journal.records)
        self._stateful = [each for each in self.journal.stateful_objects() if rules.for_value(each).can_update(each)]
        self.is_whole_function = False
        self.may_be_caught = failures.may_be_caught()
        self.written: set[tuple[int, Step]] = set()  # by the paths that have an outcome
        self._kept: list[tuple[object, Step, object]] = []  # the writes that a trial does not take back

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """Lets the current trace change the objects, and afterwards takes back all that it did."""
        owners = []
        for stateful in self._stateful:
            rule = rules.for_value(stateful)
            owners += [(stateful, name, object.__getattribute__(stateful, name)) for name in rule.hidden_attributes]
            rule.adopt(stateful)
        try:
            yield
        finally:
            journal.undo(self.journal.changes())
            for stateful, name, owner in owners:
                object.__setattr__(stateful, name, owner)
            for target, step, value in self._kept:
                objects.write_part(target, step, value)

    def keep_plain_values(self) -> None:
        """Before an exception that every path raises. The numbers assigned so far stand, as in eager Python."""
        for change in () if session.current().monitor.has_host else self.journal.changes():
            for step in change.steps if change.is_piecewise else ():
                value = change.after.get(step, values.MISSING)
                if values.is_plain_value(value) or values.is_host_number(value):
                    self._kept.append((change.record.target, step, value))

    @functools.cached_property
    def names(self) -> collections.Counter[int]:
        """By id, how many ways at least lead to each object that exists before the code runs."""
        found = collections.Counter(self.known.keys())
        found.update(id(node.value) for node in self.snapshot.nodes if node.kind is Kind.ALIAS)
        for value in self.journal.unread_values():
            found.update(id(each.value) for each in leaks.held_by(value, self.known))
        return found

    def outline(self) -> list[object]:
        """Equal for two scopes from which the same code would go the same way."""

        def of_value(value: object) -> object:
            if values.is_array(value):
                return jax.typeof(value)
            if type(value) is types.FunctionType:
                return value.__code__
            return repr(value) if values.is_constant(value) else type(value) in _REMADE or id(value)

        return [of_value(node.value) for node in self.snapshot.nodes if node.parent or node.kind is not Kind.OBJECT]

    def outcome(self, exit: Exit, construct: Construct, path: Path) -> Outcome:
        """Record how a path has ended. Variables that nothing reads again are left out."""
        for library in rules.libraries:
            library.tidy_up(self.journal.changes)
        for stand_in in path.stand_ins:
            stand_ins.require_unchanged(stand_in)
        for array, before, where in session.current().viewed.values() if self.is_whole_function else ():
            if not np.array_equal(array, before, equal_nan=True):
                raise NeedsValue(f"{where}: {failures.CHANGED_IN_PLACE}")
        sketcher, dead = Sketcher(self.known), dict(construct.dead).get(exit.kind, ())
        changes = self.journal.changes()
        self.written |= journal.places(changes)
        writes = {}
        for change in changes:
            if self._variables.get(id(change.record.target)) not in dead:
                if self.is_whole_function:
                    sketcher.convert = functools.partial(_leaving, keeps_numbers=not change.record.node.stateful)
                writes[id(change.record.target)] = change.record, sketcher.parts(change.after)
        if self.is_whole_function:
            sketcher.convert = functools.partial(_leaving, keeps_numbers=session.current().monitor.is_piece)
        value = sketcher.part(exit.value)
        for tracer in sketcher.tracers:
            path.export(tracer)
        return Outcome(exit.kind, value, writes, sketcher.hidden_type)


def _leaving(value: Any, keeps_numbers: bool) -> object:
    """What a function hands out in place of a deferred tracer. Only here can an int still be checked to fit."""
    if type(value) is TextTracer:
        value.need()
    if not number.is_number(value) or value.input is not None:
        return value
    if value.origin.is_view and session.current().monitor.is_piece:  # Python may go on to change either array
        value.need()
    is_for_host = session.current().questions is not None and not any(map(may_differ_by_device, value.tracers()))
    if is_for_host and (keeps_numbers or value.origin.is_converted):
        return value
    with cases.staging():
        for case in value.cases if len(value.cases) > 1 and value.dtype.kind == "f" else ():
            cases.require_exact_as(case, value.dtype)
    return value.narrowed()
