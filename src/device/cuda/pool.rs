//! Notices the memory that CubeCL's default pool wastes.
//!
//! This crate cannot choose another pool. CubeCL takes no setting for it at run time, and its
//! feature removes a public enum variant, which would break any program that names that.

use burn_backend::Backend;
use burn_offload_core::size::Rounded;
use cubecl::cuda::CudaRuntime;
use cubecl::{MemoryConfiguration, MemoryUsage, Runtime};

use crate::device::cube::BackendKind;

/// Less idle memory than this is not worth a change of dependencies.
const LEAST_WASTE: u64 = 256 << 20;

/// For [`Report::pool_advice`](crate::Report::pool_advice).
pub(crate) fn pool_advice<B: Backend>(device: &B::Device) -> Option<String> {
    let has_small_pages = matches!(Default::default(), MemoryConfiguration::ExclusivePages);
    let device = BackendKind::<CudaRuntime>::device_of::<B>(device).filter(|_| !has_small_pages)?;
    advice_on(&CudaRuntime::client(device).memory_usage().ok()?)
}

fn advice_on(usage: &MemoryUsage) -> Option<String> {
    let idle = usage.bytes_reserved.saturating_sub(usage.bytes_in_use);
    (idle >= LEAST_WASTE).then(|| {
        format!(
            "CubeCL's default pool holds {} that no tensor uses. For smaller pages, depend on \
             `cubecl-runtime` 0.10 with its feature `exclusive-memory-only`.",
            Rounded(idle)
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_much_idle_memory_gets_advice() {
        let [little, much] = [1 << 20, 2 << 30].map(|idle| {
            let (bytes_in_use, bytes_reserved) = (1 << 30, (1 << 30) + idle);
            advice_on(&MemoryUsage {
                number_allocs: 1,
                bytes_in_use,
                bytes_padding: 0,
                bytes_reserved,
            })
        });
        assert_eq!(little, None);
        assert!(much.unwrap().contains("holds 2.00 GiB"));
    }
}
