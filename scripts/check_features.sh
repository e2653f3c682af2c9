#!/usr/bin/env bash
# Checks that this crate turns on nothing that its user has opted out of, and that its core has
# no Burn and no CubeCL.
set -euo pipefail
cd "$(dirname "$0")/.."

# The packages and features that a dependent gets with these features of ours.
tree() {
    cargo tree --locked -p burn-offload --no-default-features --features "$1" --edges normal --prefix none \
        --format '{lib} [{f}]'
}

forbid() {
    local features=$1 pattern=$2 packages
    packages=$(tree "$features")
    grep -qE "$pattern" <<<"$(tree default)" || { echo "\`$pattern\` can never match"; exit 1; }
    if grep -E "$pattern" <<<"$packages"; then
        echo "features \`$features\` must not bring in the above"
        exit 1
    fi
}

AUTOTUNE='^burn.*[[,]autotune[],]'
CUDA='^(burn_cuda|cubecl_cuda|cudarc) '
# The transports link Fusion's crate. It is the backends' own feature that puts it to work.
FUSION='^burn(_cuda|_wgpu)? .*[[,]fusion[],]'

for pattern in "$AUTOTUNE" "$CUDA" "$FUSION" '^burn_fusion '; do
    forbid "" "$pattern"
done
forbid wgpu "$AUTOTUNE|$CUDA|$FUSION"
forbid cuda "$AUTOTUNE|$FUSION"
forbid cuda,fusion "$AUTOTUNE"
forbid cuda,autotune "$FUSION"

core=$(cargo tree --locked -p burn-offload-core --all-features --target all --prefix none --format '{p}')
if grep -v '^burn-offload-core ' <<<"$core" | grep -E '^(burn|cube)'; then
    echo "the core must not depend on the above"
    exit 1
fi
