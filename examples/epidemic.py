"""An epidemic simulation: a scan over a new closure, a jitted function defined inside its caller, an int that is
used as a shape, and recursion on Python ints. With jaxstable none of it needs `static_argnums`.
"""

import functools

import jax
import jax.numpy as jnp
from comparison import CALLS, compare, show

from jaxstable import stable_jit, stable_scan


def one_day(infected, contacts):
    return jnp.clip(0.9 * infected + (1 - infected) * (contacts @ infected), 0, 1)


def fast_forward(infected, contacts, days):
    return infected if days == 0 else fast_forward(one_day(infected, contacts), contacts, days - 1)


def simulate_with_jax(infected, contacts, days):
    @functools.partial(jax.jit, static_argnums=1)
    def lockdown_schedule(strength, days):
        return 1 - strength * jnp.linspace(0, 1, days)

    def step(infected, openness):
        infected = one_day(infected, openness * contacts)
        return infected, infected.sum()

    infected = jax.jit(fast_forward, static_argnums=2)(infected, contacts, 3)
    return jax.lax.scan(step, infected, lockdown_schedule(0.8, days))


def simulate_with_jaxstable(infected, contacts, days):
    @stable_jit
    def lockdown_schedule(strength, days):
        return 1 - strength * jnp.linspace(0, 1, days)

    def step(infected, openness):
        infected = one_day(infected, openness * contacts)
        return infected, infected.sum()

    infected = stable_jit(fast_forward)(infected, contacts, 3)
    return stable_scan(step, infected, lockdown_schedule(0.8, days))


def run():
    towns = list(0.05 * jax.random.uniform(jax.random.key(0), (CALLS, 12, 12)))
    patient_zero = jnp.zeros(12).at[0].set(1)
    return compare(
        "5. Epidemic scan over a new closure",
        lambda n: simulate_with_jax(patient_zero, towns[n], 30),
        lambda n: simulate_with_jaxstable(patient_zero, towns[n], 30),
    )


if __name__ == "__main__":
    show([run()])
