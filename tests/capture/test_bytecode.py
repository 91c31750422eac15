"""The code under test is given as text, and is compiled but never run."""

import inspect
import textwrap

import pytest

from jaxstable.capture.bytecode import summarize
from jaxstable.capture.sources import ATTR, ITEM, Step
from jaxstable.capture.usage import WHOLE, DottedName, Use


def only_code_in(code):
    (inner,) = filter(inspect.iscode, code.co_consts)
    return inner


def code_of(body, parameters="a, b"):
    """A function with these parameters, in which `free` is a free variable and all other names are globals."""
    text = f"def outer(free):\n def function({parameters}):\n{textwrap.indent(textwrap.dedent(body), '  ')}"
    return only_code_in(only_code_in(compile(text, "<example>", "exec")))


def summary_of(body, parameters="a, b"):
    return summarize(code_of(body, parameters))


def paths(usage, path):
    """Each access path that is used, with what is done to it."""
    found = {path: usage.uses} if usage.uses else {}
    for step, part in usage.parts.items():
        found |= paths(part, f"{path}.{step.key}" if step.how == ATTR else f"{path}[{step.key!r}]")
    return found


def uses_of_a(body):
    return paths(summary_of(body).parameter(0), "a")


# Attributes and subscripts


def test_an_unused_parameter_is_neither_read_nor_written():
    unused = summary_of("return b").parameter(0)
    assert not unused.is_read and not unused.is_written


def test_only_the_end_of_a_chain_of_attributes_is_used():
    assert uses_of_a("return a.config.depth, a.config.width, a.name") == {
        "a.config.depth": {Use.WHOLE},
        "a.config.width": {Use.WHOLE},
        "a.name": {Use.WHOLE},
    }


def test_constant_subscripts_are_parts():
    assert uses_of_a("return a['layers'][0].size") == {"a['layers'][0].size": {Use.WHOLE}}


def test_an_attribute_and_an_item_of_one_name_are_two_parts():
    assert list(summary_of("return a.x, a['x']").parameter(0).parts) == [Step(ATTR, "x"), Step(ITEM, "x")]


@pytest.mark.parametrize("key", ["b", "b + 1", "key()", "1.0", "True", "None", "0, 1"])
def test_any_other_subscript_stands_for_all_items(key):
    assert uses_of_a(f"return a.table[{key}].size") == {"a.table[Ellipsis].size": {Use.WHOLE}}


@pytest.mark.parametrize("test", ["a.x", "return a.x is None", "if a.x is not None: return b"])
def test_a_test_for_none_reads_a_value_without_looking_inside(test):
    assert uses_of_a(test) == {"a.x": {Use.TESTED}}
    assert summary_of(test).parameter(0).part(Step(ATTR, "x")).is_read


def test_a_computed_key_is_itself_used_whole():
    assert uses_of_a("return b[a.index]") == {"a.index": {Use.WHOLE}}


def test_globals_and_free_variables_are_followed_like_parameters():
    summary = summary_of("return CONFIG.depth, free['rate']")
    assert list(summary.globals) == ["CONFIG"]
    assert paths(summary.globals["CONFIG"], "CONFIG") == {"CONFIG.depth": {Use.WHOLE}}
    assert paths(summary.variables["free"], "free") == {"free['rate']": {Use.WHOLE}}


def test_more_names_than_fit_in_one_byte_are_all_followed():
    names = [f"a.field{n}" for n in range(300)]
    assert uses_of_a("\n".join(f"-{name}" for name in names)) == {name: {Use.WHOLE} for name in names}


# Aliases


def test_a_local_variable_is_an_alias_of_what_is_assigned_to_it():
    summary = summary_of("config = a.config\nreturn config.depth")
    config = summary.parameter(0).parts[Step(ATTR, "config")]
    assert config.is_read and not config.uses
    assert config.aliases == [summary.variables["config"]]
    assert paths(summary.variables["config"], "config") == {"config.depth": {Use.WHOLE}}


def test_each_value_that_a_variable_may_hold_has_it_as_an_alias():
    summary = summary_of("if flag():\n chosen = a\nelse:\n chosen = b\nreturn chosen.depth")
    assert summary.parameter(0).aliases == summary.parameter(1).aliases == [summary.variables["chosen"]]


