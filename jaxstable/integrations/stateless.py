"""Libraries that keep all that they give to a trace in their instances, which are walked like any others."""

from jaxstable.capture.rules import LibraryRule

# Their globals hold parsers, registries and caches, which are large, change by themselves, and would cause retraces.
_UTILITIES = (
    "absl", "annotated_types", "attr", "attrs", "IPython", "matplotlib", "omegaconf", "pandas", "pydantic",
    "pydantic_core", "rich", "tqdm", "treescope", "typing_extensions", "wadler_lindig", "yaml",
)  # fmt: skip
# Their globals are constant tables. To check those would take many times as long as a small solve.
_SOLVERS = ("blackjax", "diffrax", "jaxopt", "lineax", "mujoco", "optimistix")
_OUTWARD = ("absl.logging", "IPython", "matplotlib", "pandas", "rich", "tqdm", "treescope")


class Stateless(LibraryRule):
    """One such library."""

    def __init__(self, package: str) -> None:
        self.stateless_package = package
        # A solver's entry points are under `eqx.filter_jit`, where its user cannot put `stable_jit`.
        self.switches_transforms = package in _SOLVERS
        self.reads_environment = package == "omegaconf"  # for `${oc.env:NAME}`
        self.outward_modules = tuple(module for module in _OUTWARD if module.startswith(package))


RULES = [Stateless(package) for package in (*_UTILITIES, *_SOLVERS)]
