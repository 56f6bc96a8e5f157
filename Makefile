# Each target sets up what it needs, given Python 3.10+, Rust, a C compiler and make.

PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# torch and the like stay out of the everyday environment.
HEAVY_VENV := .venv-heavy
TEST_EXTRAS := dev,eval,code,openai,server,mpi,ray
HEAVY_EXTRAS := $(TEST_EXTRAS),compat
# The same packages and features as `build`, or every dependency would be compiled again.
RUST_TESTS := --release --locked --workspace --features faults

export HF_HUB_DISABLE_TELEMETRY := 1

QUESTION := Tom has 5 boxes of 6 pencils. He gives away 8 pencils. How many pencils does he have left?

.PHONY: build demo test test-heavy test-emulated soak fuzz lint format bench bench-quick \
	wheel wheels test-wheel test-windows tools

# `faults` lets tests make the engine panic. Wheels are built without it.
build: $(BIN)/maturin
	VIRTUAL_ENV=$(abspath $(VENV)) $(BIN)/maturin develop --locked --features faults --extras "$(EXTRAS)"

demo: build
	$(BIN)/scaffold-cpu ask "$(QUESTION)" --samples 8 --seed 0

test test-windows soak lint format bench bench-quick: EXTRAS := $(TEST_EXTRAS)

test: build
	cargo test $(RUST_TESTS)
	$(BIN)/pytest

test-heavy: $(BIN)/maturin
	test -d $(HEAVY_VENV) || $(PYTHON) -m venv $(HEAVY_VENV)
	VIRTUAL_ENV=$(abspath $(HEAVY_VENV)) $(BIN)/maturin develop --locked --features faults --extras $(HEAVY_EXTRAS)
	$(HEAVY_VENV)/bin/pip install --quiet "lm_eval[api]>=0.4.13" openai-agents "pydantic-ai-slim[openai]"
	$(HEAVY_VENV)/bin/pytest -m heavy

test-emulated:
	scripts/test-emulated.sh

soak: build
	SOAK_REQUESTS=10000 $(BIN)/pytest tests/test_soak.py tests/server/test_server_soak.py

fuzz: build
	$(BIN)/pip install --quiet atheris
	mkdir -p target/corpus
	$(BIN)/python tests/fuzz_replies.py target/corpus -max_total_time=$(or $(SECONDS),600)

lint: build
	cargo fmt --all --check
	PYO3_PYTHON=$(abspath $(BIN)/python) cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy

format: build
	cargo fmt --all
	$(BIN)/ruff format .

# With TEXT=gsm8k-test.jsonl these two measure on real text too.
bench: build
	$(BIN)/python -m benchmarks all --results benchmarks/results --chart docs/performance.svg \
		$(if $(TEXT),--text $(TEXT))
	cargo run --release --locked -p cpu_kernels --example roofline

bench-quick: build
	$(BIN)/python -m benchmarks quick $(if $(TEXT),--text $(TEXT))

tools: $(BIN)/maturin
	$(BIN)/pip install --quiet ziglang lief packaging uv

# This Linux machine's wheel, and the source archive. zig links against an old glibc.
wheel: tools
	PATH="$(abspath $(BIN)):$$PATH" maturin build --release --locked --strip --zig \
		--compatibility manylinux2014 --out dist
	$(BIN)/maturin sdist --out dist

wheels: tools
	scripts/cross-wheels.sh windows macos arm
	$(MAKE) wheel
	$(BIN)/python scripts/check_wheels.py dist/*.whl

test-wheel: wheel
	$(BIN)/python scripts/check_wheels.py dist/*_$$(uname -m).whl
	scripts/check-install.sh dist/*_$$(uname -m).whl

test-windows: build tools
	scripts/cross-wheels.sh windows
	$(BIN)/python scripts/check_wheels.py dist/*-win_amd64.whl
	scripts/test-windows.sh

$(BIN)/maturin:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "maturin>=1.9,<2"
