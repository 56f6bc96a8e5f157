name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  HF_HUB_DISABLE_TELEMETRY: "1"

jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: rustup update stable
      - run: make test lint

  page:
    runs-on: ubuntu-latest
    # Ubuntu's Chromium is a snap, and the tests use Debian's.
    container: rust:bookworm
    steps:
      - uses: actions/checkout@v4
      - run: apt-get update -qq && apt-get install -y -qq chromium chromium-driver python3-venv
      - run: make build EXTRAS=dev,code
      - run: .venv/bin/pytest -m heavy tests/view

  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.10"
      - run: rustup update stable
      - run: cargo test --release --locked -p cpu_kernels -p cpu_looper
      - if: runner.os == 'Linux'
        run: make wheel
      - if: runner.os != 'Linux'
        run: pip install maturin && maturin build --release --locked --strip --out dist
      - name: Run a vote from the wheel
        run: |
          pip install dist/*.whl
          scaffold-cpu ask "What is 2 + 3?" --samples 4 --seed 0 --max-tokens 32 \
            --model HuggingFaceTB/SmolLM2-135M-Instruct
          scaffold-cpu view tests/release/01a0aad/results-v1.jsonl --output page.html
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.os }}
          path: dist
