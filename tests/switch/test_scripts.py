"""`python -m jaxstable --fix`, in a process of its own, and with libraries that are imported under it."""

import json
import subprocess
import sys

import pytest
from checks import assert_close

REFITS = """
import json
import jax
import jax.numpy as jnp

events = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
results = [float(fit(jnp.arange(4.0) + n)) for n in range(2)]
events.clear()
results.append(float(fit(jnp.arange(4.0) + 2)))
print(json.dumps([results, sum(event.endswith("backend_compile_duration") for event in events)]))
"""
FITS = {
    "optax": """
import optax

def fit(data):
    def cost(p):
        return ((p - data) ** 4).sum()

    solver, p = optax.lbfgs(), jnp.zeros(4)
    value, grad = jax.value_and_grad(cost)(p)
    return solver.update(grad, solver.init(p), p, value=value, grad=grad, value_fn=cost)[0].sum()
""",
    "blackjax": """
import blackjax

def fit(data):
    sampler = blackjax.hmc(lambda mean: -((data - mean) ** 2).sum(), 0.1, jnp.ones(1), 3)
    state, _ = blackjax.util.run_inference_algorithm(jax.random.key(0), sampler, 10, initial_position=jnp.zeros(()))
    return state.position
""",
    "numpyro": """
import numpyro
from numpyro import distributions, infer

def fit(data):
    def model():
        numpyro.sample("y", distributions.Normal(numpyro.sample("mean", distributions.Normal())), obs=data)

    chain = infer.MCMC(infer.BarkerMH(model), num_warmup=5, num_samples=5, progress_bar=False)
    chain.run(jax.random.key(0))
    return chain.get_samples()["mean"].mean()
""",
    "diffrax": """
import diffrax

def fit(data):
    term = diffrax.ODETerm(lambda t, y, args: -data * y)
    return diffrax.diffeqsolve(term, diffrax.Euler(), 0.0, 1.0, 0.1, jnp.ones(4)).ys.sum()
""",
}


@pytest.fixture
def run(tmp_path):
    def run(script, *options):
        (tmp_path / "job.py").write_text(script)
        done = subprocess.run([sys.executable, *options, "job.py"], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    return run


@pytest.mark.parametrize("library", FITS)
def test_a_refit_inside_a_library_compiles_nothing(run, library):
    expected, plain_compiles = json.loads(run(FITS[library] + REFITS).stdout)
    done = run(FITS[library] + REFITS, "-m", "jaxstable", "--fix")
    results, compiles = json.loads(done.stdout)
    assert_close(results, expected, 1e-4)
    assert compiles == 0 < plain_compiles
    assert "Variables that changed" not in done.stderr and "Warning" not in done.stderr


def test_the_script_sets_jaxs_environment_and_gets_its_report(run, tmp_path):
    script = (
        "import os\n"
        "os.environ['JAX_ENABLE_X64'] = '1'\n"
        "from jaxstable import install\n"
        "from jax import jit\n"
        "with install():\n"
        "    pass\n"
        "for _ in range(4):\n"
        "    result = jit(lambda x: x + 1)(1.0)\n"
        "rate = 1.0\n"
        "step = jit(lambda x: x * rate)\n"
        "step(1.0)\n"
        "rate = 3.0\n"
        "print(result.dtype, step(1.0))\n"
    )
    done = run(script, "-m", "jaxstable", "--json", "report.json", "--fix")
    assert done.stdout == "float64 3.0\n" and "saved 3 compiles. Left: 3 XLA compiles" in done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["version"], report["saved_compiles"], report["compiles"]) == (1, 3, 3)
    (change,) = report["changed_state"]
    assert (change["line"], change["variable"], change["change"]) == (13, "rate", "1.0 -> 3.0")
