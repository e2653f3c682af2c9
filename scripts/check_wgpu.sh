#!/usr/bin/env bash
# Runs the tests of the wgpu transport on Mesa's software Vulkan. On Debian it installs that.
set -euo pipefail
cd "$(dirname "$0")/.."

driver=/usr/share/vulkan/icd.d/lvp_icd.$(uname -m).json
[ -f "$driver" ] ||
    { apt-get update && apt-get install -y --no-install-recommends libvulkan1 mesa-vulkan-drivers; }

# Most of the time would go to optimising shaders that run once, and to Vulkan's validation.
export VK_DRIVER_FILES=$driver GALLIVM_PERF=nopt VK_LOADER_LAYERS_DISABLE='*validation*'
export XDG_RUNTIME_DIR=${XDG_RUNTIME_DIR:-/tmp}
# One test fills the memory, and a panic that cannot then allocate its backtrace deadlocks.
export RUST_BACKTRACE=0
tests=(cargo test --locked -p burn-offload --lib --no-default-features --features wgpu)

# The tests of one process share a device, and so take turns.
run() {
    local log
    log=$("${tests[@]}" -- --ignored --test-threads 1 --skip every_op --skip models_of_others "$@" 2>&1) || true
    echo "$log"
    grep -q '^test result: ok. [1-9]' <<<"$(tail -n 3 <<<"$log")"
}

"${tests[@]}" --no-run
run tests::wgpu::numbers kernels:: &
run tests::wgpu --skip tests::wgpu::numbers
wait $!
