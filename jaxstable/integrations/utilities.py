"""Libraries for configuration, tables, checks and output. All that they give to a trace is in their instances.

Their globals hold parsers, registries and caches, which are large, change by themselves, and would keep a call on
retraces. Their instances are walked like any others.
"""

from jaxstable.capture.rules import LibraryRule

_PACKAGES = (
    "absl", "annotated_types", "attr", "attrs", "IPython", "matplotlib", "omegaconf", "pandas", "pydantic",
    "pydantic_core", "rich", "tqdm", "treescope", "typing_extensions", "wadler_lindig", "yaml",
)  # fmt: skip


class Utility(LibraryRule):
    """One such library."""

    def __init__(self, package: str) -> None:
        self.stateless_package = package


RULES = [Utility(package) for package in _PACKAGES]