def test_a_chained_assignment_makes_two_aliases():
    summary = summary_of("first = second = a")
    assert summary.parameter(0).aliases == [summary.variables["first"], summary.variables["second"]]


def test_a_parallel_assignment_keeps_its_values_apart():
    summary = summary_of("first, second = a, b")
    assert summary.parameter(0).aliases == [summary.variables["first"]]
    assert summary.parameter(1).aliases == [summary.variables["second"]]


# Calls


def test_a_method_call_uses_only_the_method():
    assert uses_of_a("return a.layer.apply(1)") == {"a.layer.apply": {Use.CALLED}}


@pytest.mark.parametrize(
    "call, callee, key",
    [
        ("helper(a)", DottedName(True, ("helper",)), 0),
        ("helper(1, a)", DottedName(True, ("helper",)), 1),
        ("helper(1, scale=a, shift=2)", DottedName(True, ("helper",)), "scale"),
        ("helper(1, scale=2, shift=a)", DottedName(True, ("helper",)), "shift"),
        ("helper(other(scale=1), a)", DottedName(True, ("helper",)), 1),
        ("jax.nn.relu(a)", DottedName(True, ("jax", "nn", "relu")), 0),
        ("free(b, a)", DottedName(False, ("free",)), 1),
        ("helper(1, a, *b, **b)", DottedName(True, ("helper",)), 1),
        ("free.apply(rate=a)", DottedName(False, ("free", "apply")), "rate"),
    ],
)
def test_an_argument_of_a_named_callee_is_passed_on_and_not_used(call, callee, key):
    argument = summary_of(f"return {call}").parameter(0)
    assert argument.passed_to == [(callee, key)]
    assert argument.is_read and not argument.uses


@pytest.mark.parametrize(
    "call",
    ["b(a)", "b.method(a)", "TABLE[0](a)", "make()(a)", "helper(*a)", "helper(**a)", "helper(*b, a)", "helper([a])"],
)
def test_an_argument_of_any_other_call_is_used_whole(call):
    argument = summary_of(f"return {call}").parameter(0)
    assert (argument.uses, argument.passed_to) == ({Use.WHOLE}, [])


def test_a_parameter_is_found_by_position_or_by_keyword():
    summary = summary_of("return first.x, second.x, third.x", "first, /, second, *rest, third, **others")
    assert summary.parameter(0) is summary.variables["first"]
    assert summary.parameter(1) is summary.parameter("second") is summary.variables["second"]
    assert summary.parameter("third") is summary.variables["third"]


@pytest.mark.parametrize("key", ["first", "rest", "others", "unknown"])
def test_an_argument_that_lands_in_a_starred_parameter_is_used_whole(key):
    assert summary_of("pass", "first, /, *rest, **others").parameter(key) is WHOLE


@pytest.mark.parametrize("call, position", [("free(*rest)", 1), ("free(first, 0, *rest, **others)", 3)])
def test_starred_arguments_that_are_only_passed_on_are_followed(call, position):
    usage = summary_of(f"return {call}", "first, *rest, **others").parameter(2)
    assert (usage.uses, usage.passed_to) == (set(), [(DottedName(False, ("free",)), position)])


@pytest.mark.parametrize("body", ["free(*rest); return rest[0]", "return first(*rest)", "return free(rest)"])
def test_starred_arguments_with_any_other_use_are_used_whole(body):
    assert summary_of(body, "first, *rest").parameter(1) is WHOLE


def test_super_in_a_method_is_a_part_of_the_instance():
    class Layer:
        def apply(self):
            return super().apply()

    assert paths(summarize(Layer.apply.__code__).parameter(0), "self") == {"self[None].apply": {Use.CALLED}}


def test_any_other_super_uses_the_whole_instance():
    assert uses_of_a("return super().apply(b)") == {"a": {Use.WHOLE}}


# Operands


