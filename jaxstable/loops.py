"""Replacements for the control flow of `jax.lax`, with the same signatures."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import lax

from jaxstable import compat, origins
from jaxstable.cache.transform import Transform
from jaxstable.capture import values
from jaxstable.capture.bytecode import CALLED, Usage
from jaxstable.capture.objects import ITEM
from jaxstable.options import require_callable
from jaxstable.wrapper import Shortcut

Carry = TypeVar("Carry")
_UNSET: Any = object()
_WERE_CONCRETE = "traced to save compiles"


class _Split:
    """A pytree whose arrays go through a `lax` function while its other leaves go around it."""

    def __init__(self, tree: Any, keep_scalars: bool = False) -> None:
        self._tree: Any
        self._leaves, self._tree = jax.tree.flatten(tree)
        self._static = [
            not values.is_jax_value(leaf) or (keep_scalars and values.is_python_scalar(leaf)) for leaf in self._leaves
        ]
        self._is_whole = not any(self._static)
        self.dynamic = tree if self._is_whole else self._without_statics(self._leaves)

    def _without_statics(self, leaves: Sequence[Any]) -> list[Any]:
        return [leaf for leaf, static in zip(leaves, self._static) if not static]

    def join(self, dynamic: Any) -> Any:
        if self._is_whole:
            return dynamic
        rest = iter(dynamic)
        return self._tree.unflatten(
            [leaf if static else next(rest) for leaf, static in zip(self._leaves, self._static)]
        )

    def same_statics(self, tree: Any, what: str) -> Any:
        """The dynamic part of a tree that must agree with this one in everything else."""
        if self._is_whole:
            return tree
        paths, structure = jax.tree.flatten_with_path(tree)
        if structure != self._tree:
            raise TypeError(
                f"{origins.user_site()}: {what} must have one structure, but {structure} is not {self._tree}."
            )
        for (path, leaf), own, static in zip(paths, self._leaves, self._static):
            if static and leaf is not own and (not values.is_constant(own) or values.differs(leaf, own)):
                raise TypeError(
                    f"{origins.user_site()}: {what} differ at {jax.tree_util.keystr(path) or 'the root'}: {own!r} and "
                    f"{leaf!r}. A leaf that is not an array, or whose value Python needs, must stay the same."
                )
        return self._without_statics([leaf for _, leaf in paths])


_CARRY = "the carry before and after a step"


class _Lax(Transform):
    carries_scalars = True

    def __init__(self, name: str, run: Callable, original: Callable, names: str, static: int, callables: int = 0):
        self.name = self.key = name
        self._run, self._original = run, original
        self.parameter_names = names.split()
        self.static = range(len(self.parameter_names) - static, len(self.parameter_names))
        if callables:
            self.usage = Usage()
            self.usage.parts = {(ITEM, n): CALLED for n in range(callables)}

    def call(self, fun: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        for each in fun if type(fun) is tuple else (fun,):
            require_callable(each, self.name)
        return self._run(fun, *args)

    def call_inline(self, fun: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        return self._original(fun, *args)


def _scan(f: Callable, init: Any, xs: Any, length: Any, reverse: bool, unroll: Any) -> Any:
    # By now a Python scalar is one whose value is needed; the others have become tracers.
    carry, inputs, outputs = _Split(init, keep_scalars=True), _Split(xs, keep_scalars=True), []

    def step(state: Any, x: Any) -> Any:
        result = f(carry.join(state), inputs.join(x))
        if not isinstance(result, tuple | list) or len(result) != 2:
            return result  # for lax.scan to refuse
        outputs.append(_Split(result[1]))
        return carry.same_statics(result[0], _CARRY), outputs[-1].dynamic

    final, ys = lax.scan(step, carry.dynamic, inputs.dynamic, length, reverse, unroll)
    return carry.join(final), outputs[-1].join(ys)


def _while_loop(functions: tuple, init: Any) -> Any:
    (test, body), carry = functions, _Split(init, keep_scalars=True)
    return carry.join(
        lax.while_loop(
            lambda state: test(carry.join(state)),
            lambda state: carry.same_statics(body(carry.join(state)), _CARRY),
            carry.dynamic,
        )
    )


def _as_python_int(bound: Any) -> Any:
    """With concrete bounds of any type, lax gives the body a weakly typed index."""
    if not values.is_tracer(bound):
        return int(bound)
    return compat.set_weak_type(bound, jax.typeof(0).dtype, True) if not bound.shape else bound


def _fori_loop(body: Callable, init: Any, traced_bounds: Any, fixed_bounds: Any, unroll: Any) -> Any:
    carry = _Split(init, keep_scalars=True)
    if fixed_bounds == _WERE_CONCRETE:
        traced_bounds, fixed_bounds = tuple(map(_as_python_int, traced_bounds)), None

    def step(i: Any, state: Any) -> Any:
        return carry.same_statics(body(i, carry.join(state)), _CARRY)

    return carry.join(_plain_fori_loop(step, carry.dynamic, traced_bounds, fixed_bounds, unroll))


def _choose(choose: Callable, branches: Sequence[Callable], operands: tuple) -> Any:
    inputs, first = _Split(operands, keep_scalars=True), []

    def arm(branch: Callable) -> Callable:
        def run(dynamic: Any) -> Any:
            result = branch(*inputs.join(dynamic))
            first.append(_Split(result))
            return first[0].same_statics(result, "the results of the branches")

        return run

    chosen = choose([arm(branch) for branch in branches], inputs.dynamic)
    return first[0].join(chosen)


def _cond(branches: tuple, pred: Any, operands: tuple) -> Any:
    return _choose(lambda arms, dynamic: lax.cond(pred, arms[0], arms[1], dynamic), branches, operands)


def _switch(branches: tuple, index: Any, operands: tuple, _count: int) -> Any:
    return _choose(lambda arms, dynamic: lax.switch(index, arms, dynamic), branches, operands)


def _map(f: Callable, xs: Any, batch_size: int | None) -> Any:
    inputs, outputs = _Split(xs, keep_scalars=True), []

    def step(x: Any) -> Any:
        outputs.append(_Split(f(inputs.join(x))))
        return outputs[-1].dynamic

    ys = lax.map(step, inputs.dynamic, batch_size=batch_size)
    return outputs[-1].join(ys)


def _plain_fori_loop(body: Callable, init: Any, traced_bounds: Any, fixed_bounds: Any, unroll: Any) -> Any:
    lower, upper = traced_bounds or fixed_bounds
    return lax.fori_loop(lower, upper, body, init, unroll=unroll)


_SCAN = Shortcut(_Lax("stable_scan", _scan, lax.scan, "init xs length reverse unroll", static=3))
_WHILE = Shortcut(
    _Lax("stable_while_loop", _while_loop, lambda fs, init: lax.while_loop(fs[0], fs[1], init), "init_val", 0, 2)
)
_FORI = Shortcut(_Lax("stable_fori_loop", _fori_loop, _plain_fori_loop, "init_val bounds bounds unroll", static=2))
_COND = Shortcut(_Lax("stable_cond", _cond, lambda fs, pred, xs: lax.cond(pred, *fs, *xs), "pred operands", 0, 2))
_MAP = Shortcut(_Lax("stable_map", _map, lambda f, xs, size: lax.map(f, xs, batch_size=size), "xs batch_size", 1))
_switches: dict[int, Shortcut] = {}


def _plain_switch(branches: tuple, index: Any, operands: tuple, _count: int) -> Any:
    return lax.switch(index, branches, *operands)


def stable_scan(
    f: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    _split_transpose: bool = False,
) -> tuple[Carry, Any]:
    """`jax.lax.scan` that compiles once, however often `f` is made again.

    The carry may hold leaves that are not arrays, provided that `f` returns them unchanged.

    Example:
        >>> import jax.numpy as jnp
        >>> def discounted(rewards, gamma):
        ...     return stable_scan(lambda total, r: (gamma * total + r, None), 0.0, rewards, reverse=True)[0]
        >>> float(discounted(jnp.ones(3), 0.5))
        1.75
    """
    return _SCAN.table(f).call(f, init, xs, length, reverse, unroll)


def stable_while_loop(cond_fun: Callable[[Carry], Any], body_fun: Callable[[Carry], Carry], init_val: Carry) -> Carry:
    """`jax.lax.while_loop` that compiles once, however often its functions are made again."""
    return _WHILE.table(body_fun).call((cond_fun, body_fun), init_val)


def stable_fori_loop(
    lower: Any,
    upper: Any,
    body_fun: Callable[[Any, Carry], Carry],
    init_val: Carry,
    *,
    unroll: int | bool | None = None,
) -> Carry:
    """`jax.lax.fori_loop` that compiles once, however often `body_fun` is made again.

    As in JAX, a loop with concrete bounds can be differentiated in reverse mode. Outside any transformation,
    new bounds cost no compile unless `unroll` is given.
    """
    bounds = (lower, upper)
    args: tuple
    if values.is_tracer(lower) or values.is_tracer(upper):
        args = (init_val, bounds, None, unroll)
    elif unroll is None and compat.is_top_level():
        args = (init_val, bounds, _WERE_CONCRETE, unroll)
    else:
        args = (init_val, None, tuple(map(_on_host, bounds)), unroll)
    return _FORI.table(body_fun).call(body_fun, *args)


def _on_host(bound: Any) -> Any:
    if not values.is_array(bound) or bound.shape:
        return bound
    return bound.item() if bound.weak_type else bound.dtype.type(bound.item())


def _operands(operands: tuple, operand: Any) -> tuple:
    if operand is _UNSET:
        return operands
    if operands:
        raise TypeError(f"{origins.user_site()}: pass operands either by position or as `operand`, not both.")
    return (operand,)


def stable_cond(pred: Any, true_fun: Callable, false_fun: Callable, *operands: Any, operand: Any = _UNSET) -> Any:
    """`jax.lax.cond` that compiles once, however often its branches are made again."""
    return _COND.table(true_fun).call((true_fun, false_fun), pred, _operands(operands, operand))


def stable_switch(index: Any, branches: Sequence[Callable], *operands: Any, operand: Any = _UNSET) -> Any:
    """`jax.lax.switch` that compiles once, however often its branches are made again."""
    branches = tuple(branches)
    count = len(branches)
    if not count:
        raise ValueError(f"{origins.user_site()}: stable_switch needs at least one branch.")
    if count not in _switches:
        _switches[count] = Shortcut(_Lax("stable_switch", _switch, _plain_switch, "index operands branches", 1, count))
        _switches[count].transform.key = ("stable_switch", count)
    return _switches[count].table(branches[0]).call(branches, index, _operands(operands, operand), count)


def stable_map(f: Callable, xs: Any, *, batch_size: int | None = None) -> Any:
    """`jax.lax.map` that compiles once, however often `f` is made again."""
    return _MAP.table(f).call(f, xs, batch_size)
