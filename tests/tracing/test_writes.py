"""What a function stores lands on the user's objects after every call, as it does in eager Python."""

import argparse
import collections
import contextvars
import copy
import functools
import itertools
import queue
import textwrap
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from checks import assert_close, python_calls, random_vectors, xla_compiles
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxstable as js

X = jnp.arange(3.0)
HEADER = """\
import collections, dataclasses, functools, threading, types
import jax, jax.numpy as jnp, numpy as np, optax
ONES = jnp.ones(3)
"""


@pytest.fixture
def load(tmp_path):
    """Runs a program in a new namespace. It lies in a file, so that control flow can be rewritten."""

    def run(source, wrap):
        path = tmp_path / "program.py"
        path.write_text(HEADER + textwrap.dedent(source))
        namespace = {"__name__": "program", "wrap": wrap}
        exec(compile(path.read_text(), str(path), "exec"), namespace)
        return namespace

    return run


def assert_like_eager(load, source, wrap, inputs, warm_up):
    """The program defines `call`, which runs a wrapped `step`, and `state`, which gives all that it has written."""
    ours, eager = load(source, wrap), load(source, lambda function: function)
    for position, x in enumerate(inputs):
        with xla_compiles() as compiled, python_calls("step") as traced:
            result = ours["call"](x)
        assert_close(result, eager["call"](x))
        assert_close(ours["state"](), eager["state"]())
        if position >= warm_up:
            assert (compiled, traced) == ([], []), f"call {position}"


