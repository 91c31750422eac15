"""Times two callables in alternating batches, so that drift in the machine's speed hits both alike."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import jax

BATCH_SECONDS = 0.005


class Result(NamedTuple):
    name: str
    against: str
    ratio: float  # the median over rounds, which need not be the ratio of the two medians
    ours: float
    theirs: float

    def __str__(self) -> str:
        return f"{self.name:44}{self.ratio:9.3g}{duration(self.ours):>11}{duration(self.theirs):>11}  {self.against}"


HEADING = f"{'':44}{'ratio':>9}{'jaxstable':>11}{'other':>11}  against"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def _batch(call: Callable, count: int) -> float:
    began = time.perf_counter()
    for _ in range(count):
        last = call()
    jax.block_until_ready(last)
    return (time.perf_counter() - began) / count


def side_by_side(name: str, against: str, ours: Callable, theirs: Callable, seconds: float = 2.0) -> Result:
    sides = []
    for call in (ours, theirs):
        _batch(call, 2)
        sides.append((call, max(1, round(BATCH_SECONDS / _batch(call, 1))), []))
    stop = time.perf_counter() + seconds
    while len(sides[0][2]) < 5 or time.perf_counter() < stop:
        for call, count, times in sides:
            times.append(_batch(call, count))
    our_times, their_times = sides[0][2], sides[1][2]
    ratio = statistics.median(a / b for a, b in zip(our_times, their_times))
    return Result(name, against, ratio, statistics.median(our_times), statistics.median(their_times))
