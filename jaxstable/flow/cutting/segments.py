"""Cuts a jaxpr into segments, each of which runs up to the next branch that the host decides."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.tree_util import PyTreeDef

from jaxstable.compat import equations, primitives, traces
from jaxstable.compat.classes import Atom, Equation, Literal, Var
from jaxstable.compat.equations import ShardMapParts
from jaxstable.flow.lowering import devices
from jaxstable.programs import jaxprs
from jaxstable.programs.interpreter import Interpreter
from jaxstable.programs.program import Part

DISAGREEMENT = -1  # in place of the index of a branch, if the devices have different ones


class Run(NamedTuple):
    """Equations of one jaxpr, after which `results` are assigned to `targets`."""

    eqns: tuple[Equation, ...]
    results: tuple[Atom, ...] = ()
    targets: tuple[Var, ...] = ()


def needed_by(runs: Iterable[Run]) -> list[Var]:
    """The variables that these runs read before they write them."""
    needed: dict[Var, None] = {}
    written: set[Var] = set()
    for run in runs:
        for reads, writes in (*((eqn.invars, eqn.outvars) for eqn in run.eqns), (run.results, run.targets)):
            needed.update((atom, None) for atom in reads if not isinstance(atom, Literal) and atom not in written)
            written.update(writes)
    return list(needed)


def is_decided_on_host(eqn: Equation) -> bool:
    is_plain_cond = equations.name_of(eqn) == primitives.COND and equations.can_enter(eqn)
    return is_plain_cond and not traces.varying_axes_of_type(eqn.invars[0].aval)


class MeshLayout(NamedTuple):
    """The `shard_map` that some segments run under. Between them, a per-device value gets a leading axis."""

    mapping: ShardMapParts
    specs: dict[Var, PartitionSpec]  # of the variables that are laid out as the user said

    @property
    def untyped_axes(self) -> frozenset:
        return frozenset() if self.mapping.check_vma else self.mapping.axes

    def stacked_on(self, var: Var) -> tuple:
        return () if var in self.specs else jaxprs.ordered(self.untyped_axes or traces.varying_axes_of_type(var.aval))

    def spec(self, var: Var) -> PartitionSpec:
        axes = self.stacked_on(var)
        return self.specs.get(var, PartitionSpec(axes) if axes else PartitionSpec())


class Segments:
    """The segments of one jaxpr. Each is made when it is first reached, and arms that meet again share the rest."""

    def __init__(self, whole: Run, layout: MeshLayout | None, jit: Callable[[Callable, int, PyTreeDef], Part]) -> None:
        """`jit` also takes the number of a segment, in the order in which they are made, and its result's tree."""
        self.layout = layout
        self.jit = jit
        self.numbers = itertools.count()
        self._known: dict[Hashable, Segment] = {}
        self.first = Segment(self, [whole])

    def after(self, branch: Equation, index: int, rest: Sequence[Run]) -> "Segment":
        """`rest` starts with the branch. Its targets say inside which arms of other branches this one stands."""
        key = id(branch), index, tuple(run.targets for run in rest)
        if key not in self._known:
            if index == DISAGREEMENT:
                self._known[key] = Segment(self, rest, left_to_devices=branch)
            else:
                arm = equations.open_jaxpr(equations.branches_of(branch)[index])
                enter = Run((), tuple(branch.invars[1:]), tuple(arm.invars))
                inside = Run(tuple(arm.eqns), tuple(arm.outvars), tuple(branch.outvars))
                self._known[key] = Segment(self, [enter, inside, rest[0]._replace(eqns=rest[0].eqns[1:]), *rest[1:]])
        return self._known[key]


def result_tree(output_count: int, is_last: bool) -> PyTreeDef:
    return jax.tree.structure(((0,) * output_count, None if is_last else 0))


class Segment:
    """One executable. `run(*inputs)` gives its `outputs`, and the index of its `branch` unless it is the last."""

    def __init__(self, segments: Segments, runs: Sequence[Run], left_to_devices: Equation | None = None) -> None:
        self._segments = segments
        self._following: dict[int, Segment] = {}
        self._own, self.branch, self._rest = _cut(runs, left_to_devices)
        if self.branch is None:
            self.inputs, self.outputs = needed_by(self._own), list(runs[-1].targets)
        else:
            written = {var for run in self._own for var in run.targets}
            written.update(var for run in self._own for eqn in run.eqns for var in eqn.outvars)
            self.inputs = needed_by([*self._own, Run((), results=(self.branch.invars[0],))])
            self.outputs = [var for var in needed_by(self._rest) if var in written]
        function: Callable = self._evaluate
        if (layout := segments.layout) is not None:
            in_specs, out_specs = (tuple(map(layout.spec, variables)) for variables in (self.inputs, self.outputs))
            function = layout.mapping.map(function, in_specs, (out_specs, PartitionSpec()))
        self.number = next(segments.numbers)
        tree = result_tree(len(self.outputs), is_last=self.branch is None)
        self.run, self.compile = segments.jit(lambda *inputs: function(*inputs), self.number, tree)

    def _evaluate(self, *inputs: jax.Array) -> tuple[tuple, jax.Array | None]:
        layout, interpreter = self._segments.layout, Interpreter()

        def is_stacked(var: Var) -> bool:
            return layout is not None and bool(layout.stacked_on(var))

        env = {var: value[0] if is_stacked(var) else value for var, value in zip(self.inputs, inputs)}
        for run in self._own:
            interpreter.evaluate(run.eqns, env)
            results = [interpreter.read(atom, env) for atom in run.results]
            env.update(zip(run.targets, results))
        outputs = tuple(jnp.asarray(env[var])[None] if is_stacked(var) else env[var] for var in self.outputs)
        if self.branch is None:
            return outputs, None
        index = interpreter.read(self.branch.invars[0], env)
        if layout is not None and layout.untyped_axes:
            shared, differs = devices.agreement(jnp.asarray(index), layout.untyped_axes)
            index = jnp.where(differs, DISAGREEMENT, shared)
        return outputs, index

    def possible_indices(self) -> list[int]:
        if self.branch is None:
            return []
        indices, layout = list(range(len(equations.branches_of(self.branch)))), self._segments.layout
        return [DISAGREEMENT, *indices] if layout is not None and layout.untyped_axes else indices

    def following(self, index: int) -> "Segment":
        if index not in self._following:
            assert self.branch is not None
            self._following[index] = self._segments.after(self.branch, index, self._rest)
        return self._following[index]


def _cut(runs: Sequence[Run], left_to_devices: Equation | None) -> tuple[list[Run], Equation | None, list[Run]]:
    """What comes before the first branch that the host decides, that branch, and the rest from the branch on."""
    for count, run in enumerate(runs):
        for position, eqn in enumerate(run.eqns):
            if is_decided_on_host(eqn) and eqn is not left_to_devices:
                before, after = Run(run.eqns[:position]), run._replace(eqns=run.eqns[position:])
                return [*runs[:count], before], eqn, [after, *runs[count + 1 :]]
    return list(runs), None, []
