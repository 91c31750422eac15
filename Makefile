PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The tests that depend most on the versions of JAX and Python.
QUICK_TESTS := \
	tests/test_examples.py::test_scenario_agrees_with_plain_jax_and_always_hits \
	tests/api/test_debugging.py \
	tests/api/test_placement.py \
	tests/api/test_shard_map.py::test_each_device_follows_its_own_control_flow \
	tests/api/test_shard_map.py::test_gradient_reaches_a_captured_weight \
	tests/api/test_shard_map.py::test_shared_condition_guards_a_collective \
	tests/api/test_shard_map.py::test_divergent_collective_raises_instead_of_hanging \
	tests/cache/disk/test_keys.py \
	tests/cache/disk/test_loaded.py \
	tests/cache/disk/test_sets.py \
	tests/capture/test_bytecode.py \
	tests/capture/test_callables.py \
	tests/compat \
	tests/flow/test_branches.py::test_agrees_with_eager_python \
	tests/flow/test_errors.py \
	tests/flow/test_host_steps.py \
	tests/flow/test_liveness.py \
	tests/flow/test_loops.py::test_agrees_with_eager_python \
	tests/flow/test_numbers.py \
	tests/flow/test_places.py \
	tests/guards

.PHONY: demo test test-quick lint bench

# The demo needs only Flax, which keeps its first run short.
demo: $(VENV)/.flax
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 $(ARGS)

# The dev extra holds jax back for NNX, which few of these tests need.
test-quick: $(VENV)/.test
	$(BIN)/python -m pytest -n 2 $(QUICK_TESTS) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python benchmarks/run.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.flax $(VENV)/.test $(VENV)/.dev $(VENV)/.bench: $(VENV)/.%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]" $(PINS)
	touch $@
