"""Traces a call with as many of its values abstract as it allows."""

import functools
import gc
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstable import jaxprs, origins
from jaxstable.cache import fingerprint, hoisting, late
from jaxstable.cache.attempt import Attempt, Request, argument_nodes
from jaxstable.cache.hoisting import Lessons
from jaxstable.capture import equinox_rules, objects, sorts, values
from jaxstable.capture.graph import Kind, Node, Snapshot

_MAX_TRIED_ONE_BY_ONE = 4  # from each end
_MAX_BISECTIONS = 48  # each is a trace, and a value left static is only slower
_MEMOISED, _MAX_MEMOISED = type(functools.cache(len)), 256
_TRACER_ERRORS = (jax.errors.JAXTypeError, jax.errors.JAXIndexError, jax.errors.UnexpectedTracerError)


def is_about_tracing(error: BaseException) -> bool:
    return isinstance(error, _TRACER_ERRORS) or bool(re.search(r"[Tt]racer|[Tt]raced", str(error)))


def _is_integral(value: Any) -> bool:
    if values.is_python_scalar(value):
        return isinstance(value, int)
    return jnp.issubdtype(value.dtype, jnp.integer) or value.dtype == bool


def _has_value(node: Node) -> bool:
    """Whether Python could use this input's value, were it not traced."""
    if node.kind is Kind.INPUT:
        return isinstance(node.value, np.generic)
    return not values.is_tracer(node.value) and type(node.value) is not jax.Ref


