//! What tests need. These helpers panic where they fail.

pub mod alone;
mod file;
mod gguf;
pub mod mock_hub;
mod programs;
mod safetensors;
pub mod stand_in;
mod weights;

pub use file::{File, index_of};
pub use gguf::{BLOCK_TYPES, Gguf, GgufTensor, finite_blocks, random_bytes};
pub use programs::{Outcome, limited, with_little_memory};
pub use safetensors::{stored, values};
pub use weights::{
    Weights, assert_same_steps, formats, is_same, jittered, quantize_blocks, round_to_bf16, scheme,
    zoo,
};
