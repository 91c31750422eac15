"""Seeded random edits to a project of three files, each followed by a new process, against eager Python.

For a longer search, set RANDOM_EXAMPLES to the number of runs.
"""

import os
import random

from checks import assert_close

CHOICES = {
    "activation": ["jnp.tanh", "jnp.sin", "jax.nn.relu"],
    "gain": ["2.0", "3.0", "2"],
    "depth": ["1", "2"],
    "operator": ["+", "-"],
    "default": ["0.5", "0.25"],
    "base": ["Plain", "Shifted"],
    "fields": ["low high", "high low"],
    "mode": ["Mode.SUM", "Mode.MAX"],
    "threshold": ["0.0", "100.0"],
    "table": ["[1, 2]", "[2, 2]"],
    "rate": ["0.1", "0.2"],
}
HARMLESS = {"comment": ["", "# moved\n\n"], "data": ["1.0", "0.5", "2.0"], "unused": ["1", "2"]}
FILES = {
    "settings.py": """
{comment}Mode = enum.Enum("Mode", "SUM MAX")
Limits = collections.namedtuple("Limits", "{fields}")
GAIN, TABLE = {gain}, np.array({table})

@dataclasses.dataclass
class Config:
    depth: int = {depth}
    rate: float = {rate}
    mode: Mode = {mode}
""",
    "layers.py": """
import settings
{comment}
def core(x, slope={default}):
    return {activation}(x) * settings.GAIN {operator} slope

def plot(): return {unused}

class Plain:
    def finish(self, x): return x

class Shifted:
    def finish(self, x): return x + int(settings.TABLE.sum())

class Net({base}):
    def __call__(self, x, config):
        for _ in range(config.depth):
            x = core(x)
        return self.finish(x) * settings.Limits(1, 2).low
""",
    "job.py": """
import layers
from settings import Config, Mode
{comment}data = jnp.asarray(np.full(3, {data}, "float32"))

def reduced(x, config):
    return x.sum() if config.mode is Mode.SUM else x.max()

class Trainer:
    def __init__(self):
        self.w, self.config, self.net, self.history = jnp.ones(3), Config(), layers.Net(), []

    def step(self):
        loss, grad = jax.value_and_grad(lambda w: reduced(self.net(w * data, self.config), self.config))(self.w)
        self.w = self.w - self.config.rate * grad
        self.history.append(loss)

    def clipped(self):
        y = self.net(data, self.config)
        return y / 2 if y.sum() > {threshold} else y

    def logged(self):
        y = self.net(data, self.config)
        sys.stderr.write(f"{{y[0]}}")
        return reduced(y, self.config)

def run(jit, dispatch):
    trainer = Trainer()
    jit(trainer.step)(), jit(trainer.step)()
    return trainer.w, trainer.history, dispatch(trainer.clipped)(), dispatch(trainer.logged)()

Trainer()
print(json.dumps([*work(lambda: run(js.stable_jit, js.cond_dispatch)), work(lambda: run(*[lambda f: f] * 2))[0]]))
""",
}


def test_random_edits(project):
    rng = random.Random(0)
    state = {name: choices[0] for name, choices in (CHOICES | HARMLESS).items()}
    seen = []
    for _ in range(int(os.environ.get("RANDOM_EXAMPLES", 12))):
        project.write("settings.py", FILES["settings.py"].format(**state))
        project.write("layers.py", FILES["layers.py"].format(**state))
        project.write_job(FILES["job.py"].format(**state))
        result, traces, compiles, expected = project.run()
        assert_close(result, expected)
        meaning = {name: state[name] for name in CHOICES}
        assert meaning not in seen or (traces, compiles) == (0, 0), state
        seen.append(meaning)

        state |= {name: rng.choice(choices) for name, choices in HARMLESS.items()}
        if rng.random() < 0.3:
            state |= rng.choice(seen)
        else:
            name = rng.choice(list(CHOICES))
            state[name] = rng.choice([each for each in CHOICES[name] if each != state[name]])
