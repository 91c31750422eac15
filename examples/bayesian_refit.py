"""Whole NUTS fits, warm-up included, under one `stable_jit`. Each new data set then costs only the sampling."""

import time

import blackjax
import jax
import jax.numpy as jnp
import numpyro
from numpyro import distributions, infer

from jaxstable import stable_jit


def with_blackjax(key, x, y, draws=300):
    """The posterior mean of the weights of a linear regression."""

    def log_density(weights):
        return -0.5 * ((y - x @ weights) ** 2).sum() - 0.5 * (weights**2).sum()

    warm_key, key = jax.random.split(key)
    adaptation = blackjax.window_adaptation(blackjax.nuts, log_density)
    (state, tuned), _ = adaptation.run(warm_key, jnp.zeros(x.shape[1]), draws)
    sampler = blackjax.nuts(log_density, **tuned)
    _, (states, _) = blackjax.util.run_inference_algorithm(key, sampler, draws, initial_state=state)
    return states.position.mean(axis=0)


def with_numpyro(key, x, y, draws=300):
    """The same."""

    def model():
        weights = numpyro.sample("weights", distributions.Normal(jnp.zeros(x.shape[1])))
        numpyro.sample("y", distributions.Normal(x @ weights), obs=y)

    chain = infer.MCMC(infer.NUTS(model), num_warmup=draws, num_samples=draws, progress_bar=False)
    chain.run(key)
    return chain.get_samples()["weights"].mean(axis=0)


def dataset(seed):
    x_key, noise_key, fit_key = jax.random.split(jax.random.key(seed), 3)
    x = jax.random.normal(x_key, (100, 3))
    return fit_key, x, x @ jnp.array([1.0, -2.0, 0.5]) + jax.random.normal(noise_key, (100,))


if __name__ == "__main__":
    for fit in (with_blackjax, with_numpyro):
        for label, run in (("as written", fit), ("stable_jit", stable_jit(fit))):
            run(*dataset(0)), run(*dataset(1))
            start = time.perf_counter()
            mean = run(*dataset(2)).block_until_ready()
            print(f"{fit.__name__}, {label}: a refit takes {time.perf_counter() - start:.3f} s and gives {mean}")
