"""One missed call and the disk: it looks for an entry there, and failing that stores the one that it gets."""

import dataclasses
import importlib
import os
import sys
import weakref
from collections.abc import Callable, Collection, Container, Sequence
from typing import Any, NamedTuple, cast

from jaxstable.cache.attribution import ProgramObserver
from jaxstable.cache.disk import keys, machine, pickling, prefetch, records, shelf, writes
from jaxstable.cache.disk.encoding import Encoder
from jaxstable.cache.disk.folder import digest
from jaxstable.cache.disk.keys import Outline, Recipe
from jaxstable.cache.disk.pickling import Scene, WithLines
from jaxstable.cache.disk.records import NotStorable, Records
from jaxstable.cache.disk.shelf import DiskShelf
from jaxstable.cache.disk.witness import Witness
from jaxstable.cache.disk.writes import Place
from jaxstable.cache.functions import FunctionCache
from jaxstable.capture.snapshot import Kind, Node, Snapshot
from jaxstable.capture.sources import CONTENTS
from jaxstable.capture.walk import Hints
from jaxstable.compat import config, traces
from jaxstable.compat.classes import Aval
from jaxstable.programs.loaded import Description, LoadedProgram
from jaxstable.programs.program import Program
from jaxstable.tracing.transform import Transform

_MAX_RECIPES = 8  # of one outline
_programs: weakref.WeakValueDictionary[tuple, LoadedProgram] = weakref.WeakValueDictionary()  # entries may share one


class Basis(NamedTuple):
    """What a trace has depended on, and what it has written."""

    snapshot: Snapshot
    hints: Hints  # with which that was taken
    inputs: Collection[Node]
    formulas: Sequence[Node]
    repeated: Collection[Place]
    standing: Collection[Place]
    normalised: Collection[Node]  # the cells in which a library has replaced a constant by an equivalent


class Found(NamedTuple):
    """A stored entry, in terms of this call's own objects."""

    key: str
    snapshot: Snapshot
    program: LoadedProgram
    contents: Any  # as given to `keep`


