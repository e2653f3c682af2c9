#!/usr/bin/env bash
# Checks that this crate turns on nothing that its user has opted out of, and that each package keeps
# to its layer.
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

# A copy of cudarc that has no version asks `nvcc`, and fails to build if that is too new.
copies=$(cargo tree --locked -p burn-offload --edges normal,build --prefix none --format '{lib} [{f}]' | grep '^cudarc ')
if grep -v cuda-13000 <<<"$copies"; then
    echo "the above must have a CUDA version"
    exit 1
fi

# Fails if a package's tree, along these edges, has a name that begins with the pattern.
lacks() {
    local packages
    packages=$(cargo tree --locked -p "$1" --all-features --target all --edges "$2" --prefix none --format '{p}')
    if grep -vE '^burn-offload-(core|kernels|models|ops|text) ' <<<"$packages" | grep -E "^($3)"; then
        echo "$1 must not depend on the above"
        exit 1
    fi
}

lacks burn-offload-core all 'burn|cube'
lacks burn-offload-kernels all 'burn|cube'
lacks burn-offload-ops normal 'burn-offload |cudarc'
lacks burn-offload-text normal 'burn(-[^o]| )|cube'
lacks burn-offload-models normal 'burn-offload-hub|tokenizers|reqwest'
lacks burn-offload-pipelines normal 'clap |indicatif|rustyline'
