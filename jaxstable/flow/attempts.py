"""One attempt to trace a function with control flow, and what to make of its failure."""

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CodeType

import jax

from jaxstable import errors, origins
from jaxstable.capture import forms, rules
from jaxstable.capture.calls import Call
from jaxstable.compat import error_kinds
from jaxstable.errors import ControlFlowError
from jaxstable.flow import failures, runtime, session
from jaxstable.flow.budget import Budget
from jaxstable.flow.lowering import devices
from jaxstable.flow.monitor import Monitor
from jaxstable.flow.precautions import KeepNumbers, MergeObjects, Precautions, RewriteHanded, UnrollLoops
from jaxstable.flow.regions import decisions, function, region
from jaxstable.flow.regions.function import TracedFunction
from jaxstable.flow.runtime import handed
from jaxstable.flow.session import (
    Abandon,
    BetterOnHost,
    Construct,
    DevicesDisagree,
    Limits,
    NeedsHost,
    NeedsValue,
    Refusal,
    Session,
    TouchesWorld,
)
from jaxstable.tracing import driver, swallowed
from jaxstable.tracing.driver import Correction

_MAX_TRIED_ALONE = 6


class Attempts:
    """Keeps the precautions from one attempt to the next. The driver decides whether there is a next."""

    def __init__(self, limits: Limits, budget: Budget, precautions: Precautions | None = None) -> None:
        self.is_hopeless = False  # the latest error would have come whichever of the call's values were concrete
        self._limits = limits
        self._budget = budget
        self._precautions = precautions or Precautions()
        self._search: _NumberSearch | None = None

    def apply(self, correction: Correction) -> None:
        self._precautions.apply(correction)

    def trace(
        self, call: Call, monitor: Monitor, copied_arguments: Collection[int | str] | None
    ) -> TracedFunction | Correction:
        """Stage the call into the current trace. See `function.trace` for `copied_arguments`."""
        current = Session(self._precautions, self._limits, sys._getframe(), monitor, self._budget)
        current.questions = None if copied_arguments is None else swallowed.current()
        current.run_nested = functools.partial(inline, limits=self._limits, outer=self._precautions)
        self._budget.start_attempt()
        try:
            with _running(current):
                fun = monitor.replacement(call.fun) or runtime.rewritten(call.fun)
                with monitor.watching():
                    traced = function.trace(call, fun, copied_arguments)
                _require_no_question_open(current)
        except Abandon as abandon:
            return abandon.correction
        except RecursionError as error:
            self.is_hopeless = _is_hopeless(error)
            raise ControlFlowError(region.too_deep(str(_users_line(error)))) from None
        except (Refusal, Exception) as error:
            if (correction := _other_way(current, error)) is not None:
                self._search = None
                self._budget.refill()
                return correction
            if monitor.is_piece and not devices.manual_axes():  # it is better cut than searched
                self.is_hopeless = current.questions is None or not current.questions.asked
                raise _for_the_user(error) from error.__cause__
            return self._after_error(error, current.tracing_numbers)
        return (_merging_objects(current) if len(traced.endings) > 1 else None) or traced

    def _after_error(self, error: BaseException, tracing_numbers: Mapping[Construct, bool]) -> Correction:
        if self._search is None:
            self.is_hopeless = _is_hopeless(error)
            if not tracing_numbers or not _may_need_a_number(error):
                raise _for_the_user(error) from error.__cause__
            _add_note_about_loops(error, tracing_numbers)
            self._search = _NumberSearch(error)
        kept = None if isinstance(error, NeedsHost) else self._search.next_choice(tracing_numbers)
        if kept is None:
            first = self._search.first_error
            raise _for_the_user(first) from first.__cause__
        places = ", ".join(sorted(construct.where for construct in kept))
        return KeepNumbers(f"Python may need the value of a number that depends on the condition at {places}", kept)


