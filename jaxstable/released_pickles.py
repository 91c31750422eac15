"""Opens the pickles of wrappers that version 0.1.0 wrote, which name its internal modules and classes.

Later pickles name only public functions, and need nothing from here.
"""

import sys
import types
from collections.abc import Callable
from typing import Any

import jaxstable


class _PickledJit:
    """The attributes of a transform, as pickle restores them."""

    options: dict[str, Any]

    def wrap(self, fun: Callable) -> Callable:
        return jaxstable.stable_jit(fun, **self.options)


class _PickledDispatch(_PickledJit):
    """The same for `cond_dispatch`."""

    mode: Any
    limits: Any

    def wrap(self, fun: Callable) -> Callable:
        return jaxstable.cond_dispatch(fun, mode=self.mode, **self.limits._asdict(), **self.options)


class _PickledShardMap(_PickledDispatch):
    """The same for `stable_shard_map`."""

    in_places: object
    out_places: object
    _options: dict[str, Any]

    def wrap(self, fun: Callable) -> Callable:
        options = {"mode": self.mode, **self.limits._asdict(), **self._options}
        return jaxstable.stable_shard_map(fun, in_specs=self.in_places, out_specs=self.out_places, **options)


def _wrap_with(fun: Any, transform: _PickledJit) -> Callable:
    if "takes_self" in vars(transform):  # its options are those of the method before it was bound
        unbound: Any = transform.wrap(fun.__func__)
        return unbound.__get__(fun.__self__)
    return transform.wrap(fun)


# Such a pickle also names `jaxstable.flow.session.Limits`, which is still there.
_OLD_NAMES: dict[str, dict[str, object]] = {
    "jaxstable.wrapper": {"wrap_with": _wrap_with},
    "jaxstable.options": {"Jit": _PickledJit},
    "jaxstable.dispatch": {"Dispatch": _PickledDispatch},
    "jaxstable.shard_map": {"ShardMap": _PickledShardMap},
}
for _name, _members in _OLD_NAMES.items():
    sys.modules[_name] = types.ModuleType(_name)
    vars(sys.modules[_name]).update(_members)
