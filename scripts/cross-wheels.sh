#!/usr/bin/env bash
# Builds wheels into dist/ for the systems that are named: windows, macos, arm.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/cross.sh

[[ " $* " != *" windows "* ]] || need x86_64-w64-mingw32-gcc "Debian's gcc-mingw-w64-x86-64-win32"
use_cross_rust
for system in "$@"; do
    case $system in
    windows) options=(--target "$WINDOWS") ;;
    macos) options=(--target "$MACOS" --zig) ;;
    arm) options=(--target "$ARM" --zig --compatibility manylinux2014) ;;
    *) echo "$system is none of windows, macos and arm" >&2 && exit 2 ;;
    esac
    maturin build --release --locked --strip -Zbuild-std --out dist "${options[@]}"
done