WRITES = {
    "attribute": """
        class Agent:
            def __init__(self):
                self.w, self.key = ONES, jax.random.key(0)
            @wrap
            def step(self, x):
                self.key, draw = jax.random.split(self.key)
                self.w = self.w * x + jax.random.normal(draw)
                self.last = x * 2
                return self.w.sum()
        agent = Agent()
        call, state = (lambda x: agent.step(x)), (lambda: vars(agent))
    """,
    "optimizer": """
        class Trainer:
            def __init__(self):
                self.params, self.tx, self.history = {"w": ONES, "b": ONES}, optax.adam(0.1), []
                self.opt_state = self.tx.init(self.params)
            def loss(self, params, x):
                return ((params["w"] * x + params["b"]) ** 2).sum()
            def step(self, x):
                loss, grads = jax.value_and_grad(self.loss)(self.params, x)
                updates, self.opt_state = self.tx.update(grads, self.opt_state)
                self.params = optax.apply_updates(self.params, updates)
                self.history.append({"loss": loss, "tag": "train"})
        trainer = Trainer()
        call, state = wrap(trainer.step), (lambda: (trainer.params, trainer.opt_state, trainer.history))
    """,
    "object that is passed": """
        cache = types.SimpleNamespace(rows=jnp.zeros((8, 3)), filled=jnp.int32(0), log=[])
        @wrap
        def step(cache, x):
            cache.rows = cache.rows.at[cache.filled].set(x)
            cache.filled += 1
            cache.log.append(x.sum())
        call, state = (lambda x: step(cache, x)), (lambda: vars(cache))
    """,
    "array that is only counted up": """
        counter = types.SimpleNamespace(n=jnp.int32(0))
        def step(x):
            counter.n += 1
        call, state = wrap(step), (lambda: counter.n)
    """,
    "count that starts in a defaultdict": """
        counts = collections.defaultdict(lambda: jnp.zeros(()))
        def step(x):
            counts["calls"] += 1
        call, state = wrap(step), (lambda: dict(counts))
    """,
    "slot": """
        @dataclasses.dataclass(slots=True)
        class Mean:
            value: object
            def step(self, x):
                self.value = (self.value + x) / 2
        mean = Mean(ONES)
        call, state = wrap(mean.step), (lambda: mean.value)
    """,
    "property with a setter": """
        class Clipped:
            _w = ONES
            w = property(lambda self: self._w, lambda self, w: setattr(self, "_w", jnp.clip(w, -1, 1)))
            def step(self, x):
                self.w += x
        clipped = Clipped()
        call, state = wrap(clipped.step), (lambda: clipped.w)
    """,
    "cell": """
        def make():
            total = 0.0
            def step(x):
                nonlocal total
                total = total + x
            return wrap(step), lambda: total
        call, state = make()
    """,
    "global": """
        params = {"w": ONES}
        def step(x):
            global params
            params = {"w": params["w"] - x}
        call, state = wrap(step), (lambda: params)
    """,
    "global that a helper sets": """
        total = ONES
        def remember(value):
            global total
            total = value
        def step(x):
            remember(total + x)
            return total * 2
        call, state = wrap(step), (lambda: total)
    """,
    "global of a method": """
        key = jax.random.key(0)
        class Noise:
            def draw(self):
                global key
                key, draw = jax.random.split(key)
                return jax.random.normal(draw)
        noise = Noise()
        def step(x):
            return x + noise.draw() - noise.draw()
        call, state = wrap(step), (lambda: key)
    """,
    "item of a method's global": """
        stats = {"sum": ONES}
        class Meter:
            def add(self, x):
                stats["sum"] = stats["sum"] + x
        def step(x):
            Meter().add(x)
        call, state = wrap(step), (lambda: stats)
    """,
    "attribute of a module": """
        shared = types.ModuleType("shared")
        exec("w = 0.0; double = lambda: 2 * w", vars(shared))
        def step(x):
            shared.w = shared.w + x
            return shared.double()
        call, state = wrap(step), (lambda: shared.w)
    """,
    "class attribute": """
        class Total:
            value = ONES
            def step(self, x):
                Total.value = Total.value + x
                return self.value
        call, state = wrap(Total().step), (lambda: Total.value)
    """,
    "class attribute through type": """
        class Total:
            value = ONES
            def step(self, x):
                type(self).value = self.value + x
        call, state = wrap(Total().step), (lambda: Total.value)
    """,
    "function attribute": """
        def holder(): ...
        holder.w = ONES
        def step(x):
            holder.w = holder.w * x
        call, state = wrap(step), (lambda: holder.w)
    """,
    "thread local": """
        local = threading.local()
        local.w = ONES
        def step(x):
            local.w = local.w + x
        call, state = wrap(step), (lambda: local.w)
    """,
    "items in a loop": """
        layers = [{"w": ONES, "name": "a"}, {"w": 2 * ONES, "name": "b"}]
        def step(x):
            for layer in layers:
                layer["w"] = layer["w"] * x
            layers[0], layers[1] = layers[1], layers[0]
        call, state = wrap(step), (lambda: layers)
    """,
    "update and setattr": """
        table, box = {"b": ONES, "a": ONES}, types.SimpleNamespace(a=ONES, b=ONES)
        def step(x):
            table.update(a=table["b"] + x, b=table["a"])
            for name in "ab":
                setattr(box, name, getattr(box, name) - x)
        call, state = wrap(step), (lambda: (table, list(table), vars(box)))
    """,
    "lists under computed keys": """
        metrics = collections.defaultdict(list)
        def step(x):
            for name, value in {"sum": x.sum(), "max": x.max()}.items():
                metrics[name].append(value)
            metrics["min"].append(x.min())
        call, state = wrap(step), (lambda: dict(metrics))
    """,
    "deque that is full": """
        recent = collections.deque(maxlen=3)
        def step(x):
            recent.append(x)
            recent.append(-x)
        call, state = wrap(step), (lambda: list(recent))
    """,
    "window that is read": """
        window = collections.deque([ONES] * 2, maxlen=2)
        def step(x):
            window.append(x)
            return sum(window)
        call, state = wrap(step), (lambda: list(window))
    """,
    "wrapped method inside another": """
        class Agent:
            def __init__(self):
                self.w, self.log = ONES, []
            @wrap
            def learn(self, x):
                self.w = self.w + x
            @wrap
            def step(self, x):
                self.learn(x)
                self.learn(self.w)
                self.log.append(self.w)
        agent = Agent()
        call, state = (lambda x: agent.step(x)), (lambda: vars(agent))
    """,
    "super and a decorator": """
        def logged(method):
            @functools.wraps(method)
            def wrapper(*args, **kwargs):
                return method(*args, **kwargs)
            return wrapper
        class Base:
            def __init__(self):
                self.w, self.log = ONES, []
            @logged
            def update(self, x):
                self.w = self.w + x
        class Logging(Base):
            @logged
            def update(self, x):
                super().update(x)
                self.log.append(self.w)
        model = Logging()
        def step(x):
            model.update(x)
        call, state = wrap(step), (lambda: vars(model))
    """,
    "object that a callback holds": """
        class Trainer:
            def __init__(self):
                self.w, self.seen = ONES, []
            def note(self, value):
                self.seen.append(np.asarray(value))
            def step(self, x):
                self.w = self.w + x
                jax.debug.callback(self.note, self.w)
        trainer = Trainer()
        call, state = wrap(trainer.step), (lambda: jax.effects_barrier() or vars(trainer))
    """,
    "lists of objects in a loop": """
        layers, table = [types.SimpleNamespace(w=ONES * n, seen=[]) for n in (1, 2)], {}
        def step(x):
            for layer in layers:
                x = x * layer.w
                layer.seen.append(x)
            table.setdefault("out", []).append(x)
        call, state = wrap(step), (lambda: ([layer.seen for layer in layers], table))
    """,
    "constant between new keys": """
        row = {}
        def step(x):
            row["loss"], row["split"], row["norm"] = x.sum(), "train", x.max()
        call, state = wrap(step), (lambda: (list(row), row))
    """,
    "constant array": """
        box = types.SimpleNamespace()
        def step(x):
            box.rate = jnp.asarray(0.1, jnp.float32)
        call, state = wrap(step), (lambda: (box.rate, isinstance(box.rate, jax.Array)))
    """,
    "target network": """
        nets = types.SimpleNamespace(online={"w": ONES}, target=None)
        def step(x):
            nets.target = nets.online
            nets.online = {"w": nets.online["w"] + x}
        call, state = wrap(step), (lambda: vars(nets))
    """,
    "reset to the array that is there": """
        class Cell:
            START = ONES
            def step(self, x):
                self.h = self.START
        cell = Cell()
        cell.h, reset = Cell.START, wrap(cell.step)
        def call(x):
            reset(x)
            h, cell.h = cell.h, x
            return h
        state = lambda: cell.h
    """,
    "flag that is flipped": """
        turn = types.SimpleNamespace(is_first=True)
        def step(x):
            turn.is_first = not turn.is_first
            return x if turn.is_first else -x
        call, state = wrap(step), (lambda: turn.is_first)
    """,
    "counter that is read": """
        class Ring:
            def __init__(self):
                self.rows, self.position, self.count, self.key = jnp.zeros((16, 3)), 0, 0, jax.random.key(0)
            def step(self, x):
                noise = jax.random.normal(jax.random.fold_in(self.key, self.count))
                self.rows = self.rows.at[self.position].set(x + noise)
                self.position = (self.position + 1) % 16
                self.count += 1
                return self.rows.sum() / self.count
        ring = Ring()
        call, state = wrap(ring.step), (lambda: (vars(ring), type(ring.count).__name__))
    """,
}


