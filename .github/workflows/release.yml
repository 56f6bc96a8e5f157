name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  HF_HUB_DISABLE_TELEMETRY: "1"

defaults:
  run:
    shell: bash

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: rustup update stable
      - run: cargo test --release --locked -p cpu_kernels -p cpu_looper
      - run: pip install maturin lief packaging
      - if: runner.os == 'Linux'
        run: make wheel
      - if: runner.os != 'Linux'
        run: maturin build --release --locked --strip --out dist
      - run: python scripts/check_wheels.py dist/*.whl
      - name: Run the README and the tests that touch the system, from the wheel
        run: |
          wheels=(dist/*.whl)
          pip install "${wheels[0]}[dev,eval,code,openai,server]"
          pytest @tests/on_every_system.txt
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.os }}
          path: dist
