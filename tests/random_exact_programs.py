"""Seeded random programs with Python's arithmetic, object identity, long loops and nested transforms.

    python tests/random_exact_programs.py START COUNT [--quick]    counts of right, refused and wrong
    python tests/random_exact_programs.py SEED                     the source of one program

Each Python float is returned as a hash of its last bits. In the oracle, a Python loop stands for each transform.
"""

import logging
import sys

import jax
import numpy as np
import random_programs
from random_programs import WAYS, agree, gradient, inputs_of, load, outcome

from jaxstable import ControlFlowError, cond_dispatch

PRELUDE = """\
import math
import numpy as np
from jax import lax
from jaxstable import stable_scan

class Arm:
    def __init__(self, value):
        self.value = value

A, B, C = Arm(1), Arm(2), Arm(3)
RANK = {A: 10, B: 20}
STAMPS = 1.7e9 + np.arange(6) * 0.1
ROWS = jnp.arange(8.0) / 4

def digest(number):
    return int(number * 2**20 % 1 * 2**32) % 1009

"""
TRANSFORMS = """\
def mapped(f, xs): return jax.vmap(f)(xs)
def scanned(f, carry, xs): return lax.scan(lambda c, a: (f(c, a), None), carry, xs)[0]
def stably(f, carry, xs): return stable_scan(lambda c, a: (f(c, a), None), carry, xs)[0]
def jitted(f, a): return jax.jit(jax.checkpoint(f))(a)
"""
LOOPS = """\
def mapped(f, xs): return jnp.stack([f(a) for a in xs])
def scanned(f, carry, xs):
    for a in xs: carry = f(carry, a)
    return carry
stably = scanned
def jitted(f, a): return f(a)
"""
SETUP = ["c = 1", "k = 7", "t = 0.1", "flag = False", "mixed = 0", "arm = A", "same = x", "path = [x]"]
FLAGS = ("cannot follow", "too large for")  # in the message of a check that only a host could get past


class Writer(random_programs.Writer):
    """Beside the arrays x, y and n, `k`, `t` and `flag` are always Python's, and `mixed` is either."""

    def whole(self, depth=2):
        if depth <= 0 or self.chance(0.25):
            return self.pick("k", "k", "flag", "3", "-2", "1000003", "int(n)", "arm.value", *self.python_indices)
        a, b = self.whole(depth - 1), self.whole(depth - 1)
        return self.pick(
            *(f"({a} {operator} {b})" for operator in ("+", "-", "*", "&", "|", "^")),
            f"({a} {self.pick('//', '%')} {self.pick('3', '-4', f'(abs({b}) + 1)', f'(abs({b}) + 1)', b)})",
            f"({a} {self.pick('<<', '>>', '**')} ({b} % 3))",
            f"{self.pick('min', 'max')}({a}, {b})",
            lambda: f"{self.pick('int', 'round', 'math.floor', 'math.ceil')}({self.real(depth - 1)})",
            lambda: f"({self.test(depth - 1)})",
            lambda: f"({a} if {self.condition(0)} else {b})",
        )

    def real(self, depth=2):
        if depth <= 0 or self.chance(0.25):
            return self.pick(
                "t", "t", "0.1", "-2.5", "1e-3", lambda: f"(STAMPS[{self.whole(0)} % 6] - STAMPS[0]).item()"
            )
        a, b = self.real(depth - 1), self.either(depth - 1)
        return self.pick(
            *(f"({a} {operator} {b})" for operator in ("+", "-", "*", "+", "*")),
            f"({b} / {self.pick('10', '3', '0.7', f'(abs({a}) + 1)')})",
            f"({a} {self.pick('//', '%')} {self.pick('0.3', '-2')})",
            f"math.sqrt(abs({b}))",
            f"round({a}, {self.pick('1', '2')})",
            lambda: f"({a} if {self.condition(0)} else {b})",
            "y.item()",
        )

    def either(self, depth):
        return self.real(depth) if self.chance(0.6) else self.whole(depth)

    def test(self, depth=1):
        """Of Python's values alone."""
        return self.pick(
            lambda: f"{self.either(depth)} {self.pick('<', '>=', '==', '!=')} {self.either(depth)}",
            lambda: f"{self.either(depth)} {self.pick('<', '>')} {self.pick('0.3', '1', '5')}",
            lambda: self.pick("flag", "not flag", "flag is True", "isinstance(t, float)", "isinstance(mixed, int)"),
            lambda: self.pick("arm is A", "arm == B", "arm in (A, C)", "arm in RANK", "arm != C", "same is x"),
        )

    def condition(self, depth=1):
        return self.test(depth) if self.chance(0.3) else super().condition(depth)

    @property
    def python_indices(self):
        return [f"int({index})" for index in self.indices]

    def integer(self):
        return self.pick("n", "n", "c", "(n % 2)", "2", "(k % 4)", *self.indices)

    def inner(self):
        """The body of a function of `a` that branches."""
        limit, factor = self.limit(), self.pick("2", "(k % 3)", "(flag + 1)")
        return self.pick(f"a * {factor} if a > {limit} else a - y", f"max(a, y) if a < {limit} or a > 2 else -a")

    def assignment(self):
        return self.pick(
            *[lambda: f"k = {self.whole()} % {self.pick('1009', '2147483629', '97')}"] * 2,
            *[lambda: f"t = {self.real()} % 64"] * 2,
            lambda: self.pick("k += 1", "t += 0.1", "t *= 0.9", "flag = not flag", f"flag = bool({self.condition(0)})"),
            lambda: self.pick(
                "mixed = x", "mixed = 2", "mixed = 0.5", "mixed = (mixed + y) % 4", "mixed = mixed * 2 % 4"
            ),
            lambda: self.pick(
                "arm = B", "arm = C", "arm = Arm(2)", f"arm = A if {self.condition(0)} else B", "same = y"
            ),
            lambda: f"x = (x + {self.whole(1)} % 5 + mixed) % 8 - 3.0",
            "y = (y + ROWS[k % 5 : k % 5 + 3].at[ROWS[:3] > x].set(1.0).sum()) % 8 - 3.0",
            lambda: self.pick(
                f"x = mapped(lambda a: {self.inner()}, ROWS[:3] + x).sum() % 8 - 3.0",
                f"y = {self.pick('scanned', 'stably')}(lambda b, a: (b + ({self.inner()})) % 4, y, ROWS[:3] - x)",
                f"x = jitted(lambda a: {self.inner()}, x) % 8 - 3.0",
            ),
            super().assignment,
        )

    def loop(self, depth):
        if self.loops or self.chance(0.7):
            return super().loop(depth)
        index = self.name("i")
        head = self.pick([f"for {index} in range(40):"], [f"{index} = 0", f"while {index} < 36:", f"    {index} += 1"])
        self.loops += 1
        self.indices.append(index)
        body = [self.assignment(), f"x = (x + {index} % 3) % 8 - 3.0", *self.statement(1)[: 99 * self.chance(0.5)]]
        self.indices.pop()
        self.loops -= 1
        return [*head, *(f"    {line}" for line in [*body, *["path.append(x)"][: self.chance(0.5)]])]

    def result(self):
        numbers = "k % 1009 + flag, digest(t), arm.value + RANK.get(arm, 0)"
        return f"x + 0.0, y + 0.0, c + n, mixed + x * 0, jnp.stack(path).sum(), {numbers}"

    def program(self):
        return "\n".join(self.function("program", SETUP, ("x", "y", "1.0"), self.pick(1, 2, 2, 3)))


