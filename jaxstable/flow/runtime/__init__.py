"""What rewritten code calls. With concrete values, each function here does just what Python would."""

from jaxstable.flow.paths import NEXT, Exit
from jaxstable.flow.regions.branching import resolve
from jaxstable.flow.runtime.branches import and_, assert_, assign, branch, chain, choose, finish, nothing, or_, sequence
from jaxstable.flow.runtime.calls import append_converted, callee, callee_item, format_with, rewritten
from jaxstable.flow.runtime.exceptions import check_caught, check_raised, context, exception, shown, written
from jaxstable.flow.runtime.iterables import iterable
from jaxstable.flow.runtime.loops import fold, for_loop, while_loop
from jaxstable.flow.runtime.operators import as_index, compare, item
from jaxstable.flow.runtime.scalars import (
    arithmetic,
    as_number,
    check_update,
    concrete,
    exponent,
    not_,
    opposite,
    power,
    store_into,
    subject,
    truth,
)

__all__ = [
    "BREAK",
    "CONTINUE",
    "NEXT",
    "Exit",
    "and_",
    "append_converted",
    "arithmetic",
    "as_index",
    "as_number",
    "assert_",
    "assign",
    "branch",
    "callee",
    "callee_item",
    "chain",
    "check_caught",
    "check_raised",
    "check_update",
    "choose",
    "compare",
    "concrete",
    "context",
    "exception",
    "exponent",
    "finish",
    "fold",
    "for_loop",
    "format_with",
    "item",
    "iterable",
    "not_",
    "nothing",
    "opposite",
    "or_",
    "power",
    "resolve",
    "rewritten",
    "sequence",
    "shown",
    "store_into",
    "subject",
    "truth",
    "while_loop",
    "written",
]  # fmt: skip

BREAK = Exit("break")
CONTINUE = Exit("continue")
