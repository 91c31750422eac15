"""Where JAX runs a call, and copying an array there without changing its type."""

from collections.abc import Collection, Iterable
from typing import Any, TypeAlias

import jax
import numpy as np
from jax._src import config, dispatch, mesh, sharding_impls
from jax._src.interpreters import ad, batching, pxla
from jax._src.random import prng
from jax.sharding import AbstractMesh, Sharding

from jaxstable.compat import equations, version
from jaxstable.compat.classes import AnyJaxpr, ArrayImpl, Aval, KeyArray

# In order: JAX refuses operands that have the same devices in another.
Devices: TypeAlias = tuple[Any, ...]

default_device = pxla.get_default_device
sharding_on = sharding_impls.make_single_device_sharding


def of_sharding(sharding: object) -> Devices | None:
    """None for anything that names no devices, such as a partition spec."""
    sharding = getattr(sharding, "sharding", sharding)  # of a `Format`
    if not isinstance(sharding, Sharding) or isinstance(getattr(sharding, "mesh", None), AbstractMesh):
        return None
    return tuple(sharding._device_assignment)


def of_first(shardings: Iterable[object]) -> Devices | None:
    return next(filter(None, map(of_sharding, shardings)), None)


def named_in(jaxpr: AnyJaxpr) -> Devices | None:
    """Those of a `shard_map` or a sharding constraint inside it."""
    return of_first(sharding for sharding, _ in dispatch.get_intermediate_shardings(equations.open_jaxpr(jaxpr)))


def used_inputs(jaxpr: AnyJaxpr) -> Collection[int]:
    """The positions of those that JAX passes on to the executable. The others have no say in where it runs."""
    return pxla.prune_unused_inputs(equations.open_jaxpr(jaxpr))[2]


def of_context() -> Devices | None:
    """Those of `jax.set_mesh`."""
    current = mesh.get_concrete_mesh()
    return None if current.empty else current._flat_devices_tuple


def committed_to(value: Any) -> Devices | None:
    """The devices to which this operand ties a call, if any. It may be a tracer of an eager `grad` or `vmap`."""
    if type(value) is ArrayImpl:
        return tuple(value.sharding._device_assignment) if value._committed else None  # type: ignore[attr-defined]
    while isinstance(value, jax.core.Tracer):
        if isinstance(value, ad.JVPTracer | ad.LinearizeTracer):
            value = value.primal
        else:
            value = value.val if isinstance(value, batching.BatchTracer) else None
    if type(value) is jax.Ref:
        value = value._refs._buf
    if type(value) is jax.ShapeDtypeStruct:
        return of_sharding(value.sharding)
    return tuple(value.sharding._device_assignment) if getattr(value, "_committed", False) else None


def is_committed_with(value: Any, sharding: object) -> bool:
    """Whether it is a concrete array that is committed, and has this sharding."""
    if type(value) is not ArrayImpl:
        return False
    array: Any = value
    return array._committed and (array._sharding is sharding or array._sharding == sharding)


def is_embedded(array: jax.Array) -> bool:
    """Whether `jax.jit` would put this captured array into its program. Newer versions pass large ones in."""
    if version.INSTALLED < (0, 12, 2) and not config.use_simplified_jaxpr_constants.value:
        return True
    limit = config.embedded_constants_max_bytes.value
    return limit < 0 or array.nbytes <= limit


def replicate(array: Any, aval: Aval, devices: Devices, is_committed: bool) -> jax.Array:
    """The whole array on each device, with the type `aval`. A mesh's sharding would become part of the type.

    It compiles nothing, and waits for no other process. `jax.device_put` takes ten times as long.
    """
    if type(array) is KeyArray:
        data = array._base_array
        return prng.PRNGKeyArray(array._impl, replicate(data, data.aval, devices, is_committed))
    if type(array) is not ArrayImpl:
        whole = np.asarray(array, aval.dtype)
    else:
        whole = array if len(array.sharding._device_assignment) == 1 else jax.device_get(array)
    sharding: Sharding = sharding_on(devices[0])
    if len(devices) > 1:
        sharding = sharding_impls.GSPMDSharding.get_replicated(devices)
    local = list(sharding._addressable_device_assignment)
    with config.explicit_device_put_scope():
        return pxla.batched_device_put(aval, sharding, [whole] * len(local), local, is_committed, enable_x64=True)


def copy_in_place(array: jax.Array) -> jax.Array:
    """A copy with the same type, sharding and commitment. Unlike `array.copy()`, it compiles nothing."""
    return jax.device_put(array, may_alias=False)


def upload(value: object, aval: Aval) -> jax.Array:
    """An uncommitted array of a number or of NumPy data, whose memory it may share."""
    return replicate(value, aval, (default_device(),), is_committed=False)
