//! Allocations whose failure does not go unnoticed.
//!
//! CubeCL allocates on its own thread, and only logs a failure there. Every kernel that names the
//! memory is then skipped, so their outputs hold whatever was there before.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn_backend::{Device, DeviceHandle, StreamId};
use burn_cubecl::CubeRuntime;
use burn_offload_core::size::Rounded;
use cubecl::client::ComputeClient;
use cubecl::server::{ComputeServer, Handle};

use crate::device::failures;

/// Like `client.empty`. A failure is recorded before any later read of the device ends, with
/// `purpose` saying what the memory was for.
pub(crate) fn allocate<R: CubeRuntime>(
    client: &ComputeClient<R>,
    device: &R::Device,
    bytes: usize,
    purpose: impl FnOnce() -> String + Send + 'static,
) -> Handle {
    let (handle, id) = (client.empty(bytes), device.to_id());
    let (binding, stream) = (handle.clone().binding(), StreamId::current());
    let largest = client.properties().memory.max_page_size;
    DeviceHandle::<R::Server>::new(id).submit(move |server| {
        let look_up = AssertUnwindSafe(|| server.get_resource(binding, stream).is_ok());
        if catch_unwind(look_up).unwrap_or(false) {
            return;
        }
        let remedy = match bytes as u64 > largest {
            true => format!(
                "CubeCL allows no tensor above {}. Make it smaller, or if it is a packed weight, \
                 keep that in `StorageFormat::Native`",
                Rounded(largest)
            ),
            false => "it is out of memory. Lower the weight budget, or free some memory".to_owned(),
        };
        let (size, purpose) = (Rounded(bytes as u64), purpose());
        failures::record(id, format!("the device has no {size} for {purpose}: {remedy}"));
    });
    handle
}
