PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-full lint bench

run: .venv/run.stamp
	$(BIN)/midstride run Pendulum-v1 --for 90s

test: .venv/dev.stamp
	$(BIN)/pytest -m "not slow"

test-full: .venv/full.stamp
	$(BIN)/pytest

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/bench.stamp .venv-peers/stamp
	$(BIN)/python benchmarks/bench.py .venv-peers/bin/python $(PARTS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/run.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/dev.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

.venv/full.stamp: .venv/dev.stamp
	$(BIN)/python -m pip install --quiet --editable '.[dev,mujoco]' torch==2.13.0 stable-baselines3
	touch $@

.venv/bench.stamp: .venv/run.stamp
	$(BIN)/python -m pip install --quiet --editable '.[mujoco]' 'gymnasium[box2d]'
	touch $@

.venv-peers/stamp: benchmarks/peers.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --requirement benchmarks/peers.txt
	touch $@
