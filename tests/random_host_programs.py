"""Seeded random programs that take host steps. Their results and their effects are compared with eager Python.

    python tests/random_host_programs.py START COUNT [--quick]    counts of right, unsettled, refused and wrong
    python tests/random_host_programs.py SEED [WAY]               the source of one program

With --quick, a program is checked in one way only, which its seed picks. A program is "unsettled" if it is right,
but still compiles on the third pass over the same inputs. Floats are small multiples of 1/4, so arithmetic is exact.

A function that compiles whole may show constant output, and make constant writes, only while it is traced. The
programs put the word "loose" in whatever may be of that kind, and it is compared only if the function takes host steps.
"""

import contextlib
import itertools
import logging
import random
import re
import sys
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import random_programs
from checks import python_calls, xla_compiles
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from random_programs import PLACES, Writer

from jaxstable import ControlFlowError, cond_dispatch, stable_shard_map

WAYS = ("direct", "host", "grad", "mesh")
QUICK_WAYS = ("direct", "mesh", "direct", "grad", "host")
ARRAYS = "x, y, n, v, w"
PARAMETERS = f"{ARRAYS}, history, stats, state"
PRELUDE = f"""\
import contextlib, logging, math, random, warnings
import numpy as np
from jax.lax import psum, stop_gradient

logger = logging.getLogger('generated')
EVENTS = []

def report(label, value=None):
    EVENTS.append((label, value))

{random_programs.PRELUDE}
class State:
    def __init__(self, history):
        self.history = history
        self.total = jnp.float32(0.5)
        self.best = 1.0
        self.hits = 0
        self.loose_calls = 0
        self.loose_notes = []
        self.rng = np.random.default_rng(5)

class Section:
    def __init__(self, label, value):
        self.label, self.value = label, value

    def __enter__(self):
        report('loose enter', self.label)
        return self.value * 2

    def __exit__(self, kind, error, traceback):
        report(self.label, (self.value, kind is None))
        return kind is Stop

@contextlib.contextmanager
def shifted(state, amount):
    state.total = state.total + amount
    try:
        yield
    finally:
        state.total = state.total - amount
        report('restored', state.total)

def countdown(value):
    try:
        for _ in range(3):
            value = (value * 2 + 0.25) % 4
            yield value
    finally:
        report('closed', value)

def descend(value, depth):
    if depth <= 0 or value > 2:
        return value
    return descend((value * 2 + 0.5) % 4, depth - 1) + 0.25
"""
SETUP = ["c = 1", "kept = []", "seen = kept", "found = {}"]
PROGRAM_SETUP = [
    *random_programs.SETUP,
    *SETUP[1:],
    "carry = y",
    "def accumulate(amount):",
    "    nonlocal carry",
    "    carry = (carry + amount) % 4",
    "    return carry",
]


