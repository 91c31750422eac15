"""Runs the six scenarios, and ends in one before-and-after table."""

import branch_in_shard_map
import branch_per_device
import epidemic
import flax_apply
import host_coin
import jax
import rebuilt_train_step
from comparison import show

SCENARIOS = (branch_in_shard_map, rebuilt_train_step, flax_apply, branch_per_device, epidemic, host_coin)

if __name__ == "__main__":
    print(f"jax {jax.__version__} on {jax.device_count()} {jax.default_backend()} devices")
    comparisons = []
    for scenario in SCENARIOS:
        print(f"running {scenario.__name__}.py", flush=True)
        comparisons.append(scenario.run())
    print()
    show(comparisons)