@pytest.mark.parametrize("name", WRITES)
def test_write_lands_after_every_call(load, wrap, name):
    assert_like_eager(load, WRITES[name], wrap, random_vectors(6), warm_up=2)


EPISODES = """
    env = types.SimpleNamespace(t=0, done=False, halves=0, steps=[], events=[])
    @wrap
    def step(x):
        env.t += 1
        env.done = env.t >= 4
        env.steps.append(env.t)
        if env.t % 2 == 0:
            env.halves += 1
            env.events.append("even")
        return x * {}
    def call(x):
        if env.done:
            env.t, env.done = 0, False
        return step(x)
    state = lambda: vars(env)
"""


@pytest.mark.parametrize("use", ["env.t", "len(range(env.t))"])
def test_constants_that_follow_from_a_counter_are_written_on_every_call(load, wrap_whole, use):
    assert_like_eager(load, EPISODES.format(use), wrap_whole, random_vectors(13), warm_up=9)


@pytest.mark.parametrize(
    "start, advance, position",
    [("[]", "env.t.append(x)", "len(env.t)"), ("jnp.int32(0)", "env.t = env.t + 1", "position")],
)
def test_a_flag_that_follows_from_keyed_state_is_written_in_each_episode(load, start, advance, position):
    source = f"""
        env = types.SimpleNamespace(t={start}, done=False)
        @wrap
        def step(x):
            position = len(env.t) if isinstance(env.t, list) else int(env.t)
            {advance}
            env.done = {position} >= 2
        def call(x):
            if env.done:
                env.t, env.done = {start}, False
            step(x)
        state = lambda: env.done
    """
    assert_like_eager(load, source, js.stable_jit, random_vectors(10), warm_up=7)


