"""Evaluates a jaxpr again under the current trace, as a base for changing parts of it."""

import copy
from collections.abc import Callable, Sequence
from typing import Self, TypeAlias

import jax
from jax import lax
from jax.sharding import PartitionSpec

from jaxstable.compat import equations, originals, primitives
from jaxstable.compat.classes import AnyJaxpr, Atom, Aval, Equation, Literal, Var
from jaxstable.programs import jaxprs

Arrays: TypeAlias = list[jax.Array]
Environment: TypeAlias = dict[Var, jax.Array]


class Interpreter:
    """By itself it changes nothing. A subclass overrides `constant`, `apply` or `loop_test`."""

    # Values from outside that a subclass uses inside. `shard_map` and `checkpoint` need them as operands.
    carried: Sequence[jax.Array] = ()

    def constant(self, holder: object, value: jax.Array, aval: Aval) -> jax.Array:
        """The value to use for a literal or a const. `holder` is the `Literal`, or the const itself."""
        return value

    def apply(self, eqn: Equation, operands: Arrays) -> Arrays:
        return equations.bind(eqn, operands)

    def loop_test(self, test: jax.Array) -> jax.Array:
        """Whether a `while` that has been entered goes on."""
        return test

    def run(self, closed: AnyJaxpr, *args: jax.Array) -> Arrays:
        jaxpr, env = equations.open_jaxpr(closed), self.consts(closed)
        env.update(zip(jaxpr.invars, args, strict=True))
        self.evaluate(jaxpr.eqns, env)
        return [self.read(atom, env) for atom in jaxpr.outvars]

    def consts(self, closed: AnyJaxpr) -> Environment:
        pairs = zip(equations.open_jaxpr(closed).constvars, equations.consts_of(closed))
        return {var: self.constant(const, const, equations.aval_of(var)) for var, const in pairs}

    def evaluate(self, eqns: Sequence[Equation], env: Environment) -> None:
        for eqn in eqns:
            with equations.context_of(eqn):
                env.update(zip(eqn.outvars, self.apply(eqn, [self.read(atom, env) for atom in eqn.invars])))

    def read(self, atom: Atom, env: Environment) -> jax.Array:
        return self.constant(atom, atom.val, equations.aval_of(atom)) if isinstance(atom, Literal) else env[atom]

    def enter(self, eqn: Equation, operands: Arrays) -> Arrays:
        """Apply an equation that `can_enter`, interpreting the jaxprs inside it."""
        methods = {
            primitives.JIT: self._enter_jit,
            primitives.COND: self._enter_cond,
            primitives.WHILE: self._enter_while,
            primitives.SCAN: self._enter_scan,
            primitives.CHECKPOINT: self._enter_checkpoint,
            primitives.SHARD_MAP: self._enter_shard_map,
        }
        return list(methods[equations.name_of(eqn)](eqn, operands))

    def _enter_jit(self, eqn: Equation, operands: Arrays) -> Sequence[jax.Array]:
        with equations.named_as_inside(eqn):
            return self.run(equations.body_of(eqn), *operands)

    def _enter_cond(self, eqn: Equation, operands: Arrays) -> Sequence[jax.Array]:
        index, *rest = operands
        return originals.switch(index, [lambda arm=arm: self.run(arm, *rest) for arm in equations.branches_of(eqn)])

    def _enter_while(self, eqn: Equation, operands: Arrays) -> Sequence[jax.Array]:
        loop = equations.while_parts(eqn)

        def test(carry: Arrays) -> jax.Array:
            return self.loop_test(self.run(loop.test, *operands[loop.test_consts], *carry)[0])

        def step(carry: Arrays) -> Arrays:
            return self.run(loop.body, *operands[loop.body_consts], *carry)

        if not loop.test.out_avals[0].shape:
            return originals.while_loop(test, step, operands[loop.carry])

        # `vmap` has given the test one lane for each row of the carry, which `lax.while_loop` does not accept.
        def step_lanes(carry: Arrays) -> Arrays:
            lanes = test(carry)
            return [
                lax.select(lax.broadcast_in_dim(lanes, new.shape, range(lanes.ndim)), new, old)
                for new, old in zip(step(carry), carry)
            ]

        return originals.while_loop(lambda carry: test(carry).any(), step_lanes, operands[loop.carry])

    def _enter_scan(self, eqn: Equation, operands: Arrays) -> Sequence[jax.Array]:
        const_count, carry_count, options = equations.scan_parts(eqn)
        consts, rest = operands[:const_count], operands[const_count:]

        def step(carry: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
            outputs = self.run(equations.body_of(eqn), *consts, *carry, *xs)
            return outputs[:carry_count], outputs[carry_count:]

        carry, ys = originals.scan(step, rest[:carry_count], rest[carry_count:], **options)
        return [*carry, *ys]

    def _enter_checkpoint(self, eqn: Equation, operands: Arrays) -> Sequence[jax.Array]:
        body = self._body_taking_carried(eqn)
        closed = jaxprs.trace(body, *self.carried, *operands)
        if equations.consts_of(closed):  # which the equation has no place for
            return body(*self.carried, *operands)
        return equations.bind_checkpoint(eqn, equations.open_jaxpr(closed), self.carried, operands)

    def _enter_shard_map(self, eqn: Equation, operands: Arrays) -> Sequence[jax.Array]:
        mapping = equations.shard_map_parts(eqn)
        in_specs = (PartitionSpec(),) * len(self.carried) + mapping.in_specs
        return mapping.map(self._body_taking_carried(eqn), in_specs, mapping.out_specs)(*self.carried, *operands)

    def _body_taking_carried(self, eqn: Equation) -> Callable:
        count = len(self.carried)
        return lambda *args: tuple(self._carrying(args[:count]).run(equations.body_of(eqn), *args[count:]))

    def _carrying(self, carried: Sequence[jax.Array]) -> Self:
        inner = copy.copy(self)
        inner.carried = carried
        return inner
