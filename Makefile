# Each target sets up what it needs, given Python 3.10+, Rust, a C compiler and make.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# torch and the like stay out of the everyday environment.
HEAVY_VENV := .venv-heavy
TEST_EXTRAS := dev,eval,openai
HEAVY_EXTRAS := $(TEST_EXTRAS),compat
RUST_TESTS := --release --locked -p cpu_kernels -p cpu_looper

export HF_HUB_DISABLE_TELEMETRY := 1

QUESTION := A baker makes 6 trays of 8 rolls and sells 30 rolls. How many rolls are left?

.PHONY: build demo test test-heavy test-emulated lint format bench

build: $(BIN)/maturin
	VIRTUAL_ENV=$(abspath $(VENV)) $(BIN)/maturin develop --locked --extras "$(EXTRAS)"

demo: build
	$(BIN)/scaffold-cpu ask "$(QUESTION)" --samples 8 --seed 0

test lint format bench: EXTRAS := $(TEST_EXTRAS)

test: build
	cargo test $(RUST_TESTS)
	$(BIN)/pytest

test-heavy: $(BIN)/maturin
	test -d $(HEAVY_VENV) || $(PYTHON) -m venv $(HEAVY_VENV)
	VIRTUAL_ENV=$(abspath $(HEAVY_VENV)) $(BIN)/maturin develop --locked --extras $(HEAVY_EXTRAS)
	$(HEAVY_VENV)/bin/pytest -m heavy

test-emulated:
	scripts/test-emulated.sh

lint: build
	cargo fmt --all --check
	PYO3_PYTHON=$(abspath $(BIN)/python) cargo clippy --locked --workspace --all-targets -- -D warnings
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy

format: build
	cargo fmt --all
	$(BIN)/ruff format .

$(BIN)/maturin:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "maturin>=1.9,<2"
