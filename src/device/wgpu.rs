//! Lets the portable transport keep packed weights on a wgpu device, and expand them there.

use std::sync::Arc;

use burn_backend::Backend;
use burn_offload_core::storage::Form;
use cubecl::Runtime;
use cubecl::wgpu::WgpuRuntime;

use super::cube::BackendKind;
use super::portable::{Expand, UploadPacked};
use crate::kernels::expansion::Expansion;

/// Returns `None` if `B` is not one of Burn's wgpu backends.
pub(super) fn uploader<B: Backend>(device: &B::Device) -> Option<UploadPacked<B>> {
    let device = BackendKind::<WgpuRuntime>::device_of::<B>(device)?.clone();
    let (client, kind) =
        (WgpuRuntime::client(&device), BackendKind::<WgpuRuntime>::of::<B>(&device));
    Some(Arc::new(move |bytes: &[u8], form: &Form| -> Expand<B> {
        let stored = client.create_from_slice(bytes);
        let (client, device, kind, form) =
            (client.clone(), device.clone(), kind.clone(), form.clone());
        Box::new(move |axes, path| {
            kind.expand(Expansion::new(
                client.clone(),
                device.clone(),
                stored.clone(),
                &form,
                axes,
                path,
            ))
        })
    }))
}
