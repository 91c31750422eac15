"""Runs a program as one executable per stretch between branches, reading each predicate on the host."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jaxstable import compat, jaxprs
from jaxstable.cache.programs import Program, same_on_every_process
from jaxstable.capture import values
from jaxstable.flow import devices


class _Frame(NamedTuple):
    """The rest of one jaxpr: its remaining equations, and the variables that then receive its results."""

    eqns: tuple[Any, ...]
    outvars: tuple[Any, ...]
    targets: tuple[Any, ...]


def _variables(atoms: Sequence[Any]) -> Iterator[Any]:
    return (atom for atom in atoms if not isinstance(atom, compat.Literal))


def _needed(frames: Sequence[_Frame]) -> list[Any]:
    """The variables that these frames read before they write them."""
    needed: dict[Any, None] = {}
    written: set[Any] = set()
    for frame in frames:
        for reads, writes in (*((eqn.invars, eqn.outvars) for eqn in frame.eqns), (frame.outvars, frame.targets)):
            needed.update((var, None) for var in _variables(reads) if var not in written)
            written.update(writes)
    return list(needed)


def _is_dispatched(eqn: Any) -> bool:
    return eqn.primitive.name == "cond" and jaxprs.can_enter(eqn) and not eqn.invars[0].aval.mat.varying


@dataclasses.dataclass
class _Mapping:
    """The `shard_map` that the segments run under. Between them, a per-device value gets a leading axis."""

    eqn: Any
    specs: dict[Any, PartitionSpec]  # of the variables that are laid out as the user said

    @property
    def untyped(self) -> tuple:
        return () if self.eqn.params["check_vma"] else devices.ordered(self.eqn.params["newly_manual_axes"])

    def stacked_on(self, var: Any) -> tuple:
        return () if var in self.specs else self.untyped or devices.ordered(var.aval.mat.varying)

    def spec(self, var: Any) -> PartitionSpec:
        axes = self.stacked_on(var)
        return self.specs.get(var, PartitionSpec(axes) if axes else PartitionSpec())


class _Segment:
    def __init__(self, frames: tuple[_Frame, ...], mapping: _Mapping | None, jit: Callable, merged: Any = None) -> None:
        """`merged` is a branch to run on the devices, because they disagree on it."""
        self._mapping, self._jit = mapping, jit
        self._steps: list[_Frame] = []
        self._following: dict[int, _Segment] = {}
        self.branch, self._rest = None, frames
        while self._rest and self.branch is None:
            frame, *later = self._rest
            stop = next((n for n, eqn in enumerate(frame.eqns) if _is_dispatched(eqn) and eqn is not merged), None)
            if stop is None:
                self._steps.append(frame)
                self._rest = tuple(later)
            else:
                self._steps.append(_Frame(frame.eqns[:stop], (), ()))
                self.branch, self._rest = frame.eqns[stop], (frame._replace(eqns=frame.eqns[stop:]), *later)
        written = {
            var for step in self._steps for vars_ in (*(e.outvars for e in step.eqns), step.targets) for var in vars_
        }
        self.outputs = (
            [var for var in _needed(self._rest) if var in written] if self.branch else list(frames[-1].targets)
        )
        index = [_Frame((), (self.branch.invars[0],), ())] if self.branch else []
        self.inputs = _needed([*self._steps, *index])
        function: Callable = self._evaluate
        if mapping is not None:
            specs = [tuple(map(mapping.spec, variables)) for variables in (self.inputs, self.outputs)]
            function = jaxprs.shard_like(mapping.eqn, function, specs[0], (specs[1], PartitionSpec()))
        self.run = jit(lambda *inputs: function(*inputs))

    def _evaluate(self, *inputs: Any) -> tuple[tuple, Any]:
        mapping, interpreter = self._mapping, jaxprs.Interpreter()
        stacked = mapping.stacked_on if mapping else lambda _: ()
        env = {var: value[0] if stacked(var) else value for var, value in zip(self.inputs, inputs)}
        for step in self._steps:
            interpreter.evaluate(step.eqns, env)
            results = [interpreter.read(atom, env) for atom in step.outvars]
            env.update(zip(step.targets, results))
        outputs = tuple(jnp.asarray(env[var])[None] if stacked(var) else env[var] for var in self.outputs)
        if self.branch is None:
            return outputs, None
        index = interpreter.read(self.branch.invars[0], env)
        if mapping and mapping.untyped:
            highest, negated_lowest = lax.pmax(jnp.stack([index, -index]), mapping.untyped)
            index = jnp.where(highest == -negated_lowest, highest, -1)
        return outputs, index

    def choices(self) -> range:
        if self.branch is None:
            return range(0)
        return range(-bool(self._mapping and self._mapping.untyped), len(self.branch.params["branches"]))

    def following(self, index: int, known: dict[Any, "_Segment"]) -> "_Segment":
        """The segment after this one's branch. An index of -1 means that the devices disagree."""
        if index not in self._following:
            self._following[index] = self._find_following(index, known)
        return self._following[index]

    def _find_following(self, index: int, known: dict[Any, "_Segment"]) -> "_Segment":
        assert self.branch is not None
        key = id(self.branch), index, tuple(id(frame.targets) for frame in self._rest)
        if key not in known:
            if index < 0:
                known[key] = _Segment(self._rest, self._mapping, self._jit, merged=self.branch)
            else:
                arm, here = compat.open_jaxpr(self.branch.params["branches"][index])[0], self._rest[0]
                enter = _Frame((), tuple(self.branch.invars[1:]), tuple(arm.invars))
                inside = _Frame(tuple(arm.eqns), tuple(arm.outvars), _targets(self.branch, known))
                frames = (enter, inside, here._replace(eqns=here.eqns[1:]), *self._rest[1:])
                known[key] = _Segment(frames, self._mapping, self._jit)
        return known[key]


