//! The files that `burn-offload-22` compiles for Burn 0.22, after its build script has taken the
//! backend's parameter out of them. So they must call that parameter `B`, use only what both Burns
//! have, and reach kernels only through `launcher`.

macro_rules! with_texts {
    ($($path:literal),* $(,)?) => { &[$(($path, include_str!($path))),*] };
}

/// Each file's path and text.
pub const SHARED: &[(&str, &str)] = with_texts![
    "gated_delta/mod.rs",
    "gated_delta/portable.rs",
    "kv_cache/attention.rs",
    "kv_cache/heads.rs",
    "kv_cache/layer.rs",
    "kv_cache/mod.rs",
    "kv_cache/tree.rs",
    "kv_cache/visibility.rs",
    "layers.rs",
    "pair_rotation.rs",
    "rotation.rs",
    "shared_expert.rs",
];
