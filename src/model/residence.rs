//! Moves a model's weights between the device and the host.

use std::collections::HashMap;
use std::sync::Arc;

use burn::module::{Module, ParamId};
use burn_backend::tensor::FloatTensor;
use burn_backend::{Backend, TensorMetadata, read_sync};

use super::inventory::Inventory;
use super::walk::map_weights;
use crate::backend::{Lazy, Repr, Resident};
use crate::runtime::{Axes, ModelClaim, Runtime, Weight, arrange};
use crate::{Error, OffloadBackend, OffloadTensor, Refused};

/// Puts every float weight on the host, one at a time, with tied ones stored once. `on_progress`
/// is told of the elements that were not there already. On failure the model is still whole.
pub(super) fn move_to_host<B: Backend, M: Module<OffloadBackend<B>>>(
    runtime: &Runtime<B>,
    model: M,
    on_progress: &mut dyn FnMut(u64),
) -> Result<M, Refused<M>> {
    let inventory = Inventory::of(&model, runtime.padding());
    let ids: HashMap<_, _> = inventory.0.into_iter().map(|it| (it.path, it.id)).collect();
    let mut stored: HashMap<ParamId, Vec<Arc<Weight<B>>>> = HashMap::new();
    let mut failure = None;

    let model = map_weights(model, |path, tensor| {
        let elements = tensor.shape().num_elements() as u64;
        if elements == 0 || failure.is_some() {
            return tensor;
        }
        if tensor.as_lazy().is_none() {
            on_progress(elements);
        }
        let (weight, axes) = match host_copy(runtime, path, &tensor) {
            Ok(copy) => copy,
            Err(error) => {
                failure = Some(error);
                return tensor;
            }
        };
        // An id says that weights were tied once. Only their bytes say that they still are.
        let namesakes = stored.entry(ids[path]).or_default();
        let twin = namesakes.iter().find(|other| other.host() == weight.host()).cloned();
        if twin.is_none() {
            namesakes.push(weight.clone());
        }
        OffloadTensor::lazy(Lazy::new(twin.unwrap_or(weight), axes))
    });
    match failure {
        None => Ok(model),
        Some(error) => Err(Refused::new(error, model)),
    }
}

fn host_copy<B: Backend>(
    runtime: &Runtime<B>,
    path: &str,
    tensor: &OffloadTensor<B>,
) -> Result<(Arc<Weight<B>>, Axes), Error> {
    let (data, axes) = match &tensor.0 {
        Repr::Lazy(lazy) if lazy.views.is_empty() => {
            return Ok((lazy.weight.clone(), lazy.axes.clone()));
        }
        Repr::Lazy(lazy) => (lazy.to_data(), Axes::default()),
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
    let weight = Weight::new(&data, runtime.device(), runtime.padding())
        .map_err(|source| Error::HostMemory { weight: format!("`{path}`"), source })?;
    Ok((Arc::new(weight), axes))
}

/// Makes ordinary tensors of the weights that no group has taken, and ties their life to `claim`.
pub(super) fn keep_the_rest<B: Backend, M: Module<OffloadBackend<B>>>(
    model: M,
    claim: &Arc<ModelClaim<B>>,
    has_matrices: bool,
) -> M {
    let mut uploads = Uploads::default();
    map_weights(model, |_, tensor| match tensor.as_lazy() {
        Some(lazy) if lazy.weight.home().is_none() => {
            // A vector may be a running statistic, which clones that were never offloaded share.
            let claim = (lazy.shape.num_dims() > 1 || !has_matrices).then(|| claim.clone());
            uploads.resident(lazy, claim)
        }
        _ => tensor,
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
    Ok(map_weights(model, |_, tensor| match tensor.0 {
        Repr::Lazy(lazy) => uploads.resident(&lazy, None),
        Repr::Resident(it) => OffloadTensor(Repr::Resident(Resident { claim: None, ..it })),
    }))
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
    fn resident(&mut self, lazy: &Lazy<B>, claim: Option<Arc<ModelClaim<B>>>) -> OffloadTensor<B> {
        let Lazy { weight, device, .. } = lazy;
        let (_, stored) = self.by_address.entry(Arc::as_ptr(weight).addr()).or_insert_with(|| {
            // As for any parameter, this gives an allocation of the exact size.
            let upload = |()| weight.upload(device, &Axes::default());
            (weight.clone(), B::memory_persistent_allocations(device, (), upload))
        });
        let stored = B::float_to_device(stored.clone(), device);
        let inner = lazy.replay(arrange::<B>(stored, &lazy.axes));
        let axes = if lazy.views.is_empty() { lazy.axes.clone() } else { Axes::default() };
        OffloadTensor(Repr::Resident(Resident { inner, axes, claim }))
    }
}
