//! Allocations whose failure names what the memory was for.

use burn_backend::{Device, DeviceHandle, StreamId};
use burn_cubecl::CubeRuntime;
use burn_offload_core::device::Fault;
use burn_offload_core::size::Rounded;
use cubecl::client::ComputeClient;
use cubecl::server::{ComputeServer, Handle};

use crate::device::health::{self, out_of_memory};

/// Checking a smaller allocation would take as long as a small kernel, and its purpose says little.
const MIN_EXPLAINED: usize = 1 << 20;

/// Like `client.empty`. If a large one fails, the device's error has the words of `purpose`.
pub(crate) fn allocate<R: CubeRuntime>(
    client: &ComputeClient<R>,
    device: &R::Device,
    bytes: usize,
    purpose: impl FnOnce() -> String + Send + 'static,
) -> Handle {
    if bytes < MIN_EXPLAINED {
        return client.empty(bytes);
    }
    let (handle, device) = (client.empty(bytes), device.clone());
    let (binding, stream) = (handle.clone().binding(), StreamId::current());
    let largest = client.properties().memory.max_page_size;
    DeviceHandle::<R::Server>::new(device.to_id()).submit(move |server| {
        if Fault::catch(|| Ok(server.get_resource(binding, stream).is_ok())).unwrap_or(false) {
            return;
        }
        let wanted = format!("{} for {}", Rounded(bytes as u64), purpose());
        let failure = match bytes as u64 > largest {
            true => format!(
                "the device has no {wanted}: CubeCL allows no tensor above {}. Make it smaller, or \
                 if it is a packed weight, keep that in `StorageFormat::Native`",
                Rounded(largest)
            ),
            false => out_of_memory(&format!(", and has no {wanted}")),
        };
        health::explain(&device, failure);
    });
    handle
}
