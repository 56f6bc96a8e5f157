#!/usr/bin/env bash
# Installs a wheel, a source package or a git+file:// URL into a clean environment outside the
# checkout, and runs a vote there. A wheel is also audited, and must install without Rust.
set -euo pipefail

package=$1
if [ -e "$package" ]; then package=$(realpath "$package"); fi
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
"${PYTHON:-python3}" -m venv user

path=$PATH
if [[ $package == *.whl ]]; then
    "${PYTHON:-python3}" -m venv audit
    audit/bin/pip install --quiet auditwheel abi3audit
    audit/bin/auditwheel show "$package" | tr '\n' ' ' | grep -E 'platform +tag: +"manylinux'
    audit/bin/abi3audit --strict "$package"
    path=$scratch/user/bin
fi

PATH=$path user/bin/pip install --quiet "$package"
PATH=$path user/bin/scaffold-cpu info
PATH=$path user/bin/scaffold-cpu ask "What is 2 + 3?" --samples 4 --seed 0 --max-tokens 32 \
    --model HuggingFaceTB/SmolLM2-135M-Instruct
