#!/usr/bin/env bash
# Checks that every package compiles for Windows. On Debian it installs what it lacks.
set -euo pipefail
cd "$(dirname "$0")/.."

target=x86_64-pc-windows-gnu
rustup target add $target
# Some dependencies have C in them.
command -v x86_64-w64-mingw32-gcc >/dev/null ||
    { apt-get update && apt-get install -y --no-install-recommends gcc-mingw-w64-x86-64-win32; }

cargo clippy --locked --target $target -- -D warnings
cargo clippy --locked --target $target -p burn-offload-22 -- -D warnings
