"""Saving a compiled executable, loading it in another process, and what it depends on."""

import functools
import io
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jaxlib
import numpy as np
from jax._src import config, dispatch, layout
from jax._src.interpreters import pxla
from jax._src.lax import linalg
from jax._src.lib import xla_client
from jax._src.random import prng
from jax.experimental import serialize_executable
from jax.stages import Compiled
from jax.tree_util import PyTreeDef

from jaxstable.compat.classes import ArrayImpl

Loaded: TypeAlias = Callable[[PyTreeDef], Compiled]  # takes the tree of the result


class Saved(NamedTuple):
    """An executable as plain data."""

    data: bytes
    platform: str
    device_ids: Sequence[int]


def compile_to_save(compile_now: Callable[[], Compiled]) -> Compiled | None:
    """None if it may have come from JAX's persistent cache. Saved again, such an executable has no machine code."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        return compile_now()
    events, thread = [], threading.get_ident()

    def listener(event: str, duration_secs: float, **_: object) -> None:
        if threading.get_ident() == thread:
            events.append(event)

    # With the other kind of key, and nothing written under it, that cache misses.
    other_key = config.compilation_cache_include_metadata_in_key(
        not config.compilation_cache_include_metadata_in_key.value
    )
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        with other_key, config.persistent_cache_min_compile_time_secs(math.inf):
            compiled = compile_now()
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    is_new = dispatch.BACKEND_COMPILE_EVENT in events and not any("compilation_cache" in event for event in events)
    return compiled if is_new else None


def holds_python_objects(compiled: Compiled) -> bool:
    """Whether it refers to them by their addresses, as for a callback or a custom partitioning."""
    unloaded = compiled._executable._unloaded_executable  # type: ignore[attr-defined]
    return bool(unloaded.host_callbacks or unloaded.keepalive)


class _Pickler(serialize_executable._JaxPjrtPickler):
    """JAX's own, whose types come back unequal to the originals, so that a later `grad` fails."""

    def reducer_override(self, value: object) -> Any:
        return reduce_by_name(value)


def reduce_by_name(value: Any) -> Any:
    """For a pickler: the parts of JAX's types that must come back as the very same objects."""
    if value is layout.AutoLayout:
        return "AutoLayout"
    if (name := name_of_key_kind(value)) is not None:
        return (jax.random.key_dtype if type(value) is prng.KeyTy else _key_kind_named), (name,)
    if isinstance(value, np.dtype) and value.kind in "biufc" and value.isnative:
        return np.dtype, (value.type,)
    return NotImplemented


def _key_kind_named(name: str) -> object:
    return prng.prngs[name]


def save(compiled: Compiled) -> Saved:
    unloaded = compiled._executable._unloaded_executable  # type: ignore[attr-defined]
    with io.BytesIO() as file:
        _Pickler(file).dump((unloaded, compiled._params.const_args, compiled.args_info))
        devices = list(unloaded.device_list)
        return Saved(file.getvalue(), devices[0].platform, [device.id for device in devices])


def load(saved: Saved) -> Loaded:
    # Lowering would have done this. Without it, the first call into LAPACK ends the process.
    if saved.platform == "cpu" and b"lapack_" in saved.data:
        linalg.initialize_lapack()
    devices = [device_of(saved.platform, number) for number in saved.device_ids]
    unpickler = serialize_executable._JaxPjrtUnpickler(io.BytesIO(saved.data), devices[0].client, devices)
    unloaded, constants, arguments = unpickler.load()
    return functools.partial(Compiled, unloaded.load(), constants, arguments)


def device_of(platform: str, number: int) -> Any:
    return next(device for device in jax.devices(platform) if device.id == number)


def placement_of(operand: Any) -> tuple | None:
    """The sharding and layout for which JAX would compile this operand. None if it is free to choose."""
    if type(operand) is jax.ShapeDtypeStruct:
        sharding, own_layout = operand.sharding, operand.format.layout
        if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
            return None
    elif getattr(operand, "_committed", False):
        sharding, own_layout = operand.sharding, operand.format.layout if type(operand) is ArrayImpl else None
    else:
        return None
    is_default = pxla.is_default_layout(own_layout, sharding, jax.typeof(operand))
    return None if sharding is None else (sharding, None if is_default else own_layout)


def compiler_identity() -> tuple:
    """The version of jaxlib, the default backend's devices, and XLA's options as it has read them from its flags."""
    devices = jax.devices()
    try:
        topology = xla_client.get_topology_for_devices(devices).fingerprint()
    except jax.errors.JaxRuntimeError:  # a plugin need not describe one
        topology = None
    kinds = [(device.client.platform_version, device.platform, device.device_kind, device.id) for device in devices]
    options = xla_client.CompileOptions()
    _ = options.executable_build_options.debug_options  # which fills them in
    return jaxlib.__version__, kinds, topology, options.SerializeAsString()


def name_of_key_kind(value: object) -> str | None:
    """For one of JAX's own implementations of random keys, or its dtype."""
    impl = value._impl if type(value) is prng.KeyTy else value
    return impl.name if type(impl) is prng.PRNGImpl and prng.prngs.get(impl.name) is impl else None
