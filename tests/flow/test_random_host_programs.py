import jax
import pytest
import random_host_programs

WAYS = random_host_programs.QUICK_WAYS
# Beyond the first 20, seeds that once found a fault.
SEEDS = [*range(20), 26, 38, 87, 101, 171, 201]


@pytest.fixture(autouse=True)
def quick_compiles():
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.mark.parametrize("seed", SEEDS)
def test_program_does_what_it_does_in_eager_python(seed):
    way = WAYS[seed % len(WAYS)]
    verdict, details = random_host_programs.check(seed, [way])
    assert verdict == "right", f"{details}\n{random_host_programs.HostWriter(seed, way).program()}"


@pytest.fixture
def check_with(monkeypatch):
    """Checks one small program, with a faulty wrapper in place of `cond_dispatch`."""
    source = f"""{random_host_programs.PRELUDE}
def program(x, y, n, v, w, history, stats, state):
    print('x is', x)
    report('y is', y)
    stats['b'] = random.random()
    return (float(x), y), w
"""
    monkeypatch.setattr(random_host_programs.HostWriter, "program", lambda self: source)

    def check(wrapper):
        monkeypatch.setattr(random_host_programs, "cond_dispatch", lambda f, mode: lambda *args: wrapper(f, *args))
        return random_host_programs.check(0, ["direct"])

    return check


def changes_a_type(f, *args):
    (x, y), w = f(*args)
    return (jax.numpy.float32(x), y), w


def runs_twice(f, *args):
    f(*args)
    return f(*args)


def reorders_output(f, *args):
    result = f(*args)
    f.__globals__["EVENTS"].reverse()
    return result


def copies_the_dict(f, x, y, n, v, w, history, stats, state):
    return f(x, y, n, v, w, history, dict(stats), state)


@pytest.mark.parametrize(
    ("wrapper", "noticed"),
    [(changes_a_type, "result"), (runs_twice, "events"), (reorders_output, "events"), (copies_the_dict, "stats")],
)
def test_a_wrong_result_or_effect_would_be_noticed(check_with, wrapper, noticed):
    verdict, details = check_with(wrapper)
    assert verdict == "wrong" and f"call 0: {noticed}" in details


def test_compiling_for_ever_would_be_noticed(check_with):
    def always_compiles(f, x, *rest):
        return f(jax.jit(lambda value: value * 1)(x), *rest)

    assert check_with(lambda f, *args: f(*args))[0] == "right"
    assert check_with(always_compiles)[0] == "unsettled"
