#!/usr/bin/env bash
# Runs a cargo command on burn-offload-22 with CUDA, where CubeCL cannot download LLVM. A stub
# takes its place, which changes no kernel, as NVRTC compiles those either way.
#
#     scripts/cargo_without_llvm.sh test --features fusion -- --ignored
set -euo pipefail
cd "$(dirname "$0")/.."

# A patch rewrites the lock file.
lock=$(mktemp)
cp Cargo.lock "$lock"
trap 'cp "$lock" Cargo.lock; rm "$lock"' EXIT
cargo "$1" --config 'patch.crates-io.cubecl-llvm.path=".ci/llvm-stub"' \
    -p burn-offload-22 --features cuda "${@:2}"
