"""What kind of thing a value is, as far as the walk is concerned."""

import collections
import enum
import types

import jax
import numpy as np

from jaxstable import origins
from jaxstable.capture import keys, objects, rules, values
from jaxstable.capture.layouts import COMPOSITES
from jaxstable.capture.snapshot import Kind
from jaxstable.compat import pytrees
from jaxstable.compat.classes import is_other_jax_type

_PLAIN_DESCRIPTORS = (types.FunctionType, staticmethod, classmethod)
CONTAINERS = (list, dict, collections.defaultdict, collections.OrderedDict)  # the pytree nodes that can be changed


def kind_of(value: object) -> Kind:
    cls = type(value)
    if cls is types.CellType:
        return Kind.CELL
    if values.is_constant(value):
        return Kind.CONSTANT
    if values.is_array(value):
        return Kind.ARRAY
    if values.is_host_number(value):
        return Kind.IDENTITY
    if is_other_jax_type(cls):
        return Kind.OPAQUE  # only JAX may take it apart
    if keys.is_keyed(cls):
        return Kind.KEYED
    if issubclass(cls, np.ndarray):
        return Kind.NUMPY if type(value) is np.ndarray and not value.dtype.hasobject else Kind.OPAQUE
    if issubclass(cls, types.ModuleType):
        is_users = type(value) is types.ModuleType and not origins.is_library_module(value)
        return Kind.MODULE if is_users else Kind.IDENTITY
    if issubclass(cls, type | enum.Enum) or values.is_inert(value) or value is jax.config:
        return Kind.IDENTITY
    if callable(value) and origins.is_library_export(value):
        return Kind.IDENTITY
    if type(value) is types.FunctionType:
        return Kind.IDENTITY if _is_installed_definition(value) else Kind.FUNCTION
    return Kind.OBJECT if objects.can_take_apart(value) else Kind.OPAQUE


def _is_installed_definition(function: types.FunctionType) -> bool:
    """Such as a method, or a function in a registry. It is made once, so its identity is all that a guard needs."""
    if function.__closure__ or "<locals>" in function.__code__.co_qualname:
        return False
    return origins.is_library_function(function) and not origins.is_trusted_function(function)


def is_builtin_tree_node(value: object) -> bool:
    if type(value) is dict:
        return all(type(key) is str for key in value)
    return type(value) is tuple or type(value) is list


def is_tree_node(value: object) -> bool:
    """Whether we take it apart as JAX would. A stateful object may be a pytree too, but has an identity."""
    return pytrees.is_node_class(type(value)) and not rules.is_stateful(value)


def keys_in_jaxs_order(mapping: dict) -> list:
    return list(mapping) if type(mapping) is collections.OrderedDict else sorted(mapping)


def sorts(node: object) -> bool:
    """False for a dict whose keys JAX cannot put in order."""
    try:
        if isinstance(node, dict):
            keys_in_jaxs_order(node)
    except TypeError:
        return False
    return True


def leaves(tree: object) -> list[object]:
    """It stops at stateful objects, which may refer to each other in a cycle."""
    return jax.tree.leaves(tree, is_leaf=rules.is_stateful)


def has_plain_attributes(value: object) -> bool:
    """Whether reading one attribute runs no code, so that the others can be left alone."""
    cls = type(value)
    if cls in COMPOSITES or objects.overrides(cls, "__getattribute__"):
        return False
    return rules.for_class(cls).has_plain_attributes


def is_library_method(value: object) -> bool:
    """Such as `np.random.normal`, an impure read that is outside the promise as it is in JAX."""
    if type(value) is types.FunctionType:
        return origins.is_library_function(value) and not value.__closure__
    owner = getattr(value, "__self__", None)
    return owner is not None and origins.is_library_class(owner if isinstance(owner, type) else type(owner))


def is_descriptor(member: object) -> bool:
    return hasattr(type(member), "__get__")


def is_custom_descriptor(member: object) -> bool:
    """Whether reading this member runs code that does more than bind a function."""
    return is_descriptor(member) and type(member) not in _PLAIN_DESCRIPTORS