# What `step` assigns beside its array, and how other code changes that between two calls.
RESETS = {
    "number": ("env.it = 0", "env.it += 2"),
    "number that is then counted up": ("env.it = 0; env.it += 1", "env.it += 2"),
    "None": ("env.it = None", "env.it = x"),
    "flag": ("env.it = False", "env.it = True"),
    "member of an enum": ("env.it = Phase.START", "env.it = Phase.END"),
    "member that was read": ("env.ended = env.it is Phase.END; env.it = Phase.START", "env.it = Phase.END"),
    "list": ("env.it = []", "env.it.append(x)"),
    "list that was read": ("env.total = sum(env.it); env.it = []", "env.it.append(x)"),
    "deque": ("env.it = collections.deque(maxlen=2)", "env.it.extend([1, 2, 3])"),
    "Counter in a tuple": ("env.it = (collections.Counter(),)", "env.it[0]['n'] += 1"),
    "defaultdict": ("env.it = collections.defaultdict(list)", "env.it['n'].append(1)"),
    "dict": ("env.it = {'n': 0}", "env.it['n'] += 1"),
    "item": ("env.table['n'] = 0", "env.table['n'] += 1"),
    "global": ("global level; level = 0", "global level; level += 1"),
    "attribute of a class": ("Shared.n = 0", "Shared.n += 1"),
}


@pytest.mark.parametrize("is_reset_at_first", [False, True])
@pytest.mark.parametrize("name", RESETS)
def test_what_is_assigned_beside_an_array_is_assigned_on_every_call(load, wrap, name, is_reset_at_first):
    reset, change = RESETS[name]
    source = f"""
        import enum
        Phase, Shared = enum.Enum("Phase", "START END"), type("Shared", (), dict(n=1))
        env, level = types.SimpleNamespace(position=ONES, it=[], table=dict(n=1)), 1
        def step(x):
            {reset}
            env.position = x * 2
        def change(x):
            {change}
        if {is_reset_at_first}:
            step(ONES)
        fast = wrap(step)
        def call(x):
            fast(x)
            after_the_reset = str((env.it, env.table, level, Shared.n))
            change(x)
            return after_the_reset
        state = lambda: env.position
    """
    assert_like_eager(load, source, wrap, random_vectors(7), warm_up=4)


def test_an_iterator_that_is_assigned_beside_an_array_is_new_on_every_call():
    env = types.SimpleNamespace()

    @js.stable_jit
    def reset(x):
        env.position, env.turns = x * 2, itertools.count()

    for _ in range(3):
        reset(X)
        assert next(env.turns) == 0


@pytest.mark.parametrize("make", [itertools.count, argparse.Namespace, collections.UserList])
def test_a_library_object_inside_what_is_assigned_is_new_on_every_call(make):
    env, made = types.SimpleNamespace(), []

    @js.stable_jit
    def reset(x):
        env.position, env.tools = x * 2, [make()]

    reset.clear_cache()
    for _ in range(3):
        reset(X)
        made.append(env.tools[0])
    assert len(set(map(id, made))) == 3


def test_a_flag_that_is_the_only_write_still_marks_a_trace(wrap):
    probe = types.SimpleNamespace(was_traced=False)

    @wrap
    def double(x):
        probe.was_traced = True
        return x * 2

    double(X)
    assert probe.was_traced
    probe.was_traced = False
    double(X)
    assert not probe.was_traced


def test_a_trace_counter_beside_a_setup_step_still_counts_traces():
    layer = types.SimpleNamespace(is_ready=False, traces=0)

    @js.stable_jit
    def apply(x):
        layer.traces += 1
        if not layer.is_ready:
            layer.is_ready = True
        return x

    for _ in range(6):
        apply(X)
    assert layer.traces == 2


def test_a_trace_counter_ahead_of_a_comparison_still_counts_traces():
    config, traces = types.SimpleNamespace(n=0), []
    fast = js.stable_jit(lambda x: (traces.append(1), x * config.n if config.n < 99 else x)[1])
    for config.n in range(6):
        fast(X)
    assert len(traces) == 2


