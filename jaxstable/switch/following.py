"""Numbers and arrays that keep changing under a jitted function, without a trace for each change."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from jaxstable.cache.entry import Invocation
from jaxstable.cache.runner import Runner
from jaxstable.capture.calls import Call, Keywords
from jaxstable.switch import notices
from jaxstable.switch.known import Known
from jaxstable.switch.notices import Changes
from jaxstable.switch.prepared import Prepared
from jaxstable.switch.reading import Reading
from jaxstable.switch.sharing import SharingRunner
from jaxstable.switch.state import State, Watch

_MAX_NEEDLESS_TRACES = 3  # for numbers whose value Python needs, though the program does not


def following_of(runner: SharingRunner, old: Known, call: Call, read: Reading, changes: Changes) -> "Following | None":
    """Where only numbers and arrays have changed. They will do so again, and need not cost a trace each time."""
    assert old.prepared is not None
    if not (changes and old.prepared.shareable.is_pure and read.is_pure and read.state.numeric.issuperset(changes)):
        return None
    if (stable := runner.transform.stable_runner(call.fun)) is None:
        return None
    return Following(runner, stable, old).follow(read.state, changes)


class Following(Known):
    """Leaves some variables to `stable_jit`, which makes them inputs. It watches the others only to report them."""

    prepared: Prepared

    def __init__(self, runner: SharingRunner, stable: Runner, frozen: Known) -> None:
        super().__init__(frozen.prepared)
        self._runner, self._stable = runner, stable
        self._frozen = frozen  # runs the call for as long as the changes make no difference
        self._unreported: Changes | None = {}  # the latest changes. None once any have made a difference
        self._traces_left = _MAX_NEEDLESS_TRACES

    def follow(self, state: State, changes: Changes) -> "Following":
        assert self.watch is not None
        self._stable.expect_to_vary(changes)
        self.watch, self.arrays = Watch.of(state, {*self.watch.ignored, *changes}), ()
        if self._unreported is None:
            notices.changed(self._runner, changes)
        else:
            self._unreported = changes
        return self

    def run(self, fun: object, plain: Callable, args: tuple, kwargs: Keywords, leaves: Sequence[object]) -> Any:
        call = Call(fun, args, kwargs)
        if self._traces_left and (self._unreported is None or self._makes_a_difference(call, leaves)):
            try:
                return self._stable.call(fun, *args, **kwargs)
            except Exception:
                if self._prepare(call) is not None:
                    raise  # it is the program's error, and not the trace's
        return self._frozen.run(fun, plain, args, kwargs, leaves)

    def _prepare(self, call: Call) -> Invocation | None:
        try:
            return self._stable.prepare(call)
        except Exception as error:
            self._give_up(f"a new trace raised {error!r:.80}")
            return None

    def _makes_a_difference(self, call: Call, leaves: Sequence[object]) -> bool:
        assert self._unreported is not None
        counts = self._stable.function.counts
        traces_before = counts.found_programs + counts.new_programs
        if (invocation := self._prepare(call)) is None:
            return False
        program, operands = invocation.entry.program, invocation.operands
        count = program.signature.argument_count
        # `stable_jit` may take the leaves in another order, in which an equal program computes something else.
        has_same_order = all(map(operator.is_, operands[:count], leaves))
        if not (has_same_order and self.prepared.computes_as(program, operands[count:])):
            changes, self._unreported = self._unreported, None
            notices.changed(self._runner, changes)
            return True
        self._traces_left -= counts.found_programs + counts.new_programs != traces_before
        if not self._traces_left:
            self._give_up(notices.no_longer_checked(self._unreported))
        return False

    def _give_up(self, reason: str) -> None:
        self._traces_left, self.watch = 0, None
        notices.unwatched(self._runner, reason)
