"""In each example, `here` marks the statement that is asked about. Variables have names of one letter."""

import ast
import textwrap

import pytest

from jaxstable.flow.rewrite import liveness
from jaxstable.flow.rewrite.liveness import Liveness


def parse(text):
    return ast.parse(textwrap.dedent(text)).body


def letters(names):
    return "".join(sorted(name for name in names if len(name) == 1))


def at_marker(text):
    found = Liveness(parse(text))
    (live,) = [live for statement, live in found.after.items() if ast.unparse(statement) == "here"]
    return live


def live_here(text):
    return letters(at_marker(text).next)


# Simple statements


@pytest.mark.parametrize(
    "following, live",
    [
        ("pass", ""),
        ("return a", "a"),
        ("a = 1; return a", ""),
        ("a = a + b; return a", "ab"),
        ("a = b = c; return a, b", "c"),
        ("a, (b, [c]) = d; return a, b, c, e", "de"),
        ("a: int = b; return a", "b"),
        ("a: int; return a", "a"),
        ("a.field = b", "ab"),
        ("a[i] = b", "abi"),
        ("a += 1", "a"),
        ("a.field += b", "ab"),
        ("del a", "a"),
        ("a = 1; del a", ""),
        ("b and (a := 1); return a", "ab"),
        ("return a; use(b)", "a"),
        ("raise a from b; use(c)", "ab"),
        ("assert a, b; return c", "abc"),
    ],
)
def test_a_variable_is_live_if_it_may_be_read_before_it_is_assigned(following, live):
    assert live_here(f"use(z); here; {following}") == live


# Branches


def test_after_an_arm_only_what_follows_the_branch_is_live():
    text = """
        if t:
            here
        else:
            use(a)
        return b
    """
    assert live_here(text) == "b"


def test_a_variable_is_dead_before_a_branch_only_if_every_arm_assigns_it():
    text = """
        here
        if t:
            a = b = 1
        elif u:
            a = c
        else:
            a = b = 2
        return a, b
    """
    assert live_here(text) == "bctu"


def test_a_branch_without_else_may_assign_nothing():
    assert live_here("here\nif t:\n a = 1\nreturn a") == "at"


def test_an_arm_that_returns_does_not_need_what_follows():
    assert live_here("here\nif t:\n return b\nelse:\n a = 1\nreturn a") == "bt"


def test_a_match_reads_its_subject_patterns_and_guards_and_may_match_nothing():
    text = """
        here
        match s:
            case K.ONE if g:
                a = b
            case C():
                a = c = 1
                use(c)
        return a
    """
    assert live_here(text) == "CKabgs"


def test_after_a_case_the_other_cases_are_not_live():
    assert live_here("match s:\n case 1:\n  here\n case _:\n  use(a)\nreturn b") == "b"


# Loops


def test_the_next_iteration_keeps_the_test_and_carried_variables_live():
    text = """
        while t:
            b = a
            a = b + 1
            here
        return c
    """
    assert live_here(text) == "act"


def test_after_an_iteration_the_target_and_the_iterable_are_dead():
    assert live_here("for i, j in s:\n use(i, j, a)\n here") == "a"


def test_a_loop_that_may_not_run_assigns_neither_its_target_nor_its_variables():
    assert live_here("here\nfor i in s:\n a = 1\nreturn a, i") == "ais"


def test_a_target_that_is_no_variable_is_read_in_each_iteration():
    assert live_here("for a[i] in s:\n here") == "ai"


@pytest.mark.parametrize("head, test", [("while t", "t"), ("for _ in s", "")])
@pytest.mark.parametrize("jump, live", [("break", "c"), ("continue", "ab"), ("return e", "e")])
def test_break_skips_else_and_continue_goes_to_the_next_iteration(head, test, jump, live):
    text = f"""
        {head}:
            use(a)
            if flag():
                here
                {jump}
            d = 1
            use(d)
        else:
            c = b
        return c
    """
    assert live_here(text) == (live + test if jump == "continue" else live)


def test_each_way_of_leaving_a_statement_has_its_own_variables():
    text = """
        while t:
            use(a)
            here
            a = b
        else:
            c = 1
        return c
    """
    assert [letters(names) for names in at_marker(text)] == ["bt", "c", "abt", ""]