class Tracing:
    """Runs attempts until one is right. It is left in `attempt`, with its `fingerprint`."""

    def __init__(self, request: Request, lessons: Lessons, only: set[int] | None = None) -> None:
        self.request, self._lessons = request, lessons
        self._latest: Attempt | None = None
        self._arguments = argument_nodes(request)
        snapshot, transform = request.snapshot, request.transform
        lessons.note_floats(snapshot)
        self._captured = hoisting.candidates(snapshot, request.pinned, lessons)
        self._constant = {
            node for node in (*self._arguments, *self._captured) if _has_value(node) and self._starts_constant(node)
        }
        self._constant |= equinox_rules.filtered_scalars(snapshot) - request.pinned
        if only is not None:
            self._constant = {node for node in (*self._arguments, *self._captured) if node.path not in only}
        elif (
            snapshot.obstacle
            or lessons.writes
            or request.top_level in lessons.runs_late
            or snapshot.rebinds_a_global_that_it_reads()
        ):
            self._stop_hoisting()
        try:
            self._settle()
            if snapshot.consumable is None and self.attempt.cached_a_tracer():
                self._settle_with_real_constants()
        finally:
            _drop_memoised_tracers(snapshot)
        lessons.writes = self.attempt.read_back is not None
        self.attempt.keep_tallies()
        integers = [node for node in self.attempt.inputs if self._is_traced_integer(node)]
        self.top_level_only = request.top_level and (
            bool(self.fingerprint.rules)
            or any(transform.keeps_integers for node in integers if node.kind is Kind.SCALAR)
            or bool(self._loop_bounds())
        )

    def _settle(self) -> None:
        self.attempt = self._search()
        while self._must_retrace():
            self.attempt = self._search()

    def _settle_with_real_constants(self) -> None:
        """A table that is built at first use must be an array, or the next trace would read a dead tracer."""
        try:
            with jax.ensure_compile_time_eval():
                self._settle()
        except Exception:
            self._settle()

    def overwrote_a_const(self) -> bool:
        """Whether the function wrote to a NumPy buffer that the jaxpr aliases, so that its value is lost."""
        buffers = self.attempt.changed_buffers() if self.request.snapshot.consumable is None else []
        consts = [slot.value for slot in self.fingerprint.slots if not values.is_array(slot.value)]
        return any(np.may_share_memory(buffer, const) for buffer in buffers for const in consts if const is not None)

    def needs_value(self, node: Node) -> bool:
        return node.path in self._lessons.needed

    def _starts_constant(self, node: Node) -> bool:
        request = self.request
        if node.path in self._lessons.needed:
            return True
        if node.kind is not Kind.SCALAR or node.stateful:
            return False
        transform = request.transform
        # A second attempt would advance an iterator twice, so the first must be the one that works.
        return (
            (request.snapshot.consumable is not None and not transform.carries_scalars)
            or (transform.is_mapped and request.places.get(node) is None)
            or (transform.keeps_integers and not request.top_level and _is_integral(node.value))
        )

    def _stop_hoisting(self) -> bool:
        """Trace on the user's own objects from now on, where that is possible. Returns whether that is new."""
        is_mapped, before = self.request.transform.is_mapped, len(self._constant)
        for node in self._captured:
            on_mesh = is_mapped and node.kind is Kind.ARRAY and jax.typeof(node.value).sharding.mesh.explicit_axes
            if not node.stateful and not on_mesh:
                self._constant.add(node)
        return len(self._constant) > before

    def _try(self, constant: set[Node]) -> Attempt:
        if self._latest is not None:
            self._latest.undo()
            _drop_memoised_tracers(self.request.snapshot)
        arguments, captured = ([n for n in nodes if n not in constant] for nodes in (self._arguments, self._captured))
        self._latest = Attempt(self.request, arguments, captured)
        self._latest.trace()
        return self._latest

    def _search(self) -> Attempt:
        try:
            return self._try(self._constant)
        except Exception as error:
            errors = [error]
        for extra in self._fallbacks(errors):
            try:
                attempt = self._try(self._constant ^ extra)
            except Exception as error:
                errors.append(error)
            else:
                return self._keep_fewest(attempt, extra)
        # An AttributeError is likely to come from a Python scalar where the code expects an array.
        later = [error for error in errors[1:3] if not isinstance(error, AttributeError)]
        raise _with_remedy(later[-1] if later and is_about_tracing(errors[0]) else errors[0])

    def _fallbacks(self, errors: list[Exception]) -> Iterator[set[Node]]:
        """Sets of values whose treatment to reverse, most promising first."""
        if self.request.snapshot.consumable is not None:
            static = {node for node in self._constant if node.kind is Kind.SCALAR}
            yield from [static] * (bool(static) and isinstance(errors[0], AttributeError))
            return
        traced = [n for n in (*self._arguments, *self._captured) if n not in self._constant and _has_value(n)]
        likely = {node for node in traced if node.kind is not Kind.SCALAR or _is_integral(node.value)}
        tried: list[set[Node]] = [set()]

        def untried(*choices: set[Node]) -> Iterator[set[Node]]:
            for choice in choices:
                if choice not in tried:
                    tried.append(choice)
                    yield choice

        yield from untried(likely, set(traced))
        # What plain JAX does: every argument traced, whatever earlier calls needed, and nothing else.
        captured = set(traced).intersection(self._captured)
        fixed = [node for node in self._arguments if node in self._constant and not self.request.transform.is_mapped]
        yield from untried(*({node} for node in fixed[-_MAX_TRIED_ONE_BY_ONE:]), captured | set(fixed))
        # Some scalars must be static while others, such as a loop counter, must not.
        scalars = [node for node in traced if node not in captured]
        if len({type(error) for error in errors}) > 1:
            for node in scalars[:_MAX_TRIED_ONE_BY_ONE] + scalars[-_MAX_TRIED_ONE_BY_ONE:]:
                yield from untried(captured | {node}, likely - {node}, set(traced) - {node})

    def _keep_fewest(self, attempt: Attempt, extra: set[Node]) -> Attempt:
        released = extra & self._constant
        self._constant, extra = self._constant - released, extra - released
        ordered = sorted(extra, key=lambda node: node.index)
        groups = _halves(ordered)
        for _ in range(_MAX_BISECTIONS):
            if not groups:
                break
            group = groups.pop()
            if len(group) == len(extra):  # tracing all that is left has failed before
                groups += _halves(group)
                continue
            try:
                attempt = self._try(self._constant | (extra - set(group)))
                extra = extra - set(group)
            except Exception:
                groups += _halves(group)
        if attempt is not self._latest and self._latest is not None:
            self._latest.undo()
            attempt.redo()
            self._latest = attempt
        self._constant |= extra
        self._lessons.needed.update(node.path for node in extra)
        return attempt

    def _must_retrace(self) -> bool:
        """Check an attempt that raised nothing for the ways in which it can still be wrong."""
        attempt, request = self.attempt, self.request
        if attempt.read_back and self._stop_hoisting():
            return True
        on_host = {n: node for n, node in enumerate(attempt.inputs) if hoisting.is_host_value(node)}
        if on_host and (computed := hoisting.python_arithmetic(attempt.jaxpr, on_host)):
            self._lessons.needed.update(node.path for node in computed)
            self._constant |= computed | {node for node in on_host.values() if node.kind is Kind.CONSTANT}
            return True
        if not request.top_level and (bounds := self._loop_bounds()):
            self._constant.update(bounds)
            return True
        self.fingerprint = found = fingerprint.of(attempt.jaxpr, len(attempt.arguments), request.top_level)
        late_code = found.callbacks + ([] if request.top_level else found.rules)
        if late_code:
            reach = late.Reach(late_code, shared_objects(request))
            if (not reach.is_complete or not attempt.stand_in_ids.isdisjoint(reach.objects)) and self._stop_hoisting():
                self._lessons.runs_late.add(request.top_level)
                return True
        return False

    @staticmethod
    def _is_traced_integer(node: Node) -> bool:
        is_scalar = node.kind in (Kind.SCALAR, Kind.ARRAY) and not node.stateful and _has_value(node)
        return is_scalar and np.shape(node.value) == () and _is_integral(node.value)

    def _loop_bounds(self) -> list[Node]:
        """Captured integers that may have turned a differentiable loop into a `while_loop`."""
        integers = [node for node in self.attempt.captured if self._is_traced_integer(node)]
        return integers if integers and jaxprs.contains(self.attempt.jaxpr.eqns, "while") else []


