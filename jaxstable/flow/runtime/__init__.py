"""What rewritten code calls. With concrete values, each function here does just what Python would."""

from jaxstable.flow.paths import NEXT, Exit
from jaxstable.flow.regions.branching import resolve
from jaxstable.flow.runtime.branches import (
    and_,
    assert_,
    assign,
    both,
    branch,
    chain,
    choose,
    either,
    finish,
    nothing,
    or_,
    sequence,
)
from jaxstable.flow.runtime.calls import callee, callee_item
from jaxstable.flow.runtime.exceptions import Context, check_caught, check_raised, exception, shown
from jaxstable.flow.runtime.handed import rewritten
from jaxstable.flow.runtime.indexing import item
from jaxstable.flow.runtime.iterables import iterable
from jaxstable.flow.runtime.loops import fold, for_loop, while_loop
from jaxstable.flow.runtime.operators import compare
from jaxstable.flow.runtime.scalars import check_update, not_, opposite, store_into, subject, truth
from jaxstable.flow.runtime.strings import field, joined, remainder

__all__ = [
    "BREAK", "CONTINUE", "NEXT", "Context", "Exit", "and_", "assert_", "assign", "both", "branch", "callee",
    "callee_item", "chain", "check_caught", "check_raised", "check_update", "choose", "compare", "either", "exception",
    "field", "finish", "fold", "for_loop", "item", "iterable", "joined", "not_", "nothing", "opposite", "or_",
    "remainder", "resolve", "rewritten", "sequence", "shown", "store_into", "subject", "truth", "while_loop",
]  # fmt: skip

BREAK = Exit("break")
CONTINUE = Exit("continue")