def _targets(eqn: Any, known: dict[Any, Any]) -> tuple:
    """One tuple for each branch, so that its identity tells where a segment continues."""
    return known.setdefault(("targets", id(eqn)), tuple(eqn.outvars))


class _Stretch:
    """Consecutive equations, either all outside a `shard_map` or the whole body of one."""

    def __init__(self, eqns: Sequence[Any], outvars: Sequence[Any], jit: Callable) -> None:
        self.outputs, self._known = list(outvars), {}  # type: ignore[var-annotated]
        self._results = tuple(compat.Var(atom.aval) for atom in outvars)
        mapping, self.inputs = None, _needed([_Frame(tuple(eqns), tuple(outvars), ())])
        self._parameters = self.inputs
        if len(eqns) == 1 and _is_mapped(eqns[0]) and list(outvars) == list(eqns[0].outvars):
            params, body = eqns[0].params, compat.open_jaxpr(eqns[0].params["jaxpr"])[0]
            self.inputs, self._parameters = list(eqns[0].invars), list(body.invars)
            self._results = tuple(compat.Var(atom.aval) for atom in body.outvars)
            specs = zip((*body.invars, *self._results), (*params["in_specs"], *params["out_specs"]))
            mapping, eqns, outvars = _Mapping(eqns[0], dict(specs)), body.eqns, body.outvars
        self._first = _Segment((_Frame(tuple(eqns), tuple(outvars), self._results),), mapping, jit)

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        env, segment = dict(zip(self._parameters, inputs)), self._first
        while True:
            outputs, index = segment.run(*[env[var] for var in segment.inputs])
            if index is None:
                return outputs
            env.update(zip(segment.outputs, outputs))
            segment = segment.following(values.read_integer(index), self._known)

    def precompile(self, inputs: Sequence[Any]) -> Sequence[Any]:
        pending, seen, results = [(self._first, dict(zip(self._parameters, inputs)))], set(), ()
        while pending:
            segment, env = pending.pop()
            operands = [env[var] for var in segment.inputs]
            lowered = segment.run.lower(*operands)
            shardings = lowered.compile().output_shardings[0]
            is_committed = any(map(_is_committed, operands)) or segment._mapping is not None
            outputs = [_abstract(info, s if is_committed else None) for info, s in zip(lowered.out_info[0], shardings)]
            results = results if segment.branch else outputs  # type: ignore[assignment]
            for index in segment.choices():
                following, after = segment.following(index, self._known), {**env, **dict(zip(segment.outputs, outputs))}
                key = following, tuple(getattr(after[var], "sharding", None) for var in following.inputs)
                if key not in seen:
                    seen.add(key)
                    pending.append((following, after))
        return results


