"""Turns a plan into functions that run its checks. To read one, pass it to `inspect.getsource`."""

import builtins
import dataclasses
import functools
import itertools
import linecache
import types
import weakref
from collections.abc import Callable, Mapping, Sequence

from jaxstable.capture import objects, values
from jaxstable.capture.sources import Source
from jaxstable.compat import config, traces
from jaxstable.compat.classes import ArrayImpl
from jaxstable.guards import code, comparisons
from jaxstable.guards.miss import Miss
from jaxstable.guards.plan import AttributeWrites, CopyOf, Operand, Plan, Stored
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

_DIRECT = """\
def direct(fun, /, *args, **kwargs):
    while True:
        try:
{checks}
        except Exception:
            break
        try:
            result = program({operands})
        except ValueError as error:
            failure = error
        else:
            row.served += 1
{finish}
        return on_error(failure, row, fun, args, kwargs)
    return on_miss(fun, args, kwargs)
"""

_HELPERS = {
    "__builtins__": builtins,  # NumPy imports through the caller's frame
    "Miss": Miss,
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
    "items_differ": comparisons.items_differ,
    "dict_differs": comparisons.dict_differs,
    "instance_dict": objects.instance_dict,
    "read": objects.read,
}
_serial = itertools.count()


@dataclasses.dataclass(frozen=True)
class DirectForm:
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


@dataclasses.dataclass(frozen=True)
class Guard:
    """The generated forms of one plan."""

    # `check(fun, args, kwargs, then)` returns a `Miss`, or else `then(*operands)`.
    check: Callable
    direct: DirectForm | None


def generate(
    plan: Plan,
    operands: Sequence[Operand],
    given: Sequence[Source] | None = None,
    writes: AttributeWrites | None = None,
) -> Guard:
    """With `given`, the operands start with `fun, args, kwargs` and a tuple of the objects at those sources."""
    passed = [each.source if isinstance(each, CopyOf) else each for each in operands if not isinstance(each, Stored)]
    checked = [source for check in plan.checks for source in code.sources_read_by(check)]
    out = BodyWriter(plan.known, [*checked, *passed, *(given or ())])
    for check in plan.checks:
        code.write_check(out, check)
    arguments = [_operand(out, operand) for operand in operands]
    header = []
    if given is not None:
        header = ["fun, args, kwargs", f"({''.join(f'{out.variable(source)}, ' for source in given)})"]
    finish = ["return result"] if writes is None else _write_statements(out, writes, header[1])

    namespace, call = {**_HELPERS, **out.constants}, ", ".join([*header, *arguments])
    check_function = _function(_GUARD.format(checks=_guard_body(out), operands=call), namespace, out.users_names)
    if len(out.lines) > _MAX_DIRECT_LINES:
        return Guard(check_function, None)
    if writes is not None:
        call = ", ".join(arguments)
    direct_text = _DIRECT.format(
        checks=_direct_body(out), operands=call, finish="\n".join(_INDENT + line for line in finish)
    )
    direct = DirectForm(direct_text, check_function.__globals__, out.users_names, makes_writes=writes is not None)
    return Guard(check_function, direct)


def _write_statements(out: BodyWriter, writes: AttributeWrites, given: str) -> list[str]:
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
    return [check, *stores, f"return {output(writes.result)}"]


def _operand(out: BodyWriter, operand: Operand) -> str:
    if isinstance(operand, Stored):
        return out.constant(operand.array)
    if isinstance(operand, CopyOf):
        return f"{out.variable(operand.source)}.copy()"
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
    filename = f"<jaxstable guard {next(_serial)}>"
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
