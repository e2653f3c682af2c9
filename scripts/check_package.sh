#!/usr/bin/env bash
# Uses the last commit as a stranger would: from the `cargo package` archive, and from a git URL.
# Each way runs the README's program in a fresh project, and installs `burn-offload` to reply and draw.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$checkout/target/package-check}

git clone --quiet "$checkout" "$work/clone"
cargo package --locked --workspace --exclude burn-offload-examples --exclude burn-offload-support \
    --no-verify --manifest-path "$work/clone/Cargo.toml" --target-dir "$work"
mkdir "$work/archive" "$work/.cargo"
tar -xf "$work"/package/burn-offload-[0-9].*.crate -C "$work/archive" --strip-components 1
# The other archives stand in for their published versions.
echo '[patch.crates-io]' >"$work/.cargo/config.toml"
echo "burn-offload = { path = \"$work/archive\" }" >>"$work/.cargo/config.toml"
for part in 22 cli core expansion hub kernels models ops pipelines text wgpu; do
    mkdir "$work/$part"
    tar -xf "$work"/package/burn-offload-$part-*.crate -C "$work/$part" --strip-components 1
    echo "burn-offload-$part = { path = \"$work/$part\" }" >>"$work/.cargo/config.toml"
done

readme_block() {
    sed -n "/^\`\`\`$1\$/,/^\`\`\`\$/p" "$work/archive/README.md" | grep -v '^```'
}

check() {
    local name=$1 source=$2
    shift 2
    cargo new --quiet --vcs none "$work/$name"
    cd "$work/$name"
    readme_block toml | sed -e 1d -e "s|^burn-offload = .*|burn-offload = { $source }|" >>Cargo.toml
    readme_block rust >src/main.rs
    cargo run
    cargo install --debug --root . "$@"
    cp -r "$checkout"/tests/fixtures/{gguf,pipeline/model} .
    bin/burn-offload generate --backend cpu --model gguf/llama-00001-of-00002.gguf --max-tokens 4
    bin/burn-offload image --backend cpu --model model --prompt kite --height 32 --width 32 --steps 1
    test -s picture.png
}

cargo check --manifest-path "$work/22/Cargo.toml" --config "$work/.cargo/config.toml"
check from-archive "path = \"$work/archive\"" --path "$work/cli"
rm "$work/.cargo/config.toml"
check from-git "git = \"file://$work/clone\"" --git "file://$work/clone" --locked burn-offload-cli
echo "Both ways work."
