"""Seeded random programs with Python control flow, compared with eager Python.

    python tests/random_programs.py START COUNT [--quick]    counts of right, refused and wrong
    python tests/random_programs.py SEED                     the source of one program

With --quick, a program is checked in one way only, which its seed picks. Floats are small multiples of 1/4,
so arithmetic is exact and comparisons are stable.
"""

import collections
import contextlib
import linecache
import logging
import random
import sys

import jax
import jax.numpy as jnp
import numpy as np

from jaxstable import ControlFlowError, cond_dispatch

WAYS = ("direct", "jit", "vmap", "grad", "host")
PRELUDE = """\
class Box:
    def __init__(self, value):
        self.value = value

    def bump(self, amount):
        if amount > 0:
            self.value = (self.value + amount) % 8
        return self.value

class Stop(Exception):
    pass
"""
SETUP = [
    "c = 1",
    "items = [x, y]",
    "other = [y, 0.5]",
    "table = {'p': x, 'q': 2.0}",
    "box = Box(y)",
    "alias = items",
    "log = []",
]
PLACES = ("items[0]", "items[1]", "other[0]", "alias[0]", "alias[1]", "table['p']", "table['q']", "box.value")


class Writer:
    """Every program takes the floats x and y and the int n."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.serial = 0
        self.has_helper = False
        self.indices = []  # of the loops that are open

    def pick(self, *options):
        choice = self.random.choice(options)
        return choice() if callable(choice) else choice

    def chance(self, probability):
        return self.random.random() < probability

    def name(self, prefix):
        self.serial += 1
        return f"{prefix}{self.serial}"

    def integer(self):
        return self.pick("n", "n", "c", "(n + c)", "(n % 2)", "2", *self.indices, *self.indices)

    def atom(self):
        return self.pick("x", "y", "x", "y", self.integer, "0.5", "-1.25", *self.random.sample(self.places, 3))

    def number(self, depth=1):
        if depth <= 0 or self.chance(0.35):
            return self.atom()
        a, b = self.number(depth - 1), self.number(depth - 1)
        return self.pick(
            f"({a} + {b})",
            f"({a} - {b})",
            f"({a} * 2)",
            lambda: f"({a} if {self.condition(depth - 1)} else {b})",
            lambda: f"{self.pick('min', 'max')}({a}, {b})",
            lambda: f"({a} {self.pick('and', 'or')} {b})",
            lambda: f"helper({a} + x, y, n)" if self.has_helper else a,
            lambda: self.pick(
                f"box.bump({a})" if "box.value" in self.places else a,
                f"({a}, {b}, 1.5)[{self.integer()} % 3]",
                f"sum(v for v in (x, y) if v > {self.limit()})",
                f"len([v for v in (x, 1.0) if v > {self.limit()}])",
                f"(y := {a} % 4 + x * 0)",
            ),
        )

    def limit(self):
        return self.pick("0", "1", "-1", "0.5", "2")

    def condition(self, depth=1):
        if depth > 0 and self.chance(0.3):
            a, b = self.condition(depth - 1), self.condition(depth - 1)
            return self.pick(f"({a} and {b})", f"({a} or {b})", f"(not {a})")
        return self.pick(
            lambda: f"{self.number(depth)} {self.pick('<', '>', '>=')} {self.limit()}",
            lambda: f"{self.pick('x', 'y')} {self.pick('<', '>')} {self.atom()}",
            lambda: f"{self.pick('x', 'y')} {self.pick('<', '>')} {self.limit()}",
            lambda: f"{self.integer()} {self.pick('==', '!=', '>')} {self.pick('0', '1', '2')}",
            lambda: self.pick(f"-1 < {self.atom()} <= 2", f"{self.integer()} in (0, 3)", self.integer()),
        )

    def assignment(self):
        value = f"({self.number()} + {self.atom()}) % 8 - 3.0"
        plain = [f"x = {value}", f"y = {value}", f"c = (c + {self.integer()}) % 5", f"n = (n + {self.integer()}) % 4"]
        if "box.value" not in self.places or self.chance(0.55):
            return self.pick(*plain, "x, y = y, x", "c += 1")
        return self.pick(
            *[f"{self.pick(*PLACES)} = {value}"] * 4,
            f"{self.pick(*PLACES)} += {self.limit()}",
            self.pick("alias = other", "alias = items", "alias = [x, y]", "items, other = other, items"),
            self.pick(f"box = Box({value})", "items.reverse()", f"table = {{'p': y, 'q': {value}}}"),
            f"log.append({self.atom()})" if not self.loops else "table.update(p=y)",
        )

    def leave(self):
        exits = [lambda: f"return {self.result()}"] * 2
        if self.loops:
            exits += ["break", "continue"] * 2
        return self.pick(*exits, self.pick("raise Stop('stop')", "raise ValueError('bad')"))

    def block(self, depth):
        lines = [line for _ in range(self.pick(1, 1, 2)) for line in self.statement(depth)]
        # Drawn even if unused, so that the seeds in the tests keep their programs.
        last_line = self.leave()
        if self.chance(0.25):
            lines.append(last_line)
        return lines

    def suite(self, head, depth, *first):
        return [f"{head}:", *(f"    {line}" for line in (*first, *self.block(depth - 1)))]

    def statement(self, depth):
        if depth <= 0 or self.budget <= 0 or self.chance(0.3):
            return [f"assert {self.condition(0)} or x < 2, 'no'" if self.chance(0.05) else self.assignment()]
        self.budget -= 1
        return self.random.choice([self.branch] * 4 + [self.loop] * 4 + [self.match, self.attempt])(depth)

    def branch(self, depth):
        lines = self.suite(f"if {self.condition()}", depth)
        while self.chance(0.25):
            lines += self.suite(f"elif {self.condition()}", depth)
        return lines + (self.suite("else", depth) if self.chance(0.5) else [])

    def match(self, depth):
        patterns = ["0", self.pick("1 | 2", "3", "_ if x > 0")]
        if self.chance(0.6):
            patterns.append("_")
        cases = [line for pattern in patterns for line in self.suite(f"case {pattern}", depth)]
        return [f"match {self.integer()}:", *(f"    {line}" for line in cases)]

    def attempt(self, depth):
        lines = self.suite("try", depth, f"if {self.condition(0)}: raise {self.pick('Stop', 'ValueError')}('inner')")
        lines += self.suite(f"except {self.pick('Stop', 'ValueError', 'Exception')}", depth)
        lines += self.suite("else", 1) if self.chance(0.2) else []
        return lines + (["finally:", f"    {self.assignment()}"] if self.chance(0.3) else [])

    def loop(self, depth):
        index, before, first = self.name("i"), [], []
        if self.chance(0.4):
            head = self.pick(f"while {index} < 3 and {self.condition()}", f"while {index} < n % 4", "while True")
            before.append(f"{index} = 0")
            first.append(f"{index} += 1")
            if head == "while True":
                first.append(f"if {index} > n % 3: break")
        else:
            head = f"for {index} in " + self.pick(
                "range(3)", "range(n)", "range(n)", "range(n, 0, -1)", "range(c % 3)", "(1, 2)", "jnp.arange(3)"
            )
        self.loops += 1
        self.indices.append(index)
        if self.chance(0.4):
            first.append(f"if {self.condition(0)}: {self.leave()}")
        lines = self.suite(head, depth, *first)
        self.indices.pop()
        self.loops -= 1
        return before + lines + (self.suite("else", 1) if self.chance(0.25) else [])

    def result(self):
        if "box.value" not in self.places:
            return self.atom()
        some = self.random.sample(PLACES, 2)
        return f"x + 0.0, y + 0.0, c + n, {some[0]} + 0.0, {some[1]} + sum(log) + 0.0"

    def function(self, name, setup, places, budget):
        self.places, self.budget, self.loops = places, budget, 0
        body = [*setup, *(line for _ in range(budget) for line in self.statement(3)), f"return {self.result()}"]
        return [f"def {name}(x, y, n):", *(f"    {line}" for line in body), ""]

    def program(self):
        lines = []
        if self.chance(0.3):
            lines, self.has_helper = self.function("helper", SETUP[:1], ("x", "y", "1.0"), 1), True
        return "\n".join([PRELUDE, *lines, *self.function("program", SETUP, PLACES, self.pick(2, 2, 3))])


def load(source, name="program", filename=None):
    """A function of this source, which `inspect` can find."""
    filename = filename or f"<generated {hash(source):x}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    namespace = {"__name__": "generated", "jnp": jnp, "jax": jax}
    exec(compile(source, filename, "exec"), namespace)
    return namespace[name]


def inputs_of(seed, count=8):
    generator = np.random.default_rng(seed)
    floats = (generator.integers(-12, 13, size=(count, 2)) / 4).astype(np.float32)
    return [jax.device_put((x, y, np.int32(n % 4))) for n, (x, y) in enumerate(floats)]


def outcome(function, *args):
    try:
        return np.array([np.asarray(leaf) for leaf in jax.tree.leaves(function(*args))], float)
    except ControlFlowError:
        raise
    except Exception as error:
        return error


def agree(got, want, is_direct):
    if not isinstance(want, Exception):
        return not isinstance(got, Exception) and got.shape == want.shape and np.allclose(got, want)
    if is_direct:
        return type(got).__name__ == type(want).__name__ and got.args == want.args
    return isinstance(got, Exception) and str(want) in str(got)


def gradient(function):
    return jax.grad(lambda *args: sum(k * v for k, v in enumerate(function(*args), 1)) * 1.0, (0, 1))


def comparisons(function, way, inputs):
    """Pairs of what the wrapper gives and what eager Python does."""
    fast = cond_dispatch(function, **{"grad": {"max_iterations": 12}, "host": {"mode": "host"}}.get(way, {}))
    wanted = [outcome(function, *args) for args in inputs]
    passing = [(args, want) for args, want in zip(inputs, wanted) if not isinstance(want, Exception)]
    if way == "grad":
        fast = jax.jit(gradient(fast))
        return [(outcome(fast, *args), outcome(gradient(function), *args)) for args, _ in passing[:3]]
    if way != "vmap":
        fast = jax.jit(fast) if way == "jit" else fast
        return [(outcome(fast, *args), want) for args, want in zip(inputs, wanted)]
    if not passing:
        return []
    lanes = [passing[n % len(passing)] for n in range(len(inputs))]
    batch = [np.stack(column) for column in zip(*(args for args, _ in lanes))]
    return [(outcome(jax.vmap(fast), *batch), np.stack([want for _, want in lanes], axis=1))]


def check(seed, ways=WAYS):
    """Gives "right", "refused" or "wrong", and the details. Any error but a ControlFlowError is wrong."""
    function, inputs = load(Writer(seed).program()), inputs_of(seed)
    for way in ways:
        try:
            for got, want in comparisons(function, way, inputs):
                if not agree(got, want, way in ("direct", "host")):
                    return "wrong", f"{way}: got {got!r:.400}, expected {want!r:.400}"
        except ControlFlowError as error:
            return "refused", f"{way}: {error}"
    return "right", ""


def sweep(check, start, count, quick_ways):
    """Prints the verdicts on many seeds, and says if any was wrong. With `quick_ways`, a seed picks one of them."""
    counts = collections.Counter(right=0, refused=0, wrong=0)
    with contextlib.suppress(KeyboardInterrupt):
        for seed in range(start, start + count):
            verdict, details = check(seed, [quick_ways[seed % len(quick_ways)]]) if quick_ways else check(seed)
            counts[verdict] += 1
            if details:
                print(seed, verdict, details, flush=True)
            if seed % 50 == 49:
                print(dict(counts), flush=True)
                jax.clear_caches()
    print(dict(counts))
    return counts["wrong"] > 0


def main(start, count=None, option=None):
    if count is None:
        return print(Writer(int(start)).program())
    logging.disable(logging.ERROR)  # JAX logs each exception in a callback
    jax.config.update("jax_disable_most_optimizations", True)
    quick = ("direct", "jit", "vmap", "direct", "vmap", "grad", "host")
    return sweep(check, int(start), int(count), quick if option == "--quick" else None)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