@pytest.mark.parametrize("symbol", ["+", "-", "*", "/", "//", "**", "@", "&", "|", "^", "<", "<=", ">", ">="])
def test_both_sides_of_arithmetic_and_of_an_ordering_are_operands(symbol):
    assert uses_of_a(f"return a.left {symbol} a.right") == {"a.left": {Use.OPERAND}, "a.right": {Use.OPERAND}}


@pytest.mark.parametrize("symbol", ["==", "!=", "%", "<<", "in", "is"])
def test_both_sides_of_other_operators_are_used_whole(symbol):
    assert uses_of_a(f"return a.left {symbol} a.right") == {"a.left": {Use.WHOLE}, "a.right": {Use.WHOLE}}


def test_adding_an_integer_makes_an_operand_too():
    assert uses_of_a("return a.count + 1") == {"a.count": {Use.OPERAND}}


def test_only_the_left_of_an_augmented_assignment_may_change_in_place():
    summary = summary_of("a *= b")
    left, right = summary.parameter(0), summary.parameter(1)
    assert (left.in_place, left.uses) == (True, {Use.WHOLE})
    assert (right.in_place, right.uses) == (False, {Use.OPERAND})


# Writes


@pytest.mark.parametrize(
    "statement, path",
    [
        ("a.count += 1", "a.count"),
        ("a.count = a.count + 2", "a.count"),
        ("a.counts['calls'] += 1", "a.counts['calls']"),
        ("a[0] += 1", "a[0]"),
    ],
)
def test_a_counter_is_written_and_not_read(statement, path):
    assert uses_of_a(statement) == {path: {Use.WRITTEN, Use.COUNTED}}


@pytest.mark.parametrize(
    "declaration, table", [("global", lambda summary: summary.globals), ("nonlocal", lambda summary: summary.variables)]
)
def test_a_counter_in_a_variable_is_written_and_not_read(declaration, table):
    counter = table(summary_of(f"{declaration} free\nfree += 1"))["free"]
    assert counter.is_written and not counter.is_read


@pytest.mark.parametrize(
    "body",
    [
        "a.count += 1\nreturn a.count",
        "a.count += b",
        "a.count += 1.0",
        "a.count *= 2",
        "b.count = a.count = a.count + 1",
        "a.count = local = a.count + 1",
    ],
)
def test_a_counter_whose_value_goes_anywhere_else_is_read(body):
    counter = summary_of(body).parameter(0).parts[Step(ATTR, "count")]
    assert counter.is_written and counter.is_read


def test_a_value_that_is_stored_in_an_object_is_used_whole():
    assert uses_of_a("b.saved = a.config") == {"a.config": {Use.WHOLE}}


# Nested code


@pytest.mark.parametrize(
    "body",
    [
        "return lambda: a.depth",
        "return lambda: lambda: a.depth",
        "def inner():\n return a.depth\nreturn inner",
        "return [a.depth for _ in b]",
        "return (a.depth for _ in b)",
        "class Inner:\n def method(self):\n  return a.depth\nreturn Inner",
    ],
)
def test_a_use_in_nested_code_counts_for_the_outer_variable(body):
    assert uses_of_a(body) == {"a.depth": {Use.WHOLE}}


def test_a_parameter_of_a_nested_function_is_another_variable():
    assert uses_of_a("return a.outer, lambda a: a.inner") == {"a.outer": {Use.WHOLE}}


def test_globals_of_nested_functions_and_class_bodies_are_listed():
    summary = summary_of("class Inner:\n size = SIZE\nreturn lambda: CONFIG.depth")
    assert summary.globals["SIZE"].uses == {Use.WHOLE}
    assert paths(summary.globals["CONFIG"], "CONFIG") == {"CONFIG.depth": {Use.WHOLE}}


@pytest.mark.parametrize(
    "body, modules",
    [
        ("return a", set()),
        ("import json, os.path", {"json", "os", "os.path"}),
        ("from package.module import name as other", {"package.module"}),
        ("from . import sibling", {"."}),
        ("from ..parent import name", {"..parent"}),
        ("def inner():\n import json", {"json"}),
    ],
)
def test_imports_are_listed(body, modules):
    assert set(summary_of(body).imports) == modules


