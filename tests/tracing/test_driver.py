import dataclasses
import itertools

import pytest

from jaxstable import ControlFlowError
from jaxstable.tracing import driver
from jaxstable.tracing.driver import Correction


@dataclasses.dataclass(frozen=True)
class Resize(Correction):
    size: int


class Scripted:
    """A strategy whose attempts end as listed. It logs what the driver asks of it."""

    def __init__(self, outcomes):
        self.outcomes = iter(outcomes)
        self.log = []

    def attempt(self):
        self.log.append("attempt")
        outcome = next(self.outcomes)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def apply(self, correction):
        self.log.append(correction)


@pytest.mark.parametrize("result", ["result", None, ()])
def test_a_first_attempt_that_succeeds_is_the_only_one(result):
    strategy = Scripted([result])
    assert driver.drive(strategy) == result
    assert strategy.log == ["attempt"]


def test_each_correction_is_applied_before_the_next_attempt():
    first, second = Correction("`n` is needed"), Resize("`x` has grown", 3)
    strategy = Scripted([first, second, "result"])
    driver.drive(strategy)
    assert strategy.log == ["attempt", first, "attempt", second, "attempt"]


def test_an_error_of_an_attempt_reaches_the_caller_and_ends_the_loop():
    error = KeyError("missing")
    strategy = Scripted([Correction("a"), error, "result"])
    with pytest.raises(KeyError) as raised:
        driver.drive(strategy)
    assert raised.value is error
    assert strategy.log.count("attempt") == 2


def test_the_last_attempt_of_the_budget_may_succeed():
    corrections = [Resize("too small", size) for size in range(driver.MAX_TRACES - 1)]
    assert driver.drive(Scripted([*corrections, "result"])) == "result"


def test_at_its_budget_the_driver_stops_and_gives_the_latest_reasons():
    strategy = Scripted(Correction(f"reason {n}") for n in itertools.count(1))
    with pytest.raises(ControlFlowError) as raised:
        driver.drive(strategy)
    last, message = driver.MAX_TRACES, str(raised.value)
    assert strategy.log.count("attempt") == last
    assert message.startswith(f"{__file__}:")
    assert f"traced {last} times" in message
    assert f"reasons: reason {last}; reason {last - 1}; reason {last - 2}." in message


def test_a_repeated_reason_is_given_once():
    with pytest.raises(ControlFlowError, match=r"reasons: the same again; the first\."):
        driver.drive(
            Scripted(itertools.chain([Correction("the first")], itertools.repeat(Correction("the same again"))))
        )


def test_a_correction_cannot_be_changed():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Correction("a").reason = "b"