class HostWriter(Writer):
    """Beside x, y and n, a program takes the vectors v and w, and the caller's list, dict and object.

    x and y may become Python numbers, but v is always an array. On a mesh, w is sharded and the host never reads it.
    """

    def __init__(self, seed, way="direct"):
        super().__init__(seed)
        self.way = way
        self.callees = []
        self.generators = []
        self.is_generator = False
        # With few host steps, nothing else hides a step that the wrapper overlooks.
        self.host_share = self.pick(0.15, 0.4, 0.6)

    # Values

    def element(self):
        return f"v[{self.pick(0, 1, 2)}]"

    def array(self):
        """A scalar that is certain to be an array."""
        return self.pick(self.element, "v.sum()", *[f"({self.atom()} + {self.element()})"] * 2)

    def readable(self, array):
        """Eager `grad` refuses most conversions of what it differentiates. A few stay, to compare that error."""
        is_bare = self.chance(0.03)
        return f"stop_gradient({array})" if self.way == "grad" and not is_bare else array

    def shown(self):
        """Always without its gradient, as the text of a tracer means nothing."""
        return f"stop_gradient({self.array()})" if self.way == "grad" else self.array()

    def array_test(self):
        return f"{self.array()} {self.pick('<', '>')} {self.limit()}"

    def scalar_conversion(self):
        scalar = self.readable(self.array())
        return self.pick(
            f"float({scalar})",
            f"float({scalar})",
            f"int({scalar})",
            f"{scalar}.item()",
            f"bool({self.array_test()})",
            f"math.{self.pick('floor', 'ceil', 'fabs')}({scalar})",
            f"round(float({scalar}))",
            f"np.{self.pick('abs', 'floor', 'float32')}({scalar})",
        )

    def vector_conversion(self):
        vector = self.readable(self.pick("v", "(v * 2)", "(v - x)"))
        return self.pick(
            f"{vector}.tolist()[{self.integer()} % 3]",
            f"max({vector}.tolist())",
            f"int({vector}.argmax())",
            f"np.asarray({vector})[1]",
            f"float(np.sort({vector})[0])",
            f"v[v > {self.limit()}].sum()",
            f"len(v[v > {self.atom()}])",
            f"v[: {self.integer()} % 4].sum()",
            f"sum([float(e) for e in {vector} if e > {self.limit()}])",
            f"sum({{int(e): e * 2 for e in {vector}}}.values())",
        )

    def draw(self):
        return self.pick(
            "(int(random.random() * 8) / 4)",
            "random.randint(0, 3)",
            "random.choice([x, y, 0.5])",
            "np.random.randint(4)",
            "(np.floor(np.random.rand() * 8) / 4)",
            "int(state.rng.integers(3))",
        )

    def reading(self):
        return self.pick(
            "len(history)",
            "(history[-1] if history else y)",
            "sum(history[-2:])",
            "(seen.pop() if seen else x)",
            "sum(kept)",
            "stats.get('a', 0.5)",
            "next(iter(stats.values()))",
            "len(found)",
            "state.total",
            "state.best",
            "(state.loose_calls % 3)",
            "TOTAL",
        )

    def call(self):
        options = [f"descend({self.array()}, {self.integer()} % 3)", f"next({self.generator()}, 0.5)"]
        options += [f"{callee}({self.arguments()})" for callee in self.callees] * 3
        return self.pick(*options, f"accumulate({self.array()})" if self.is_program else self.array())

    def arguments(self):
        return PARAMETERS.replace("x", self.array(), 1)

    def generator(self):
        written = [f"{name}({self.arguments()})" for name in self.generators]
        return self.pick(f"countdown({self.array()})", *written * 3)

    def host_number(self):
        return self.pick(self.scalar_conversion, self.vector_conversion, self.draw, self.reading, self.call)

    def stored(self):
        """A value that is not constant, or that takes a host step."""
        return self.pick(self.array, self.array, self.scalar_conversion)

    def number(self, depth=1):
        return self.host_number() if self.chance(self.host_share / 2) else super().number(depth)

    def condition(self, depth=1):
        if not self.chance(self.host_share / 2):
            return self.array_test() if self.chance(0.25) else super().condition(depth)
        return self.pick(
            "random.random() < 0.5",
            "np.random.rand() < 0.5",
            f"{self.host_number()} > {self.limit()}",
            f"{self.host_number()} < {self.atom()}",
            self.pick("kept", "'a' in stats", "len(history) > 2"),
        )

    # Simple statements

    def array_work(self):
        total = "psum(w.sum(), 'd')" if self.way == "mesh" else "w.sum()"
        return self.pick(
            f"v = (v * 2 + {self.number(0)}) % 8 - 3.0",
            f"v = jnp.roll(v, 1) - {self.limit()}",
            f"v = v.at[{self.integer()} % 3].set({self.element()} + 0.25)",
            f"w = (w * 2 + {self.number(0)}) % 4",
            f"w = jnp.where(w > {self.atom()}, w - 1, w + 0.5)",
            f"{self.pick('x', 'y')} = ({total} + {self.atom()}) % 8 - 3.0",
        )

    def growth(self):
        key = self.pick("'a'", "'b'", "'z'", f"f'k{{int({self.readable(self.element())}) % 2}}'")
        return self.pick(
            f"{self.pick('history', 'history', 'state.history', 'kept', 'seen')}.append({self.stored()})",
            f"{self.pick('history', 'kept', 'seen')} += [{self.stored()}, {self.atom()}]",
            f"{self.pick('stats', 'stats', 'found')}[{key}] = {self.stored()}",
            f"stats[{key}] = stats.pop({key}, 0.5) + {self.stored()}",
            f"kept.extend(e * 2 for e in v if e > {self.limit()})",
            f"if {self.array_test()}: {self.pick('del history[:1]', 'history.reverse()', 'history.append(1)')}",
            self.pick("seen = history", "seen = kept", f"kept = [e + {self.atom()} for e in kept]"),
        )

    def output(self):
        label = self.name("line")
        constant = self.pick("print('{}')", "warnings.warn('{}')", "logger.info('{}')", "report('{}')")
        return self.pick(
            f'print(f"{label} {{{self.shown()}:{self.pick(".2f", "8.3f", ".1e")}}}")',
            f"print('{label}', {self.shown()}, {self.integer()})",
            f'warnings.warn(f"{label} {{{self.shown()}}}")',
            f"logger.info('{label} %.2f', {self.shown()})",
            f"report('{label}', {self.stored()})",
            f"report('{label}', ({self.array()}, {self.number()}))",
            f"if {self.array_test()}: {constant.format(label)}",
            constant.format(f"loose {label}"),
        )

    def write(self):
        return self.pick(
            f"state.total = (state.total + {self.array()}) % 8",
            f"state.best = {self.pick('min', 'max')}(state.best, {self.stored()})",
            f"state.{self.pick('first', 'second')} = {self.stored()}",
            f"if {self.array_test()}: state.hits += 1",
            f"TOTAL = (TOTAL + {self.stored()}) % 8",
            self.pick("state.loose_calls += 1", "LOOSE_COUNT += 1", f"state.loose_notes.append({self.atom()})"),
        )

    def host_statement(self):
        return self.pick(self.growth, self.output, self.write, lambda: f"{self.pick('x', 'y')} = {self.host_number()}")

    def assignment(self):
        if self.is_generator and self.chance(0.3):
            return f"yield {self.stored()}"
        if self.chance(self.host_share):
            return self.host_statement()
        return self.array_work() if self.chance(0.5) else super().assignment()

    # Compound statements

    def statement(self, depth):
        if depth > 0 and self.budget > 0 and self.chance(0.4):
            self.budget -= 1
            return self.random.choice([self.with_block, self.cleanup, self.consumer, self.solver, self.solver])(depth)
        if self.chance(0.15):
            return self.exit_between_work()
        return super().statement(depth)

    def exit_between_work(self):
        exit_line = f"if {self.array_test()}: {self.leave()}"
        return [self.array_work(), exit_line, self.array_work(), self.assignment()]

    def with_block(self, depth):
        manager = self.pick(
            f"Section('{self.name('section')}', {self.array()}){self.pick('', ' as y')}",
            f"shifted(state, {self.array()})",
            "contextlib.suppress(Stop, ValueError)",
        )
        return self.suite(f"with {manager}", depth)

    def cleanup(self, depth):
        failure = self.pick(
            f"if {self.array_test()}: raise ValueError({self.scalar_conversion()})",
            f"if {self.array_test()}: raise Stop('early')",
            f"y = [x, y][int({self.readable(self.element())})]",
            f"x = stats['b'] + {self.array()}",
        )
        lines = self.suite("try", depth, self.assignment(), failure)
        if self.chance(0.7):
            lines += self.suite("except (ValueError, LookupError)", 1)
        return [*lines, "finally:", f"    {self.host_statement()}"]

    def loop_over(self, head, depth, body):
        self.loops += 1
        lines = self.suite(head, depth, *body())
        self.loops -= 1
        return lines

    def consumer(self, depth):
        """A loop over a generator, which it may abandon."""
        item = self.name("item")
        body = [f"x = (x + {item}) % 8 - 3.0", f"if {item} > {self.pick(1, 2)}: {self.pick('break', 'continue')}"]
        return self.loop_over(f"for {item} in {self.generator()}", depth, lambda: body)

    def solver(self, depth):
        head = f"for {self.name('step')} in range({self.pick('2', '3', 'n')})"
        lines = self.loop_over(head, depth, self.exit_between_work)
        return lines + (["else:", f"    {self.output()}"] if self.chance(0.3) else [])

    # Functions

    def result(self):
        if not self.is_program:
            return self.atom()
        numbers = f"x, y, c, n, v, carry, {self.pick(*PLACES)}, sum(log) + sum(kept)"
        # Only arrays and numbers can leave a mesh or be differentiated.
        containers = self.pick("", ", kept, found", ", history")
        return f"({numbers}{containers if self.way in ('direct', 'host') else ''}), w"

    def define(self, name, parameters, budget):
        self.is_program, self.is_generator = name == "program", name == "stream"
        self.places = PLACES if self.is_program else ("x", "y", "1.0")
        self.budget, self.loops = budget, 0
        # On a mesh, the caller's containers are globals, as `shard_map` would copy them.
        names = "TOTAL, LOOSE_COUNT" + (", history" if parameters == ARRAYS else "")
        body = [line for _ in range(budget) for line in self.statement(3 if self.is_program else 2)]
        body += [self.host_statement(), self.array_work()]
        if self.is_generator:
            inside = [f"yield {self.stored()}", *body, f"yield {self.stored()}"]
            body = ["try:", *(f"    {line}" for line in inside), "finally:", f"    {self.output()}"]
        body = [f"global {names}", *(PROGRAM_SETUP if self.is_program else SETUP), *body, f"return {self.result()}"]
        return [f"def {name}({parameters}):", *(f"    {line}" for line in body), ""]

    def program(self):
        lines = []
        kind = self.pick(None, None, "helper", "method", "generator")
        if kind == "helper":
            lines = self.define("helper", PARAMETERS, 1)
            self.callees.append("helper")
        elif kind == "method":
            method = self.define("step", f"self, {PARAMETERS}", 1)
            lines = ["class Model:", *(f"    {line}".rstrip() for line in method), "model = Model()", ""]
            self.callees.append("model.step")
        elif kind == "generator":
            lines = self.define("stream", PARAMETERS, 1)
            self.generators.append("stream")
        main = self.define("program", ARRAYS if self.way == "mesh" else PARAMETERS, self.pick(1, 2, 2))
        if kind is not None:  # so that it is used at least once
            use = f"sum({self.generator()})" if kind == "generator" else f"{self.callees[0]}({self.arguments()})"
            main.insert(self.pick(2 + len(PROGRAM_SETUP), -2), f"    y = ({use} + y) % 8 - 3.0")
        return "\n".join([PRELUDE, *lines, *main])