@pytest.mark.parametrize("body", ["from lab import config", "import lab.config as config"])
def test_what_is_imported_is_followed(body):
    module = summary_of(f"{body}\nreturn config.depth").imports["lab"]
    (variable,) = module.parts[Step(ATTR, "config")].aliases
    assert not module.reading_uses and paths(variable, "config") == {"config.depth": {Use.WHOLE}}


def test_names_and_strings_are_listed_at_any_depth():
    summary = summary_of("return a.__scales__, lambda: getattr(b, '__unit__'), [each for each in ('x', 'y')]")
    assert summary.names >= {"__scales__", "__unit__", "x", "y"}


# Flags

FLAGS = ("may_write", "tests_identity", "tests_types", "catches_errors", "reads_frame")


@pytest.mark.parametrize(
    "body, flags",
    [
        ("local = a.x * b\nlocal += 1\ndel local", []),
        ("a.x = 1", ["may_write"]),
        ("a[b] = 1", ["may_write"]),
        ("a[1:b] = ()", ["may_write"]),
        ("del a.x", ["may_write"]),
        ("del a[0]", ["may_write"]),
        ("global G\nG = 1", ["may_write"]),
        ("global G\ndel G", ["may_write"]),
        ("nonlocal free\nfree = 1", ["may_write"]),
        ("a.append(1)", ["may_write"]),
        ("setattr(a, 'x', 1)", ["may_write"]),
        ("np.add(a, 1, out=b)", ["may_write"]),
        ("return a is None", []),
        ("return a is b", ["tests_identity"]),
        ("return a is not SENTINEL", ["tests_identity"]),
        ("return id(a)", ["tests_identity"]),
        ("return a is True", ["tests_types"]),
        ("return False is not a", ["tests_types"]),
        ("match a:\n case int():\n  return 1", ["tests_types"]),
        ("match a:\n case [first]:\n  return first", ["tests_types"]),
        ("raise ValueError(a)", []),
        ("try:\n a()\nexcept ValueError:\n pass", ["catches_errors"]),
        ("with a:\n b()", ["catches_errors"]),
        ("return vars(a)", []),
        ("return vars()", ["reads_frame"]),
    ],
)
@pytest.mark.parametrize("is_nested", [False, True])
def test_flags(body, flags, is_nested):
    summary = summary_of(f"def inner(a, b):\n{textwrap.indent(body, ' ')}" if is_nested else body)
    assert [flag for flag in FLAGS if getattr(summary, flag)] == flags


# What the simulation does not follow


@pytest.mark.parametrize(
    "body",
    [
        "return helper(a.config if flag() else b).depth, 1",
        "return helper((a.config or b).depth)",
        "return helper((b or a.config).depth)",
        "return helper(a.config, 1 if b else 2)",
        "if a.config:\n return 1",
        "for each, other in a.config:\n pass",
    ],
)
def test_a_value_that_is_on_the_stack_at_a_jump_is_used_whole(body):
    # Python may copy a short ending into each arm, so one long enough to stay shared is added.
    padded = body.replace("return helper", "result = helper") + "\nfor _ in b:\n result = other(1, 2, 3)"
    assert Use.WHOLE in uses_of_a(padded)["a.config"]


@pytest.mark.parametrize(
    "body",
    [
        "return f'{a.config}'",
        "return {'key': a.config}",
        "return {a.config}",
        "return [a.config]",
        "return [*a.config]",
        "return -a.config",
        "return not a.config",
        "first, second = a.config",
        "yield a.config",
        "raise a.config",
        "del a.config.depth",
        "with a.config:\n pass",
        "return lambda default=a.config: default",
    ],
)
def test_an_instruction_that_is_not_followed_uses_its_input_whole(body):
    assert uses_of_a(body) == {"a.config": {Use.WHOLE}}


def test_deleting_a_variable_reads_and_writes_it():
    summary = summary_of("nonlocal free\nglobal G\ndel free, G")
    assert summary.variables["free"].uses == summary.globals["G"].uses == {Use.WHOLE, Use.WRITTEN}


def test_code_is_summarized_once():
    code = code_of("return a.depth")
    assert summarize(code) is summarize(code)
