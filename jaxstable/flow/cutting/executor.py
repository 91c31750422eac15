"""Runs the segments of a program one after another, or compiles all that it could run."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
from jax.sharding import Sharding

from jaxstable.capture import values
from jaxstable.compat import devices, equations, primitives, traces
from jaxstable.compat.classes import Atom, Aval, Equation, Literal, Var
from jaxstable.flow.cutting.segments import MeshLayout, Run, Segment, Segments, is_decided_on_host, needed_by
from jaxstable.programs import jaxprs
from jaxstable.programs.program import Program
from jaxstable.programs.running import same_on_every_process

# Arrays for a call, and `jax.ShapeDtypeStruct`s for `precompile`.
_Values: TypeAlias = Sequence[object]


def _is_mapped_with_branches(eqn: Equation) -> bool:
    return equations.name_of(eqn) == primitives.SHARD_MAP and any(map(is_decided_on_host, equations.body_of(eqn).eqns))


class _Stretch:
    """Consecutive equations, either all outside a `shard_map` or the whole body of one."""

    def __init__(self, program: Program, eqns: Sequence[Equation], outputs: Sequence[Var]) -> None:
        self.outputs = outputs
        self.inputs: Sequence[Atom]
        if _is_mapped_with_branches(eqns[0]):
            (eqn,) = eqns
            mapping, body = equations.shard_map_parts(eqn), equations.open_jaxpr(equations.body_of(eqn))
            whole = _returning(body.eqns, body.outvars)
            self.inputs, self._parameters = eqn.invars, list(body.invars)
            specs = zip([*body.invars, *whole.targets], [*mapping.in_specs, *mapping.out_specs])
            self._segments = Segments(whole, MeshLayout(mapping, dict(specs)), program.jit_part)
        else:
            whole = _returning(eqns, outputs)
            self.inputs = self._parameters = needed_by([whole])
            self._segments = Segments(whole, None, program.jit_part)

    def run(self, inputs: _Values) -> _Values:
        env, segment = dict(zip(self._parameters, inputs)), self._segments.first
        while True:
            outputs, index = segment.run(*[env[var] for var in segment.inputs])
            if index is None:
                return outputs
            env.update(zip(segment.outputs, outputs))
            segment = segment.following(values.read_integer(index))

    def precompile(self, inputs: _Values) -> _Values:
        pending, seen = [(self._segments.first, dict(zip(self._parameters, inputs)))], set()
        results: _Values = ()
        while pending:
            segment, env = pending.pop()
            outputs = self._compile(segment, [env[var] for var in segment.inputs])
            if segment.branch is None:
                results = outputs
            after = {**env, **dict(zip(segment.outputs, outputs))}
            for following in map(segment.following, segment.possible_indices()):
                key = following, tuple(getattr(after[var], "sharding", None) for var in following.inputs)
                if key not in seen:
                    seen.add(key)
                    pending.append((following, after))
        return results

    def _compile(self, segment: Segment, operands: _Values) -> _Values:
        lowered = segment.run.lower(*operands)
        shardings = lowered.compile().output_shardings[0]
        is_committed = self._segments.layout is not None or any(map(_is_committed, operands))
        return [_abstract(info, each if is_committed else None) for info, each in zip(lowered.out_info[0], shardings)]


def _returning(eqns: Sequence[Equation], results: Sequence[Atom]) -> Run:
    return Run(tuple(eqns), tuple(results), tuple(Var(atom.aval) for atom in results))


def _is_committed(value: object) -> bool:
    return value.sharding is not None if type(value) is jax.ShapeDtypeStruct else getattr(value, "committed", False)


def _abstract(like: Aval | jax.ShapeDtypeStruct, sharding: Sharding | None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding, weak_type=getattr(like, "weak_type", False))


class HostExecutor:
    """Stands in for a program's `jax.jit`. Under a transformation it is that `jax.jit`."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._jaxpr = equations.open_jaxpr(program.jaxpr)
        self._consts = equations.consts_of(program.jaxpr)
        signature, eqns = program.signature, self._jaxpr.eqns
        self._in_shardings, self._out_shardings = signature.in_shardings, signature.out_shardings
        if (device := signature.device()) is not None:
            self._in_shardings = (devices.sharding_on(device),) * signature.argument_count
            self._out_shardings = (devices.sharding_on(device),) * len(self._jaxpr.outvars)
        # A Ref made inside a program cannot be passed from one executable to the next.
        self._makes_refs = jaxprs.contains(eqns, primitives.NEW_REF)
        mapped = [position for position, eqn in enumerate(eqns) if _is_mapped_with_branches(eqn)]
        cuts = sorted({0, len(eqns), *mapped, *(position + 1 for position in mapped)})
        self._stretches = []
        for start, stop in itertools.pairwise(cuts):
            needed_later = set(needed_by([Run(tuple(eqns[stop:]), tuple(self._jaxpr.outvars))]))
            outputs = [var for eqn in eqns[start:stop] for var in eqn.outvars if start in mapped or var in needed_later]
            self._stretches.append(_Stretch(program, eqns[start:stop], outputs))

    def __call__(self, *operands: object) -> object:
        signature = self._program.signature
        if not traces.is_top_level() or self._makes_refs:
            return self._program.jitted(*operands)
        with same_on_every_process():
            placed = self._program.placement.place(operands).operands
            outputs = self._evaluate(_placed(placed, self._in_shardings), _Stretch.run)
        # A constant of the program must not reach the caller, who may donate it.
        kept = set(map(id, placed[signature.argument_count :]))
        arrays = [
            x if values.is_array(x) and id(x) not in kept else jax.device_put(x, may_alias=False) for x in outputs
        ]
        return signature.out_tree.unflatten(_placed(arrays, self._out_shardings))

    def precompile(self, *operands: object) -> None:
        moved, shardings = self._program.placement.place(operands).operands, self._in_shardings or ()
        placed = [x if each is None else _abstract(jax.typeof(x), each) for x, each in zip(moved, shardings)]
        self._evaluate([*placed, *moved[len(placed) :]], _Stretch.precompile)

    def _evaluate(self, operands: _Values, run: Callable[[_Stretch, _Values], _Values]) -> _Values:
        env = dict(zip((*self._jaxpr.constvars, *self._jaxpr.invars), (*self._consts, *operands)))
        for stretch in self._stretches:
            env.update(zip(stretch.outputs, run(stretch, _read(stretch.inputs, env))))
        return _read(self._jaxpr.outvars, env)


def _read(atoms: Sequence[Atom], env: dict[Var, object]) -> _Values:
    return [atom.val if isinstance(atom, Literal) else env[atom] for atom in atoms]


def _placed(arrays: _Values, shardings: Sequence[Sharding | None] | None) -> _Values:
    if shardings is None:
        return arrays
    placed = [x if sharding is None else jax.device_put(x, sharding) for x, sharding in zip(arrays, shardings)]
    return [*placed, *arrays[len(placed) :]]
