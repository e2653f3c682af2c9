//! For CubeCL 0.10, which Burn 0.21 has.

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
use cubecl10 as cubecl;

type Buffer<T> = Array<T>;
#[cfg(feature = "wgpu")]
type Client = ComputeClient<cubecl::wgpu::WgpuRuntime>;
#[cfg(feature = "wgpu")]
type Argument = ArrayArg<cubecl::wgpu::WgpuRuntime>;

/// Expands the bytes of `form` into `output`, with the strides that an upload would give them.
pub fn expand<R: Runtime>(client: &ComputeClient<R>, form: &Form, stored: Handle, output: Handle) {
    crate::launch::launch_expansion!(client, form, stored, output, ArrayArg::from_raw_parts);
}

/// Writes `input × weight` to `output`. Both have `rows` rows of f32, with no padding. The weight's
/// handle has the bytes of its form, in which its layout must be readable.
pub fn matvec<R: Runtime>(
    client: &ComputeClient<R>,
    weight: (&Form, &WeightLayout, Handle),
    rows: usize,
    input: Handle,
    output: Handle,
) {
    crate::launch::launch_product!(client, weight, rows, input, output, ArrayArg::from_raw_parts);
}

#[cube]
fn shared_floats(#[comptime] len: usize) -> SharedMemory<f32> {
    SharedMemory::<f32>::new(len)
}

#[cube]
fn lane_of<E: Scalar, N: Size>(vector: Vector<E, N>, #[comptime] lane: usize) -> E {
    vector[lane]
}

#[cube]
fn set_lane<N: Size>(vector: &mut Vector<u32, N>, #[comptime] lane: usize, value: u32) {
    vector[lane] = value;
}
