# Sourced by the scripts that build for other systems, on x86-64 Linux.
#
# `use_cross_rust` installs conda-forge's Rust and puts it first on the PATH. That has no standard
# library for most targets, so each build compiles its own, with -Zbuild-std.

TOOLS=${XDG_CACHE_HOME:-$HOME/.cache}/scaffold_cpu-cross
WINDOWS=x86_64-pc-windows-gnu
MACOS=aarch64-apple-darwin
ARM=aarch64-unknown-linux-gnu

if [ "$(uname -sm)" != "Linux x86_64" ]; then
    echo "This needs x86-64 Linux. For this system's own wheel, run: maturin build --release" >&2
    exit 1
fi

need() { # pairs of a program and where to get it
    local status=0
    while (($#)); do
        command -v "$1" >/dev/null || { echo "$1 is missing: install $2" >&2; status=1; }
        shift 2
    done
    return $status
}

conda_prefix() { # folder, arguments of micromamba...
    if [ "$(cat "$1/.made-with" 2>/dev/null)" != "${*:2}" ]; then
        need micromamba "it from https://mamba.readthedocs.io"
        rm -rf "$1"
        micromamba create -y -q -p "$1" -c conda-forge "${@:2}"
        echo "${*:2}" >"$1/.made-with"
    fi
}

use_cross_rust() {
    conda_prefix "$TOOLS/rust" rust=1.96.0 rust-src=1.96.0 actionlint
    export PATH=$TOOLS/rust/bin:$PWD/.venv/bin:$PATH RUSTC_BOOTSTRAP=1
    export CARGO_TARGET_DIR=$PWD/target/wheels CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=gcc

    # -Zbuild-std leaves out the two objects that start and end a Windows library.
    local name rustlib=$TOOLS/rust/lib/rustlib
    mkdir -p "$rustlib/$WINDOWS/lib"
    for name in rsbegin rsend; do
        [ -e "$rustlib/$WINDOWS/lib/$name.o" ] || rustc --target $WINDOWS --emit=obj -O \
            -o "$rustlib/$WINDOWS/lib/$name.o" "$rustlib/src/rust/library/rtstartup/$name.rs"
    done
}
