#!/usr/bin/env bash
# Compiles every CUDA kernel for each kind of card, with NVRTC of CUDA 12 and of CUDA 13. One test
# binary must find either. Then it launches them on Burn 0.22, with the latter. It needs no GPU:
# NVIDIA's wheels have the compiler and its headers.
set -euo pipefail
cd "$(dirname "$0")/.."

tools=${CARGO_TARGET_DIR:-target}/nvrtc
[ -x "$tools/bin/pip" ] || python3 -m venv "$tools"

check() {
    local folder header
    folder=$(realpath "$tools")/$1
    shift
    if [ ! -d "$folder/include" ]; then
        "$tools/bin/pip" install --quiet --no-deps --upgrade --target "$folder" "$@"
        mkdir -p "$folder/lib" "$folder/headers"
        cp -lf "$folder"/nvidia/*/lib/libnvrtc* "$folder/lib"
        for header in "$folder"/nvidia/*/include; do cp -rlf "$header/." "$folder/headers"; done
        mv "$folder/headers" "$folder/include"
    fi
    # Only the test sees these variables. A change in them would rebuild cudarc and all above it.
    runner="target.'cfg(all())'.runner = ['env', 'CUDA_PATH=$folder', 'LD_LIBRARY_PATH=$folder/lib']"
    cargo test --locked --lib --config "$runner" -- --ignored stand_in::compiling | tee "$folder/log"
    grep -q ' 1 passed' "$folder/log"
}

check 12 nvidia-cuda-{nvrtc,runtime,nvcc,cccl}-cu12=='12.9.*'
check 13 nvidia-cuda-{nvrtc,runtime,crt,cccl}=='13.0.*'

scripts/cargo_without_llvm.sh test --features fusion --test stand_in --config "$runner" -- --include-ignored
