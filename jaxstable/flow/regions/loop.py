"""A Python loop, as the stages of `loops` and `rolling` see it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxstable.flow import session
from jaxstable.flow.numbers.cases import Condition
from jaxstable.flow.paths import Exit
from jaxstable.flow.regions import branching
from jaxstable.flow.regions.branching import Block
from jaxstable.flow.regions.choices import Ending
from jaxstable.flow.regions.scope import Scope
from jaxstable.flow.session import Construct

DONE = Exit("done")  # the test failed, so `else` runs


class Loop(NamedTuple):
    """A `while`, or a `for` with its position kept in a variable of `test` and `body`."""

    construct: Construct
    test: Callable[[], Condition]
    body: Block
    reaches: Sequence[object]  # the user's code that `test` and `body` call
    isolates_body: bool  # it can be left from inside a `try` or `with`
    has_else: bool
    is_endless: bool = False  # its test always holds
    length: int | None = None  # the most iterations that there can be, if Python knows

    def iterate(self) -> Ending:
        if self.isolates_body and session.is_active():
            return branching.isolate(self.construct, self.body, Scope(self.reaches))
        return self.body()

    def go_on(self, ending: Ending, rest: Block) -> Ending:
        """Run `rest` wherever an iteration has not left the loop."""
        return branching.then(
            self.construct, ending, {"next": lambda _: rest(), "continue": lambda _: rest()}, self.reaches
        )