def _other_way(current: Session, error: BaseException) -> Correction | None:
    """One that is more likely to help than keeping numbers would be."""
    needs_data = isinstance(error, NeedsHost) or depends_on_data(error)
    if isinstance(error, Refusal) or failures.is_tracing_mistake(error):
        line, code = _handed_function(error)
        if (
            code is not None
            and code not in current.precautions.handed.get(line, ())
            and not isinstance(error, TouchesWorld)
        ):
            return RewriteHanded(f"`{code.co_name}` is called by a library at {line}", line, code)
    # Unrolled, a loop has more values, and may not come to the line that has failed.
    open_loops = [construct for construct, is_open in current.long_loops.items() if is_open]
    may_be_why = isinstance(error, Refusal) or failures.may_be_retried(error)
    if (open_loops or (current.long_loops and may_be_why)) and not (needs_data and current.monitor.has_host):
        constructs = frozenset(open_loops[-1:] or current.long_loops)
        return UnrollLoops(f"the loop at {min(each.where for each in constructs)} cannot be rolled", constructs)
    return _merging_objects(current) if isinstance(error, Refusal) else None


def _handed_function(error: BaseException) -> tuple[str, CodeType | None]:
    """The last line of rewritten code in the traceback, and the first function of the user's below it."""
    line, found = "", None
    for frame, number in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        if session.RUNTIME in code.co_freevars:
            line, found = f"{code.co_filename}:{number}", None
        elif found is None and not origins.is_library_file(code.co_filename):
            found = code
    return line, found


def _merging_objects(current: Session) -> Correction | None:
    if current.monitor.has_host or not current.has_kept_identity or current.precautions.merges_objects:
        return None
    return MergeObjects("the paths that choose among objects cannot be one program")


class _InlineStrategy:
    """Attempts that stage into the current trace, on the caller's own objects."""

    def __init__(self, call: Call, attempts: Attempts) -> None:
        self._call = call
        self._attempts = attempts

    def attempt(self) -> TracedFunction | Correction:
        return self._attempts.trace(self._call, Monitor(), copied_arguments=None)

    def apply(self, correction: Correction) -> None:
        self._attempts.apply(correction)


def inline(call: Call, limits: Limits, outer: Precautions | None = None) -> object:
    """Make the call a part of the current trace. `outer` are those of an attempt around it."""
    precautions = Precautions() if outer is None else Precautions(handed=outer.handed, is_nested=True)
    traced = driver.drive(_InlineStrategy(call, Attempts(limits, Budget(limits.max_paths), precautions)))
    if len(traced.endings) > 1:
        raise ControlFlowError(f"{traced.difference} {failures.ONE_SHAPE}.")
    if not traced.endings:
        raise failures.inevitable(traced.failures)
    if traced.code is not None:
        failures.raise_at_run_time(traced.code, traced.failures)
    return traced.endings[0]()


@contextlib.contextmanager
def _running(current: Session) -> Iterator[None]:
    outer, session.local.session = session.local.session, current
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(decisions.answering_bool)
            # A library calls some methods from its own frames, where the rewriter cannot reach them.
            for library in rules.libraries if outer is None else ():
                stack.enter_context(library.rewriting_methods(_rewritten_if_active))
            # Tracers of finished arms are kept on purpose, as names for those arms' outputs.
            stack.enter_context(jax.check_tracer_leaks(False))
            yield
    finally:
        session.local.session = outer
        current.release_tracers()


def _rewritten_if_active(method: Callable) -> Callable:
    if session.is_active():
        return runtime.rewritten(method)
    may_nest = session.local.session is not None and handed.is_marked(getattr(method, "func", method))
    return handed.in_place_of(method, may_nest) if may_nest else method


class _NumberSearch:
    """Python may have needed a number that a merge turned into a tracer. Try keeping each, then all."""

    def __init__(self, first_error: BaseException) -> None:
        self.first_error = first_error
        self._is_loop: dict[Construct, bool] = {}  # for each construct that has traced numbers in any attempt
        self._kept: frozenset[Construct] = frozenset()
        self._choices = self._all_choices()

    def next_choice(self, tracing_numbers: Mapping[Construct, bool]) -> frozenset[Construct] | None:
        self._is_loop.update(tracing_numbers)
        choice = next(self._choices, None)
        if choice is not None:
            self._kept = choice
        return choice

    def _all_choices(self) -> Iterator[frozenset[Construct]]:
        for construct in reversed(list(self._is_loop)[-_MAX_TRIED_ALONE:]):
            yield frozenset([construct])
        # Loops come last, as one of traced length cannot do without its numbers. An attempt may reveal more of each.
        for with_loops in (False, True):
            while not self._constructs(with_loops) <= self._kept:
                yield self._constructs(with_loops)

    def _constructs(self, with_loops: bool) -> frozenset[Construct]:
        return frozenset(construct for construct, is_loop in self._is_loop.items() if with_loops or not is_loop)


