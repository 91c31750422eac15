"""Gives Python an answer for a traced value, on the current path."""

import jax
import jax.numpy as jnp

from jaxstable import origins
from jaxstable.compat import tracer_hooks
from jaxstable.errors import ControlFlowError
from jaxstable.flow import markers, session
from jaxstable.flow.lowering import devices
from jaxstable.flow.paths import Decision
from jaxstable.flow.session import Abandon
from jaxstable.tracing.driver import Correction


def require_own_trace() -> None:
    if session.is_active():
        return
    site = origins.user_site()
    raise ControlFlowError(
        f"{site}: `{site.function}` branches on a traced value inside a nested jit, scan, vmap or checkpoint, which "
        f"has got it in a way that cond_dispatch cannot follow. Decorate `{site.function}` itself with cond_dispatch."
    )


def known_answer(value: jax.Array) -> int | None:
    """The answer that this very tracer has had, on the current path or on one around it."""
    for path in session.current().current_path.lineage():
        if id(value) in path.answered:
            return path.answered[id(value)][1]
    return None


def note_branch(condition: jax.Array, where: str) -> None:
    """A Python bool among the arguments is a setting, so only the arm that it chooses is traced."""
    current = session.current()
    current.devices_may_differ |= devices.may_differ(condition)
    if (questions := current.questions) is not None:
        questions.note_branch(condition)
        if questions.flags:
            raise Abandon(Correction(f"a Python bool decides the branch at {where}"))


def decide(index: jax.Array, count: int, where: str, difference: str = "", subject: jax.Array | None = None) -> int:
    """A value for `index`. The current region will also try each of the others, up to `count`.

    The answer is remembered for `subject`, if the index was computed from that.
    """
    require_own_trace()
    subject = index if subject is None else subject
    if (answer := known_answer(subject)) is not None:
        return answer
    note_branch(index, where)
    path = session.current().current_path
    position = len(path.decisions)
    is_new = position >= len(path.script)
    first_answer = 1 if index.dtype == bool else 0  # so that arms are traced in the order of the source
    answer = first_answer if is_new else path.script[position]
    markers.decision_p.bind(index)
    path.decisions.append(Decision(answer, count, where, difference))
    path.answered[id(subject)] = subject, answer
    if is_new:
        path.on_new_decision(path)
    return answer


def as_condition(value: jax.Array) -> jax.Array:
    return value if value.dtype == bool and not value.shape else jnp.reshape(value != 0, ())


def _answer_bool(tracer: jax.Array) -> bool | None:
    if session.local.session is None or session.local.session.path is None:
        return None
    require_own_trace()
    return bool(decide(as_condition(tracer), 2, str(origins.user_site()), subject=tracer))


# For code that has not been rewritten, whose `if` calls `bool` on a tracer.
answering_bool = tracer_hooks.BoolHook(_answer_bool)