def test_a_break_in_the_else_of_an_inner_loop_leaves_the_outer_one():
    text = """
        while t:
            for i in s:
                use(a)
            else:
                here
                break
            use(b)
        return c
    """
    assert live_here(text) == "c"


def test_an_inner_loop_keeps_live_what_the_outer_one_carries():
    text = """
        for i in s:
            use(a)
            while t:
                here
    """
    assert live_here(text) == "at"


def test_what_is_live_after_an_iteration_differs_from_what_is_live_after_the_loop():
    body = parse("while t:\n a = a + 1\nreturn b")
    found = Liveness(body)
    assert (letters(found.in_loop[body[0]].next), letters(found.after[body[0]].next)) == ("abt", "b")


# Exceptions


@pytest.mark.parametrize("clause", ["except Error", "except* Error", "finally"])
def test_what_a_handler_reads_is_live_throughout_the_block(clause):
    text = f"""
        try:
            here
            a = risky()
        {clause}:
            use(a)
    """
    assert live_here(text) == "a"
    assert letters(at_marker(text).always) == "a"


@pytest.mark.parametrize("block", ["try:\n {}\nexcept Error:\n pass", "with suppress():\n {}"])
def test_an_assignment_in_a_block_that_may_swallow_an_error_may_not_happen(block):
    assert live_here(block.format("here; a = risky()") + "\nreturn a") == "a"
    assert live_here("here\n" + block.format("a = risky()") + "\nreturn a") == "a"
    assert live_here(block.format("here; return risky()") + "\nreturn a") == "a"


def test_the_else_of_a_try_follows_its_body():
    assert live_here("try:\n here\nexcept Error:\n pass\nelse:\n use(a)") == "a"


def test_finally_follows_a_handler_that_returns():
    assert live_here("try:\n risky()\nexcept Error:\n here\n return\nfinally:\n use(a)") == "a"


def test_a_break_in_a_with_block_reaches_the_code_after_the_loop():
    text = """
        for i in s:
            with manager():
                here
                break
        else:
            a = 1
        return a
    """
    assert live_here(text) == "a"


def test_a_with_statement_reads_its_managers_and_its_body():
    assert live_here("here\nwith m as a, n:\n use(b)") == "bmn"


def test_after_a_try_its_handlers_are_dead():
    assert live_here("try:\n use(a)\nexcept Error:\n use(b)\nhere\nreturn c") == "c"


# Code that runs later


@pytest.mark.parametrize(
    "definition",
    [
        "def later(): return a",
        "async def later(): return a",
        "later = lambda: a",
        "later = lambda: lambda: a",
        "later = (a for _ in range(3))",
        "class Later:\n def method(self): return a",
        "def later():\n nonlocal a\n a = 1",
        "nonlocal a",
        "global a",
    ],
)
def test_a_variable_that_other_code_can_read_is_live_everywhere(definition):
    live = at_marker(f"{definition}\nhere\na = 1\nreturn")
    assert [letters(names - {"_"}) for names in live] == ["a", "a", "a", "a"]


@pytest.mark.parametrize("comprehension", ["[a for i in s]", "{a for i in s}", "{a: 1 for i in s}"])
def test_a_comprehension_reads_at_once_and_not_later(comprehension):
    assert live_here(f"here\nuse({comprehension})") == "as"
    assert live_here(f"use({comprehension})\nhere") == ""


# Assigned names


@pytest.mark.parametrize(
    "text, names",
    [
        ("a, *b = c.field = d[i] = e", "ab"),
        ("a += 1; del b; c: int", "abc"),
        ("for a in s:\n with m as b:\n  use(c := 1)", "abc"),
        ("import a.inner, other as b\nfrom module import c", "abc"),
        ("try:\n pass\nexcept E as a:\n pass\nexcept F:\n pass", "a"),
        ("match s:\n case [a, *b, {'key': K() as c, **d}, _]:\n  pass", "abcd"),
        ("def f(p=(a := 1)):\n b = 1\nclass C:\n c = 1", "Caf"),
        ("use([(a := i) for i in s], lambda: (b := 1))", "a"),
    ],
)
def test_assigned_names_are_those_of_this_scope(text, names):
    assert liveness.assigned(parse(text)) == set(names)