# Observing a call


def describe(value, is_exact):
    """Plain data that is equal if the values and their types are. If not `is_exact`, all numbers are alike."""
    if isinstance(value, jax.core.Tracer):  # stored under `grad`
        value = value.to_concrete_value()
    if isinstance(value, jax.Array | np.ndarray | np.generic | int | float):
        kind = f"jax {value.dtype}" if isinstance(value, jax.Array) else type(value).__name__
        number = np.asarray(value).tolist()
        return (kind, number) if is_exact else number
    if isinstance(value, dict):
        return {"items": [(key, describe(item, is_exact)) for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return type(value)(describe(item, is_exact) for item in value)
    if isinstance(value, str):
        return re.sub(r" *-?(0\.0+)(?!\d)", r" \1", value)  # XLA may drop the sign of a zero
    return value


@contextlib.contextmanager
def output_into(events):
    """Prints, warnings and log records join the callback's events in one list, which shows their order."""
    handler, logger = logging.Handler(), logging.getLogger("generated")
    handler.emit = lambda record: events.append(("log", record.getMessage(), f"line {record.lineno}"))
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)

    def write(text):
        if text.strip():
            events.append(("print", text))

    def show_warning(message, category, filename, lineno, *_):
        events.append(("warning", str(message), f"line {lineno}"))

    stdout = types.SimpleNamespace(write=write, flush=lambda: None)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(stdout):
            warnings.simplefilter("always")
            warnings.showwarning = show_warning
            yield
    finally:
        logger.removeHandler(handler)


class World:
    """One copy of a program, with all that it can change."""

    def __init__(self, source, way, is_eager):
        self.function = random_programs.load(source)
        self.names, self.way = self.function.__globals__, way
        if way == "mesh" and is_eager:
            # All work on w is elementwise or a sum, so one device can stand for the mesh.
            self.names["psum"] = lambda value, axis: value
        elif way == "mesh":
            specs = {"in_specs": (P(), P(), P(), P(), P("d")), "out_specs": (P(), P("d"))}
            self.function = stable_shard_map(self.function, mesh=Mesh(jax.devices(), "d"), **specs)
        elif not is_eager:
            self.function = cond_dispatch(self.function, mode="host" if way == "host" else "auto")

    def reset(self):
        history = [0.5]
        self.names.update(history=history, stats={"z": 1.0, "a": 0.25}, state=self.names["State"](history))
        self.names.update(TOTAL=0.0, LOOSE_COUNT=0)

    def call(self, arrays):
        if self.way == "mesh":
            return jax.tree.map(jnp.asarray, self.function(*arrays))
        containers = [self.names[name] for name in ("history", "stats", "state")]
        if self.way != "grad":
            return self.function(*arrays, *containers)

        def loss(*arrays):
            leaves = jax.tree.leaves(self.function(*arrays, *containers))
            return sum(weight * jnp.sum(leaf * 1.0) for weight, leaf in enumerate(leaves, 1))

        return jax.value_and_grad(loss, (0, 1, 3, 4))(*arrays)

    def observe(self, arrays):
        """All that one call does, as a dict."""
        events, state = self.names["EVENTS"], self.names["state"]
        events.clear()
        result = raised = None
        with output_into(events):
            try:
                result = self.call(arrays)
            except ControlFlowError:
                raise
            except Exception as error:
                # JAX's own messages describe the tracer, which differs.
                raised = type(error).__name__, () if type(error).__module__.startswith("jax") else error.args
        seen = {"exception": raised, "result": result, "events": list(events)}
        seen |= {name: self.names[name] for name in ("history", "stats", "TOTAL", "LOOSE_COUNT")}
        seen |= {f"state.{name}": value for name, value in vars(state).items() if name != "rng"}
        returned = result[0] if result and self.way != "grad" else ()
        seen["aliases"] = [value is self.names["history"] for value in (state.history, *returned)]
        seen["next draws"] = random.random(), np.random.rand(), state.rng.random()
        loose = {name: value for name, value in seen.items() if "loose" not in name.lower()}
        loose["events"] = [event for event in events if "loose" not in str(event[:2])]
        return {
            is_exact: {name: describe(value, is_exact) for name, value in each.items()}
            for is_exact, each in ((True, seen), (False, loose))
        }

    def run(self, inputs):
        """One pass over the inputs. Each call finds what the one before it has left."""
        random.seed(1)
        np.random.seed(2)
        for position, arrays in enumerate(inputs):
            if position == 0 or self.way == "grad":  # which leaves tracers behind
                self.reset()
            yield self.observe(arrays)


def inputs_of(seed, count=4):
    rows = (np.random.default_rng(seed).integers(-12, 13, size=(count, 9)) / 4).astype(np.float32)
    return [jax.device_put((row[0], row[1], np.int32(3 - n), row[2:5], row[5:])) for n, row in enumerate(rows)]


def on_mesh(arrays):
    mesh = Mesh(jax.devices(), "d")
    return (
        *jax.device_put(arrays[:4], NamedSharding(mesh, P())),
        jax.device_put(arrays[4], NamedSharding(mesh, P("d"))),
    )


def difference(got, want):
    for name in {**want, **got}:
        mine, theirs = got.get(name, "nothing"), want.get(name, "nothing")
        if name == "events":  # only the first that differs
            pairs = itertools.zip_longest(mine, theirs)
            mine, theirs = next((pair for pair in pairs if pair[0] != pair[1]), (None, None))
        if mine != theirs:
            return f"{name}: got {mine!r:.400}, expected {theirs!r:.400}"
    return None


def check_way(seed, way):
    source, inputs = HostWriter(seed, way).program(), inputs_of(seed)
    wanted = list(World(source, way, is_eager=True).run(inputs))
    world = World(source, way, is_eager=False)
    inputs = [on_mesh(arrays) for arrays in inputs] if way == "mesh" else inputs
    try:
        seen = [*world.run(inputs), *world.run(inputs)]
        with xla_compiles() as compiled, python_calls("program") as runs:
            ran_python = []  # for each call
            for observed in world.run(inputs):
                seen.append(observed)
                ran_python.append(bool(runs))
                runs.clear()
    except ControlFlowError as error:
        return "refused" if way == "mesh" else "wrong", f"refused: {error}"
    takes_host_steps = all(ran_python)  # a call that has compiled whole no longer runs the function
    for position, (got, want) in enumerate(zip(seen, itertools.cycle(wanted))):
        if problem := difference(got[takes_host_steps], want[takes_host_steps]):
            return "wrong", f"call {position}{'' if takes_host_steps else ' (compiled whole)'}: {problem}"
    return ("unsettled", f"the third pass compiles {compiled}") if compiled else ("right", "")


def check(seed, ways=WAYS):
    """Gives "right", "unsettled", "refused" or "wrong", and the details. Only a mesh may refuse a program."""
    worst = "right", ""
    for way in ways:
        verdict, details = check_way(seed, way)
        if verdict == "wrong":
            return verdict, f"{way}: {details}"
        if verdict != "right":
            worst = verdict, f"{way}: {details}"
    return worst


def main(start, count=None, option=None):
    if count is None or count in WAYS:
        return print(HostWriter(int(start), count or "direct").program())
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)
    return random_programs.sweep(check, int(start), int(count), QUICK_WAYS if option == "--quick" else None)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
