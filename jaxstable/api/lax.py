"""Replacements for the control flow of `jax.lax`, with the same signatures."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxstable import origins
from jaxstable.api.options import require_callable
from jaxstable.api.statics import Split
from jaxstable.api.wrapper import Shortcut
from jaxstable.capture import values
from jaxstable.capture.calls import Call, Selection
from jaxstable.capture.usage import each_called
from jaxstable.compat import originals, traces
from jaxstable.compat.classes import Aval
from jaxstable.tracing.transform import Transform

Carry = TypeVar("Carry")
_UNSET = object()
_CARRY = "the carry before and after a step"
_WIDE_FLOATS = (float, np.float64)
_INT32 = range(-(2**31), 2**31)


class _Lax(Transform):
    """One function of `jax.lax`. The `fun` of its calls is the user's function, or a tuple of them."""

    carries_scalars = True
    # The trace around it must see which operands come back unchanged, as it does with `lax`.
    inlines_when_staged = True

    def __init__(
        self,
        name: str,
        with_statics: Callable,
        plain: Callable,
        traced: Sequence[str],
        static: Sequence[str] = (),
        tuple_size: int = 0,
    ) -> None:
        """`with_statics` and `plain` both take `fun`, then the `traced` parameters, then the `static` ones."""
        self.name = name
        self.key = name, tuple_size
        self.parameter_names = [*traced, *static]
        self.static = Selection(range(len(traced), len(self.parameter_names)))
        self._with_statics = with_statics
        self._plain = plain
        if tuple_size:
            self.usage = each_called(tuple_size)

    def call(self, call: Call) -> Any:
        for function in call.fun if type(call.fun) is tuple else (call.fun,):
            require_callable(function, self.name)
        return self._with_statics(call.fun, *call.args)

    def call_inline(self, call: Call) -> Any:
        return self._plain(call.fun, *call.args)


def _named_like(users: Callable) -> Callable[[Callable], Callable]:
    """So that JAX's errors speak of the user's function and its parameters."""
    return functools.wraps(users, assigned=("__name__", "__qualname__"), updated=())


def _split_scanned(xs: object) -> Split:
    inputs = Split.of_input(xs)
    for path, leaf in jax.tree.leaves_with_path(xs):
        if values.is_tracer(leaf) and not leaf.ndim and jax.typeof(leaf).weak_type:  # what a Python scalar becomes
            raise ValueError(
                f"{origins.user_site()}: `xs{jax.tree_util.keystr(path)}` is a number, with no leading axis to scan "
                "over. To go through a list of numbers, pass jnp.array(xs)."
            )
    return inputs


def _scan(f: Callable, init: object, xs: object, length: int | None, reverse: bool, unroll: int) -> tuple:
    carry, inputs = Split.of_input(init), _split_scanned(xs)
    outputs = []

    @_named_like(f)
    def step(state: object, x: object) -> Any:
        result = f(carry.join(state), inputs.join(x))
        if not isinstance(result, tuple | list) or len(result) != 2:
            return result  # for lax.scan to refuse
        outputs.append(Split(result[1]))
        return carry.dynamic_part_of(result[0], _CARRY), outputs[-1].take_dynamic()

    final, ys = originals.scan(step, carry.take_dynamic(), inputs.take_dynamic(), length, reverse, unroll)
    return carry.join(final), outputs[-1].join(ys)


def _plain_while_loop(functions: tuple, init: object) -> object:
    test, body = functions
    return originals.while_loop(test, body, init)


def _while_loop(functions: tuple, init: object) -> object:
    test, body = functions
    carry = Split.of_input(init)
    final = originals.while_loop(
        _named_like(test)(lambda state: test(carry.join(state))),
        _named_like(body)(lambda state: carry.dynamic_part_of(body(carry.join(state)), _CARRY)),
        carry.take_dynamic(),
    )
    return carry.join(final)


def _plain_fori_loop(body: Callable, init: object, traced_bounds: tuple, fixed_bounds: tuple, unroll: int) -> object:
    lower, upper = traced_bounds or fixed_bounds
    return originals.fori_loop(lower, upper, body, init, unroll=unroll)


def _fori_loop(body: Callable, init: object, traced_bounds: tuple, fixed_bounds: tuple, unroll: int) -> object:
    carry = Split.of_input(init)

    @_named_like(body)
    def step(i: jax.Array, state: object) -> object:
        return carry.dynamic_part_of(body(i, carry.join(state)), _CARRY)

    return carry.join(_plain_fori_loop(step, carry.take_dynamic(), traced_bounds, fixed_bounds, unroll))


def _choose(choose: Callable, branches: Sequence[Callable], index: ArrayLike, operands: tuple) -> object:
    inputs = list(map(Split.of_input, operands))
    results: list[Split] = []

    def arm(branch: Callable) -> Callable:
        @_named_like(branch)
        def run(*dynamic: object) -> object:
            result = branch(*map(Split.join, inputs, dynamic))
            if not results:
                results.append(Split(result))
                return results[0].take_dynamic()
            return results[0].dynamic_part_of(result, "the results of the branches")

        return run

    chosen = choose([arm(branch) for branch in branches], index, tuple(map(Split.take_dynamic, inputs)))
    return results[0].join(chosen)


def _plain_cond(branches: Sequence[Callable], pred: ArrayLike, operands: tuple) -> object:
    if_true, if_false = branches
    return originals.cond(pred, if_true, if_false, *operands)


