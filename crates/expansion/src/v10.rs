//! For CubeCL 0.10, which Burn 0.21 has.

#[path = "blocks.rs"]
mod blocks;
#[path = "kernel.rs"]
mod kernel;
#[path = "rotated.rs"]
mod rotated;

use burn_offload_core::storage::Form;
use cubecl::prelude::*;
use cubecl::server::Handle;
use cubecl10 as cubecl;

type Buffer<T> = Array<T>;

/// Expands the bytes of `form` into `output`, with the strides that an upload would give them.
pub fn expand<R: Runtime>(client: &ComputeClient<R>, form: &Form, stored: Handle, output: Handle) {
    crate::launch::launch!(client, form, stored, output, ArrayArg::from_raw_parts);
}

#[cube]
fn lane_of<N: Size>(vector: Vector<u32, N>, #[comptime] lane: usize) -> u32 {
    vector[lane]
}

#[cube]
fn set_lane<N: Size>(vector: &mut Vector<u32, N>, #[comptime] lane: usize, value: u32) {
    vector[lane] = value;
}
