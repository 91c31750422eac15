"""The lines of Python for each kind of check. With `writer` and `generate`, this is all that writes source text."""

import gc
import threading
from collections.abc import Iterator
from typing import assert_never

import numpy as np

from jaxstable.capture.rules import DefaultSigns
from jaxstable.capture.sources import ARGS, ATTR, BRANCH, ITEM, KWARGS, MEMBER, Source, Step
from jaxstable.compat import traces
from jaxstable.compat.classes import ArrayImpl
from jaxstable.guards import plan, trees
from jaxstable.guards.plan import Check
from jaxstable.guards.writer import BodyWriter, Test


def sources_read_by(check: Check | trees.Tree) -> Iterator[Source]:
    if isinstance(check, plan.Distinct):
        yield from check.sources
    elif isinstance(check, plan.IsAbsent):
        yield check.source.parent
    elif not isinstance(check, plan.SurroundingsCheck):
        yield check.source
    if isinstance(check, plan.SameAs):
        yield check.earlier
    elif isinstance(check, plan.BoundToParent):
        yield check.source.parent


def write_check(out: BodyWriter, check: Check | trees.Tree) -> None:
    if isinstance(check, trees.Tree):
        _write_tree(out, check)
    elif isinstance(check, plan.ValueCheck):
        _write_value_check(out, check)
    elif isinstance(check, plan.ArrayCheck):
        _write_array_check(out, check)
    elif isinstance(check, plan.ContainerCheck):
        _write_container_check(out, check)
    else:
        _write_surroundings_check(out, check)


def _write_tree(out: BodyWriter, tree: trees.Tree) -> None:
    reader = trees.Reader(tree)
    members = out.assign(f"{out.constant(reader.read)}({out.variable(tree.source)})")
    out.fail_if(f"type({members}) is not list", f"{members}.found")
    for position, source in enumerate(reader.sources):
        out.place(source, f"{members}[{position:d}]")


def _write_surroundings_check(out: BodyWriter, check: plan.SurroundingsCheck) -> None:
    match check:
        case plan.SameContext(context, prng_impl):
            out.lines.append(Test(f"(context := trace_context()) != {out.constant(context)}", "context", None))
            out.fail_if(f"prng_impl.value != {out.constant(prng_impl)}", "prng_impl.value")
        case plan.AtTopLevel():
            out.fail_if("not is_top_level()")
        case plan.Holds(condition):
            out.fail_if(f"not {out.constant(condition)}()")
        case plan.SameFlags(table, expected, is_whole):
            if is_whole:
                out.fail_if(f"{out.constant(table)} != {out.constant(expected)}")
            else:
                for name, flag in expected.items():
                    out.fail_if(f"{out.constant(table)}[{out.constant(name)}] is not {out.constant(flag)}")
        case plan.ThreadStateIsDefault(read, signs):
            is_set = f"{out.constant(read)}() is not None"
            out.fail_if(is_set if signs is None else f"({_any_sign_fails(out, signs)}) and {is_set}")
        case plan.Distinct(sources, count):
            names = [out.variable(source) for source in sources]
            if len(names) == count == 2:
                out.fail_if(f"{names[0]} is {names[1]}")
            else:
                out.fail_if(f"len(set(map(id, ({', '.join(names)})))) != {count:d}")
        case _:
            assert_never(check)


def _any_sign_fails(out: BodyWriter, signs: DefaultSigns) -> str:
    tests = [f"{out.constant(threading.get_ident)}() != {out.constant(signs.thread)}"]
    for container, key, default in signs.items:
        tests.append(f"{out.constant(container)}[{out.constant(key)}] is not {out.constant(default)}")
    return " or ".join([*tests, *map(out.constant, signs.empty)])


def _write_value_check(out: BodyWriter, check: plan.ValueCheck) -> None:
    match check:
        case plan.SameObject(source, expected):
            if expected.is_weak:  # a dead reference gives None
                value = out.read(source)
                out.fail_if(f"{value} is not {out.identity(expected)} or {value} is None", value)
            else:
                value = out.read_last(source)
                out.fail_if(f"{value} is not {out.identity(expected)}", value)
                out.settle(source, expected)
        case plan.HeldByProgram(source, held):
            out.fail_if(f"{out.read(source)} is not {out.constant(held)}")
        case plan.SameAs(source, earlier):
            out.fail_if(f"{out.read(source)} is not {out.read(earlier)}")
        case plan.SameValue(source, constant, equivalents):
            value = out.read(source)
            tests = [f"{value} is not {out.constant(constant)}"]
            if constant is not None and type(constant) is not bool:
                tests += [f"differs({value}, {out.constant(each)})" for each in (constant, *equivalents)]
            out.fail_if(" and ".join(tests), value)
        case plan.IsAbsent(source, in_plain_dict):
            parent = out.read(source.parent)
            if in_plain_dict:
                out.fail_if(f"{out.constant(source.step.key)} in {parent}")
            else:
                out.fail_if(f"read({parent}, {out.constant(source.step)}) is not MISSING")
        case plan.HasType(source, expected):
            if source not in (ARGS, KWARGS):  # which Python itself makes
                value = out.read(source)
                out.fail_if(f"type({value}) is not {out.identity(expected)}", f"type({value})")
        case plan.SameCode(source, code):
            value, expected_code = out.variable(source), out.constant(code)
            if out.known_object(source) is None:
                out.fail_if(f"type({value}) is not FunctionType", f"type({value})")
            found = f"{value}.__code__"
            out.fail_if(f"{found} is not {expected_code} and code_differs({found}, {expected_code})", found)
        case plan.BoundToParent(source):
            value = out.variable(source)
            out.fail_if(f"type({value}) is not MethodType or {value}.__self__ is not {out.read(source.parent)}")
        case plan.SameOptions(source, read, options):
            out.fail_if(f"{out.constant(read)}({out.read(source)}) != {out.constant(options)}")
        case _:
            assert_never(check)


