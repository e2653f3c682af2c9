//! A model's weights on the host, by path, while it is being offloaded.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use burn::module::{Module, Param, ParamId, ParamMapper};
use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_offload_core::error::NewError;
use burn_offload_core::model::{Parameter, Position, Progress, Targets, refused};
use burn_offload_core::storage::{HostWeight, WeightStore};
use burn_offload_core::tensor::{Axes, Shape};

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

    /// A Flex tensor that reads the weight only if something reads it. It has floats even if Burn has
    /// quantized the weight.
    pub fn deferred<const D: usize>(&self, path: &str) -> Tensor<D> {
        let (host, path, layout) = (self.host.clone(), path.to_owned(), self.host.layout());
        let is_quantized = host.form().is_quantized();
        let read = move || match host.to_data().map(into_data) {
            Ok(data) if is_quantized => {
                let floats = upload::<D>(data, &Device::flex()).dequantize().into_data();
                floats.convert_dtype(DType::F32).into_bytes()
            }
            Ok(data) => data.into_bytes(),
            Err(error) => panic!("could not read `{path}`: {error}"),
        };
        let dtype = if is_quantized { DType::F32 } else { to_burn(layout.dtype) };
        arrange(deferred(&layout.shape, dtype, read), &self.axes)
    }

    /// What `mapper` saves of it, and the same as a value if that only permutes it.
    pub(super) fn as_saved<const D: usize>(
        &self,
        mapper: &ParamMapper<Tensor<D>>,
        path: &str,
    ) -> (Tensor<D>, Option<Self>) {
        self.through(path, |tensor| mapper.on_save(tensor))
    }

    /// What `mapper` makes of it at load, if that only permutes it.
    pub(super) fn as_loaded<const D: usize>(
        &self,
        mapper: &ParamMapper<Tensor<D>>,
        path: &str,
    ) -> Option<Self> {
        self.through(path, |tensor| mapper.on_load(tensor)).1
    }

    fn through<const D: usize>(
        &self,
        path: &str,
        change: impl FnOnce(Tensor<D>) -> Tensor<D>,
    ) -> (Tensor<D>, Option<Self>) {
        let stored = Self { host: self.host.clone(), axes: Axes::default() }.deferred(path);
        let changed = change(arrange(stored.clone(), &self.axes));
        let axes = View::between(&stored, &changed).filter(|_| !self.host.form().is_quantized());
        (changed, axes.map(|axes| Self { host: self.host.clone(), axes }))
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

    pub(super) fn movable_paths(&self) -> Vec<String> {
        self.movable.iter().cloned().collect()
    }

    pub(super) fn is_movable(&self, path: &str) -> bool {
        self.movable.contains(path)
    }

    pub(super) fn insert(&mut self, path: &str, value: Value) -> Value {
        self.progress.add(value.host.layout().shape.num_elements() as u64);
        self.by_path.insert(path.to_owned(), value.clone());
        value
    }

    /// Copies a tensor to the host. Returns `None` if it must stay, as Burn has quantized it in a way
    /// that the core cannot describe.
    pub(super) fn store<const D: usize>(
        &mut self,
        path: &str,
        tensor: Tensor<D>,
    ) -> Result<Option<Value>, Error> {
        let axes = axes_of(&tensor).unwrap_or_default();
        let inverse = axes.inverse().map(|order| Axes::default().then(&order));
        let data: TensorData =
            arrange(tensor, &inverse.unwrap_or_default()).try_into_data().map_err(Error::device)?;
        let (shape, bytes) = (Shape::from(data.shape().to_vec()), data.bytes());
        let is_understood = |&dtype: &_| self.store.understands(shape.clone(), dtype, bytes.len());
        let Some(dtype) = to_core(data.dtype()).filter(is_understood) else {
            self.by_path.remove(path);
            return Ok(None);
        };
        let host = self.store.store(&format!("`{path}`"), shape, dtype, bytes)?;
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
pub(super) fn axes_of<const D: usize>(tensor: &Tensor<D>) -> Option<Axes> {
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
