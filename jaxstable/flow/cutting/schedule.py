"""The order in which the host runs the segments of a program. It can be made from a jaxpr, or from plain data."""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from jax.tree_util import PyTreeDef

from jaxstable.compat import devices, equations, primitives
from jaxstable.compat.classes import Atom, Equation, Literal, Var
from jaxstable.flow.cutting.segments import (
    MeshLayout,
    Run,
    Segment,
    Segments,
    is_decided_on_host,
    needed_by,
    result_tree,
)
from jaxstable.programs import jaxprs
from jaxstable.programs.loaded import no_jaxpr
from jaxstable.programs.program import Part, Program


class Stretch(NamedTuple):
    """Consecutive equations, either all outside a `shard_map` or the whole body of one."""

    inputs: Sequence[Any]
    parameters: Sequence[Hashable]  # what its segments call the inputs
    outputs: Sequence[Hashable]
    is_mapped: bool
    first: Any  # a `Segment` or a `_LoadedSegment`. As data, a list of `_Link`s


class Schedule(NamedTuple):
    """Values are named by the atoms of the jaxpr, or as data by numbers."""

    constants: Mapping[Hashable, object]
    parameters: Sequence[Hashable]
    stretches: Sequence[Stretch]
    results: Sequence[Any]
    makes_refs: bool  # a Ref made inside a program cannot be passed from one executable to the next


def of(program: Program) -> Schedule:
    if program.is_loaded:
        return _from_data(program, program.schedule)
    schedule = _from_jaxpr(program)
    if program.shelf is not None:
        program.schedule = _as_data(schedule)
    return schedule


def _jit(program: Program, stretch: int, function: Callable, segment: int, tree: PyTreeDef) -> Part:
    return program.jit_part(function, (stretch, segment), tree)


# From a jaxpr


def _from_jaxpr(program: Program) -> Schedule:
    jaxpr = equations.open_jaxpr(program.jaxpr)
    eqns = jaxpr.eqns
    mapped = [position for position, eqn in enumerate(eqns) if _is_mapped_with_branches(eqn)]
    cuts = sorted({0, len(eqns), *mapped, *(position + 1 for position in mapped)})
    stretches = []
    for number, (start, stop) in enumerate(itertools.pairwise(cuts)):
        needed_later = set(needed_by([Run(tuple(eqns[stop:]), tuple(jaxpr.outvars))]))
        outputs = [var for eqn in eqns[start:stop] for var in eqn.outvars if start in mapped or var in needed_later]
        stretches.append(_stretch(eqns[start:stop], outputs, functools.partial(_jit, program, number)))
    constants: dict = dict(zip(jaxpr.constvars, equations.consts_of(program.jaxpr)))
    return Schedule(constants, jaxpr.invars, stretches, jaxpr.outvars, jaxprs.contains(eqns, primitives.NEW_REF))


def _is_mapped_with_branches(eqn: Equation) -> bool:
    return equations.name_of(eqn) == primitives.SHARD_MAP and any(map(is_decided_on_host, equations.body_of(eqn).eqns))


def _stretch(eqns: Sequence[Equation], outputs: Sequence[Var], jit: Callable) -> Stretch:
    if not _is_mapped_with_branches(eqns[0]):
        whole = _returning(eqns, outputs)
        inputs = needed_by([whole])
        return Stretch(inputs, inputs, outputs, False, Segments(whole, None, jit).first)
    (eqn,) = eqns
    mapping, body = equations.shard_map_parts(eqn), equations.open_jaxpr(equations.body_of(eqn))
    whole = _returning(body.eqns, body.outvars)
    specs = zip([*body.invars, *whole.targets], [*mapping.in_specs, *mapping.out_specs])
    return Stretch(eqn.invars, body.invars, outputs, True, Segments(whole, MeshLayout(mapping, dict(specs)), jit).first)


def _returning(eqns: Sequence[Equation], results: Sequence[Atom]) -> Run:
    return Run(tuple(eqns), tuple(results), tuple(Var(atom.aval) for atom in results))


# As data, for the disk


class _Link(NamedTuple):
    """A segment without its executable."""

    inputs: Sequence[int]
    outputs: Sequence[int]
    following: Mapping[int, int]  # the number of the next segment, by the index of the branch


def _as_data(schedule: Schedule) -> Schedule:
    """It makes all the segments before any has run, so that each gets the same number in every process."""
    numbers: dict[int, int] = collections.defaultdict(itertools.count().__next__)  # by the id of the atom
    constants: dict = {numbers[id(var)]: value for var, value in schedule.constants.items()}

    def numbered(atoms: Sequence[Any]) -> list[int]:
        for atom in atoms:
            if isinstance(atom, Literal):
                constants[numbers[id(atom)]] = devices.upload(atom.val, equations.aval_of(atom))
        return [numbers[id(atom)] for atom in atoms]

    def links(first: Segment) -> list[_Link]:
        found, segments = [], [first]
        for segment in segments:  # which grows meanwhile
            following = {index: segment.following(index) for index in segment.possible_indices()}
            segments += [each for each in following.values() if each.number >= len(segments)]
            by_index = {index: each.number for index, each in following.items()}
            found.append(_Link(numbered(segment.inputs), numbered(segment.outputs), by_index))
        return found

    stretches = [
        Stretch(
            numbered(each.inputs), numbered(each.parameters), numbered(each.outputs), each.is_mapped, links(each.first)
        )
        for each in schedule.stretches
    ]
    return Schedule(
        constants, numbered(schedule.parameters), stretches, numbered(schedule.results), schedule.makes_refs
    )


class _LoadedSegment:
    """Like a `Segment`, but it can only run an executable that is on disk."""

    def __init__(self, link: _Link, part: Part, all_segments: Sequence["_LoadedSegment"]) -> None:
        self.inputs, self.outputs, self._following = link
        self.run, self.compile = part
        self._all_segments = all_segments

    def possible_indices(self) -> list[int]:
        return list(self._following)

    def following(self, index: int) -> "_LoadedSegment":
        return self._all_segments[self._following[index]]


def _from_data(program: Program, data: Any) -> Schedule:
    stretches = []
    for position, stretch in enumerate(data.stretches):
        segments: list[_LoadedSegment] = []
        for number, link in enumerate(stretch.first):
            tree = result_tree(len(link.outputs), is_last=not link.following)
            segments.append(_LoadedSegment(link, _jit(program, position, no_jaxpr(), number, tree), segments))
        stretches.append(stretch._replace(first=segments[0]))
    return data._replace(stretches=stretches)