ON_SOME_PATHS = {
    "object that others hold too": """
        first = {"w": ONES}
        nets = types.SimpleNamespace(online={"w": 2 * ONES}, best=first)
        def step(x):
            if x[0] > 0:
                nets.best = nets.online
            nets.online["w"] = nets.online["w"] + x
        call, state = wrap(step), (lambda: (vars(nets), nets.best is first, nets.best is nets.online))
    """,
    "new dict": """
        first = {"w": ONES}
        nets = types.SimpleNamespace(params=first)
        def step(x):
            if x[0] > 0:
                nets.params = {"w": nets.params["w"] + x}
        call, state = wrap(step), (lambda: (vars(nets), nets.params is first))
    """,
    "new dict in a loop": """
        nets = types.SimpleNamespace(params={"w": ONES})
        def step(x):
            while nets.params["w"][0] < x[2]:
                nets.params = {"w": nets.params["w"] + 0.4}
        call, state = wrap(step), (lambda: vars(nets))
    """,
    "step at which it was best": """
        run = types.SimpleNamespace(n=0, best=jnp.float32(-9), at=0)
        def step(x):
            run.n += 1
            rate = 1 / run.n
            if x[0] > run.best:
                run.best, run.at = x[0], run.n
                rate *= 2
            return x * rate
        call, state = wrap(step), (lambda: vars(run))
    """,
    "best so far": """
        best = types.SimpleNamespace(score=jnp.float32(-9), x=ONES)
        def step(x):
            if x.sum() > best.score:
                best.score, best.x = x.sum(), x
        call, state = wrap(step), (lambda: vars(best))
    """,
    "place that starts empty": """
        best = types.SimpleNamespace(x=None)
        def step(x):
            if x[0] > 0:
                best.x = x
        call, state = wrap(step), (lambda: best.x)
    """,
    "append": """
        kept = []
        def step(x):
            if x[0] > 0:
                kept.append(x)
            return x + 1
        call, state = wrap(step), (lambda: kept)
    """,
    "append of a constant": """
        events = []
        def step(x):
            if x[0] > 0:
                events.append("positive")
        call, state = wrap(step), (lambda: events)
    """,
    "count": """
        seen = types.SimpleNamespace(n=0)
        def step(x):
            if x[0] > 0:
                seen.n += 1
        call, state = wrap(step), (lambda: seen.n)
    """,
    "text that is there already": """
        job = types.SimpleNamespace(status="done")
        @wrap
        def step(x):
            if x[0] > 0:
                job.status = "done"
        def call(x):
            step(x)
            status, job.status = job.status, "waiting"
            return status
        state = lambda: job.status
    """,
    "in a loop": """
        solver = types.SimpleNamespace(last=jnp.float32(0))
        def step(x):
            y = x[0] * 4
            while y > 1:
                y = y / 2
                solver.last = y
        call, state = wrap(step), (lambda: solver.last)
    """,
    "before an exception": """
        log = types.SimpleNamespace(before=ONES, after=ONES)
        @wrap
        def checked(x):
            log.before = x * 2
            if x[0] > 0:
                raise ValueError("positive")
            log.after = x * 3
        def call(x):
            try:
                return checked(x)
            except ValueError as error:
                return str(error)
        state = lambda: vars(log)
    """,
}


@pytest.mark.parametrize("name", ON_SOME_PATHS)
def test_write_depends_on_the_path(load, name):
    inputs = [jnp.array([first, 1.0, size]) for size, first in enumerate([-1.0, 2, -3, 1, -1, -2, 3, 1, -1])]
    assert_like_eager(load, ON_SOME_PATHS[name], js.cond_dispatch, inputs, warm_up=5)


class Counter:
    def __init__(self):
        self.total, self.log = jnp.zeros(3), []

    def add(self, x):
        self.total = self.total + x
        return self.total.sum()


# A container in which an addition may leave no sign, what `step` adds, and what other code does between two calls.
FULL_CONTAINERS = {
    "deque of arrays": ("collections.deque([ONES, 2 * ONES], maxlen=2)", "it.append(x)", "pass"),
    "deque of one array": ("collections.deque([ONES] * 3, maxlen=3)", "it.append(x)", "it.append(-x)"),
    "deque of one constant": ("collections.deque([1, 1], maxlen=2)", "it.append(1)", "it.append(0)"),
    "deque with room for one": ("collections.deque([1], maxlen=2)", "it.append(1); it.append(x)", "it.reverse()"),
    "deque whose bound is read": ("collections.deque([2, 2], maxlen=2)", "it.append(it.maxlen)", "it.append(0)"),
    "set": ("{1}", "it.add(1)", "it.clear()"),
    "set that others add to": ("set()", "it.add(1)", "it.symmetric_difference_update({1, 2})"),
}


