"""Branches mean what they mean in eager Python, and become as few conds as they can."""

import contextlib
import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_close, count_primitives
from random_programs import load

from jaxstable import cond_dispatch

POINTS = np.array([-2.5, -0.5, 0.0, 0.75, 1.5, 3.0], np.float32)
CASES = []


def case(function):
    CASES.append(function)
    return function


def conds(function, *args):
    return count_primitives(jax.make_jaxpr(cond_dispatch(function))(*args).jaxpr, "cond")


@dataclasses.dataclass
class Point:
    x: object
    y: object = 0.0


class Found(Exception):
    def __init__(self, value, *, weight):
        super().__init__(value)
        self.weight = weight


@case
def operators_return_operands(x):
    return (x and 2.0) + (x - 1.5 or 7.0) + (not x) + (-1 < x <= 1.5) * 10 + (x in (0.0, 3.0)) * 100


@case
def walrus_in_a_skipped_operand(x):
    y = 1.0
    if x > 0 and (y := x * 2) > 2:
        return y
    return -y


@case
def python_bools_count(x):
    a, b = bool(x > 0), not x > 1
    total = a
    total += b
    return a + b, total, a - b, -a, sum([a, b]), a * b


@case
def comprehension_filters(x):
    kept = [v for v in (x, x - 1, x + 1) if v > 0]
    return len(kept) + sum(kept) + sum(v for v in (x, -x) if v > 1) + any(v > 2 for v in (x, x * 2))


@case
def builtins_that_compare(x):
    return max(x, 0.5), min([x, -x, 1.0]), max((x, -1.0), key=abs), sorted([x, 1.0, -x])[0]


@case
def aliases_see_writes(x):
    a, b = [1.0], [2.0]
    chosen = a if x > 0 else b
    chosen[0] += x
    return a[0], b[0]


@case
def containers_change_size(x):
    items, table, seen = [x], {"a": x}, set()
    if x > 0:
        items.append(x * 2)
        table["b"] = 1.0
    if x > 1:
        del table["a"]
        seen.add(3)
    return sum(items), sum(table.values()), len(seen)


@case
def object_fields(x):
    point = Point(x)
    if x > 0:
        point.y = x * 3
    else:
        point = Point(-x, 1.0)
    point.x += 1
    return point.x, point.y


@case
def new_list_is_changed_on_later_paths(x):
    if x > -1:
        if x > 2:
            return 0.0
        log = [1.0]
    else:
        log = [1.0, 5.0]
    log.append(2.0)
    if x > 0.5:
        log.append(3.0)
    return sum(log)


@case
def iterator_made_in_an_arm(x):
    if x > 0:
        items = iter([x * 2, 1.0, 5.0])
    else:
        items = zip([x * 3, 2.0]).__iter__()
        items = (each for (each,) in items)
    first = next(items)
    return first + next(items) if x > 1 else first


@case
def closure_made_in_an_arm(x):
    if x > 0:
        scale = x * 2
        apply = lambda v: v * scale
    else:
        apply = functools.partial(jnp.add, x * 3)
    return apply(2.0)


@case
def nonlocal_write(x):
    total = 0.0

    def add(v):
        nonlocal total
        if v > 0:
            total += v

    add(x)
    add(x - 1)
    return total


@case
def number_needed_as_a_size(x):
    n = 2 if x > 0 else 3
    return jnp.ones(n).sum() + len([0] * n) + {2: 10, 3: 20}[n] + math.sqrt(n) + len(f"{n * 4}")


@case
def type_of_a_number(x):
    n = 1 if x > 0 else 2.0
    return 5.0 if isinstance(n, int) else 6.0


@case
def class_pattern_on_a_number(x):
    n = 1 if x > 0 else 2.5
    match n:
        case int():
            return 1.0
        case float():
            return 2.0
    return 3.0


@case
def sequence_pattern(x):
    match (bool(x > 0), bool(x > 1)):
        case (True, True):
            return x
        case (True, False):
            return x * 2
        case _:
            return -x


@case
def none_or_value(x):
    best = None
    if x > 0:
        best = x
    label = "high" if x > 1 else "low"
    return (0.0 if best is None else best) + len(label)


@case
def numpy_array_written_after_a_branch(x):
    weights = np.ones(2) if x > 0 else np.zeros(2)
    weights[0] = 5.0
    return x * weights.sum()


@case
def numpy_array_added_to_in_place(x):
    a, b = np.ones(2), np.zeros(2)
    chosen = a if x > 0 else b
    chosen += 2
    return x * a.sum() + b.sum()


@case
def numpy_array_written_in_an_arm(x):
    weights = np.ones(2)
    if x > 0:
        weights[1] = 3.0
        x = (x * weights).sum()
    return x * weights.sum()


@case
def numpy_array_written_through_another_name(x):
    a, b = np.ones(2), np.zeros(2)
    chosen = a if x > 0 else b
    a[0] = 7.0
    return x * chosen.sum()


@case
def exception_carries_values(x):
    try:
        if x > 0:
            raise Found(x * 2, weight=x + 1)
        y = x
    except Found as found:
        y = found.args[0] * found.weight
    finally:
        z = 1.0
    return y + z


@case
def python_error_on_one_path(x):
    table = {}
    if x > 0:
        table["k"] = x
    with contextlib.suppress(KeyError):
        return table["k"]
    return -1.0