def _drop_memoised_tracers(snapshot: Snapshot) -> None:
    """Empty each `lru_cache` in which a trace has left a tracer, which could only raise in the next one."""
    for node in snapshot.of_kind(Kind.OPAQUE):
        if type(node.value) is _MEMOISED and node.value.cache_info().currsize <= _MAX_MEMOISED:
            held = [node.value]
            for _ in range(4):  # its table, the results, and the arrays in them
                held = [each for each in gc.get_referents(*held) if _may_lead_to_array(each)]
                if any(map(values.is_tracer, held)):
                    node.value.cache_clear()
                    break


def _may_lead_to_array(value: Any) -> bool:
    return issubclass(type(value), tuple | list | dict) or values.is_tracer(value)


def shared_objects(request: Request) -> dict[int, Node]:
    """The mutable objects of the snapshot, by id."""
    return {
        id(node.value): node
        for node in request.snapshot.nodes
        if node.kind in (Kind.NUMPY, Kind.CELL, Kind.NAMESPACE, Kind.MODULE, Kind.OPAQUE, Kind.ARRAY)
        or (node.kind in (Kind.OBJECT, Kind.FLAT) and objects.is_mutable(node.value) and not _is_wiring(node))
    }


def _is_wiring(node: Node) -> bool:
    """JAX's own callables, such as a `custom_vjp`, and the tables of a function's attributes and keywords."""
    is_jaxs_own = type(node.value).__module__.startswith("jax.") and callable(node.value)
    if type(node.value) is set and node.parent is not None and node.parent.kind is Kind.CELL:  # a remat policy's
        is_jaxs_own = sorts.module_name(node.parent.parent.value).startswith("jax.")  # type: ignore[union-attr]
    return is_jaxs_own or node.step[1] in ("__dict__", "__kwdefaults__", "keywords")


def _halves(nodes: list[Node]) -> list[list[Node]]:
    return [nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]] if len(nodes) > 1 else []


def _with_remedy(error: Exception) -> Exception:
    if isinstance(error, jax.errors.TracerBoolConversionError) and "cond_dispatch" not in str(error):
        remedy = f"To compile Python control flow on arrays, use jaxstable.cond_dispatch ({origins.user_site()})."
        error.args = (f"{error.args[0]}\n{remedy}", *error.args[1:])
    return error
