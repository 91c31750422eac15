"""The arrays and numbers of a merge, and the outputs of the program that it takes to make them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.typing import ArrayLike

from jaxstable.capture import values
from jaxstable.capture.sources import ITEM, Step
from jaxstable.capture.templates import Leaf, New, Part
from jaxstable.flow import session
from jaxstable.flow.lowering.columns import BOOL, Column, LeafType
from jaxstable.flow.numbers import bounds, number
from jaxstable.flow.numbers.cases import Case, Sort
from jaxstable.flow.numbers.number import Origin
from jaxstable.flow.paths import Outcome
from jaxstable.flow.regions import leaf_types, mismatches, stand_ins
from jaxstable.flow.regions.merged_values import Audience, MergedNumber, MergedRow, MergedStack, MergedText, MergedValue
from jaxstable.flow.regions.sketches import original_of
from jaxstable.flow.rows import RowTracer
from jaxstable.flow.session import Construct
from jaxstable.flow.text import TextTracer


class Variation(NamedTuple):
    """What one leaf of a merge is on each path."""

    type: LeafType
    values: Sequence[ArrayLike | None]  # one for each outcome. None where it is never used


class Leaves:
    """Collects the outputs of one merge, and gives the template a part for each array, number or text."""

    def __init__(self, construct: Construct, outcomes: Sequence[Outcome], audience: Audience) -> None:
        self.variations: list[Variation] = []
        self.numbers: list[tuple[MergedNumber, New]] = []
        self.has_new_numbers = False  # it traces one that Python knew on some path
        self.has_narrowed = False  # it makes an array of one that cannot be carried exactly, such as a complex number
        self._construct = construct
        self._outcomes = outcomes
        self._audience = audience
        self._stacks: dict[tuple, New] = {}  # by the ids of the stacks, one on each path

    def columns(self, outcomes: Sequence[Outcome]) -> list[Column]:
        return [
            Column.of(each.type, {outcome: value for outcome, value in zip(outcomes, each.values) if value is not None})
            for each in self.variations
        ]

    def python_numbers(self) -> dict[int, MergedNumber]:
        """Those that have one of Python's types on every path, by the position of their leaf."""
        alone = ((form, next(iter(new.parts.values()))) for form, new in self.numbers if len(new.parts) == 1)
        return {leaf.position: form for form, leaf in alone if isinstance(leaf, Leaf) and form.sorts[0].is_python}

    def merge(self, parts: Sequence[Part], label: str, may_trace_numbers: bool, makes_arrays: bool) -> Part:
        """With `makes_arrays`, numbers that Python knows on every path become one plain array."""
        found, precautions = [original_of(part) for part in parts], session.current().precautions
        if any(type(each) is TextTracer for each in found):
            return self._text(parts, label)
        on_host = [each for each in found if not values.is_array(each)]
        if on_host and (not may_trace_numbers or self._construct in precautions.keeps_numbers):
            raise mismatches.between_values(label, parts)
        if self._construct in precautions.keeps_objects and any(map(stand_ins.is_buffer, on_host)):
            raise mismatches.about(label, "is a different NumPy array on each path, and is changed in place")
        self.has_new_numbers |= bool(on_host)
        has_numbers = any(number.is_number(each) and (each.input is None or not makes_arrays) for each in found)
        if has_numbers or (on_host and not makes_arrays):
            cases = [number.cases_of(each) for each in found]
            if None not in cases:
                return self._number(parts, cases, label)  # type: ignore[arg-type]
            if has_numbers or any(type(each) is int for each in on_host):
                raise mismatches.between_values(label, parts)
            self.has_narrowed = True
        if (common := leaf_types.common_type(found)) is None:
            raise mismatches.between_values(label, parts)
        if leaf_types.makes_ints_inexact(found, common) and not makes_arrays and not precautions.merges_objects:
            session.current().has_kept_identity = True
            raise mismatches.between_values(label, parts)
        return self._array(common, [each.input if number.is_number(each) else each for each in found])

    def _array(self, common: LeafType, found: Sequence[Any], is_exact: bool = False) -> Part:
        first = found[0]
        if not all(type(each) is RowTracer and _is_same_row(each, first) for each in found):
            self.variations.append(Variation(common, found))
            return Leaf(len(self.variations) - 1)
        key = is_exact, *(id(each.stack) for each in found)
        if key not in self._stacks:
            stack = self._array(common._replace(shape=first.stack.shape), [each.stack for each in found])
            self._stacks[key] = _new(MergedStack(self._audience, is_exact), [stack])
        self._stacks[key].form.row_count += 1  # type: ignore[union-attr]
        return _new(MergedRow(first.position, self._audience), [self._stacks[key]])

    def _number(self, parts: Sequence[Part], cases: Sequence[Sequence[Case]], label: str) -> Part:
        originals = [original_of(part) for part in parts]
        by_sort = [{case.sort: case for case in each} for each in cases]
        sorts = sorted({sort for each in by_sort for sort in each}, key=lambda sort: sort.cls.__name__)
        is_mixed, are_pythons = len(sorts) > 1, all(sort.cls in (int, float) for sort in sorts)
        keeps_types = self._construct in session.current().precautions.keeps_types
        if keeps_types and any(each.keys() != by_sort[0].keys() for each in by_sort):
            raise mismatches.about(label, "has one type on one path and another type on another")
        has_two_dtypes = len({sort.cls for sort in sorts}) < len(sorts)
        if has_two_dtypes or (not are_pythons and leaf_types.common_type(originals) is None):
            raise mismatches.between_values(label, parts)
        columns = [[each.get(sort) for each in by_sort] for sort in sorts]
        leaves = [self._value(sort, column) for sort, column in zip(sorts, columns)]
        for column in columns if is_mixed else ():
            leaves.append(self._array(BOOL, [False if case is None else case.when for case in column]))
        seen = [{key: case.bounds for key, case in zip(self._outcomes, column) if case} for column in columns]
        origin = Origin.of(originals)
        is_view = any(number.is_number(each) and each.origin.is_view for each in originals)
        origin = origin._replace(mixed_at=origin.mixed_at | {self._construct}, is_view=is_view)
        form = MergedNumber(label, sorts, seen, [bounds.union(each.values()) for each in seen], origin, self._audience)
        self.numbers.append((form, _new(form, leaves)))
        return self.numbers[-1][1]

    def _value(self, sort: Sort, column: Sequence[Case | None]) -> Part:
        is_weak = sort.is_array and all(case.is_weak for case in column if case)
        found = [None if case is None else case.value for case in column]
        return self._array(LeafType(sort.shape, sort.dtype, is_weak), found, is_exact=not sort.is_array)

    def _text(self, parts: Sequence[Part], label: str) -> Part:
        first, *_ = found = [original_of(part) for part in parts]
        if not all(type(each) is TextTracer and each.build is first.build for each in found):
            raise mismatches.about(label, "is one text on one path and something else on another")
        columns = zip(*(each.leaves for each in found))
        leaves = [self._array(_type_of(column[0]), column) for column in columns]
        return _new(MergedText(first.build, first.preview, first.need), leaves)


def _new(form: MergedValue, parts: Sequence[Part]) -> New:
    return New(form, {Step(ITEM, position): part for position, part in enumerate(parts)})


def _is_same_row(row: RowTracer, other: RowTracer) -> bool:
    return row.position == other.position and row.stack.shape == other.stack.shape and row.dtype == other.dtype


def _type_of(leaf: jax.Array) -> LeafType:
    aval = jax.typeof(leaf)
    return LeafType(aval.shape, aval.dtype, aval.weak_type)
