"""A window such as `recent[1:] + [x]` takes one round of tracing for each of its items, unless it is seen whole."""

import collections
import dataclasses

import jax

from jaxstable.capture import values
from jaxstable.capture.sources import ITEM
from jaxstable.capture.templates import Part, Parts
from jaxstable.flow.paths import Outcome
from jaxstable.flow.regions.sketches import Sketch, original_of

_SHORTEST = 5  # of the sequences that are taken for windows


def filled(outcome: Outcome) -> Outcome:
    """As it would be once each window in it holds only items like its newest."""

    def of_part(part: Part) -> Part:
        return (
            dataclasses.replace(part, parts=of_parts(part.parts, part.original)) if isinstance(part, Sketch) else part
        )

    def of_parts(parts: Parts, holder: object) -> Parts:
        items = [part for step, part in parts.items() if step.how == ITEM]
        newest = _newest(items) if type(holder) in (list, tuple, collections.deque) else None
        return {step: of_part(newest if newest and step.how == ITEM else part) for step, part in parts.items()}

    writes = {key: (record, of_parts(parts, record.target)) for key, (record, parts) in outcome.writes.items()}
    return Outcome(outcome.kind, outcome.value, writes)


def _newest(items: list[Part]) -> Part | None:
    """If one end of the sequence has new items, and the rest are all as they were at the start."""
    if len(items) < _SHORTEST:
        return None
    for newest, oldest in ((items[-1], items[:2]), (items[0], items[-2:])):
        first, second = map(original_of, oldest)
        is_alike = type(first) is type(second) and (
            not values.is_array(first) or jax.typeof(first) == jax.typeof(second)
        )
        if is_alike and not any(isinstance(each, Sketch) for each in oldest) and not values.is_finished_tracer(first):
            return newest
    return None
