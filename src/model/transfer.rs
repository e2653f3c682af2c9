//! Moves a model's weights between the device and the host.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use burn::module::{Module, ParamId};
use burn_backend::ops::{FloatTensorOps, QTensorOps};
use burn_backend::{
    Backend, ExecutionError, TensorData, TensorMetadata, TensorPrimitive, read_sync,
};
use burn_offload_core::error::NewError;
use burn_offload_core::model::refused;
use burn_offload_core::storage::WeightStore;
use burn_offload_core::tensor::Axes;

use super::inventory::{Holds, Inventory};
use super::walk::{Primitive, map_weights, try_map_weights};
use crate::backend::{
    Lazy, QuantizedRepr, QuantizedResident, Repr, Resident, Weight, is_storable_quantization,
};
use crate::device::arrange;
use crate::kernels::Value;
use crate::runtime::{ModelHandle, Runtime};
use crate::{Error, OffloadBackend, OffloadQuantizedTensor, OffloadTensor, Refused};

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
        .filter(|it| it.form.is_some() && !matches!(it.holds, Holds::HostWeight(_)));
    let mut store =
        runtime.core.weight_store(on_device.map(|it| it.shape.num_elements() as u64).sum());
    let ids: HashMap<_, _> = inventory.0.into_iter().map(|it| (it.info.path, it.id)).collect();
    let mut stored: HashMap<ParamId, Vec<Arc<Weight<B>>>> = HashMap::new();

    try_map_weights(model, |path, tensor| {
        let elements = tensor.shape().num_elements() as u64;
        if elements == 0 {
            return Ok(tensor.clone());
        }
        if Lazy::within(tensor).is_none() {
            on_progress(elements);
        }
        let lazy = match tensor {
            TensorPrimitive::Float(float) => host_copy(&mut store, &runtime.device, path, float)?,
            TensorPrimitive::QFloat(quantized) => match &quantized.0 {
                QuantizedRepr::Lazy(lazy) => (**lazy).clone(),
                QuantizedRepr::Resident(it) => {
                    let data = it
                        .can_move
                        .then(|| read(path, OffloadBackend::q_into_data(quantized.clone())))
                        .transpose()?;
                    let Some(data) = data.filter(|data| is_storable_quantization(&store, data))
                    else {
                        let mut kept = it.clone();
                        kept.can_move = false;
                        return Ok(kept.into_primitive());
                    };
                    to_handle(&mut store, &runtime.device, path, &data, Axes::default())?
                }
            },
        };
        // Clones share an id too, so weights count as tied only if their bytes are equal as well.
        let same_id = stored.entry(ids[path]).or_default();
        for other in same_id.iter() {
            if other.host().equals(lazy.weight.host()).map_err(Error::load)? {
                return Ok(Lazy { weight: other.clone(), ..lazy }.into_primitive());
            }
        }
        same_id.push(lazy.weight.clone());
        Ok(lazy.into_primitive())
    })
}

fn host_copy<B: Backend>(
    store: &mut WeightStore,
    device: &B::Device,
    path: &str,
    tensor: &OffloadTensor<B>,
) -> Result<Lazy<B>, Error> {
    let (data, axes) = match &tensor.0 {
        Repr::Lazy(lazy) if lazy.views.is_empty() => {
            return Ok(Lazy::new(lazy.weight.clone(), lazy.axes.clone()));
        }
        Repr::Lazy(lazy) => (lazy.to_data().map_err(Error::load)?, Axes::default()),
        Repr::Adapted(_) => unreachable!("a walk sees only the base"),
        Repr::Resident(Resident { axes, .. }) => {
            let as_stored = match axes.inverse() {
                Some(order) => OffloadBackend::float_permute(tensor.clone(), &order),
                None => tensor.clone(),
            };
            (read(path, OffloadBackend::float_into_data(as_stored))?, axes.clone())
        }
    };
    to_handle(store, device, path, &data, axes)
}

fn read(
    path: &str,
    data: impl Future<Output = Result<TensorData, ExecutionError>>,
) -> Result<TensorData, Error> {
    read_sync(data).map_err(|cause| Error::device(format_args!("reading `{path}` failed: {cause}")))
}

fn to_handle<B: Backend>(
    store: &mut WeightStore,
    device: &B::Device,
    path: &str,
    data: &TensorData,
    axes: Axes,
) -> Result<Lazy<B>, Error> {
    Ok(Lazy::new(Weight::store(store, &format!("`{path}`"), data, device)?, axes))
}

