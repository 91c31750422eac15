"""`cond_dispatch`."""

import functools
from collections.abc import Callable
from typing import Any, overload

from jaxstable.api.options import Jit, require_callable
from jaxstable.api.wrapper import P, R, Shortcut, Wrapped, wrap, wrap_with
from jaxstable.capture.calls import Call, Keywords
from jaxstable.flow import session
from jaxstable.flow.transform import Flow, FlowOptions, Mode


class Dispatch(Flow, Jit):
    """`cond_dispatch` with some options."""

    name = "cond_dispatch"
    shares_containers = True

    def __init__(self, fun: Callable, flow_options: FlowOptions, jit_options: Keywords) -> None:
        Jit.__init__(self, fun, jit_options)
        self.configure(flow_options)

    def decorator(self) -> Callable[[Callable], Callable]:
        return functools.partial(cond_dispatch, **self.flow_options._asdict(), **self.options)

    def joins_outer_trace(self) -> bool:
        return session.is_active() and self.in_shardings is None and self.out_shardings is None

    def call_inline(self, call: Call) -> Any:
        return self.inline(call)


_without_options = Shortcut(Dispatch(len, FlowOptions("auto", 64, None), {}))


@overload
def cond_dispatch(
    fun: Callable[P, R],
    /,
    *,
    mode: Mode = ...,
    max_iterations: int | None = ...,
    max_paths: int = ...,
    **options: object,
) -> Wrapped[P, R]: ...
@overload
def cond_dispatch(
    fun: None = None, /, *, mode: Mode = ..., max_iterations: int | None = ..., max_paths: int = ..., **options: object
) -> Callable[[Callable[P, R]], Wrapped[P, R]]: ...
def cond_dispatch(
    fun: Callable | None = None,
    /,
    *,
    mode: Mode = "auto",
    max_iterations: int | None = None,
    max_paths: int = 64,
    **options: object,
) -> Any:
    """`stable_jit` for functions with Python `if`, `while`, `for`, `match`, `assert` and `raise` on arrays.

    The function means what it means in eager Python. Where it cannot be one program, as with `x[mask]`, progress
    lines or `random.random()`, it takes host steps: it runs as Python, and its array work as compiled pieces.
    `explain()` lists those lines. Under `jit`, `vmap` or `scan` it raises `ControlFlowError` instead.

    Args:
        fun: Any callable. Without it, the result is a decorator.
        mode: "device" joins all paths in one program, and takes no host steps. "host" compiles one executable for
            each stretch between branches and reads each predicate on the host, so branches may return different
            shapes. "auto" takes "device" wherever that is possible.
        max_iterations: A bound on loops whose length is traced, which `jit(grad(...))` needs. In one program,
            running past it is an error.
        max_paths: How many paths may be traced one by one where arms cannot be merged. A value above the default
            also raises the budget for tracing.
        **options: The options of `stable_jit`.

    Example:
        >>> @cond_dispatch
        ... def collatz(n):
        ...     steps = 0
        ...     while n != 1:
        ...         n = n // 2 if n % 2 == 0 else 3 * n + 1
        ...         steps += 1
        ...     return steps
        >>> int(collatz(27))
        111
    """
    if fun is None:
        FlowOptions(mode, max_paths, max_iterations).check()
        return functools.partial(
            cond_dispatch, mode=mode, max_iterations=max_iterations, max_paths=max_paths, **options
        )
    require_callable(fun, "cond_dispatch")
    if mode == "auto" and max_iterations is None and max_paths == 64 and not options:
        return wrap(fun, _without_options.runner(fun))
    return wrap_with(fun, Dispatch(fun, FlowOptions(mode, max_paths, max_iterations), options))
