//! For CubeCL 0.11, which Burn 0.22 has.

#[path = "blocks.rs"]
mod blocks;
#[cfg(feature = "wgpu")]
#[path = "explicit/mod.rs"]
pub mod explicit;
#[path = "kernel.rs"]
mod kernel;
#[path = "matvec.rs"]
mod matvec;
#[path = "rotated.rs"]
mod rotated;

use burn_offload_core::storage::Form;
use burn_offload_kernels::WeightLayout;
use cubecl::prelude::*;
use cubecl::server::Handle;
use cubecl11 as cubecl;

type Buffer<T> = [T];
#[cfg(feature = "wgpu")]
type Client = cubecl::client::Client;
#[cfg(feature = "wgpu")]
type Argument = BufferArg;

/// Expands the bytes of `form` into `output`, with the strides that an upload would give them.
pub fn expand(client: &cubecl::client::Client, form: &Form, stored: Handle, output: Handle) {
    crate::launch::launch_expansion!(client, form, stored, output, BufferArg::from_raw_parts);
}

/// Writes `input × weight` to `output`. Both have `rows` rows of f32, with no padding. The weight's
/// handle has the bytes of its form, in which its layout must be readable.
pub fn matvec(
    client: &cubecl::client::Client,
    weight: (&Form, &WeightLayout, Handle),
    rows: usize,
    input: Handle,
    output: Handle,
) {
    crate::launch::launch_product!(client, weight, rows, input, output, BufferArg::from_raw_parts);
}

#[cube]
fn shared_floats(#[comptime] len: usize) -> Shared<[f32]> {
    Shared::<[f32]>::new_slice(len)
}

#[cube]
fn lane_of<E: Scalar, N: Size>(vector: Vector<E, N>, #[comptime] lane: usize) -> E {
    vector.extract(lane)
}

#[cube]
fn set_lane<N: Size>(vector: &mut Vector<u32, N>, #[comptime] lane: usize, value: u32) {
    vector.insert(lane, value);
}
