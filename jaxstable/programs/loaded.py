"""A program that another process has made. It has the executables that are on disk, and no jaxpr."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxstable.compat import config, jits, originals
from jaxstable.compat.classes import Aval
from jaxstable.compat.devices import Devices
from jaxstable.programs.placement import Placement
from jaxstable.programs.program import Observer, Program, Shelf, Signature, operand_names
from jaxstable.programs.running import NotStored


class Description(NamedTuple):
    """What a caller needs to know of a program, as data."""

    name: str
    labels: Sequence[str | None]  # see `Draft`
    signature: Signature
    argument_types: tuple[Aval, ...]  # that it checks
    has_dropped_rules: bool
    fixed_devices: Devices | None
    used: frozenset[int]
    schedule: object

    @classmethod
    def of(cls, program: Program) -> "Description":
        assert program.accepts is not None
        return cls(
            program.name,
            program.labels,
            program.signature._replace(context=()),
            program.accepts[1:],
            program.has_dropped_rules,
            program.placement.fixed,
            frozenset(program.placement.used),
            program.schedule,
        )


def no_jaxpr() -> Callable:
    """A new function to jit in place of one that would need the jaxpr."""

    def refuse(*operands: object) -> None:
        raise NotStored

    return refuse


class LoadedProgram(Program):
    """A program from disk, for direct calls in the present trace context. To trace it raises `NotStored`."""

    is_loaded = True

    def __init__(self, description: Description, shelf: Shelf, observer: Observer) -> None:
        # `Program.__init__` needs a trace. So this has no `jaxpr`, `key`, `holes` or `literal_values`, and whoever
        # wants one of those asks `is_loaded` first.
        signature = description.signature._replace(context=config.trace_context(), inlines_when_staged=False)
        self.name = description.name
        self.labels = description.labels
        self.signature = signature
        self.accepts = signature.context, *description.argument_types
        self.has_dropped_rules = description.has_dropped_rules
        self.schedule = description.schedule
        self.callbacks, self.rules, self.has_effects = [], [], False
        self.shelf, self.observer, self.variants = shelf, observer, {}
        fixed, used = description.fixed_devices, description.used
        self.placement = Placement(signature.argument_count, signature.embedded, fixed, lambda: used)
        function = no_jaxpr()
        function.__name__ = function.__qualname__ = self.name
        jits.name_inputs(function, self.name, operand_names(self.labels))
        jitted = originals.jit(function, donate_argnums=signature.donated)
        self._use(jitted, jitted)
