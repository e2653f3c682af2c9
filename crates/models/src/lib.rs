//! Ordinary Burn models, generic over the backend, for the examples, tests and benchmarks.

mod attention;
pub mod clip;
pub mod flux;
mod granite_moe;
mod kv_cache;
mod layers;
mod llama;
mod llama_config;
mod lora;
mod mixture;
mod product;
mod stack;
pub mod t5;
pub mod vae;
pub mod wan;
mod zoo;

pub use kv_cache::KvCache;
pub use llama::Llama;
pub use llama_config::LlamaConfig;
pub use mixture::{ExpertForm, Mixture, MixtureConfig};
pub use stack::{Stack, StackConfig};
pub use zoo::Zoo;
