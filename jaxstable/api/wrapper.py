"""The object that `stable_jit`, `cond_dispatch` and `stable_shard_map` return."""

import copy
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Hashable, Iterable
from types import FunctionType, MethodType
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, cast, overload

import jax
import wrapt

from jaxstable import origins
from jaxstable.cache import functions
from jaxstable.cache.counts import CacheInfo
from jaxstable.cache.runner import Runner, runner_of
from jaxstable.capture import layouts, rules, sources
from jaxstable.capture.calls import Call, Keywords
from jaxstable.tracing.transform import Transform

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
S = TypeVar("S")
_MAX_SHORTCUTS = 4096


class Wrapped(Protocol[P, R_co]):
    """A wrapper as a type checker sees it."""

    __name__: str
    __qualname__: str

    @property
    def __wrapped__(self) -> Callable[P, R_co]: ...
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    @overload
    def __get__(self, instance: None, owner: type | None = None, /) -> Self: ...
    @overload
    def __get__(
        self: "Wrapped[Concatenate[S, Q], R]", instance: S, owner: type | None = None, /
    ) -> "Wrapped[Q, R]": ...
    def trace(self, *args: object, **kwargs: object) -> jax.stages.Traced: ...
    def lower(self, *args: object, **kwargs: object) -> jax.stages.Lowered: ...
    def eval_shape(self, *args: object, **kwargs: object) -> Any: ...
    def precompile(self, *args: object, **kwargs: object) -> None: ...
    def clear_cache(self) -> None: ...
    def cache_info(self) -> CacheInfo: ...
    def explain(self) -> str: ...


class _Methods:
    """What a wrapper and its bound form share."""

    __slots__ = ()
    __wrapped__: Any
    _self_runner: Runner

    def __eq__(self, other: object) -> bool:
        if self is other or not issubclass(type(other), _Methods):
            return self is other
        wrapper = cast(_Methods, other)
        mine, theirs = self.__wrapped__, wrapper.__wrapped__
        return type(mine) is MethodType and mine == theirs and self._self_runner is wrapper._self_runner

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.__wrapped__) + 1 if type(self.__wrapped__) is MethodType else id(self)

    def __repr__(self) -> str:
        return f"<{self._self_runner.transform.name} of {self.__wrapped__!r}>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict) -> Any:
        fun = copy.deepcopy(self.__wrapped__, memo)
        return self if fun is self.__wrapped__ else _wrap_like(self, fun)

    def __reduce_ex__(self, protocol: object) -> Any:
        fun = self.__wrapped__
        name: str = getattr(fun, "__qualname__", "")
        module = sys.modules.get(getattr(fun, "__module__", None) or "")
        if functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module) is self:
            return name
        if type(fun) is MethodType and getattr(fun.__self__, fun.__name__, None) == self:
            return getattr, (fun.__self__, fun.__name__)
        if type(self) is BoundWrapper:
            return operator.methodcaller("__get__", fun.__self__), (self.__func__,)
        return self._self_runner.transform.decorator(), (fun,)

    def _call_with(self, args: tuple, kwargs: Keywords) -> Call:
        return Call(self.__wrapped__, args, kwargs)

    # `stages` is imported at first use, like all that only a miss needs.

    def trace(self, /, *args: object, **kwargs: object) -> Any:
        """Trace for these arguments, like `jax.jit(...).trace`. Captured values are fixed as they are now."""
        from jaxstable.api import stages

        return stages.trace(self._self_runner, self._call_with(args, kwargs))

    def lower(self, /, *args: object, **kwargs: object) -> Any:
        """Lower for these arguments, like `jax.jit(...).lower`. Captured values are fixed as they are now."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: object, **kwargs: object) -> Any:
        """The shapes and dtypes of the result, without compiling or running anything."""
        from jaxstable.api import stages

        return stages.eval_shape(self._self_runner, self._call_with(args, kwargs))

    def precompile(self, /, *args: object, **kwargs: object) -> None:
        """Compile all that a call with such arguments can need. Arrays may be `jax.ShapeDtypeStruct`s."""
        from jaxstable.api import stages

        stages.precompile(self._self_runner, self._call_with(args, kwargs))

    def clear_cache(self) -> None:
        """Forget the programs and counters of this function, for all its wrappers."""
        for function in self._self_runner.related_functions():
            function.clear()

    def cache_info(self) -> CacheInfo:
        """The `hits`, `retraces` and `compiles` of this function, over all its wrappers."""
        return CacheInfo(*map(sum, zip(*(function.info() for function in self._self_runner.related_functions()))))

    def explain(self) -> str:
        """Why the latest miss of this function happened, and what to change."""
        related = self._self_runner.related_functions()
        return next((function for function in related if function.reason or function.host_lines), related[0]).explain()


class Wrapper(_Methods, wrapt.BaseObjectProxy):
    """Looks like the function that it wraps, but does not equal it: JAX's caches would confuse the two."""

    # With `__call__` in a slot, a call reads no attribute through the proxy, each of which costs 0.1 µs.
    __slots__ = ("__call__", "_self_runner")

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        unbound = _get_runner(self)
        method = MethodType(_get_wrapped(self), instance)
        latest_class, runner = unbound.latest_bound
        if latest_class() is not type(instance):
            runner = unbound.for_method(method)
        bound = BoundWrapper()
        bound.__wrapped__ = method
        bound.__func__ = self
        bound._self_runner = runner
        bound.__call__ = MethodType(self.__call__, instance) if runner is unbound else MethodType(runner.call, method)
        return bound


