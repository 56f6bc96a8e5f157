#!/usr/bin/env bash
# Installs the Windows wheel in dist/ under Wine, and runs the README's commands and the tests that
# touch the system. Arguments for pytest replace those tests.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/cross.sh
source scripts/wine.sh

# Models are downloaded here, since Wine may lack this machine's certificates.
.venv/bin/python -c '
from scaffold_cpu import LLM
for model in ("ibm-granite/granite-4.0-350m", "HuggingFaceTB/SmolLM2-135M-Instruct"):
    LLM(model).shutdown()'
export ON_LINUX=Z:$PWD/target/answer-on-linux.json
.venv/bin/python tests/test_readme.py >"${ON_LINUX#Z:}"

use_wine
trap 'wineserver --kill || true' EXIT
packages=$WINDOWS_PYTHON/Lib/site-packages
# uv picks the packages of another system, far sooner than pip under Wine would.
.venv/bin/uv pip install --quiet --python .venv/bin/python --python-version 3.12 \
    --python-platform x86_64-pc-windows-msvc --only-binary :all: --target "$packages" \
    --requirements pyproject.toml --extra={dev,eval,code,openai,server}
cp "$packages/bin/monty.exe" "$WINDOWS_PYTHON/Scripts"
windows_python -m pip install --quiet --no-index --no-deps --force-reinstall dist/*-win_amd64.whl

(($#)) || set -- @tests/on_every_system.txt
windows_python -m pytest -p no:cacheprovider -rsf "$@"
