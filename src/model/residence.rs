//! Moves a model's weights between the device and the host.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use burn::module::{Module, ParamId};
use burn_backend::tensor::FloatTensor;
use burn_backend::{Backend, TensorMetadata, read_sync};

use super::inventory::{Holds, Inventory};
use super::walk::{map_weights, try_map_weights};
use crate::backend::{Lazy, Repr, Resident};
use crate::runtime::{Axes, Keeper, ModelClaim, Runtime, Weight, arrange};
use crate::{Error, OffloadBackend, OffloadTensor, Refused};

/// Puts every float weight on the host, one at a time, with tied ones stored once. `on_progress`
/// is told of the elements that were not there already. On failure the model is still whole.
pub(super) fn move_to_host<B: Backend, M: Module<OffloadBackend<B>>>(
    runtime: &Runtime<B>,
    model: M,
    on_progress: &mut dyn FnMut(u64),
) -> Result<M, Refused<M>> {
    let inventory = Inventory::of(&model, runtime.padding());
    let on_device = inventory
        .0
        .iter()
        .filter(|it| it.is_offloadable && !matches!(it.holds, Holds::HostWeight(_)));
    let mut keeper = runtime.keeper(on_device.map(|it| it.shape.num_elements() as u64).sum());
    let ids: HashMap<_, _> = inventory.0.into_iter().map(|it| (it.path, it.id)).collect();
    let mut stored: HashMap<ParamId, Vec<Arc<Weight<B>>>> = HashMap::new();

    try_map_weights(model, |path, tensor| {
        let elements = tensor.shape().num_elements() as u64;
        if elements == 0 {
            return Ok(tensor.clone());
        }
        if tensor.as_lazy().is_none() {
            on_progress(elements);
        }
        let (weight, axes) = host_copy(&mut keeper, runtime.device(), path, tensor)?;
        // An id says that weights were tied once. Only their bytes say that they still are.
        let namesakes = stored.entry(ids[path]).or_default();
        for other in namesakes.iter() {
            if other.host().equals(weight.host()).map_err(Error::load)? {
                return Ok(OffloadTensor::lazy(Lazy::new(other.clone(), axes)));
            }
        }
        namesakes.push(weight.clone());
        Ok(OffloadTensor::lazy(Lazy::new(weight, axes)))
    })
}

fn host_copy<B: Backend>(
    keeper: &mut Keeper,
    device: &B::Device,
    path: &str,
    tensor: &OffloadTensor<B>,
) -> Result<(Arc<Weight<B>>, Axes), Error> {
    let (data, axes) = match &tensor.0 {
        Repr::Lazy(lazy) if lazy.views.is_empty() => {
            return Ok((lazy.weight.clone(), lazy.axes.clone()));
        }
        Repr::Lazy(lazy) => (lazy.to_data().map_err(Error::load)?, Axes::default()),
        Repr::Resident(Resident { inner, axes, .. }) => {
            let as_stored = match axes.inverse() {
                Some(order) => B::float_permute(inner.clone(), &order),
                None => inner.clone(),
            };
            let data = read_sync(B::float_into_data(as_stored))
                .map_err(|cause| Error::device(format_args!("reading `{path}` failed: {cause}")))?;
            (data, axes.clone())
        }
    };
    let weight = Weight::new(keeper.keep(&format!("`{path}`"), &data)?, device);
    Ok((Arc::new(weight), axes))
}

/// Makes ordinary tensors of the weights that no group has taken, and ties their life to `claim`.
pub(super) fn keep_the_rest<B: Backend, M: Module<OffloadBackend<B>>>(
    model: M,
    claim: &Arc<ModelClaim<B>>,
    has_matrices: bool,
) -> Result<M, Refused<M>> {
    let mut uploads = Uploads::default();
    try_map_weights(model, |_, tensor| match tensor.as_lazy() {
        Some(lazy) if lazy.weight.home().is_none() => {
            // A vector may be a running statistic, which clones that were never offloaded share.
            let claim = (lazy.shape.num_dims() > 1 || !has_matrices).then(|| claim.clone());
            uploads.resident(lazy, claim)
        }
        _ => Ok(tensor.clone()),
    })
}

pub(crate) fn restore<B: Backend, M: Module<OffloadBackend<B>>>(
    runtime: &Runtime<B>,
    model: M,
) -> Result<M, Refused<M>> {
    let mut sizes = HashMap::new();
    let model = map_weights(model, |_, tensor: OffloadTensor<B>| {
        if let Some(Lazy { weight, .. }) = tensor.as_lazy() {
            sizes.insert(Arc::as_ptr(weight), weight.host().layout().device_bytes());
        }
        tensor
    });
    if let Err(error) = runtime.make_room(sizes.values().sum()) {
        return Err(Refused::new(error, model));
    }
    let mut uploads = Uploads::default();
    try_map_weights(model, |_, tensor| match &tensor.0 {
        Repr::Lazy(lazy) => uploads.resident(lazy, None),
        Repr::Resident(it) => {
            Ok(OffloadTensor(Repr::Resident(Resident { claim: None, ..it.clone() })))
        }
    })
}

/// Uploads each weight once, however many parameters share it.
struct Uploads<B: Backend> {
    /// Holding the weight keeps its address from being reused.
    by_address: HashMap<usize, (Arc<Weight<B>>, FloatTensor<B>)>,
}

impl<B: Backend> Default for Uploads<B> {
    fn default() -> Self {
        Self { by_address: HashMap::new() }
    }
}

impl<B: Backend> Uploads<B> {
    fn resident(
        &mut self,
        lazy: &Lazy<B>,
        claim: Option<Arc<ModelClaim<B>>>,
    ) -> Result<OffloadTensor<B>, Error> {
        let Lazy { weight, device, .. } = lazy;
        let (_, stored) = match self.by_address.entry(Arc::as_ptr(weight).addr()) {
            Entry::Occupied(uploaded) => uploaded.into_mut(),
            Entry::Vacant(entry) => {
                // As for any parameter, this gives an allocation of the exact size.
                let uploaded =
                    B::memory_persistent_allocations(device, (), |()| weight.upload(device));
                entry.insert((weight.clone(), uploaded.map_err(Error::load)?))
            }
        };
        let stored = B::float_to_device(stored.clone(), device);
        let inner = lazy.replay(arrange::<B>(stored, &lazy.axes));
        let axes = if lazy.views.is_empty() { lazy.axes.clone() } else { Axes::default() };
        Ok(OffloadTensor(Repr::Resident(Resident { inner, axes, claim, origin: lazy.origin() })))
    }
}
