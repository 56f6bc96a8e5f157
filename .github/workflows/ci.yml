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
