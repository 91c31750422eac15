import dataclasses

import jax.numpy as jnp
import pytest
from checks import assert_close, python_calls, xla_compiles

import jaxstable as js
from jaxstable.cache import table
from jaxstable.cache.entry import Entry
from jaxstable.cache.table import Row, Table
from jaxstable.capture.calls import Call
from jaxstable.guards.miss import Miss

ARRAYS = [jnp.arange(float(size)) for size in range(1, 6)]
UNSEEN = ARRAYS.pop()


def double(x):
    return x * 2


def call_with(x):
    return Call(double, (x,), {})


@pytest.fixture(scope="module")
def entries():
    """One real entry for each of the arrays."""
    fast = js.stable_jit(double)
    for x in ARRAYS:
        fast(x)
    return [row.entry for row in fast._self_runner.table.rows]


@pytest.fixture
def filled(entries):
    found = Table()
    for entry in entries:
        found.add(Row(entry))
    return found


@pytest.fixture
def guards_tried(entries, monkeypatch):
    """The position of each entry whose guard a lookup runs."""
    tried, match = [], table.match
    monkeypatch.setattr(table, "match", lambda entry, call: tried.append(entries.index(entry)) or match(entry, call))
    return tried


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(Entry)])
def test_an_entry_is_immutable(entries, field):
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(entries[0], field, None)


def test_serving_calls_changes_the_row_and_not_its_entry():
    fast = js.stable_jit(lambda x: {"half": x / 2, "unit": "m"})
    fast(ARRAYS[0])
    (row,) = fast._self_runner.table.rows
    entry, fields = row.entry, dict(vars(row.entry))
    for x in (ARRAYS[0], ARRAYS[0], ARRAYS[1], ARRAYS[0]):
        fast(x)
    assert (row.entry, vars(entry), row.served) == (entry, fields, 3)


def test_an_empty_table_finds_nothing():
    assert Table().find(call_with(UNSEEN)) is None


def test_match_gives_the_operands_or_a_miss(entries):
    (operand,) = table.match(entries[1], call_with(ARRAYS[1])).operands
    assert operand is ARRAYS[1]
    assert isinstance(table.match(entries[1], call_with(UNSEEN)), Miss)


@pytest.mark.parametrize("position", range(len(ARRAYS)))
def test_find_gives_the_matching_row_ready_to_run_without_a_compile(filled, position):
    x = ARRAYS[position] + 1
    with xla_compiles() as compiled:
        row, invocation = filled.find(call_with(x))
        result = invocation.run()
    assert (row, compiled) == (filled.rows[position], [])
    assert_close(result, double(x))


def test_a_call_that_matches_nothing_tries_each_guard_once(filled, guards_tried):
    assert filled.find(call_with(UNSEEN)) is None
    assert sorted(guards_tried) == [0, 1, 2, 3]


def test_a_second_lookup_takes_a_shortcut(filled, guards_tried):
    filled.find(call_with(ARRAYS[1]))
    assert guards_tried == [0, 3, 2, 1]
    guards_tried.clear()
    assert filled.find(call_with(ARRAYS[1]))[0] is filled.rows[1]
    assert guards_tried == [0, 1]


def test_wrong_shortcuts_in_a_circle_do_not_change_what_is_found(filled, guards_tried):
    call, (first, wanted, third, _) = call_with(ARRAYS[1]), filled.rows
    for row, target in [(first, third), (third, first)]:
        table.remember(row.detours, table.match(row.entry, call).hint(), target)
    guards_tried.clear()
    assert filled.find(call)[0] is wanted
    assert guards_tried == [0, 2, 3, 1]


def test_shortcuts_are_bounded_and_keep_the_newest(filled):
    shortcuts = {}
    for hint in range(5000):
        table.remember(shortcuts, hint, filled.rows[0])
    assert len(shortcuts) < 2000
    assert shortcuts[4999] is filled.rows[0]


@pytest.mark.parametrize("position", range(len(ARRAYS)))
def test_a_removed_row_is_not_found_even_by_a_shortcut_and_the_others_are(filled, position):
    expected = [filled.find(call_with(x))[0] for x in ARRAYS]
    filled.remove(expected[position])
    expected[position] = None
    found = [filled.find(call_with(x)) for x in ARRAYS]
    assert [each and each[0] for each in found] == expected


def test_removal_drops_the_followers_of_other_rows(filled):
    first, second, *_ = filled.rows
    table.remember(first.followers, "hint", second)
    filled.remove(second)
    assert first.followers == {}


def test_adding_and_removing_leave_the_rows_that_a_lookup_holds_unchanged(filled, entries):
    held, added = filled.rows, Row(entries[0])
    before = list(held)
    filled.add(added)
    filled.remove(before[0])
    assert list(held) == before
    assert list(filled.rows) == [*before[1:], added]


def test_calls_that_alternate_follow_shortcuts_and_never_search(monkeypatch):
    fast = js.stable_jit(lambda x: x + 7)
    for _ in range(2):
        for x in ARRAYS:
            fast(x)
    searches, find = [], Table.find
    monkeypatch.setattr(Table, "find", lambda self, call: searches.append(call) or find(self, call))
    assert_close([fast(x) for x in ARRAYS], [x + 7 for x in ARRAYS])
    assert searches == []


@pytest.mark.parametrize("arguments", [[jnp.ones(size) for size in range(1, 5)], ["sin", "cos", "tanh", "exp"]])
def test_calls_that_differ_in_one_argument_run_one_guard_in_any_order(arguments):
    def apply(x, varied):
        return getattr(jnp, varied)(x) if isinstance(varied, str) else x * varied.size

    fast, x = js.stable_jit(apply), jnp.ones(2)
    fast.clear_cache()
    for varied in arguments * 2:
        fast(x, varied)
    shuffled = [arguments[n] for n in (2, 0, 3, 1, 0, 2, 1, 3)]
    with python_calls("guard") as guards:
        results = [fast(x, varied) for varied in shuffled]
    assert len(guards) == len(shuffled)
    assert_close(results, [apply(x, varied) for varied in shuffled])


def test_the_row_that_an_argument_leads_to_still_has_its_guard():
    settings = {"name": "sin"}
    fast, xs = js.stable_jit(lambda x: getattr(jnp, settings["name"])(x)), [jnp.ones(2), jnp.ones(3)]
    for settings["name"] in ("sin", "cos", "sin"):
        for x in xs * 3:
            assert_close(fast(x), getattr(jnp, settings["name"])(x))