class Visit:
    """The lookup of one missed call on disk, and the storing of its entry.

    Nothing that goes wrong here reaches the user's call. It is a miss, or a reason in `explain()`.
    """

    def __init__(
        self, on_disk: Records, function: FunctionCache, transform: Transform, walk: Callable[[Hints], Snapshot]
    ) -> None:
        self.witness = Witness()
        self._records = on_disk
        self._function = function
        self._transform = transform
        self._walk = walk
        self._encoder = Encoder()
        self._plain_hints = Hints(shares_containers=transform.shares_containers)
        self._first: Snapshot
        self._outline: Outline
        self._key: str | None = None  # of the outline, with the wrapper's options and the machine
        self.problem: str | None = None  # why no entry for this call can be stored

    @classmethod
    def start(
        cls, function: FunctionCache, transform: Transform, walk: Callable, snapshot: Snapshot, hints: Hints
    ) -> "Visit | None":
        """None if the disk has no part in this call. `snapshot` is what `walk(hints)` has given."""
        if not traces.is_top_level() or (on_disk := records.current()) is None:
            return None
        visit = cls(on_disk, function, transform, walk)
        try:
            visit._look_at(snapshot if visit._are_plain(hints) else walk(visit._plain_hints))
        except Exception as error:
            visit.problem = records.why_not(error)
        return visit

    def _are_plain(self, hints: Hints) -> bool:
        return dataclasses.replace(hints, may_overdraw=True) == self._plain_hints

    def _look_at(self, snapshot: Snapshot) -> None:
        """It must not depend on what this process has learned from its earlier traces."""
        encoder = self._encoder
        surroundings = encoder.text(
            (type(self._transform), self._transform.lasting_key(), machine.describe(), machine.context())
        )
        problem = encoder.problem and f"its options or JAX's settings hold {encoder.problem}"
        self._first, self._outline = snapshot, keys.outline_of(snapshot, encoder)
        self._key = digest(surroundings + self._outline.digest)
        self.problem = problem or self._outline.problem

    def _entry_key(self, recipe: Recipe, snapshot: Snapshot, formulas: Sequence[Node]) -> str:
        outline = self._outline if snapshot is self._first else keys.outline_of(snapshot, self._encoder)
        nodes = [*snapshot.nodes, *formulas]
        inputs = {nodes[position] for position in recipe.inputs}
        self._encoder.problem = None
        found = keys.values_text([*outline.loose, *formulas], inputs, self._transform.sees_scalars, self._encoder)
        for position, step in recipe.unchanged:
            found += self._encoder.text((step, writes.found_at(snapshot, nodes[position], step)))
        if problem := outline.problem or (self._encoder.problem and f"it uses {self._encoder.problem}"):
            raise NotStorable(problem)
        return digest(repr((self._key, outline.digest, found, [(name, os.getenv(name)) for name in recipe.variables])))

    def _scene(self, snapshot: Snapshot, inputs: Collection[Node] = (), formulas: Sequence[Node] = ()) -> Scene:
        return Scene(snapshot, inputs, formulas, self._transform.own_objects())

    # Entries

    def find(self, refused: Container[str]) -> Found | None:
        """A number is a literal before it is an input, as in a cold run. The two can differ in the last bit."""
        recipes = self._recipes() if self.problem is None else []
        for recipe in sorted(recipes, key=lambda each: len(each.inputs)):
            with records.forgiving():  # such as a formula that divides by this call's zero
                if (found := self._follow(recipe, refused)) is not None:
                    return found
        return None

    def _recipes(self) -> list[Recipe]:
        """The latest is first."""
        assert self._key is not None
        with records.forgiving():
            return self._records.read(self._key, "recipes") or []
        return []

    def _follow(self, recipe: Recipe, refused: Container[str]) -> Found | None:
        for name in recipe.imports:
            importlib.import_module(name)
        snapshot = self._first if self._are_plain(recipe.hints) and not recipe.imports else self._walk(recipe.hints)
        formulas = keys.evaluate(recipe.formulas, snapshot)
        key = self._entry_key(recipe, snapshot, formulas)
        if key in refused or (data := self._records.read(key, "entry")) is None:
            return None
        program_digest, description, cells, contents = pickling.loads(data, self._scene(snapshot, (), formulas))
        for cell, value in cells:  # as the trace left them, since the keys of later calls were made from that
            cell.value.cell_contents = value
        return Found(key, snapshot, self._program(program_digest, description), contents)

    def _program(self, program_digest: str, description: Description) -> LoadedProgram:
        key = self._function, self._records, program_digest, description.signature, config.trace_context()
        if (program := _programs.get(key)) is None or (description.schedule and not program.schedule):
            observer = ProgramObserver(self._function, description.labels)
            stored = DiskShelf(self._records, program_digest, description.name, description.signature, observer)
            stored.is_open = True
            program = _programs[key] = LoadedProgram(description, stored, observer)
        return program

    def check(self, program: Program) -> None:
        """Note what the trace, or the program that it has led to, has done that rules an entry out."""
        self.problem = self.problem or self.witness.problem or _problem_with(program)

    def shelve(self, program: Program) -> None:
        """To be called before the program's parts are made. Nothing is written until an entry is kept."""
        self.check(program)
        if self.problem is not None:
            prefetch.settle(self._function, None, self._records)
            return
        if isinstance(program.shelf, DiskShelf) and program.shelf.records is self._records:
            return
        try:
            found = shelf.digest_of(program)
            program.shelf = DiskShelf(
                self._records, found, program.name, program.signature, cast(ProgramObserver, program.observer)
            )
        except Exception as error:
            self.problem = records.why_not(error)

    def keep(self, basis: Basis, program: Program, contents: Callable[[], object]) -> None:
        """Store an entry for the calls that differ from this one only in their inputs, or set `problem`."""
        try:
            self.problem = self.problem or writes.problem_with(basis.snapshot, basis.standing)
            if self.problem is None:
                self._write(basis, program, contents())
        except Exception as error:
            self.problem = records.why_not(error)

    def _write(self, basis: Basis, program: Program, contents: object) -> None:
        assert isinstance(program.shelf, DiskShelf) and self._key is not None
        snapshot, hints, inputs, formulas, repeated, standing, normalised = basis
        recipe = Recipe(
            hints,
            tuple(sorted(self._first.unimported & sys.modules.keys())),
            frozenset(n for n, node in enumerate([*snapshot.nodes, *formulas]) if node in inputs),
            tuple(node.source for node in formulas),
            tuple(writes.left_unchanged(snapshot, {*repeated, *standing, *((cell, CONTENTS) for cell in normalised)})),
            tuple(sorted(self.witness.variables)),
        )
        cells = [(cell, cell.value.cell_contents) for cell in normalised]
        stored = program.shelf.program_digest, Description.of(program), cells, contents
        data = pickling.dumps(stored, self._scene(snapshot, inputs, formulas))
        self._records.write(self._entry_key(recipe, snapshot, formulas), "entry", data)
        if recipe not in (known := self._recipes()):
            self._records.write(self._key, "recipes", [recipe, *known][:_MAX_RECIPES])
        program.shelf.is_open = True

    # Verdicts: that a call cannot be one program. A wrong one costs only time, so its key may have a `problem`

    def _verdict_key(self) -> str:
        """A number may decide which lines run. But a piece is closed for all numbers at once, as in one process."""
        numbers = [node.value for node in self._outline.loose if node.kind in (Kind.SCALAR, Kind.CONSTANT)]
        return digest(repr((self._key, [] if self._transform.is_piece else numbers)))

    def find_verdict(self) -> Any:
        with records.forgiving():
            if self._key is not None and (data := self._records.read(self._verdict_key(), "verdict")) is not None:
                return pickling.loads(data, self._scene(self._first)).value
        return None

    def keep_verdict(self, verdict: object) -> None:
        with records.forgiving():
            if self._key is not None and verdict is not None:
                data = pickling.dumps(WithLines(verdict), self._scene(self._first))
                self._records.write(self._verdict_key(), "verdict", data)


def _problem_with(program: Program) -> str | None:
    if program.callbacks or program.has_effects:
        return "its program has a callback, prints, or uses a Ref"
    if any(type(aval) is not Aval or aval.is_high for aval in (*program.jaxpr.in_avals, *program.jaxpr.out_avals)):
        return "it takes or returns a token, an unreduced array or a hijax value"
    return None
