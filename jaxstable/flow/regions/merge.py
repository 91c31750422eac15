"""Merges what several paths returned and wrote into one template, with a leaf for each value that differs."""

import collections
import types
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxstable import origins
from jaxstable.capture import forms, journal, kinds, layouts, objects, rules, values
from jaxstable.capture.building import Builder
from jaxstable.capture.journal import Record
from jaxstable.capture.snapshot import Node
from jaxstable.capture.sources import ITEM
from jaxstable.capture.templates import Const, Leaf, New, Part, Parts, Template, Write
from jaxstable.compat.classes import TraceState
from jaxstable.flow import session
from jaxstable.flow.lowering.columns import Column
from jaxstable.flow.paths import Outcome
from jaxstable.flow.regions import mismatches, sketches, stand_ins
from jaxstable.flow.regions.leaves import Leaves
from jaxstable.flow.regions.merged_values import Audience, MergedValue
from jaxstable.flow.regions.mismatches import Mismatch
from jaxstable.flow.regions.sketches import Sketch, original_of
from jaxstable.flow.session import Construct
from jaxstable.tracing import numbers

_PLAIN_DATA = (tuple, list, dict, collections.deque, types.CellType, types.SimpleNamespace, types.FunctionType)
_WITH_CONDITIONS = ("step", "test")  # the value of such an exit is ours, and no code of the user's gets it


class _Replacement(NamedTuple):
    """Objects that existed before, for which a merged object stands in, and the construct that chose among them."""

    construct: Construct
    objects: list[object]


