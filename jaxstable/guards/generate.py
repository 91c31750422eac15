"""Turns a plan into functions that run its checks. To read one, pass it to `inspect.getsource`."""

import builtins
import functools
import itertools
import linecache
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jaxstable import origins
from jaxstable.capture import objects, values
from jaxstable.capture.sources import CLOSURE, FUN, GLOBALS, ROOT, Source, Step
from jaxstable.compat import config, traces
from jaxstable.compat.classes import ArrayImpl
from jaxstable.guards import code, comparisons, trees
from jaxstable.guards.mirror import Mirror
from jaxstable.guards.miss import RECOVERABLE, Miss
from jaxstable.guards.plan import AttributeWrites, Check, CopyOf, Operand, Plan, Stored
from jaxstable.guards.writer import Assignment, BodyWriter

_MAX_DIRECT_LINES = 200  # beyond this, the saving is lost in the cost of the checks
_INDENT = " " * 12  # of the statements in the direct form

_GUARD = """\
def guard(fun, args, kwargs, then):
    try:
{checks}
    except Exception:
        return Miss(0, None)
    return then({operands})
"""

# Both direct forms have these lines. They differ in how they are called, and in what they do about an error.
_CHECK_AND_RUN = """\
    while True:
        try:
{checks}
        except Exception:
            break
        try:
            result = program({operands})"""

_DIRECT = f"""\
def direct(fun, /, *args, **kwargs):
{_CHECK_AND_RUN}
        except RECOVERABLE as error:
            failure = error
        else:
            row.served += 1
{{finish}}
        return on_error(failure, row, fun, args, kwargs)
    return on_miss(fun, args, kwargs)
"""

_IN_FRAME = f"""\
def in_frame(fun):
    cells = fun.__closure__
{_CHECK_AND_RUN}
        except Exception as error:
            if on_error(error): break
            raise
        else:
            row.served += 1
{{finish}}
    return on_miss(fun)
"""

_HELPERS = {
    "__builtins__": builtins,  # NumPy imports through the caller's frame
    "Miss": Miss,
    "RECOVERABLE": RECOVERABLE,
    "MISSING": values.MISSING,
    "ArrayImpl": ArrayImpl,
    "FunctionType": types.FunctionType,
    "MethodType": types.MethodType,
    "trace_context": config.trace_context,
    "prng_impl": config.default_prng_impl,
    "is_top_level": traces.is_top_level,
    "key_data_type": traces.key_data_type,
    "differs": values.differs,
    "code_differs": values.code_differs,
    "numpy_differs": values.numpy_differs,
    "argument_differs": comparisons.argument_differs,
    "array_differs": comparisons.array_differs,
    "contents_differ": comparisons.contents_differ,
    "is_still_frozen": comparisons.is_still_frozen,
    "items_differ": comparisons.items_differ,
    "dict_differs": comparisons.dict_differs,
    "instance_dict": objects.instance_dict,
    "read": objects.read,
}
_serial = itertools.count()


class DirectForm(NamedTuple):
    """A whole call in one Python frame: the checks, the program and the count of calls.

    It leaves the trace context and the types of arguments to the program, as JAX's dispatch checks those anyway. It is
    kept as text, because it is not worth compiling until there has been a hit.
    """

    text: str
    namespace: Mapping[str, object]
    users_names: Mapping[str, str]
    makes_writes: bool  # itself, and so calls the bare program in place of the entry's `execute`

    def compile(self, program: Callable, row: object, on_error: Callable, on_miss: Callable) -> Callable:
        names = {"program": program, "row": row, "on_error": on_error, "on_miss": on_miss}
        return _function(self.text, {**self.namespace, **names}, self.users_names)


class FrameLayout(NamedTuple):
    """Where a piece has its variables, among the cells of the frame that runs it."""

    inputs: Sequence[int]  # for each cell of the piece's own function
    outputs: Sequence[int] | int  # an only one is returned bare
    stop: int  # what the frame is told once the piece has run


class Guard(NamedTuple):
    """The generated forms of one plan."""

    # `check(fun, args, kwargs, then)` returns a `Miss`, or else `then(*operands)`.
    check: Callable
    direct: DirectForm | None
    # For a piece: a direct form that takes the frame, and reads and assigns its cells, so that no function is made.
    # It leaves the call to `on_miss(frame)` if a check fails, or if the program raises and `on_error(error)` is true.
    in_frame: Callable[[FrameLayout], DirectForm] | None = None


def generate(
    plan: Plan,
    operands: Sequence[Operand],
    given: Sequence[Source] | None = None,
    writes: AttributeWrites | None = None,
    is_piece: bool = False,
) -> Guard:
    """With `given`, the operands start with `fun, args, kwargs` and a tuple of the objects at those sources."""
    checks = trees.gather(plan.checks, operands)
    out = _new_writer(plan, checks, operands, given)
    arguments, given_tuple = _write_checks(out, checks, operands, given)
    header = [] if given is None else ["fun, args, kwargs", given_tuple]
    stores, result = _write_statements(out, writes, given_tuple)

    namespace, call = {**_HELPERS, **out.constants}, ", ".join([*header, *arguments])
    check_function = _function(_GUARD.format(checks=_guard_body(out), operands=call), namespace, out.users_names)
    if len(out.lines) > _MAX_DIRECT_LINES:
        return Guard(check_function, None)
    text = _direct_text(_DIRECT, out, arguments if writes else [call], [*stores, f"return {result}"])
    direct = DirectForm(text, check_function.__globals__, out.users_names, makes_writes=writes is not None)
    if not is_piece or any(map(_is_made_by_the_site, given or ())):
        return Guard(check_function, direct)
    return Guard(check_function, direct, functools.partial(_in_frame, plan, operands, given, writes))


