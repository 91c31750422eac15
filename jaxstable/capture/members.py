"""Which members of a class need no guard. Each is one that Python made; anything else is walked."""

import enum
import types

from jaxstable import origins
from jaxstable.capture import rules
from jaxstable.capture.values import is_class_bookkeeping

# They describe a class or function, so they matter only to code that names them.
DESCRIPTIVE = frozenset({
    "__abstractmethods__", "__annotate_func__", "__annotations__", "__annotations_cache__", "__dataclass_fields__",
    "__dataclass_params__", "__doc__", "__firstlineno__", "__match_args__", "__module__", "__orig_bases__",
    "__orig_class__", "__parameters__", "__qualname__", "__signature__", "__slotnames__", "__slots__",
    "__static_attributes__", "__type_params__",
})  # fmt: skip
# Python's functions that read one of those for the code that calls them.
READERS = {"get_type_hints": "__annotations__", "get_annotations": "__annotations__", "getdoc": "__doc__"}
_ENUM_TABLES = frozenset({
    "_all_bits_", "_boundary_", "_flag_mask_", "_hashable_values_", "_inverted_", "_member_map_", "_member_names_",
    "_member_type_", "_new_member_", "_singles_mask_", "_unhashable_values_", "_unhashable_values_map_", "_use_args_",
    "_value2member_map_", "_value_repr_",
})  # fmt: skip
_NAMEDTUPLE_METHODS = ("__new__", "__repr__", "__getnewargs__", "__replace__", "_make", "_replace", "_asdict")
_STORAGE_DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType)


def is_machinery(cls: type, name: str, member: object) -> bool:
    """Whether the member only gives access to what the instances, or the other members, hold."""
    if type(member) in _STORAGE_DESCRIPTORS or is_class_bookkeeping(member):
        return True
    if name == "__hash__" and member is None:
        return True
    if issubclass(cls, tuple) and "_fields" in vars(cls):
        return name == "_fields" or (name in _NAMEDTUPLE_METHODS and _is_from_namedtuple(member))
    if issubclass(cls, enum.Enum) and name in _ENUM_TABLES:
        return True
    return rules.for_class(cls).is_class_bookkeeping(name)


def _is_from_namedtuple(member: object) -> bool:
    function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
    if type(function) is not types.FunctionType or (function.__defaults__ and function.__name__ == "__new__"):
        return False
    module = origins.module_name_of(function)
    return module.startswith("namedtuple_") or module == "collections"


def is_generated(member: object) -> bool:
    """Whether this method was written by `dataclasses`, and so reads only fields and their defaults."""
    while type(member) is types.FunctionType:
        if "__create_fn__" in member.__code__.co_qualname:
            return True
        if not origins.is_trusted_function(member):
            return False
        if origins.module_name_of(member) == "dataclasses" and "__wrapped__" not in vars(member):
            return True
        member = vars(member).get("__wrapped__")
    return False