class Merge:
    """The common structure of some outcomes. Raises `Mismatch` if they have none.

    Built with the leaves of any one outcome, its template gives what that outcome had. Making a merge changes nothing.
    """

    def __init__(
        self,
        construct: Construct,
        outcomes: Sequence[Outcome],
        is_local: Callable[[object], bool],
        is_owned: Callable[[object], bool] = lambda _: False,
        audience: Audience = Audience.TRACE,
        will_vary: Collection[str] = (),
    ) -> None:
        """A value that `is_local` can leave only as a leaf. An object that `is_owned` may be replaced by a copy.

        A value whose label is in `will_vary` is merged even if it is the same on every path.
        """
        self.construct = construct
        self.outcomes = outcomes
        self.kind = outcomes[0].kind
        self.leaves = Leaves(construct, outcomes, audience)
        self.records: list[Record] = []  # of the objects that it writes
        self.varying: set[str] = set()  # the labels of the values that it has merged
        self.kept: list[tuple[object, objects.Contents]] = []  # new objects that are used as they are
        self._is_local = is_local
        self._is_owned = is_owned
        self._audience = audience
        self._will_vary = will_vary
        self._is_for_the_caller = False  # what is being merged now
        self._precautions = session.current().precautions
        self._merged: dict[tuple[int, ...], Part] = {}  # by the identities of the objects, one on each path
        self._partners: list[dict[Sketch, tuple[int, ...]]] = [{} for _ in outcomes]
        self._replacements: dict[Sketch, _Replacement] = {}
        self._chosen: dict[Part, list[object]] = {}  # what each value that can never change is on each path
        if any(outcome.kind != self.kind for outcome in outcomes):
            raise Mismatch(mismatches.DIFFERENT_EXITS)
        # As under `jax.jit`, the Python numbers that a whole function returns become arrays.
        is_returned = audience is not Audience.TRACE and not session.current().monitor.is_piece
        self._makes_arrays = is_returned or self.kind in _WITH_CONDITIONS
        result = self._merge([outcome.value for outcome in outcomes], mismatches.RESULT, may_trace_numbers=True)
        records = {identity: record for outcome in outcomes for identity, (record, _) in outcome.writes.items()}
        self.template = Template(result, [self._write(record) for record in records.values()])

    # Finding the template

    def _write(self, record: Record) -> Write:
        identity, label = id(record.target), record.node.label
        unchanged = sketches.as_constants(record.read())
        contents = [each.writes[identity][1] if identity in each.writes else unchanged for each in self.outcomes]
        self.records.append(record)
        self._is_for_the_caller = self._audience is Audience.CALLER and not record.node.stateful
        self._makes_arrays = self._audience is not Audience.TRACE and not self._is_for_the_caller
        if type(record.target) is np.ndarray:
            buffers = [{step: original_of(part) for step, part in parts.items()} for parts in contents]
            if any(journal.changed_steps(buffers[0], other) for other in buffers):
                raise Mismatch(f"the NumPy array `{label}` is written on one path only")
            return Write(Const(record.target), None, contents[0])
        parts = self._merge_parts(contents, label, _may_trace_numbers_in(record.node), record.target)
        return Write(Const(record.target), record.steps, parts)

    def _merge_parts(self, contents: Sequence[Parts], label: str, may_trace_numbers: bool, holder: object) -> Parts:
        first = contents[0]
        for other in contents[1:]:
            if first.keys() != other.keys() or _order(first, holder) != _order(other, holder):
                raise mismatches.between_contents(label, first, other, holder)
        may_trace_numbers = may_trace_numbers and not isinstance(holder, set | frozenset)  # tracers do not hash
        return {
            step: self._merge(
                [each[step] for each in contents], mismatches.label_of_part(label, step), may_trace_numbers
            )
            for step in first
        }

    def _merge(self, parts: Sequence[Part], label: str, may_trace_numbers: bool) -> Part:
        """One value, from what it is on each path."""
        originals = [original_of(part) for part in parts]
        first = originals[0]
        may_stay = label not in self._will_vary and not any(isinstance(part, Sketch) for part in parts)
        if may_stay and not self._is_local(first) and all(values.is_same(each, first) for each in originals):
            return Const(first)
        if all(type(each) is TraceState for each in originals):
            return Const(first)
        if label not in self._will_vary and (shared := numbers.shared_by(originals)) is not None:
            return Const(shared)
        self.varying.add(label)
        if all(map(values.is_jax_value, originals)):
            merged = self.leaves.merge(parts, label, may_trace_numbers, self._makes_arrays)
        elif all(sketches.is_structure(each) and _is_same_sort(first, each) for each in originals):
            merged = self._merge_objects(parts, label, may_trace_numbers)
        else:
            raise mismatches.between_values(label, parts)
        if not isinstance(merged, Const) and merged not in self._replacements:
            self._chosen[merged] = originals
        return merged

    def _merge_objects(self, parts: Sequence[Part], label: str, may_trace_numbers: bool) -> Part:
        key = tuple(id(part if isinstance(part, Sketch) else original_of(part)) for part in parts)
        if key in self._merged:
            return self._merged[key]
        model = original_of(parts[0])
        if any(self._is_known_by_identity(part) for part in parts):
            session.current().has_kept_identity = True
            raise mismatches.about(label, "is a different object on each path, which `==` could tell from a copy")
        merged = self._merged[key] = Sketch(forms.form_of(model), original=model)
        is_mutable = isinstance(merged.form, forms.MutableForm)
        if is_mutable:
            self._check_identities(parts, key, merged, label)
        contents = [sketches.parts_of(part) for part in parts]
        merged.parts = self._merge_parts(contents, label, may_trace_numbers and _may_hold_tracers(model), model)
        is_one_object = all(original_of(part) is model for part in parts)
        if is_one_object and merged not in self._replacements and _is_unchanged(merged):
            self._merged[key] = Const(model)
            if is_mutable:
                self.kept.append((model, objects.contents(model)))
        return self._merged[key]

    def _is_known_by_identity(self, part: Part) -> bool:
        """Whether it existed before, and equals only itself."""
        value = original_of(part)
        if isinstance(part, Sketch) or self._is_owned(value) or self._precautions.merges_objects:
            return False
        is_copied_anyway = self._makes_arrays and kinds.is_tree_node(value)  # as `jax.jit` would
        return stand_ins.equals_only_itself(value) and not is_copied_anyway

    def _check_identities(self, parts: Sequence[Part], key: tuple[int, ...], merged: Sketch, label: str) -> None:
        """A new object must be shared in the same way on every path, and an old one must be watched."""
        construct = self.construct
        replaced: list[object] = []
        for part, partners, outcome in zip(parts, self._partners, self.outcomes):
            value = original_of(part)
            if isinstance(part, Sketch):
                if partners.setdefault(part, key) != key:
                    raise mismatches.about(label, "is shared with another variable on one path only")
                if (earlier := stand_ins.find(value)) is not None:
                    if self._is_for_the_caller and earlier.construct not in self._precautions.keeps_objects:
                        stand_ins.give_up(earlier)
                    construct, replaced = earlier.construct, replaced + earlier.replaces
                continue
            must_be_kept = self.construct in self._precautions.keeps_objects and not self._is_owned(value)
            if must_be_kept or self._is_for_the_caller or id(value) in outcome.writes:
                raise mismatches.about(label, "is a different object on each path, and is changed in place")
            if not self._is_owned(value):
                replaced.append(value)
        if replaced:
            self._replacements[merged] = _Replacement(construct, replaced)

    # Using it

    @property
    def replaces_objects(self) -> bool:
        return bool(self._replacements)

    def columns(self, outcomes: Sequence[Outcome] | None = None) -> list[Column]:
        """One for each leaf. `outcomes` are the paths' own, if this merge was made from altered copies of them."""
        return self.leaves.columns(outcomes or self.outcomes)

    def realize(self, leaves: Sequence[jax.Array]) -> object:
        """Make the writes, with these values for the leaves, and return the result."""
        self._restore_kept()
        current = session.current()
        result, made = Builder(self.template).build_and_list(leaves)
        if self.leaves.has_new_numbers:
            current.tracing_numbers.setdefault(self.construct, False)
        current.has_narrowed |= self.leaves.has_narrowed or bool(self._replacements)
        for merged, (construct, replaced) in self._replacements.items():
            stand_ins.watch(construct, made[merged], replaced)
        for part, originals in self._chosen.items():
            value = leaves[part.position] if isinstance(part, Leaf) else made.get(part)  # type: ignore[arg-type]
            stand_ins.note_chosen(self.construct, value, originals)
        return result

    def realize_last(self, leaves: Sequence[jax.Array]) -> object:
        """The same after the session is over, when no code follows that could tell a leaf from what it stands for."""
        self._restore_kept()
        return Builder(self.template).build(leaves)

    def _restore_kept(self) -> None:
        for kept, contents in self.kept:  # a path that was given this one before may have changed it
            if journal.changed_steps(contents, objects.contents(kept)):
                objects.overwrite(kept, contents)

    def outline(self) -> tuple:
        """Equal for two merges whose leaves mean the same."""
        positions: dict[Part, int] = {}

        def of_part(part: Part) -> object:
            if isinstance(part, Const):
                return repr(part.value) if values.is_constant(part.value) else id(part.value)
            if isinstance(part, Leaf):
                return part, self.leaves.variations[part.position].type
            if part in positions:
                return "seen", positions[part]
            positions[part] = len(positions)
            assert isinstance(part, New)
            sort = part.form.outline() if isinstance(part.form, MergedValue) else type(original_of(part))
            return sort, of_parts(part.parts)

        def of_parts(parts: Parts) -> tuple:
            return tuple((step, of_part(part)) for step, part in parts.items())

        result = of_part(self.template.result)
        return result, tuple((id(original_of(write.target)), of_parts(write.parts)) for write in self.template.writes)


