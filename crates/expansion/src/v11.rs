//! For CubeCL 0.11, which Burn 0.22 has.

#[path = "blocks.rs"]
mod blocks;
#[path = "kernel.rs"]
mod kernel;
#[path = "rotated.rs"]
mod rotated;

use burn_offload_core::storage::Form;
use cubecl::prelude::*;
use cubecl::server::Handle;
use cubecl11 as cubecl;

type Buffer<T> = [T];

/// Expands the bytes of `form` into `output`, with the strides that an upload would give them.
pub fn expand(client: &cubecl::client::Client, form: &Form, stored: Handle, output: Handle) {
    crate::launch::launch!(client, form, stored, output, BufferArg::from_raw_parts);
}

#[cube]
fn lane_of<N: Size>(vector: Vector<u32, N>, #[comptime] lane: usize) -> u32 {
    vector.extract(lane)
}

#[cube]
fn set_lane<N: Size>(vector: &mut Vector<u32, N>, #[comptime] lane: usize, value: u32) {
    vector.insert(lane, value);
}