class StaticWrapper(Wrapper):
    """A wrapper of a `staticmethod`, which does not bind either."""

    __slots__ = ()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self


class TreeWrapper(Wrapper):
    """A pytree that holds the module which it wraps, so that the module can be trained as part of another."""

    __slots__ = ()


class BoundWrapper(_Methods):
    # A wrapper of a bound method. One is made for every call, and wrapt's proxy would add a tenth to a small one.

    __slots__ = ("__call__", "__func__", "__weakref__", "__wrapped__", "_self_runner")
    __call__: Callable
    __func__: Wrapper
    __class__ = property(lambda self: MethodType)  # type: ignore[assignment]
    __doc__ = property(lambda self: self.__wrapped__.__doc__)  # type: ignore[assignment]
    __module__ = property(lambda self: self.__wrapped__.__module__)  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def _call_with(self, args: tuple, kwargs: Keywords) -> Call:
        method = self.__wrapped__
        # The stages of a method under `jax.jit` take the instance again.
        if args and args[0] is method.__self__ and not _can_bind(method, args, kwargs):
            args = args[1:]
        if self._self_runner is self.__func__._self_runner:
            return Call(method.__func__, (method.__self__, *args), kwargs)
        return Call(method, args, kwargs)


def _can_bind(function: Callable, args: tuple, kwargs: Keywords) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


_set_runner, _set_call = (vars(Wrapper)[name].__set__ for name in ("_self_runner", "__call__"))
_get_runner = vars(Wrapper)["_self_runner"].__get__
_get_wrapped = vars(wrapt.BaseObjectProxy)["__wrapped__"].__get__


def wrap(fun: Callable, runner: Runner) -> Any:
    wrapper = Wrapper(fun) if type(fun) is FunctionType else _class_for(fun)(fun)
    _set_runner(wrapper, runner)
    _set_call(wrapper, MethodType(runner.call, fun))
    return wrapper


def _class_for(fun: Callable) -> type[Wrapper]:
    if type(fun) is staticmethod:
        return StaticWrapper
    return TreeWrapper if rules.for_value(fun).stays_a_tree_when_wrapped else Wrapper


def _wrap_like(original: _Methods, fun: Any) -> Any:
    """The same kind of wrapper, around a copy of its function."""
    if type(original) is BoundWrapper:
        unbound = original.__func__
        unbound = unbound if fun.__func__ is unbound.__wrapped__ else wrap(fun.__func__, unbound._self_runner)
        return unbound.__get__(fun.__self__)
    return wrap(fun, original._self_runner)


def wrap_with(fun: Callable, transform: Transform) -> Any:
    transform.require_suitable(fun)
    return wrap(fun, runner_of(fun, transform))


class Shortcut:
    """Finds the runner of a plain function or method by the id of its code, for one transform."""

    def __init__(self, transform: Transform) -> None:
        self.transform = transform
        self._known: dict[Hashable, tuple[Runner, object]] = {}
        functions.shortcuts.append(self._known)

    def runner(self, fun: Callable) -> Runner:
        try:
            if type(fun) is FunctionType:
                return self._known[id(fun.__code__)][0]
            if type(fun) is MethodType:
                return self._known[id(fun.__func__), id(type(fun.__self__))][0]
        except KeyError:
            pass
        self.transform.require_suitable(fun)
        runner = runner_of(fun, self.transform)
        if len(self._known) > _MAX_SHORTCUTS:
            self._known.clear()
        # Holding the code, or the method and its class, keeps their ids from being reused.
        if type(fun) is FunctionType and functions.identify(fun)[0] is fun.__code__:
            self._known[id(fun.__code__)] = runner, fun.__code__
        elif type(fun) is MethodType and type(fun.__func__) is FunctionType:
            method, owner = fun.__func__, type(fun.__self__)
            if not origins.is_local_definition(owner):
                self._known[id(method), id(owner)] = runner, (method, owner)
        return runner


def _options_of(wrapper: _Methods) -> tuple:
    transform = wrapper._self_runner.transform
    return type(transform), transform.key


def _flatten(wrapper: TreeWrapper) -> tuple[list, int]:
    """The metadata is a number, which is quick to compare and to guard."""
    options = _options_of(wrapper)
    if options not in _numbers:
        _transforms.append(wrapper._self_runner.transform)
        _numbers[options] = _transforms.index(wrapper._self_runner.transform)
    return [(jax.tree_util.GetAttrKey("__wrapped__"), wrapper.__wrapped__)], _numbers[options]


def _unflatten(number: int, children: Iterable[Any]) -> Any:
    (fun,) = children
    wrapper = TreeWrapper(fun)  # whatever a tree map has put in the module's place
    _set_runner(wrapper, runner := runner_of(fun, _transforms[number]))
    _set_call(wrapper, functools.partial(runner.call, fun))
    return wrapper


_transforms: list[Transform] = []
_numbers: dict[Hashable, int] = {}
jax.tree_util.register_pytree_with_keys(TreeWrapper, _flatten, _unflatten)

# A wrapper that another function captures is walked and copied like a jitted function.
for _cls in (Wrapper, StaticWrapper, TreeWrapper, BoundWrapper):
    layouts.COMPOSITES[_cls] = layouts.Composite((sources.WRAPPED,), _wrap_like, _options_of, passes_objects_on=True)
