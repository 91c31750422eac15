"""Makes a function of a run of steps. It closes over the variables that they read, and returns those that they assign.

Being a closure, it is cached like any other: lists and objects are the caller's own, and numbers stay Python's.
"""

import ast
import copy
import re
import types
from collections.abc import Container
from typing import NamedTuple, cast

from jaxstable.flow.host.form import HostForm, Start
from jaxstable.flow.host.steps import RESULT, TEMPORARY, Step
from jaxstable.flow.rewrite import convert, definitions, liveness, syntax
from jaxstable.flow.rewrite.liveness import Liveness
from jaxstable.flow.rewrite.syntax import Statements, assign, load
from jaxstable.flow.session import RUNTIME

BEFORE = f"{RUNTIME}before_"  # and the name of a variable that the steps both read and assign
_EXIT_TEST = f"{RUNTIME}exit_test"


class Excerpt(NamedTuple):
    """The function returns the value of the only one of `outputs`, or else a tuple of them all."""

    code: types.CodeType
    inputs: list[str]  # the variable behind each of its cells
    outputs: list[str]


def make(form: HostForm, start: Start, stop: int, bound: Container[str]) -> Excerpt:
    """A `stop` beyond the last step is for a run that ends the function, and whose output is what that returns.

    `bound` has the variables that have a value now.
    """
    sequence, unit = start.sequence, start.sequence.unit
    steps = sequence.steps[start.position : stop]
    body, pending = _nested_again(steps)
    also_live: set[str] = set()
    if stop <= len(sequence.steps) and (exit_at := exit_among(steps)):
        body, pending[steps[exit_at].exit_test or ""] = _skipping_after_exit(steps, exit_at), load(_EXIT_TEST)
        also_live.update(sequence.live_after(start.position + exit_at - 1))
    assigned = liveness.assigned([*body, *pending.values()]) - unit.globals
    if stop > len(sequence.steps):
        outputs, body = [RESULT], [*body, ast.Return(None)]
    else:
        live = (unit.locals & (also_live | sequence.live_after(stop - 1))) | _open_temporaries(steps)
        variables = sorted((assigned - unit.shared) & live)
        variables = [name for name in variables if name not in pending]
        outputs = [*pending, *variables]
        results = [*pending.values(), *map(load, variables)]
        returned = results[0] if len(results) == 1 else syntax.tuple_of(results)
        body.append(ast.copy_location(ast.Return(returned), steps[-1].in_piece))
    rebound = sorted((assigned - unit.shared) & Liveness(body).at_start)
    declarations = syntax.declarations(unit.globals, assigned & unit.shared)
    body = [*declarations, *(_taking_over(name, name in bound) for name in rebound), *body]
    function = syntax.function_definition(f"{RUNTIME}piece", syntax.parameters(), body)
    ast.fix_missing_locations(ast.copy_location(function, steps[0].in_piece))

    around = sorted({*unit.variables, *unit.temporaries, *(BEFORE + name for name in rebound)})
    code = definitions.compile_in_place(function, around, form.original, form.definition)
    convert.remember(code, form.definition._replace(node=function))
    return Excerpt(code, [name.removeprefix(BEFORE) for name in code.co_freevars], outputs)


def _taking_over(name: str, is_bound: bool) -> ast.stmt:
    """A variable may have no value yet, as when a loop is about to give it its first."""
    statement = assign(name, load(BEFORE + name))
    if is_bound:
        return statement
    return ast.Try([statement], [ast.ExceptHandler(load("NameError"), None, [ast.Pass()])], [], [])


def exit_among(steps: list[Step]) -> int | None:
    return next((position for position, step in enumerate(steps) if step.exit_test), None)


def _skipping_after_exit(steps: list[Step], exit_at: int) -> Statements:
    """The steps after the exit end with a statement, and so leave nothing pending."""
    branch, name = cast(ast.If, steps[exit_at].in_piece), steps[exit_at].exit_test or ""
    before, pending = _nested_again(steps[:exit_at])
    after, _ = _nested_again(steps[exit_at + 1 :])
    is_negated = isinstance(branch.test, ast.UnaryOp)
    stays = load(_EXIT_TEST) if is_negated else ast.UnaryOp(ast.Not(), load(_EXIT_TEST))
    added = [assign(_EXIT_TEST, pending[name]), ast.If(stays, after, [])]
    return [*before, *(ast.copy_location(statement, branch) for statement in added)]


def _open_temporaries(steps: list[Step]) -> liveness.Names:
    """Those that the steps assign for a statement which goes on after them."""
    ended = [position for position, step in enumerate(steps, 1) if step.ends_statement]
    unfinished = [step.in_piece for step in steps[max(ended, default=0) :] if step.temporary is None]
    return frozenset(name for name in liveness.assigned(unfinished) if name.startswith(TEMPORARY))


def _nested_again(steps: list[Step]) -> tuple[Statements, dict[str, ast.expr]]:
    """Put each expression back where its temporary is read, as the walk follows a name such as `jnp.sum` only there.

    Also returns the expressions that only a later step reads, in their order.
    """
    body: Statements = []
    pending: dict[str, ast.expr] = {}

    class Substitute(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return pending.pop(node.id, node) if isinstance(node.ctx, ast.Load) else node

    for step in steps:
        statement = Substitute().visit(copy.deepcopy(step.in_piece))
        if step.temporary is None:
            body.append(statement)
        else:
            pending[step.temporary] = statement.value
    return body, pending


def without_our_names(text: str) -> str:
    """For a message or a label that names the variables of a piece."""
    return re.sub(rf"`{RUNTIME}[^`]*`|{RUNTIME}\w*", "an intermediate value", text.replace(BEFORE, ""))