def _order(parts: Parts, holder: object) -> list[object]:
    """A library may take its object apart and put it together again, which says nothing about the user's code."""
    return [step for step in parts if step.how == ITEM or not rules.is_stateful(holder)]


def _is_unchanged(merged: Sketch) -> bool:
    """Whether its original has just these parts now."""
    now = forms.parts_of(merged.original)
    if list(now) != list(merged.parts):
        return False
    return all(isinstance(part, Const) and part.value is now[step] for step, part in merged.parts.items())


def _is_same_sort(a: object, b: object) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, BaseException) and isinstance(b, BaseException):
        return origins.sites_of(a) == origins.sites_of(b)
    if type(a) is types.FunctionType and type(b) is types.FunctionType:
        return a.__code__ is b.__code__ and a.__globals__ is b.__globals__
    read_options = layouts.options_reader(type(a))
    return read_options is None or read_options(a) == read_options(b)


def _may_hold_tracers(value: object) -> bool:
    """Whether the Python numbers in it may become tracers. A library's object may need its own as they are."""
    allowed = rules.for_value(value).may_trace_numbers
    if allowed is not None:
        return allowed
    return type(value) in _PLAIN_DATA or not origins.is_library_class(type(value))


def _may_trace_numbers_in(written: Node) -> bool:
    return not any(rules.for_value(node.value).may_trace_numbers is False for node in written.lineage())
