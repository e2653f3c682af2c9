//! A model's weights on the host, by path, while it is being offloaded.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use burn::module::{Module, Param, ParamId, ParamMapper};
use burn::tensor::{Device, Tensor, TensorData};
use burn_offload_core::error::NewError;
use burn_offload_core::model::{Parameter, Position, Progress, Targets, refused};
use burn_offload_core::storage::{HostWeight, WeightStore};
use burn_offload_core::tensor::Axes;

use super::inventory::Inventory;
use super::walk::{Change, Float, identity, walk};
use crate::convert::{arrange, into_data, to_burn, to_core, upload};
use crate::deferred::{View, deferred};
use crate::{Error, Refused};

#[derive(Clone)]
pub(crate) struct Value {
    pub host: Arc<HostWeight>,
    /// The order in which the model sees its axes. Strides follow it, and so does the rounding.
    pub axes: Axes,
}

impl Value {
    pub fn shape(&self) -> Vec<usize> {
        self.axes.arrange(&self.host.layout().shape)
    }

    pub fn upload<const D: usize>(&self, device: &Device) -> Result<Tensor<D>, Error> {
        let data = into_data(self.host.to_data().map_err(Error::load)?);
        Ok(arrange(upload(data, device), &self.axes))
    }

    /// A Flex tensor that reads the weight only if something reads it.
    pub fn deferred<const D: usize>(&self, path: &str) -> Tensor<D> {
        let (host, path, layout) = (self.host.clone(), path.to_owned(), self.host.layout());
        let read = move || match host.to_data() {
            Ok(tensor) => into_data(tensor).into_bytes(),
            Err(error) => panic!("could not read `{path}`: {error}"),
        };
        arrange(deferred(&layout.shape, to_burn(layout.dtype), read), &self.axes)
    }

    /// A parameter that holds no device memory until it is used.
    pub(super) fn parked<const D: usize>(
        &self,
        (id, mapper): (ParamId, ParamMapper<Tensor<D>>),
        device: Device,
        is_trained: bool,
    ) -> Float<D> {
        let (value, own) = (self.clone(), mapper.clone());
        let init = move |device: &Device, is_trained| match value.upload(device) {
            Ok(tensor) => tensor.set_require_grad(is_trained),
            Err(error) => panic!("{error}"),
        };
        Param::uninitialized(id, init, device, is_trained, self.shape().into())
            .load_mapper(move |tensor| own.on_load(tensor))
            .save_mapper(move |tensor| mapper.on_save(tensor))
    }
}

pub struct Values {
    by_path: HashMap<String, Value>,
    /// The paths of the parameters that can leave the device.
    movable: HashSet<String>,
    store: WeightStore,
    progress: Progress,
}

impl Values {
    pub(super) fn new(parameters: &[Parameter], store: WeightStore, progress: Progress) -> Self {
        let movable = parameters.iter().filter(|it| it.info.form.is_some());
        let movable = movable.map(|it| it.info.path.clone()).collect();
        Self { by_path: HashMap::new(), movable, store, progress }
    }

    pub(super) fn get(&self, path: &str) -> Option<&Value> {
        self.by_path.get(path)
    }

    pub(super) fn is_movable(&self, path: &str) -> bool {
        self.movable.contains(path)
    }

    pub(super) fn insert(&mut self, path: &str, value: Value) -> Value {
        self.progress.add(value.host.layout().shape.num_elements() as u64);
        self.by_path.insert(path.to_owned(), value.clone());
        value
    }

    /// Copies a tensor to the host. Returns `None` if Burn has quantized it, as it must then stay.
    pub(super) fn store<const D: usize>(
        &mut self,
        path: &str,
        tensor: Tensor<D>,
    ) -> Result<Option<Value>, Error> {
        let Some(dtype) = to_core(tensor.dtype()) else {
            self.by_path.remove(path);
            return Ok(None);
        };
        let axes = axes_of(&tensor).unwrap_or_default();
        let inverse = axes.inverse().map(|order| Axes::default().then(&order));
        let data: TensorData =
            arrange(tensor, &inverse.unwrap_or_default()).try_into_data().map_err(Error::device)?;
        let host = self.store.store(
            &format!("`{path}`"),
            data.shape().to_vec().into(),
            dtype,
            data.bytes(),
        )?;
        Ok(Some(self.insert(path, Value { host: Arc::new(host), axes })))
    }

    /// Moves the weights that are not on the host yet there, one at a time. On failure the model is
    /// still whole.
    pub(super) fn take_the_rest<M: Module>(&mut self, model: M) -> Result<M, Refused<M>> {
        let mut taker = Taker { values: self, failure: None };
        let model = walk(model, &mut taker);
        match taker.failure {
            None => Ok(model),
            Some(error) => Err(refused(error, model)),
        }
    }

    /// Stores tied weights once. Clones share an id too, so weights count as tied only if their
    /// bytes are equal as well.
    pub(super) fn join_ties(&mut self, inventory: &Inventory) -> Result<(), Error> {
        let mut by_id = HashMap::<_, Vec<Arc<HostWeight>>>::new();
        'entries: for entry in &inventory.0 {
            let Some(Value { host, .. }) = self.by_path.get_mut(&entry.info.path) else { continue };
            let same_id = by_id.entry(entry.id).or_default();
            for other in same_id.iter() {
                if other.equals(host).map_err(Error::load)? {
                    *host = other.clone();
                    continue 'entries;
                }
            }
            same_id.push(host.clone());
        }
        Ok(())
    }

    /// `inventory` must have been made from these values.
    pub(super) fn pack(&mut self, inventory: &Inventory, targets: &Targets) -> Result<(), Error> {
        for info in inventory.infos() {
            let Some(value) = self.by_path.get(&info.path) else { continue };
            let packed = targets.pack(&mut self.store, &info.path, &value.host)?.map(Arc::new);
            let original = &inventory.0[info.original].info.path;
            let host = packed.unwrap_or_else(|| self.by_path[original].host.clone());
            self.by_path.insert(info.path.clone(), Value { host, axes: value.axes.clone() });
        }
        Ok(())
    }
}

/// Returns `None` unless the tensor is a permutation of one that lies in order.
fn axes_of<const D: usize>(tensor: &Tensor<D>) -> Option<Axes> {
    #[cfg(feature = "cube")]
    if let Some(strides) = crate::cube::strides_of(tensor) {
        let mut stored = Vec::from_iter(0..D);
        stored.sort_by_key(|&axis| std::cmp::Reverse(strides[axis]));
        let order = Axes::default().then(&stored).inverse().filter(|_| !strides.contains(&0))?;
        return Some(Axes::default().then(&order));
    }
    View::of(tensor)?.axes
}

struct Taker<'a> {
    values: &'a mut Values,
    failure: Option<Error>,
}

impl Change for Taker<'_> {
    fn float<const D: usize>(&mut self, at: &Position, param: Float<D>) -> Float<D> {
        let path = at.path();
        if self.failure.is_some()
            || !self.values.is_movable(&path)
            || self.values.get(&path).is_some()
        {
            return param;
        }
        let (device, is_trained) = (param.lazy_device(), param.val().is_require_grad());
        match self.values.store(&path, param.val()) {
            Ok(Some(value)) => value.parked(identity(param), device, is_trained),
            unmoved => {
                self.failure = unmoved.err();
                param
            }
        }
    }
}