/// Makes ordinary tensors of the weights that no group has taken, and ties their life to
/// `model_handle`.
pub(super) fn keep_the_rest<B: Backend, M: Module<OffloadBackend<B>>>(
    runtime: &Runtime<B>,
    model: M,
    model_handle: &Arc<ModelHandle<B>>,
    has_matrices: bool,
) -> Result<M, Refused<M>> {
    let mut uploads = Uploads::default();
    upload_weights(runtime, model, |tensor| {
        // A vector may be a running statistic, which clones that were never offloaded share.
        let model_handle = (tensor.rank() > 1 || !has_matrices).then(|| model_handle.clone());
        match Lazy::within(tensor) {
            Some(lazy) if lazy.weight.registration().is_none() => {
                uploads.resident(lazy, model_handle)
            }
            Some(_) => Ok(tensor.clone()),
            None => Ok(with_model_handle(tensor, model_handle)),
        }
    })
}

fn with_model_handle<B: Backend>(
    tensor: &Primitive<B>,
    model_handle: Option<Arc<ModelHandle<B>>>,
) -> Primitive<B> {
    let mut tensor = tensor.clone();
    match &mut tensor {
        TensorPrimitive::Float(OffloadTensor(Repr::Resident(it))) => {
            (it.value, it.model_handle) = (it.value.clone().into_constant(), model_handle)
        }
        TensorPrimitive::QFloat(OffloadQuantizedTensor(QuantizedRepr::Resident(it))) => {
            it.model_handle = model_handle
        }
        _ => {}
    }
    tensor
}

pub(crate) fn restore<B: Backend, M: Module<OffloadBackend<B>>>(
    runtime: &Runtime<B>,
    model: M,
) -> Result<M, Refused<M>> {
    let mut sizes = HashMap::new();
    let model = map_weights(model, |_, tensor: Primitive<B>| {
        if let Some(Lazy { weight, .. }) = Lazy::within(&tensor) {
            sizes.insert(Arc::as_ptr(weight), weight.host().form().ordinary_bytes().1);
        }
        tensor
    });
    if let Err(error) = runtime.core.make_room(sizes.values().sum()) {
        return Err(refused(error, model));
    }
    let mut uploads = Uploads::default();
    upload_weights(runtime, model, |tensor| match Lazy::within(tensor) {
        Some(lazy) => uploads.resident(lazy, None),
        None => Ok(with_model_handle(tensor, None)),
    })
}

/// Replaces each weight by what `upload` makes of it. A full device shows only once all the uploads
/// have been queued, and the refusal then has the model as it was before them.
fn upload_weights<B: Backend, M: Module<OffloadBackend<B>>>(
    runtime: &Runtime<B>,
    model: M,
    mut upload: impl FnMut(&Primitive<B>) -> Result<Primitive<B>, Error>,
) -> Result<M, Refused<M>> {
    let (mut uploaded, mut failure) = (Vec::new(), None);
    let model = map_weights(model, |_, tensor| {
        if failure.is_none() {
            uploaded.extend(upload(&tensor).map_err(|error| failure = Some(error)));
        }
        tensor
    });
    if let Some(error) = failure.or_else(|| runtime.check_device().err()) {
        return Err(refused(error, model));
    }
    let mut uploaded = uploaded.into_iter();
    Ok(map_weights(model, |_, _| uploaded.next().expect("both walks meet the same weights")))
}

/// Uploads each weight once, however many parameters share it.
struct Uploads<B: Backend> {
    /// Holding the weight keeps its address from being reused.
    by_address: HashMap<usize, (Arc<Weight<B>>, TensorPrimitive<B>)>,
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
        model_handle: Option<Arc<ModelHandle<B>>>,
    ) -> Result<Primitive<B>, Error> {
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
        Ok(match arrange::<B>(stored.clone(), &lazy.axes) {
            floats @ TensorPrimitive::Float(_) => {
                let inner = B::float_to_device(lazy.replay(floats).tensor(), device);
                let axes = if lazy.views.is_empty() { lazy.axes.clone() } else { Axes::default() };
                let (origin, view_kinds) = (lazy.origin(), lazy.view_kinds());
                let resident = Resident {
                    axes,
                    model_handle,
                    origin,
                    view_kinds,
                    ..Resident::new(Value::Inner(inner).into_constant())
                };
                TensorPrimitive::Float(OffloadTensor(Repr::Resident(resident)))
            }
            TensorPrimitive::QFloat(stored) => {
                let stored = QuantizedResident::new(B::q_to_device(stored, device));
                let mut resident = lazy.views.iter().cloned().fold(stored, QuantizedResident::view);
                resident.model_handle = model_handle;
                resident.into_primitive()
            }
        })
    }
}
