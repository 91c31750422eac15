"""The programs of one function, and the choice of which literals the next one takes as inputs."""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import TYPE_CHECKING, cast

import jax
import jax.numpy as jnp

from jaxstable.compat.classes import Aval

if TYPE_CHECKING:
    from jaxstable.programs.program import Draft, Holes, Program

# Of one key. Each keeps alive all that its callbacks hold, and so seldom serves another closure.
_MAX_WITH_CALLBACKS = 8


def is_shareable(draft: Draft) -> bool:
    """Equal jaxprs can have different derivatives, which matters only under a transformation."""
    return draft.ignore_rules or not draft.fingerprint.rules


def _key(draft: Draft) -> Hashable:
    return draft.fingerprint.key, bool(draft.fingerprint.rules), draft.signature


class ProgramCollection:
    """Shareable programs by key, least recently used first. Those of one key differ in literals or callbacks."""

    def __init__(self) -> None:
        self._by_key: collections.OrderedDict[Hashable, list[Program]] = collections.OrderedDict()

    def __len__(self) -> int:
        return sum(map(len, self._by_key.values()))

    def find(self, draft: Draft) -> Program | None:
        key = _key(draft)
        known = self._by_key.get(key) if is_shareable(draft) else None
        if not known:
            return None
        self._by_key.move_to_end(key)
        literal_values = draft.fingerprint.literal_values()
        return next((program for program in known if program.fits(literal_values, draft.fingerprint.callbacks)), None)

    def holes_for(self, draft: Draft) -> Holes:
        """Make inputs of the literals that have varied. Those that have varied in step share one."""
        found = draft.fingerprint
        if jax.distributed.is_initialized():
            # What has varied differs between processes, and their programs must not.
            return [None for _ in found.literals]
        known = self._by_key.get(_key(draft), [])
        earlier = [program for program in known if program.has_callbacks_like(found.callbacks)]
        # Two sweeps can agree by chance. At the third compile, make every float an input.
        takes_all_floats = len(earlier) > 1
        holes_by_history: dict[Hashable, int] = {}
        holes_by_literal: dict[int, int] = {}
        for position, (literal, value) in enumerate(zip(found.literals, found.literal_values())):
            dtype = cast(Aval, literal.aval).dtype
            history: tuple = tuple((program.literal_values[position], program.holes[position]) for program in earlier)
            has_varied = any(old != value or hole is not None for old, hole in history)
            is_input = has_varied or (takes_all_floats and jnp.issubdtype(dtype, jnp.inexact))
            if id(literal) in draft.varying:  # and perhaps by itself, whatever it equals now
                history, is_input = (id(literal),), True
            if is_input and id(literal) not in holes_by_literal:
                holes_by_literal[id(literal)] = holes_by_history.setdefault(
                    (dtype, value, history), len(holes_by_history)
                )
        return [holes_by_literal.get(id(literal)) for literal in found.literals]

    def add(self, draft: Draft, program: Program, limit: int) -> None:
        alike = self._by_key.setdefault(_key(draft), [])
        alike.append(program)
        if program.callbacks and len(alike) > _MAX_WITH_CALLBACKS:
            del alike[0]
        while len(self) > limit:
            self.drop_oldest()

    def drop_oldest(self) -> None:
        key, oldest = next(iter(self._by_key.items()))
        del oldest[0]
        if not oldest:
            del self._by_key[key]

    def clear(self) -> None:
        self._by_key.clear()