@pytest.mark.parametrize("counts_traces", [False, True])
@pytest.mark.parametrize("name", FULL_CONTAINERS)
def test_an_addition_on_one_path_lands_whatever_the_container_holds(load, name, counts_traces):
    start, add, change = FULL_CONTAINERS[name]
    source = f"""
        it, traces = {start}, collections.deque(maxlen=1)
        @wrap
        def step(x):
            {"traces.append(1)" if counts_traces else "pass"}
            if x[0] > 0:
                {add}
        def call(x):
            step(x)
            after_the_step = list(it)
            {change}
            return after_the_step
        state = lambda: (getattr(it, "maxlen", None), traces.maxlen)
    """
    signs = [1, -1, 1, 1, -1, -1] * 3
    assert_like_eager(load, source, js.cond_dispatch, [sign * (X + n) for n, sign in enumerate(signs, 1)], warm_up=12)


def test_an_object_is_added_again_to_a_set_that_held_it_at_first(wrap):
    counter = Counter()
    updated = {counter}

    @wrap
    def add(x):
        counter.add(x)
        updated.add(counter)

    add.clear_cache()
    for _ in range(3):
        add(X)
    for other in range(3):
        updated.clear()
        updated.add(other)
        add(X)
        assert updated == {counter, other}


def test_a_deque_keeps_its_bound_when_the_trace_raises(wrap_whole):
    recent = collections.deque([X], maxlen=1)

    def fail(x):
        recent.append(x + 1)
        raise KeyError

    with pytest.raises(KeyError):
        wrap_whole(fail)(X)
    assert recent.maxlen == 1 and recent[0] is X


def test_each_caller_gets_its_own_writes(wrap):
    first, second = Counter(), Counter()
    wrap(first.add)(X)
    with xla_compiles() as compiled:
        for counter in (second, first, first):
            js.stable_jit(counter.add)(X), js.cond_dispatch(counter.add)(X)
    assert_close([first.total, second.total, compiled], [5 * X, 2 * X, []])


def test_objects_that_have_become_one_are_noticed(wrap):
    def add_both(a, b):
        a.total = a.total + 1
        b.total = b.total + 1

    fast, counter = wrap(add_both), Counter()
    fast(Counter(), Counter())
    fast(counter, counter)
    assert_close(counter.total, jnp.full(3, 2.0))


def test_what_is_only_passed_through_keeps_its_identity_and_type(wrap):
    counter = Counter()

    @wrap
    def note(x, rate):
        counter.log.append((x, rate))

    note(X, 0.1), note(X, 0.2)
    assert [(x is X, rate) for x, rate in counter.log] == [(True, 0.1), (True, 0.2)]


def test_a_value_from_inside_grad_is_stored_as_an_array(wrap):
    counter = Counter()
    fast = wrap(lambda x: jax.grad(counter.add)(x))
    assert_close([fast(X), fast(X), counter.total], [jnp.ones(3), jnp.ones(3), 2 * X])


def test_stable_jit_writes_to_a_copy_of_a_list_argument():
    items = [X]
    assert len(js.stable_jit(lambda items: (items.append(items[0] * 2), items)[1])(items)) == 2
    assert len(items) == 1


def test_a_trace_counter_beside_a_write_still_counts_traces(wrap):
    counter = Counter()
    counter.traces = 0

    @wrap
    def add(x):
        counter.traces += 1
        counter.total = counter.total + x

    for _ in range(4):
        add(X)
    assert_close([counter.total, counter.traces], [4 * X, 1])


def test_a_list_that_is_too_long_to_guard_still_gets_real_arrays(monkeypatch):
    monkeypatch.setenv("JAXSTABLE_MAX_WALK", "20")
    history = [0.0] * 30
    fast = js.stable_jit(lambda x: (history.append(x.sum() + len(history)), None)[1])
    fast(X), fast(X)
    assert_close(history[30:], [33.0, 34.0])


