"""Saving a compiled executable, loading it in another process, and what it depends on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jaxlib
from jax._src import compiler
from jax._src.interpreters import pxla
from jax._src.lax import linalg
from jax._src.lib import xla_client
from jax._src.random import prng
from jax.experimental import serialize_executable
from jax.stages import Compiled
from jax.tree_util import PyTreeDef

from jaxstable.compat.classes import ArrayImpl


class Saved(NamedTuple):
    """An executable as plain data."""

    data: bytes
    platform: str
    device_ids: Sequence[int]
    operand_count: int


def holds_python_objects(compiled: Compiled) -> bool:
    """Whether it refers to them by their addresses, as for a callback or a custom partitioning."""
    unloaded = compiled._executable._unloaded_executable  # type: ignore[attr-defined]
    return bool(unloaded.host_callbacks or unloaded.keepalive)


def save(compiled: Compiled) -> Saved:
    devices = list(compiled._executable._unloaded_executable.device_list)  # type: ignore[attr-defined]
    data, in_tree, _ = serialize_executable.serialize(compiled)
    return Saved(data, devices[0].platform, [device.id for device in devices], in_tree.num_leaves)


def load(saved: Saved) -> Compiled:
    """It cannot be called until it has been through `with_out_tree`."""
    # Lowering would have done this. Without it, the first call into LAPACK ends the process.
    if saved.platform == "cpu" and b"lapack_" in saved.data:
        linalg.initialize_lapack()
    devices = [device_of(saved.platform, number) for number in saved.device_ids]
    in_tree = jax.tree.structure(((0,) * saved.operand_count, {}))
    return serialize_executable.deserialize_and_load(saved.data, in_tree, None, devices[0].client, devices)


def with_out_tree(loaded: Compiled, out_tree: PyTreeDef) -> Compiled:
    return Compiled(loaded._executable, loaded._params.const_args, loaded.args_info, out_tree, loaded._no_kwargs)


def device_of(platform: str, number: int) -> Any:
    return next(device for device in jax.devices(platform) if device.id == number)


def placement_of(operand: Any) -> tuple | None:
    """The sharding and layout for which JAX would compile this operand. None if it is free to choose."""
    if type(operand) is jax.ShapeDtypeStruct:
        sharding, layout = operand.sharding, operand.format.layout
        if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
            return None
    elif getattr(operand, "_committed", False):
        sharding, layout = operand.sharding, operand.format.layout if type(operand) is ArrayImpl else None
    else:
        return None
    is_default = pxla.is_default_layout(layout, sharding, jax.typeof(operand))
    return None if sharding is None else (sharding, None if is_default else layout)


def compiler_identity() -> tuple:
    """The version of jaxlib, the default backend's devices, and XLA's options as it has read them from its flags."""
    devices = jax.devices()
    try:
        topology = xla_client.get_topology_for_devices(devices).fingerprint()
    except jax.errors.JaxRuntimeError:  # a plugin need not describe one
        topology = None
    kinds = [(device.client.platform_version, device.platform, device.device_kind, device.id) for device in devices]
    return jaxlib.__version__, kinds, topology, compiler.get_compile_options(1, 1).SerializeAsString()


def name_of_key_kind(value: object) -> str | None:
    """For one of JAX's own implementations of random keys, or its dtype."""
    impl = value._impl if type(value) is prng.KeyTy else value
    return impl.name if type(impl) is prng.PRNGImpl and prng.prngs.get(impl.name) is impl else None
