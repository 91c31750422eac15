"""Runs the segments of a program one after another, or compiles all that it could run."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import jax
from jax.sharding import Sharding

from jaxstable.capture import values
from jaxstable.compat import devices, traces
from jaxstable.compat.classes import Aval, Literal
from jaxstable.flow.cutting import schedule
from jaxstable.flow.cutting.schedule import Stretch
from jaxstable.programs.program import Program
from jaxstable.programs.running import same_on_every_process

# Arrays for a call, and `jax.ShapeDtypeStruct`s for `precompile`.
_Values: TypeAlias = Sequence[object]


def _run(stretch: Stretch, inputs: _Values) -> _Values:
    env, segment = dict(zip(stretch.parameters, inputs)), stretch.first
    while True:
        outputs, index = segment.run(*[env[var] for var in segment.inputs])
        if index is None:
            return outputs
        env.update(zip(segment.outputs, outputs))
        segment = segment.following(values.read_integer(index))


def _precompile(stretch: Stretch, inputs: _Values) -> _Values:
    pending, seen = [(stretch.first, dict(zip(stretch.parameters, inputs)))], set()
    results: _Values = ()
    while pending:
        segment, env = pending.pop()
        operands = [env[var] for var in segment.inputs]
        compiled, is_committed = segment.compile(operands), stretch.is_mapped or any(map(_is_committed, operands))
        types, shardings = compiled.out_info[0], compiled.output_shardings[0]
        outputs = [_abstract(like, sharding if is_committed else None) for like, sharding in zip(types, shardings)]
        if not segment.possible_indices():
            results = outputs
        after = {**env, **dict(zip(segment.outputs, outputs))}
        for following in map(segment.following, segment.possible_indices()):
            key = following, tuple(getattr(after[var], "sharding", None) for var in following.inputs)
            if key not in seen:
                seen.add(key)
                pending.append((following, after))
    return results


def _is_committed(value: object) -> bool:
    return value.sharding is not None if type(value) is jax.ShapeDtypeStruct else getattr(value, "committed", False)


def _abstract(like: Aval | jax.ShapeDtypeStruct, sharding: Sharding | None) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding, weak_type=getattr(like, "weak_type", False))


class HostExecutor:
    """Stands in for a program's `jax.jit`. Under a transformation it is that `jax.jit`."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._schedule = schedule.of(program)
        signature = program.signature
        self._in_shardings, self._out_shardings = signature.in_shardings, signature.out_shardings
        if (device := signature.device()) is not None:
            self._in_shardings = (devices.sharding_on(device),) * signature.argument_count
            self._out_shardings = (devices.sharding_on(device),) * len(self._schedule.results)

    def __call__(self, *operands: object) -> object:
        signature = self._program.signature
        if not traces.is_top_level() or self._schedule.makes_refs:
            return self._program.jitted(*operands)
        with same_on_every_process():
            placed = self._program.placement.place(operands).operands
            outputs = self._evaluate(_placed(placed, self._in_shardings), _run)
        # A constant of the program must not reach the caller, who may donate it.
        kept = set(map(id, (*placed[signature.argument_count :], *self._schedule.constants.values())))
        arrays = [
            x if values.is_array(x) and id(x) not in kept else jax.device_put(x, may_alias=False) for x in outputs
        ]
        return signature.out_tree.unflatten(_placed(arrays, self._out_shardings))

    def precompile(self, *operands: object) -> None:
        moved, shardings = self._program.placement.place(operands).operands, self._in_shardings or ()
        placed = [x if each is None else _abstract(jax.typeof(x), each) for x, each in zip(moved, shardings)]
        self._evaluate([*placed, *moved[len(placed) :]], _precompile)

    def _evaluate(self, operands: _Values, run: Callable[[Stretch, _Values], _Values]) -> _Values:
        constants, parameters, stretches, results, _ = self._schedule
        env = {**constants, **dict(zip(parameters, operands))}
        for stretch in stretches:
            env.update(zip(stretch.outputs, run(stretch, _read(stretch.inputs, env))))
        return _read(results, env)


def _read(atoms: Sequence[Any], env: dict[Hashable, object]) -> _Values:
    return [atom.val if isinstance(atom, Literal) else env[atom] for atom in atoms]


def _placed(arrays: _Values, shardings: Sequence[Sharding | None] | None) -> _Values:
    if shardings is None:
        return arrays
    placed = [x if sharding is None else jax.device_put(x, sharding) for x, sharding in zip(arrays, shardings)]
    return [*placed, *arrays[len(placed) :]]