def test_writes_past_the_budget_of_the_walk_land(monkeypatch):
    monkeypatch.setenv("JAXSTABLE_MAX_WALK", "20")
    counters = [[Counter() for _ in range(8)] for _ in range(4)]
    fast = js.stable_jit(lambda x: [counter.add(x) for row in counters for counter in row])
    for _ in range(4):
        fast(X)
    assert_close(counters[-1][-1].total, 4 * X)


HIDING_PLACES = {
    "cache": lambda counter: functools.cache(lambda: counter),
    "proxy": lambda counter: (lambda proxy: lambda: proxy)(weakref.proxy(counter)),
    "iterator": lambda counter: (lambda again: lambda: next(again))(itertools.cycle([counter])),
    "long list": lambda counter: (lambda all: lambda: all[-1])([Counter() for _ in range(150)] + [counter]),
}


@pytest.mark.filterwarnings("ignore::jaxstable.RecompileWarning")
@pytest.mark.parametrize("name", HIDING_PLACES)
def test_an_object_behind_an_obstacle_is_written(monkeypatch, name):
    monkeypatch.setenv("JAXSTABLE_MAX_WALK", "100")
    counter = Counter()
    find = HIDING_PLACES[name](counter)
    if name == "cache":
        find()

    def add(x):
        found = find()
        found.total = found.total + x

    for _ in range(3):
        js.stable_jit(add)(X)
    assert_close(counter.total, 3 * X)


def test_a_retry_does_not_turn_back_what_an_iterator_keeps():
    def generate():
        kept = []
        while True:
            kept.append(0)
            yield len(kept)

    counts, seen = generate(), []
    next(counts)

    @js.stable_jit
    def scale(x):
        seen.append(next(counts))
        return x.astype(float)  # a Python scalar has no such method, so this takes a second attempt

    scale(1.0)
    assert seen == [2, 3]


def test_a_write_through_globals_lands():
    namespace = {}
    exec("def f(x): globals()['last'] = x * 2", namespace)
    js.stable_jit(namespace["f"])(X)
    assert_close(namespace["last"], 2 * X)


def test_a_counter_advances_past_the_users_exception(wrap_whole):
    job = types.SimpleNamespace(n=0)

    @wrap_whole
    def fail_once(x):
        job.n += 1
        job.last = x * 2
        if job.n == 2:
            raise ValueError("second")
        return x * job.n

    fail_once(X)
    with pytest.raises(ValueError, match="second"):
        fail_once(X + 1)
    assert_close(job.last, 2 * X)
    assert_close(fail_once(X), 3 * X)


@pytest.mark.parametrize("method", ["lower", "eval_shape", "precompile"])
def test_stages_write_nothing(method):
    counter = Counter()
    getattr(js.stable_jit(counter.add), method)(X)
    assert_close(counter.total, jnp.zeros(3))


# No tracer stays behind


@pytest.mark.parametrize("error", [KeyError, TypeError, KeyboardInterrupt])
def test_a_call_that_raises_leaves_the_objects_as_they_were(wrap_whole, error):
    class Shared:
        value = X

    counter, table = Counter(), {"w": X}
    total = counter.total

    def fail(x):
        counter.add(x)
        counter.log.append(x + 1)
        table["new"] = Shared.value = Shared.value + x
        raise error

    with pytest.raises(error):
        wrap_whole(fail)(X)
    assert counter.total is total and Shared.value is X and (counter.log, list(table)) == ([], ["w"])


CANNOT_BE_STORED = {
    "scan": (lambda log, x: jax.lax.scan(lambda c, y: (log.append(y), None), None, x), "only inside a scan"),
    "vmap": (lambda log, x: jax.vmap(log.append)(x), "only inside a scan"),
    "generator": (lambda log, x: log.append(y for y in [x + 1]), "inside a generator"),
}


@pytest.mark.parametrize("name", CANNOT_BE_STORED)
def test_what_cannot_be_written_back_is_refused(name):
    store, words = CANNOT_BE_STORED[name]
    log = []
    with pytest.raises(js.ControlFlowError, match=f"test_writes.py:\\d+: .* `log`.*{words}"):
        js.stable_jit(lambda x: store(log, x))(X)
    assert log == []


def test_the_body_of_stable_scan_cannot_store():
    log = []
    with pytest.raises(js.ControlFlowError, match="`log`"):
        js.stable_scan(lambda total, y: (total + y, log.append(y)), 0.0, X)
    assert log == []