def _require_no_question_open(current: Session) -> None:
    """Code that went on without the value of an array, as `str` and `np.array_equal` do, gave a wrong result."""
    questions, monitor = current.questions, current.monitor
    if questions is None or not questions.unanswered:
        return
    for site, is_by_library in questions.unanswered:
        if monitor.has_host or not is_by_library:
            raise NeedsValue(f"{site}: {failures.NEEDS_VALUE}")
    monitor.has_let_through = True


def depends_on_data(error: BaseException) -> bool:
    """Whether Python wanted the value of an array that eager Python computes with JAX too."""
    questions = swallowed.current()
    return isinstance(error, error_kinds.TRACER_ERRORS) and questions is not None and questions.is_latest_hopeless


def _is_hopeless(error: BaseException) -> bool:
    questions = swallowed.current()
    if questions is None or isinstance(error, NeedsValue | DevicesDisagree):
        return False
    if isinstance(error, TouchesWorld | BetterOnHost):
        return True
    # With a concrete value, a branch might not come to that line.
    is_about_flow = isinstance(error, Refusal | RecursionError) or depends_on_data(error)
    return is_about_flow and not questions.steering and not questions.asked


def _may_need_a_number(error: BaseException) -> bool:
    if isinstance(error, Refusal):
        return isinstance(error, NeedsValue)
    return failures.may_be_retried(error)


def _add_note_about_loops(error: BaseException, tracing_numbers: Mapping[Construct, bool]) -> None:
    loops = [construct.where for construct, is_loop in tracing_numbers.items() if is_loop]
    if loops and (
        isinstance(error, NeedsValue) or (isinstance(error, Exception) and failures.is_tracing_mistake(error))
    ):
        error.add_note(
            f"A traced value decides how long the loop at {loops[-1]} runs, so the Python numbers that change in "
            "it are traced too. Compute with them only through arithmetic, math and JAX functions."
        )


def _for_the_user(error: BaseException) -> BaseException:
    if isinstance(error, Refusal):
        refusal = ControlFlowError(*error.args).with_traceback(error.__traceback__)
        for note in getattr(error, "__notes__", ()):
            refusal.add_note(note)
        if isinstance(error, DevicesDisagree):
            errors.make_final(refusal)
        return refusal
    if not _wants_a_value(error):
        return error
    jaxs_first_line = str(error).partition("\n")[0]
    is_about_shape = error_kinds.is_about_a_traced_shape(error)
    message = (
        f"{_users_line(error)}: {failures.NEEDS_SHAPE if is_about_shape else failures.NEEDS_VALUE}\n{jaxs_first_line}"
    )
    cls: type = type(error)
    converted = forms.new_exception(_also_a_refusal(cls), (message,), vars(error))
    return converted.with_traceback(error.__traceback__)


def _wants_a_value(error: BaseException) -> bool:
    if isinstance(error, ControlFlowError | jax.errors.UnexpectedTracerError):
        return False
    is_jaxs_or_pythons = type(error).__module__.startswith(("builtins", "jax."))
    return is_jaxs_or_pythons and failures.is_tracing_mistake(error)


@functools.cache
def _also_a_refusal(cls: type) -> type:
    """It is still the original error too, for code that catches that."""
    bases = (ControlFlowError,) if issubclass(ControlFlowError, cls) else (ControlFlowError, cls)
    return type("ControlFlowError", bases, {"__module__": "jaxstable"})


def _users_line(error: BaseException) -> origins.Site:
    """Where the error was raised, or failing that where the wrapper was called."""
    sites = [site for site in origins.sites_of(error) if not origins.is_library_file(site.filename)]
    return sites[-1] if sites else origins.user_site()
