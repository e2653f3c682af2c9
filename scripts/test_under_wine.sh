#!/usr/bin/env bash
# Runs the CPU tests of the Windows build under Wine. It needs Debian's wine, wine64 and
# gcc-mingw-w64-x86-64-win32. Its arguments go to `cargo test`.
set -euo pipefail
cd "$(dirname "$0")/.."

target=x86_64-pc-windows-gnu
rustup target add $target
WINEPREFIX=$(realpath -m "${CARGO_TARGET_DIR:-target}/wine-prefix")
export WINEPREFIX WINEDEBUG=-all CARGO_TARGET_X86_64_PC_WINDOWS_GNU_RUNNER=wine
mkdir -p "$WINEPREFIX"
wineboot --init

# Rust's standard library needs this function, which Wine 8 lacks.
x86_64-w64-mingw32-gcc -shared -o "$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll" \
    -x c - -ladvapi32 <<'C'
#include <windows.h>
#include <ntsecapi.h>
__declspec(dllexport) BOOL WINAPI ProcessPrng(BYTE *data, SIZE_T length) { return RtlGenRandom(data, length); }
C

# MinGW's `fmaf` rounds wrongly, which changes Flex's last bits. Wine 8 cannot replace an open file.
cargo test --locked --target $target --no-default-features --no-fail-fast --tests "$@" -- \
    --skip few_rows_times_a_transposed_weight --skip an_export_makes_no_copy