def test_places_that_a_call_cannot_write_are_refused(wrap_whole):
    variable, table, waiting = contextvars.ContextVar("variable"), np.array([None]), queue.SimpleQueue()

    def fill_table(x):
        table[0] = [x + 1]

    for function in (lambda x: (variable.set(x + 1), None)[1], fill_table, lambda x: waiting.put(x + 1)):
        with pytest.raises(js.ControlFlowError, match="cannot be written by a compiled call"):
            wrap_whole(function)(X)
    assert (variable.get(None), table[0]) == (None, None) and waiting.empty()


@pytest.mark.parametrize("outer", [jax.jit, jax.grad, lambda f: lambda x: jax.vmap(f)(x[None])])
def test_a_write_under_another_transformation_is_refused(wrap_whole, outer):
    counter = Counter()
    fast = wrap_whole(counter.add)
    for _ in range(3):  # so that the quickest route is tried too
        fast(X)
    with pytest.raises(js.ControlFlowError, match=r"`self`.*stable_jit around the outermost"):
        outer(lambda x: fast(x))(X)
    assert_close(counter.total, 3 * X)


def test_an_object_that_was_made_under_jit_can_be_written_there(wrap):
    def twice(x):
        counter = Counter()
        wrap(counter.add)(x), wrap(counter.add)(x)
        return counter.total

    assert_close(jax.jit(twice)(X), 2 * X)


def test_stable_jit_around_grad_writes_for_the_wrappers_inside():
    counter = Counter()
    fast = js.stable_jit(lambda x: jax.grad(js.stable_jit(counter.add))(x))
    assert_close([fast(X), fast(X), counter.total], [jnp.ones(3), jnp.ones(3), 2 * X])


def test_a_write_that_has_no_derivative_works_under_grad(wrap):
    state = {"key": jax.random.key(0)}

    def noisy(x):
        state["key"], draw = jax.random.split(state["key"])
        return (x * jax.random.normal(draw, x.shape)).sum()

    fast = jax.grad(wrap(noisy))
    found = [fast(X), fast(X), state["key"]]
    state["key"] = jax.random.key(0)
    assert_close(found, [jax.grad(noisy)(X), jax.grad(noisy)(X), state["key"]])


def test_shard_map_stores_only_what_all_devices_share():
    counter, x = Counter(), jnp.arange(4.0)
    specs = dict(mesh=Mesh(np.array(jax.devices()), "d"), in_specs=P("d"), out_specs=P())
    shared = js.stable_shard_map(lambda x: counter.add(jax.lax.psum(x, "d")), **specs)
    shared(x), shared(x)
    with pytest.raises(js.ControlFlowError, match="each device has its own"):
        js.stable_shard_map(lambda x: jax.lax.psum(counter.add(x), "d"), **specs)(x)
    assert_close(counter.total, jnp.full(3, 12.0))


def test_a_module_that_is_copied_trains_by_itself():
    class Trainer:
        def __init__(self):
            self.w, self.history = X, collections.deque(maxlen=2)

        @js.stable_jit
        def step(self):
            self.w = optax.incremental_update(jnp.zeros(3), self.w, 0.5)
            self.history.append(self.w)

    first = Trainer()
    first.step()
    second = copy.deepcopy(first)
    second.step(), second.step()
    assert_close([first.w, list(second.history)], [X / 2, [X / 4, X / 8]])


def test_grad_goes_through_an_unbounded_loop_beside_a_counter():
    solver = types.SimpleNamespace(calls=0, iterations=0)

    @js.cond_dispatch
    def shrink(x):
        solver.calls += 1
        while x > 1:
            x = x / 2
            solver.iterations += 1
        return x * solver.calls

    assert [jax.grad(shrink)(5.0) for _ in range(3)] == [1 / 8, 2 / 8, 3 / 8]
    assert (solver.calls, solver.iterations) == (3, 9)


def test_a_function_that_runs_uncompiled_for_its_numpy_buffer_says_so():
    buffer = np.ones(3, np.float32)

    @js.stable_jit
    def drain(x):
        result = x * buffer
        buffer[:] += 1
        return result

    with pytest.warns(js.RecompileWarning, match="overwrites a NumPy array"):
        for _ in range(10):
            drain(X)
    assert "uncompiled" in drain.explain()
    assert_close(buffer, np.full(3, 11, np.float32))
