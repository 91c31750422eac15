import contextlib
import threading

import jax
import jax.numpy as jnp
import pytest
from checks import xla_compiles
from jax._src import dispatch

import jaxstable as js
from jaxstable.compat import events
from jaxstable.compat.events import Phase

X = jnp.arange(3.0)


@contextlib.contextmanager
def phases():
    heard = []
    stop = events.listen(lambda phase, seconds, name: heard.append((phase, name, threading.current_thread())))
    try:
        yield heard
    finally:
        stop()


def new_jitted():
    def wave(x):
        return jax.lax.sin(x)

    return jax.jit(wave)


def test_a_first_call_reports_each_phase_in_order_under_the_functions_name():
    with phases() as heard, xla_compiles() as compiled:
        new_jitted()(X)
    assert [event[:2] for event in heard] == [(Phase.TRACE, "wave"), (Phase.LOWER, "wave"), (Phase.COMPILE, "wave")]
    assert len(compiled) == 1


def test_a_second_call_reports_nothing():
    jitted = new_jitted()
    jitted(X)
    with phases() as heard:
        jitted(X)
    assert heard == []


def test_events_arrive_on_the_thread_that_made_the_call():
    worker = threading.Thread(target=new_jitted(), args=(X,))
    with phases() as heard:
        worker.start()
        worker.join()
    assert [thread for _, _, thread in heard] == [worker, worker, worker]


def test_a_stopped_listener_hears_nothing():
    with phases() as heard:
        pass
    new_jitted()(X)
    assert heard == []


def test_assert_no_compiles_still_fails_when_the_compile_event_is_renamed(monkeypatch):
    monkeypatch.setattr(dispatch, "BACKEND_COMPILE_EVENT", "/jax/renamed")
    with xla_compiles() as under_the_old_name, pytest.raises(AssertionError, match="saw 1 XLA compile"):
        with js.assert_no_compiles():
            new_jitted()(X)
    assert under_the_old_name == []
