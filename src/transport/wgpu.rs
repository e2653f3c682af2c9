//! Lets the portable transport keep packed weights on a wgpu device, and expand them there.

use std::sync::Arc;

use burn_backend::Backend;
use cubecl::Runtime;
use cubecl::wgpu::WgpuRuntime;

use super::cube::{Expansion, Front};
use super::portable::{Expand, UploadPacked};
use crate::storage::Form;

/// Returns nothing if `B` is not one of Burn's wgpu backends.
pub(super) fn uploader<B: Backend>(device: &B::Device) -> Option<UploadPacked<B>> {
    let device = Front::<WgpuRuntime>::device_of::<B>(device)?.clone();
    let (client, front) = (WgpuRuntime::client(&device), Front::<WgpuRuntime>::of::<B>(&device));
    Some(Arc::new(move |bytes: &[u8], form: &Form| -> Expand<B> {
        let stored = client.create_from_slice(bytes);
        let (client, device, front, form) =
            (client.clone(), device.clone(), front.clone(), form.clone());
        Box::new(move |axes, path| {
            front.expand(Expansion::new(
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