def _write_container_check(out: BodyWriter, check: plan.ContainerCheck) -> None:
    source = check.source
    value = out.variable(source)
    match check:
        case plan.HasLength(_, length, base):
            items = value if base is None else f"tuple({out.constant(vars(base)['__iter__'])}({value}))"
            steps = [Step(ITEM, position) for position in range(length)]
            # To unpack checks the length too. Only the guard's own form has a use for the hint of a miss.
            _fail_unless_length(out, items, length, when_direct=not out.needs_any(source, steps))
            out.unpack(source, steps, items)
        case plan.HasKeySet(_, keys):
            _fail_unless_length(out, value, len(keys))  # the check of each value looks up its key
        case plan.HasKeys(_, keys, steps, base):
            _write_keys(out, value, keys, base)
            items = f"{value}.values()" if base is None else f"{out.constant(base.values)}({value})"
            out.unpack(source, steps, items)
        case plan.HasAttributes(_, names, is_ordered, overrides_getattribute):
            fields = out.assign(f"instance_dict({value})" if overrides_getattribute else f"{value}.__dict__")
            if is_ordered:
                _write_keys(out, fields, names, None)
                out.unpack(source, [Step(ATTR, name) for name in names], f"{fields}.values()")
            else:
                _fail_unless_length(out, fields, len(names))
                out.read_parts_from(source, ATTR, fields)
        case plan.HasMembers(_, count):
            cls = out.known_object(source)
            if cls is None or cls.is_weak:
                members = out.assign(f"{value}.__dict__")
            else:  # the dict behind the class's read-only view of it is never replaced, and is quicker to read
                members = out.constant(gc.get_referents(vars(cls.get()))[0])
            _fail_unless_length(out, members, count)
            out.read_parts_from(source, MEMBER, members)
        case plan.Flattens(_, flatten, count):
            children = out.flatten(source, f"{out.constant(flatten)}({value})")
            if count:
                out.unpack(source, [Step(BRANCH, position) for position in range(count)], children)
            else:
                out.fail_if(f"tuple({children})")
        case plan.SameItems(_, keys, constants):
            if keys is None:
                out.fail_if(f"items_differ({value}, {out.constant(constants)})")
            else:
                out.fail_if(f"dict_differs({value}, {out.constant(keys)}, {out.constant(constants)})")
        case plan.EqualTable(_, expected):
            out.fail_if(f"{value} != {out.constant(expected)}")
        case _:
            assert_never(check)


def _fail_unless_length(out: BodyWriter, container: str, length: int, when_direct: bool = True) -> None:
    failed = f"len({container}) != {length:d}" if length else container
    out.lines.append(Test(failed, f"len({container})", failed if when_direct else None))


def _write_keys(out: BodyWriter, mapping: str, keys: tuple | None, base: type[dict] | None) -> None:
    if keys is None:
        return
    found = f"tuple({mapping})" if base is None else f"tuple({out.constant(base.keys)}({mapping}))"
    if not keys and base is None:
        out.fail_if(mapping)
    elif all(type(key) is str for key in keys):
        out.fail_if(f"{found} != {out.constant(keys)}", found)
    else:
        out.fail_if(f"differs({found}, {out.constant(keys)})", found)


def _write_array_check(out: BodyWriter, check: plan.ArrayCheck) -> None:
    """Most have a quick test that the usual value passes, and call a full comparison only if that fails."""
    value = out.variable(check.source)
    match check:
        case plan.ArrayOfType(_, aval, cls, key_type, is_argument, checked_by_program, refuses_wide):
            full = f"array_differs({value}, {out.constant(aval)})"
            if is_argument:
                full = f"argument_differs({value}, {out.constant(aval)}, {refuses_wide})"
            if key_type is None:
                quick = f"type({value}) is not ArrayImpl or {value}.{traces.AVAL_ATTRIBUTE} is not {out.constant(aval)}"
            else:
                quick = (
                    f"type({value}) is not {out.constant(cls)} or key_data_type({value}) != {out.constant(key_type)}"
                )
            failed = when_direct = f"({quick}) and {full}"
            if checked_by_program and cls is ArrayImpl:
                when_direct = f"type({value}) is not ArrayImpl and {full}"
            out.lines.append(Test(failed, value, when_direct))
        case plan.NumpyOfType(_, aval, dtype, is_argument, refuses_wide):
            failed = (
                f"type({value}) is not {out.constant(np.ndarray)} or {value}.shape != {out.constant(aval.shape)}"
                f" or {value}.dtype != {out.constant(dtype)}"
            )
            if is_argument:
                failed = f"({failed}) and argument_differs({value}, {out.constant(aval)}, {refuses_wide})"
            out.fail_if(failed, value)
        case plan.ScalarOfType(_, aval, cls, accepts_arrays):
            failed = f"type({value}) is not {out.constant(cls)}"
            if accepts_arrays:
                failed += f" and argument_differs({value}, {out.constant(aval)})"
            out.fail_if(failed, f"type({value})")
        case plan.SameBuffer(_, saved, frozen):
            failed = f"numpy_differs({value}, {out.constant(saved)})"
            if frozen is not None:
                failed = f"not is_still_frozen({value}, {out.constant(frozen)}, {out.constant(saved)}) and {failed}"
            out.fail_if(failed)
        case plan.SameArray(_, reference, aval, contents):
            is_another = f"{value} is not {out.constant(reference)}() or {value} is None"
            out.fail_if(f"({is_another}) and contents_differ({value}, {out.constant(aval)}, {out.constant(contents)})")
        case _:
            assert_never(check)