def _is_committed(value: Any) -> bool:
    return value.sharding is not None if type(value) is jax.ShapeDtypeStruct else getattr(value, "committed", False)


def _abstract(info: Any, sharding: Any) -> Any:
    return jax.ShapeDtypeStruct(info.shape, info.dtype, sharding=sharding, weak_type=getattr(info, "weak_type", False))


def _is_mapped(eqn: Any) -> bool:
    return eqn.primitive.name == "shard_map" and any(map(_is_dispatched, eqn.params["jaxpr"].eqns))


class HostExecutor:
    """Stands in for a program's `jax.jit`. Under a transformation it is that `jax.jit`."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._jaxpr, self._consts = compat.open_jaxpr(program.jaxpr)
        options = {k: dict(v) for k, v in program.signature.options if k == "compiler_options"}
        jit, eqns = functools.partial(jax.jit, **options), self._jaxpr.eqns  # type: ignore[arg-type]
        cuts = sorted({0, len(eqns), *(n + side for n, eqn in enumerate(eqns) if _is_mapped(eqn) for side in (0, 1))})
        # A Ref made inside a program cannot be passed from one executable to the next.
        self._makes_refs = jaxprs.contains(eqns, "new_ref")
        self._stretches = []
        for start, stop in itertools.pairwise(cuts):
            later = set(_needed([_Frame(tuple(eqns[stop:]), tuple(self._jaxpr.outvars), ())]))
            is_mapped = _is_mapped(eqns[start])
            outvars = [var for eqn in eqns[start:stop] for var in eqn.outvars if is_mapped or var in later]
            self._stretches.append(_Stretch(eqns[start:stop], outvars, jit))

    def __call__(self, *operands: Any) -> Any:
        signature = self._program.signature
        if not compat.is_top_level() or self._makes_refs:
            return self._program.jitted(*operands)
        with same_on_every_process():
            outputs = self._evaluate(_placed(operands, signature.in_shardings), _Stretch.__call__)
        outputs = [x if values.is_array(x) else jax.device_put(x) for x in outputs]
        return signature.out_tree.unflatten(_placed(outputs, signature.out_shardings))

    def precompile(self, *operands: Any) -> None:
        shardings = self._program.signature.in_shardings or ()
        placed = [x if s is None else _abstract(jax.typeof(x), s) for x, s in zip(operands, shardings)]
        self._evaluate([*placed, *operands[len(placed) :]], _Stretch.precompile)

    def _evaluate(self, operands: Sequence[Any], run: Callable) -> list[Any]:
        env = dict(zip((*self._jaxpr.constvars, *self._jaxpr.invars), (*self._consts, *operands)))
        for stretch in self._stretches:
            env.update(zip(stretch.outputs, run(stretch, _read(stretch.inputs, env))))
        return _read(self._jaxpr.outvars, env)


def _read(atoms: Sequence[Any], env: dict[Any, Any]) -> list[Any]:
    return [atom.val if type(atom) is compat.Literal else env[atom] for atom in atoms]


def _placed(arrays: Sequence[Any], shardings: Sequence[Any] | None) -> Sequence[Any]:
    if shardings is None:
        return arrays
    placed = [x if sharding is None else jax.device_put(x, sharding) for x, sharding in zip(arrays, shardings)]
    return [*placed, *arrays[len(placed) :]]