def _plain_switch(branches: Sequence[Callable], index: ArrayLike, operands: tuple, count: int = 0) -> object:
    return originals.switch(index, branches, *operands)


def _cond(branches: Sequence[Callable], pred: ArrayLike, operands: tuple) -> object:
    return _choose(_plain_cond, branches, pred, operands)


def _switch(branches: Sequence[Callable], index: ArrayLike, operands: tuple, count: int) -> object:
    """The count is an argument only so that `explain()` can name a change in it."""
    return _choose(_plain_switch, branches, index, operands)


def _plain_map(f: Callable, xs: object, batch_size: int | None) -> object:
    return originals.map(f, xs, batch_size=batch_size)


def _map(f: Callable, xs: object, batch_size: int | None) -> object:
    inputs = _split_scanned(xs)
    outputs = []

    @_named_like(f)
    def step(x: object) -> object:
        outputs.append(Split(f(inputs.join(x))))
        return outputs[-1].take_dynamic()

    ys = _plain_map(step, inputs.take_dynamic(), batch_size)
    return outputs[-1].join(ys)


_SCAN = Shortcut(_Lax("stable_scan", _scan, originals.scan, ["init", "xs"], ["length", "reverse", "unroll"]))
_WHILE = Shortcut(_Lax("stable_while_loop", _while_loop, _plain_while_loop, ["init_val"], tuple_size=2))
_FORI = Shortcut(_Lax("stable_fori_loop", _fori_loop, _plain_fori_loop, ["init_val", "bounds"], ["bounds", "unroll"]))
_COND = Shortcut(_Lax("stable_cond", _cond, _plain_cond, ["pred", "operands"], tuple_size=2))
_MAP = Shortcut(_Lax("stable_map", _map, _plain_map, ["xs"], ["batch_size"]))
_switches: dict[int, Shortcut] = {}  # by the number of branches


def stable_scan(
    f: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: object = None,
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
    return _SCAN.runner(f).call(f, init, xs, length, reverse, unroll)


def stable_while_loop(cond_fun: Callable[[Carry], Any], body_fun: Callable[[Carry], Carry], init_val: Carry) -> Carry:
    """`jax.lax.while_loop` that compiles once, however often its functions are made again."""
    return _WHILE.runner(body_fun).call((cond_fun, body_fun), init_val)


def stable_fori_loop(
    lower: ArrayLike,
    upper: ArrayLike,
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
    elif unroll is None and traces.is_top_level() and (integers := _as_integers(lower, upper)):
        args = (init_val, integers, None, unroll)  # traced, to save compiles
    else:
        args = (init_val, None, tuple(map(on_host, bounds)), unroll)
    return _FORI.runner(body_fun).call(body_fun, *args)


def _as_integers(lower: Any, upper: Any) -> tuple[int, int] | None:
    """For concrete bounds of any type, lax counts with Python's ints. None if those could not be traced."""
    if type(lower) is not int or type(upper) is not int:
        if not all(values.is_jax_value(x) and jnp.issubdtype(jax.typeof(x).dtype, jnp.integer) for x in (lower, upper)):
            return None
        _require_valid_bounds(jax.typeof(lower), jax.typeof(upper))
        lower, upper = int(lower), int(upper)
    return (lower, upper) if lower in _INT32 and upper in _INT32 else None


@functools.lru_cache(64)
def _require_valid_bounds(lower: Aval, upper: Aval) -> None:
    """By JAX's own rules, and with its messages."""
    originals.eval_shape(
        lambda start, stop: originals.fori_loop(start, stop, lambda _, carry: carry, None), lower, upper
    )


def on_host(bound: ArrayLike) -> ArrayLike:
    if not values.is_array(bound) or bound.shape:
        return bound
    return bound.item() if bound.weak_type else bound.dtype.type(bound.item())


def _operands(operands: tuple, operand: object) -> tuple:
    if operand is _UNSET:
        return operands
    if operands:
        raise TypeError(f"{origins.user_site()}: pass operands either by position or as `operand`, not both.")
    return (operand,)


def as_predicate(pred: Any) -> ArrayLike:
    """lax tests a number on the host before it is narrowed, so that 1e-60 is true."""
    return bool(pred) if type(pred) in _WIDE_FLOATS else pred


def stable_cond(
    pred: ArrayLike, true_fun: Callable, false_fun: Callable, *operands: object, operand: object = _UNSET
) -> Any:
    """`jax.lax.cond` that compiles once, however often its branches are made again."""
    return _COND.runner(true_fun).call((true_fun, false_fun), as_predicate(pred), _operands(operands, operand))


def stable_switch(index: ArrayLike, branches: Sequence[Callable], *operands: object, operand: object = _UNSET) -> Any:
    """`jax.lax.switch` that compiles once, however often its branches are made again."""
    branches = tuple(branches)
    count = len(branches)
    if not count:
        raise ValueError(f"{origins.user_site()}: stable_switch needs at least one branch.")
    if count not in _switches:
        transform = _Lax("stable_switch", _switch, _plain_switch, ["index", "operands"], ["branches"], count)
        _switches[count] = Shortcut(transform)
    return _switches[count].runner(branches[0]).call(branches, index, _operands(operands, operand), count)


def stable_map(f: Callable, xs: object, *, batch_size: int | None = None) -> Any:
    """`jax.lax.map` that compiles once, however often `f` is made again."""
    return _MAP.runner(f).call(f, xs, batch_size)
