"""Making, searching and re-evaluating jaxprs."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
from jax import lax
from jax.sharding import PartitionSpec

from jaxstable import compat, fresh

CALLBACKS = frozenset({"pure_callback", "io_callback", "debug_callback"})
CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})


def trace(function: Callable, *args: Any) -> Any:
    """The closed jaxpr of a function that is used for nothing else."""
    fresh.count_own_trace()
    before, closed = compat.reduction_cache_misses(), None
    try:
        closed = compat.make_jaxpr(function, *args)
        return closed
    finally:
        if compat.reduction_cache_misses() != before and (closed is None or _has_users_reduction(closed)):
            fresh.count_unlisted_trace()


def _has_users_reduction(closed: Any) -> bool:
    return any(
        eqn.primitive.name in ("reduce", "reduce_window", "scatter") and any(subjaxprs(eqn))
        for eqn in nested_equations(closed.eqns)
    )


def subjaxprs(eqn: Any) -> Iterator[Any]:
    for value in eqn.params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, compat.JAXPR_TYPES):
                yield item


def nested_equations(eqns: Sequence[Any]) -> Iterator[Any]:
    """These equations and all those inside them."""
    pending, seen = [eqns], set()
    while pending:
        for eqn in pending.pop():
            yield eqn
            for inner in subjaxprs(eqn):
                if id(inner) not in seen:
                    seen.add(id(inner))
                    pending.append(inner.eqns)


def contains(eqns: Sequence[Any], primitive: str) -> bool:
    return any(eqn.primitive.name == primitive for eqn in nested_equations(eqns))


def bindings(eqn: Any) -> list[tuple[Any, Sequence[Any]]] | None:
    """Each jaxpr inside the equation with the operands that it starts from, or None if that is not known."""
    params, operands = eqn.params, eqn.invars
    if eqn.primitive.name == "cond":
        return [(branch, operands[1:]) for branch in params["branches"]]
    if eqn.primitive.name == "while":
        split, carry = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return [
            (params["cond_jaxpr"], [*operands[:split], *operands[carry:]]),
            (params["body_jaxpr"], operands[split:]),
        ]
    if eqn.primitive.name == "custom_linear_solve":  # each jaxpr takes its own constants first
        stops = list(itertools.accumulate(params["const_lengths"]))
        found = zip(params["jaxprs"], [0, *stops], stops)
        return [(inner, operands[start:stop]) for inner, start, stop in found if inner is not None]
    if eqn.primitive.name in ("jit", "scan", "remat2", "shard_map", *CUSTOM_DERIVATIVES):
        return [(inner, operands) for inner in subjaxprs(eqn)]
    return None


def can_enter(eqn: Any) -> bool:
    """Whether `Interpreter.enter` can build this equation again around changed contents."""
    name = eqn.primitive.name
    if name == "jit":
        return compat.is_plain_jit(eqn)
    if name == "cond":
        return "branches_platforms" not in eqn.params
    if name == "scan":
        return compat.is_plain_scan(eqn)
    return name in ("while", "remat2", "shard_map")


def varying_axes(value: Any) -> frozenset:
    return jax.typeof(value).mat.varying


def vary(value: Any, axes: frozenset) -> Any:
    missing = axes - varying_axes(value)
    return lax.pcast(value, tuple(sorted(missing, key=str)), to="varying") if missing else value


def conform(value: Any, aval: Any) -> Any:
    """Give a value the dtype, weak type and varying axes of `aval`."""
    have = jax.typeof(value)
    if (have.dtype, have.weak_type) != (aval.dtype, aval.weak_type):
        value = compat.set_weak_type(value, aval.dtype, aval.weak_type)
    return vary(value, aval.mat.varying)


class Interpreter:
    """Evaluates a jaxpr under the current trace. Subclasses change parts of it on the way."""

    # Values from outside that a subclass uses inside. `shard_map` and `remat` need them as operands.
    carried: Sequence[Any] = ()

    def constant(self, source: Any, value: Any, aval: Any) -> Any:
        """The value to use for a literal or a const."""
        return value

    def apply(self, eqn: Any, operands: list[Any]) -> list[Any]:
        return compat.bind(eqn, operands)

    def run(self, closed: Any, *args: Any) -> list[Any]:
        jaxpr, consts = compat.open_jaxpr(closed)
        env = {var: self.constant(const, const, var.aval) for var, const in zip(jaxpr.constvars, consts)}
        env.update(zip(jaxpr.invars, args, strict=True))
        self.evaluate(jaxpr.eqns, env)
        return [self.read(atom, env) for atom in jaxpr.outvars]

    def evaluate(self, eqns: Sequence[Any], env: dict[Any, Any]) -> None:
        for eqn in eqns:
            with compat.equation_context(eqn):
                env.update(zip(eqn.outvars, self.apply(eqn, [self.read(atom, env) for atom in eqn.invars])))

    def read(self, atom: Any, env: dict[Any, Any]) -> Any:
        return self.constant(atom, atom.val, atom.aval) if isinstance(atom, compat.Literal) else env[atom]

    def carrying(self, carried: Sequence[Any]) -> Self:
        inner = copy.copy(self)
        inner.carried = carried
        return inner

    def enter(self, eqn: Any, operands: list[Any]) -> list[Any]:
        """Apply an equation that `can_enter`, interpreting the jaxprs inside it."""
        return list(getattr(self, f"enter_{eqn.primitive.name}")(eqn, operands))

    def enter_jit(self, eqn: Any, operands: list[Any]) -> Sequence[Any]:
        return self.run(eqn.params["jaxpr"], *operands)

    def enter_cond(self, eqn: Any, operands: list[Any]) -> Sequence[Any]:
        branches = [lambda branch=branch: self.run(branch, *operands[1:]) for branch in eqn.params["branches"]]
        return lax.switch(operands[0], branches)

    def enter_while(self, eqn: Any, operands: list[Any]) -> Sequence[Any]:
        params = eqn.params
        split, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def test(carry: list[Any]) -> Any:
            return self.loop_test(self.run(params["cond_jaxpr"], *operands[:split], *carry)[0])

        def step(carry: list[Any]) -> list[Any]:
            return self.run(params["body_jaxpr"], *operands[split:start], *carry)

        if not params["cond_jaxpr"].out_avals[0].shape:
            return lax.while_loop(test, step, operands[start:])

        # `vmap` has given the test one lane for each row of the carry, which `lax.while_loop` does not accept.
        def step_lanes(carry: list[Any]) -> list[Any]:
            lanes = test(carry)
            return [
                lax.select(lax.broadcast_in_dim(lanes, new.shape, range(lanes.ndim)), new, old)
                for new, old in zip(step(carry), carry)
            ]

        return lax.while_loop(lambda carry: test(carry).any(), step_lanes, operands[start:])

    def loop_test(self, test: Any) -> Any:
        return test

    def enter_scan(self, eqn: Any, operands: list[Any]) -> Sequence[Any]:
        consts, carried = compat.scan_sizes(eqn)

        def step(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
            outputs = self.run(eqn.params["jaxpr"], *operands[:consts], *carry, *xs)
            return outputs[:carried], outputs[carried:]

        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        carry, ys = lax.scan(step, operands[consts : consts + carried], operands[consts + carried :], **options)
        return [*carry, *ys]

    def _with_carried_operands(self, eqn: Any) -> Callable:
        count = len(self.carried)
        return lambda *args: tuple(self.carrying(args[:count]).run(eqn.params["jaxpr"], *args[count:]))

    def enter_remat2(self, eqn: Any, operands: list[Any]) -> Sequence[Any]:
        args = [*self.carried, *operands]
        body, prevent_cse = self._with_carried_operands(eqn), eqn.params["prevent_cse"]
        jaxpr, consts = compat.open_jaxpr(trace(body, *args))
        if consts:
            return body(*args)
        if isinstance(prevent_cse, tuple):
            prevent_cse = (False,) * len(self.carried) + prevent_cse
        return compat.bind(eqn, args, jaxpr=jaxpr, prevent_cse=prevent_cse)

    def enter_shard_map(self, eqn: Any, operands: list[Any]) -> Sequence[Any]:
        in_specs = (PartitionSpec(),) * len(self.carried) + tuple(eqn.params["in_specs"])
        mapped = shard_like(eqn, self._with_carried_operands(eqn), in_specs, tuple(eqn.params["out_specs"]))
        return mapped(*self.carried, *operands)


def shard_like(eqn: Any, function: Callable, in_specs: Any, out_specs: Any) -> Callable:
    """Map `function` over the mesh and axes of a `shard_map` equation."""
    params = eqn.params
    return jax.shard_map(
        function,
        mesh=params["mesh"],
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
