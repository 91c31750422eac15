"""Finds the fewest values that must stay concrete for a trace to succeed. It proposes choices, and traces nothing.

`Widening` looks for any choice that works, and `Narrowing` then gives back as many of its values as it can.
"""

from collections.abc import Collection, Generator, Sequence
from typing import TypeAlias

import jax

from jaxstable import origins
from jaxstable.capture.snapshot import Kind, Node
from jaxstable.tracing import blame, hoisting
from jaxstable.tracing.attempt import Recording, TraceError
from jaxstable.tracing.request import Request

Concrete: TypeAlias = frozenset[Node]  # the values that an attempt does not replace by tracers
_MAX_TRIED_ONE_BY_ONE = 4  # from each end
_MAX_BISECTIONS = 48  # a value that is left concrete is only slower


def _is_likely_needed(node: Node) -> bool:
    """Python seldom needs the value of a float argument."""
    return node.kind is not Kind.SCALAR or hoisting.is_integral(node)


class Widening:
    """The choices to try after `start` has failed, most promising first."""

    def __init__(self, request: Request, captured: Sequence[Node], start: Concrete) -> None:
        self.start = start
        self.failures: dict[Concrete, TraceError] = {}  # in the order of the attempts
        self._request = request
        # The values that were traced at the start, and could be concrete.
        self._scalars, self._captured = (
            [node for node in nodes if node not in start and hoisting.has_value(node)]
            for nodes in (request.arguments, captured)
        )
        self._everything = frozenset([*self._scalars, *self._captured])
        self._likely = frozenset(filter(_is_likely_needed, self._everything))
        self._reversals = self._candidate_reversals()

    def next_choice(self, failed: Concrete, raised: TraceError) -> Concrete | None:
        self.failures[failed] = raised
        choices = (self.start ^ frozenset(reversal) for reversal in self._reversals)
        return next((choice for choice in choices if choice not in self.failures), None)

    def close(self) -> None:
        """Its generator refers to it, so the two would keep the call's arrays until the next garbage collection."""
        self._reversals.close()

    def _candidate_reversals(self) -> Generator[Collection[Node], None, None]:
        """Sets of values whose treatment to reverse. It is resumed after each failure, and sees the errors so far."""
        request, first = self._request, self.failures[self.start]
        if request.snapshot.consumable is not None:
            # Each attempt uses it up further. So try only the one case of a Python scalar that must be an array.
            if isinstance(first.error, AttributeError):
                yield [node for node in self.start if node.kind is Kind.SCALAR]
            return
        if blame.is_users_own(first, request.snapshot):
            return
        kept = [] if request.transform.is_mapped else [node for node in request.arguments if node in self.start]
        # What plain JAX does: every argument traced, whatever earlier calls needed, and nothing else.
        as_in_jax = {*self._captured, *kept}

        if not first.is_about_a_tracer:
            yield self._everything
            if kept and self._all_fail_alike():
                yield as_in_jax
            if self._all_fail_alike():
                return  # whatever is traced
        yield self._likely
        yield self._everything
        yield from ({node} for node in kept[-_MAX_TRIED_ONE_BY_ONE:])
        yield as_in_jax
        # Some scalars must be concrete while others, such as a loop counter, must not.
        if len({type(raised.error) for raised in self.failures.values()}) > 1:
            for node in self._scalars[:_MAX_TRIED_ONE_BY_ONE] + self._scalars[-_MAX_TRIED_ONE_BY_ONE:]:
                yield from ({*self._captured, node}, self._likely - {node}, self._everything - {node})

    def _all_fail_alike(self) -> bool:
        first, *later = (raised.error for raised in self.failures.values())
        return all(blame.are_alike(first, error) for error in later)

    def error_for_the_user(self) -> Exception:
        """If we caused the first error, the one that remains with the values concrete says more."""
        first = self.failures[self.start]
        error = first.error
        for concrete in (self._likely, self._everything) if first.is_about_a_tracer else ():
            later = self.failures.get(self.start | concrete)
            # An AttributeError is likely to come from a Python scalar where the code expects an array.
            if later is not None and not isinstance(later.error, AttributeError):
                error = later.error
        if isinstance(error, jax.errors.TracerBoolConversionError) and "cond_dispatch" not in str(error):
            remedy = f"To compile Python control flow on arrays, use jaxstable.cond_dispatch ({origins.user_site()})."
            error.args = (f"{error.args[0]}\n{remedy}", *error.args[1:])
        return error


class Narrowing:
    """Bisects the values that a widening made concrete. `best` is always a trace that succeeded with `concrete`."""

    def __init__(self, widening: Widening, concrete: Concrete, best: Recording, order: Sequence[Node]) -> None:
        widening.close()
        self.concrete = concrete
        self.best = best
        self._base = concrete & widening.start
        self._failed = {*widening.failures, self._base}
        self._bisections = 0
        added = [node for node in order if node in concrete and node not in self._base]
        # The groups that are yet to be given back, the next one last. The floats go first, in one piece.
        groups = [[node for node in added if _is_likely_needed(node) is likely] for likely in (True, False)]
        self._groups = [group for group in groups if group]

    @property
    def needed(self) -> Concrete:
        """The values that could not be given back."""
        return self.concrete - self._base

    def next_choice(self) -> Concrete | None:
        while self._groups and self._bisections < _MAX_BISECTIONS:
            choice = self.concrete.difference(self._groups[-1])
            if choice not in self._failed:
                self._bisections += 1
                return choice
            self.note_failure()
        return None

    def note_success(self, recording: Recording) -> None:
        self.concrete = self.concrete.difference(self._groups.pop())
        self.best = recording

    def note_failure(self) -> None:
        group = self._groups.pop()
        if len(group) > 1:
            middle = len(group) // 2
            self._groups += [group[:middle], group[middle:]]