def comparisons(function, oracle, way, inputs):
    """Pairs of what the wrapper gives and what eager Python does."""
    fast = cond_dispatch(function, **{"grad": {"max_iterations": 50}, "host": {"mode": "host"}}.get(way, {}))
    wanted = [outcome(oracle, *args) for args in inputs]
    passing = [(args, want) for args, want in zip(inputs, wanted) if not isinstance(want, Exception)]
    if way == "grad":
        fast = jax.jit(gradient(lambda *args, fast=fast: fast(*args)[:2]))
        slope = gradient(lambda *args: oracle(*args)[:2])
        return [(outcome(fast, *args), outcome(slope, *args)) for args, _ in passing[:2]]
    if way != "vmap":
        fast = jax.jit(fast) if way == "jit" else fast
        return [(outcome(fast, *args), want) for args, want in zip(inputs, wanted)]
    if not passing:
        return []
    batch = [np.stack(column) for column in zip(*(args for args, _ in passing))]
    return [(outcome(jax.vmap(fast), *batch), np.stack([want for _, want in passing], axis=1))]


def check(seed, ways=WAYS):
    """Gives "right", "refused" or "wrong", and the details."""
    source, inputs = Writer(seed).program(), inputs_of(seed, count=5)
    function, oracle = (load(PRELUDE + each + random_programs.PRELUDE + source) for each in (TRANSFORMS, LOOPS))
    for way in ways:
        is_direct = way in ("direct", "host")
        try:
            for got, want in comparisons(function, oracle, way, inputs):
                if not is_direct and isinstance(got, Exception) and any(flag in str(got) for flag in FLAGS):
                    return "refused", f"{way}: {str(got).splitlines()[-1]}"
                if not agree(got, want, is_direct):
                    return "wrong", f"{way}: got {got!r:.400}, expected {want!r:.400}"
        except ControlFlowError as error:
            return "wrong" if is_direct else "refused", f"{way}: {error}"
    return "right", ""


def main(start, count=None, option=None):
    if count is None:
        return print(Writer(int(start)).program())
    logging.disable(logging.ERROR)  # JAX logs each exception in a callback
    quick = ("direct", "jit", "vmap", "direct", "vmap", "grad", "host")
    return random_programs.sweep(check, int(start), int(count), quick if option == "--quick" else None)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
