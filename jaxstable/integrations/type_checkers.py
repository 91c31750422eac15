"""beartype and jaxtyping: their decorators take `*args`, but look only at the arguments that have annotations."""

from types import FunctionType

from jaxstable import origins
from jaxstable.capture.rules import LibraryRule


class Beartype(LibraryRule):
    """It generates the source of each wrapper."""

    stateless_package = "beartype"

    def only_checks_types(self, function: FunctionType) -> bool:
        return function.__code__.co_filename.startswith("<@beartype(")


class Jaxtyping(LibraryRule):
    """Its settings decide only whether a mismatch raises."""

    stateless_package = "jaxtyping"
    environment_prefixes = ("JAXTYPING_",)

    def only_checks_types(self, function: FunctionType) -> bool:
        return origins.module_name_of(function) == "jaxtyping._decorator"


RULES = [Beartype(), Jaxtyping()]