@case
def context_manager_sees_each_exit(x):
    log = []

    @contextlib.contextmanager
    def logged():
        try:
            yield
        finally:
            log.append(1.0)

    def inner():
        with logged():
            if x > 0:
                return x
        return -x

    return inner() + len(log)


@case
def keys_follow_the_path(x):
    key = jax.random.key(0)
    if x > 0:
        key, sub = jax.random.split(key)
        x = x + jax.random.normal(sub)
    return x + jax.random.uniform(key)


@case
def dtypes_differ_until_later(x):
    y = jnp.int32(7) if x > 0 else jnp.float32(7)
    return (y // 2 + y / 2).astype(float)


@case
def table_of_functions_by_key(x):
    return {True: jnp.sin, False: jnp.cos}[bool(x > 0)](x) + [1.0, 2.0][int(x > 1)]


@case
def conversions_of_arrays(x):
    if (x > 0).item():
        return x
    return -x + bool(x.any())


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__name__)
def test_agrees_with_eager_python(function):
    fast, expected = cond_dispatch(function), [function(jnp.asarray(x)) for x in POINTS]
    assert_close([fast(jnp.asarray(x)) for x in POINTS], expected)
    assert_close(jax.jit(jax.vmap(fast))(POINTS), jax.tree.map(lambda *lanes: np.array(lanes), *expected))


def chain(i, x):
    if i == 0:
        return jnp.sin(x)
    elif i == 1:
        return jnp.cos(x)
    elif i == 2:
        return x * 2
    return -x


def returns(i, x):
    if i == 0:
        return jnp.sin(x)
    if i == 1:
        return jnp.cos(x)
    if i == 3:
        return x * 2
    return -x


def matches(i, x):
    match i:
        case 0:
            x = jnp.sin(x)
        case 1 | 2:
            x = jnp.cos(x)
        case _:
            x = -x
    return x


def indexes(i, x):
    return [jnp.sin, jnp.cos, lambda v: v * 2, jnp.tanh][i](x)


@pytest.mark.parametrize("function", [chain, returns, matches, indexes])
def test_a_many_way_choice_is_one_switch(function):
    x = jnp.float32(0.5)
    for i in map(jnp.int32, range(-1, 4)):
        assert_close(cond_dispatch(function)(i, x), function(i, x))
    jaxpr = jax.make_jaxpr(cond_dispatch(function))(i, x)
    # An index out of range needs one more, to raise.
    assert count_primitives(jaxpr.jaxpr, "cond") == 1 + (function is indexes)


STEP = "def step(x, k):\n    if x > k % 3:\n        return x - 1.5\n    return x + 1\n"
ROWS = {
    "inline": lambda k: f"    if x > {k % 3}:\n        x = x - 1.5\n    else:\n        x = x + 1\n",
    "helper": lambda k: f"    x = step(x, {k})\n",
    "no source": lambda k: f"    x = hidden(x, {k})\n",
    "early return": lambda k: f"    if x > {20 - k}:\n        return x * {k}\n    x = jnp.sin(x) + x\n",
}


def in_a_row(kind, count):
    hidden = f"exec({STEP.replace('step', 'hidden')!r})\n"
    return load(f"{STEP}{hidden}def program(x):\n{''.join(map(ROWS[kind], range(count)))}    return x\n")


@pytest.mark.parametrize("kind", ROWS)
def test_twenty_branches_give_twenty_conds(kind):
    function = in_a_row(kind, 20)
    assert conds(function, jnp.float32(1)) == 20
    for x in map(jnp.float32, (-30.0, 0.25, 12.0)):
        assert_close(cond_dispatch(function)(x), function(x))


@pytest.mark.parametrize("kind", ["inline", "early return"])
def test_a_hundred_branches(kind):
    function, x = in_a_row(kind, 100), jnp.float32(-30.0)
    assert_close(cond_dispatch(function)(x), function(x))


def test_a_concrete_condition_stays_python():
    def function(x, name):
        return x * 2 if name == "double" and x.ndim == 0 else undefined  # noqa: F821

    assert conds(functools.partial(function, name="double"), jnp.float32(1)) == 0


def test_the_untaken_arm_does_not_spoil_the_gradient():
    def function(x):
        if x > 0:
            return jnp.sqrt(x) + jnp.log(x)
        return x * x

    expected = [jax.grad(function)(x) for x in jnp.asarray(POINTS)]
    gradient = jax.grad(cond_dispatch(function))
    assert_close([gradient(x) for x in POINTS], expected)
    assert_close([jax.jit(gradient)(x) for x in POINTS], expected)
    assert_close(list(jax.vmap(gradient)(POINTS)), expected)


def test_a_gradient_inside_goes_through_branches():
    def loss(x):
        return x**3 if x > 0 else -2 * x

    def function(x):
        return jax.grad(loss)(x) + jax.value_and_grad(lambda v: loss(v) * 2)(x)[1]

    assert_close([cond_dispatch(function)(x) for x in POINTS], [function(x) for x in jnp.asarray(POINTS)])


def test_python_scalar_arguments():
    def function(x, scale, count, flag):
        if flag is True and scale > 1:
            x = x * scale
        return jnp.stack([x] * count).sum()

    for args in [(2.0, 2, True), (0.5, 3, True), (2.0, 2, False)]:
        assert_close(cond_dispatch(function)(jnp.float32(3), *args), function(jnp.float32(3), *args))