def _in_frame(
    plan: Plan,
    operands: Sequence[Operand],
    given: Sequence[Source] | None,
    writes: AttributeWrites | None,
    layout: FrameLayout,
) -> DirectForm:
    needed = [check for check in plan.checks if not _is_made_by_the_site(getattr(check, "source", None))]
    checks = trees.gather(needed, operands)
    out = _new_writer(plan, checks, operands, given)
    for own, position in enumerate(layout.inputs):
        out.place(FUN.then(Step(CLOSURE, own)), f"cells[{position:d}]")
    arguments, given_tuple = _write_checks(out, checks, operands, given)
    if given is not None and writes is None:
        arguments = ["None, None, None", given_tuple, *arguments]  # a piece is never run again from its call
    stores, result = _write_statements(out, writes, given_tuple)
    if isinstance(layout.outputs, int):
        stores.append(f"cells[{layout.outputs:d}].cell_contents = {result}")
    elif layout.outputs:
        stores.append(f"{''.join(f'cells[{position:d}].cell_contents, ' for position in layout.outputs)}= {result}")
    text = _direct_text(_IN_FRAME, out, arguments, [*stores, f"return {layout.stop:d}"])
    return DirectForm(text, {**_HELPERS, **out.constants}, out.users_names, makes_writes=writes is not None)


def _is_made_by_the_site(source: Source | None) -> bool:
    """A site makes the call of its piece in the same way each time. Only the function's cells and globals can vary."""
    if source is None or source[0].how != ROOT:
        return False
    return source.is_start or not (source[1].how == CLOSURE or source[1] == GLOBALS)


def _new_writer(
    plan: Plan, checks: Sequence[Check | trees.Tree], operands: Sequence[Operand], given: Sequence[Source] | None
) -> BodyWriter:
    passed = [each.source if isinstance(each, CopyOf) else each for each in operands if not isinstance(each, Stored)]
    checked = [source for check in checks for source in code.sources_read_by(check)]
    return BodyWriter(plan.known, [*checked, *passed, *(given or ())])


def _write_checks(
    out: BodyWriter, checks: Sequence[Check | trees.Tree], operands: Sequence[Operand], given: Sequence[Source] | None
) -> tuple[list[str], str]:
    """Returns an expression for each operand, and one for the tuple of the given objects."""
    for check in checks:
        code.write_check(out, check)
    arguments = [_operand(out, operand) for operand in operands]
    return arguments, f"({''.join(f'{out.variable(source)}, ' for source in given or ())})"


def _direct_text(template: str, out: BodyWriter, arguments: Sequence[str], finish: Sequence[str]) -> str:
    indented = "\n".join(_INDENT + line for line in finish)
    return template.format(checks=_direct_body(out), operands=", ".join(arguments), finish=indented)


def _write_statements(out: BodyWriter, writes: AttributeWrites | None, given: str) -> tuple[list[str], str]:
    """Those that follow the program, and an expression for the result of the call."""
    if writes is None:
        return [], "result"

    def output(position: int | None) -> str:
        if position is None:
            return "None"
        return "result" if writes.is_single else f"result[{position:d}]"

    stores = [
        f"{out.variable(each.source)}.__dict__[{out.key(each.name)}] = {output(each.output)}" for each in writes.stores
    ]
    # A concrete array shows more quickly than `is_top_level` that no tracer is about to be stored.
    may_be_traced = " or ".join(f"type({output(each.output)}) is not ArrayImpl" for each in writes.stores)
    outputs = "(result,)" if writes.is_single else "result"
    check = f"if ({may_be_traced}) and not is_top_level(): {out.constant(writes.require_allowed)}({outputs}, {given})"
    return [check, *stores], output(writes.result)


def _operand(out: BodyWriter, operand: Operand) -> str:
    if isinstance(operand, Stored):
        return out.constant(operand.array)
    if isinstance(operand, CopyOf):
        mirror, array = Mirror(operand.aval), out.variable(operand.source)
        is_known = f"(frozen := {out.constant(mirror.frozen)}[0]).original() is {array} and not {array}.flags.writeable"
        return f"frozen.on_device if {is_known} else {out.constant(mirror.read)}({array})"
    return out.variable(operand)


def _guard_body(out: BodyWriter) -> str:
    statements = [
        line.statement if isinstance(line, Assignment) else f"if {line.failed}: return Miss({number}, {line.found})"
        for number, line in enumerate(out.lines, 1)
    ]
    return "\n".join(f"        {statement}" for statement in statements)


def _direct_body(out: BodyWriter) -> str:
    statements = []
    for line in out.lines:
        if isinstance(line, Assignment):
            statements.append(line.statement)
        elif line.failed_when_direct is not None:
            statements.append(f"if {line.failed_when_direct}: break")
    return "\n".join(_INDENT + statement for statement in statements)


@functools.lru_cache(128)
def _compile(text: str) -> types.CodeType:
    filename = f"{origins.GENERATED_FILE}guard {next(_serial)}>"
    (compiled,) = [each for each in compile(text, filename, "exec").co_consts if isinstance(each, types.CodeType)]
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    weakref.finalize(compiled, linecache.cache.pop, filename, None).atexit = False
    return compiled


def _function(text: str, namespace: Mapping[str, object], users_names: Mapping[str, str]) -> types.FunctionType:
    shared = _compile(text)
    # Each function needs its own code object anyway, as Python specialises one for a single set of globals.
    own = shared.replace(
        co_names=tuple(users_names.get(name, name) for name in shared.co_names),
        co_consts=tuple(users_names[each] if type(each) is str else each for each in shared.co_consts),
    )
    return types.FunctionType(own, {**namespace, "keeps_text_in_linecache": shared})
