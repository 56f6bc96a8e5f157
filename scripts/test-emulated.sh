#!/usr/bin/env bash
# Runs the kernel tests on emulated CPUs: x86-64 with and without AVX2, and Arm with i8mm, with
# only the dot-product extension, and with neither.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/cross.sh
need qemu-aarch64 "Debian's qemu-user" aarch64-linux-gnu-gcc "Debian's gcc-aarch64-linux-gnu"

kernel_tests() { # expected instruction set, target, emulator...
    echo "== $1 under ${*:3}"
    EXPECTED_ISA=$1 cargo --config "target.$2.runner='${*:3}'" \
        test --release --locked --test kernels "${more[@]}"
}

# The packages of `make test`, so that its build is reused.
more=(--workspace --features faults)
kernel_tests avx2 x86_64-unknown-linux-gnu qemu-x86_64 -cpu Haswell
kernel_tests portable x86_64-unknown-linux-gnu qemu-x86_64 -cpu Nehalem

use_cross_rust
more=(-p cpu_kernels --target "$ARM" -Zbuild-std --target-dir target/arm)
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
kernel_tests neon-i8mm $ARM qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu max
kernel_tests neon $ARM qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu neoverse-n1
kernel_tests portable $ARM qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu cortex-a72
