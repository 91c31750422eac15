"""beartype and jaxtyping: their decorators take `*args`, but look only at the arguments that have annotations."""

from collections.abc import Collection
from types import FunctionType

from jaxstable import origins
from jaxstable.capture.rules import ClassRule, LibraryRule


class Beartype(LibraryRule):
    """It generates the source of each wrapper."""

    stateless_package = "beartype"
    generated_prefixes = ("__beartype_object_",)

    def only_checks_types(self, function: FunctionType) -> bool:
        return function.__code__.co_filename.startswith("<@beartype(")


class BeartypeSettings(ClassRule):
    """The rule for beartype's settings. They keep their own hash, which differs in each process."""

    def applies_to(self, cls: type) -> bool:
        return origins.package_of(str(cls.__module__)) == "beartype" and "_hash" in vars(cls)

    def unread_attributes(self, instance: object) -> Collection[str]:
        return ("_hash",)


class Jaxtyping(LibraryRule):
    """Its settings decide only whether a mismatch raises."""

    stateless_package = "jaxtyping"
    environment_prefixes = ("JAXTYPING_",)

    def only_checks_types(self, function: FunctionType) -> bool:
        return origins.module_name_of(function) == "jaxtyping._decorator"


RULES = [Beartype(), BeartypeSettings(), Jaxtyping()]
