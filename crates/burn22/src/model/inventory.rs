//! Lists a model's parameters without running an initialiser.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use burn::module::{Module, Param, ParamId, Parameter, Reparameterization, Reparameterizer};
use burn::tensor::{Bool, DType, Device, Int, Tensor};
use burn_offload_core::error::NewError;
use burn_offload_core::grouping::WeightInfo;
use burn_offload_core::model::Position;
use burn_offload_core::storage::Form;
use burn_offload_core::tensor::{Padding, Shape};

use super::hooks::Hooks;
use super::values::{Value, Values};
use super::walk::{Look, look};
use crate::convert::to_core;
use crate::{Error, Offload};

pub(super) struct Entry {
    pub info: WeightInfo,
    pub id: ParamId,
    pub is_initialized: bool,
    device: Device,
}

/// Every parameter and running statistic, in the order of declaration.
pub(super) struct Inventory(pub Vec<Entry>);

impl Inventory {
    /// A weight that `values` has is described as it lies there.
    pub fn of(
        model: &impl Module,
        offload: &Offload,
        values: Option<&Values>,
    ) -> Result<Self, Error> {
        let (device, padding) = (&offload.device, offload.runtime.capabilities().padding);
        let Hooks { foreign, first_own, .. } = Hooks::of(model);
        if let Some(path) = first_own {
            return Err(Error::already_offloaded(path));
        }
        if let Some((path, name)) = foreign.first() {
            return Err(Error::load(format_args!(
                "`{path}` has the reparameterization `{name}`, which offloading would replace. \
                 Merge it first, with `Module::materialize`"
            )));
        }
        // A `RunningState` would drop a hook and keep the stub. Attaching a harmless hook first
        // shows which parameters are such states.
        let probed = model.clone().apply_reparameterization(Probe);
        let hooked: HashSet<_> = Hooks::of(&probed).foreign.into_iter().map(|it| it.0).collect();
        let mut lister = Lister { padding, values, entries: Vec::new(), originals: HashMap::new() };
        look(&probed, &mut lister);
        let mut entries = lister.entries;
        for Entry { info, device: found, .. } in &mut entries {
            info.form.take_if(|_| !hooked.contains(&info.path));
            // In a load, Flex tensors stand for the weights that have gone to the host.
            let is_on_host = values.is_some_and(|values| values.get(&info.path).is_some());
            if !is_on_host && found.clone().without_autodiff() != *device {
                return Err(Error::wrong_device(info.path.clone(), found, device));
            }
        }
        Ok(Self(entries))
    }

    pub fn infos(&self) -> Vec<&WeightInfo> {
        self.0.iter().map(|entry| &entry.info).collect()
    }
}

#[derive(Module, Debug)]
struct Probe;

impl Reparameterization for Probe {
    const NAME: &'static str = "probe";

    fn apply<const D: usize>(&self, base: Tensor<D>) -> Tensor<D> {
        base
    }
}

impl Reparameterizer for Probe {
    type Reparam = Self;

    fn reparameterize<const D: usize>(
        &mut self,
        _: &str,
        param: Param<Tensor<D>>,
    ) -> (Param<Tensor<D>>, Option<Self>) {
        (param, Some(Self))
    }
}

/// What makes two entries the same weight.
#[derive(PartialEq, Eq, Hash)]
enum Identity {
    /// The address of a weight on the host, where contents have been compared.
    Host(usize),
    Declared(ParamId, u64),
}

struct Lister<'a> {
    padding: Padding,
    values: Option<&'a Values>,
    entries: Vec<Entry>,
    originals: HashMap<Identity, usize>,
}

impl Lister<'_> {
    fn add<T: Parameter>(&mut self, at: &Position, param: &Param<T>, dtype: DType) {
        let path = at.path();
        let value = self.values.and_then(|values| values.get(&path));
        let shape = Shape::from(param.lazy_shape().to_vec());
        let form = match value {
            Some(Value { host, .. }) => Some(host.form().clone()),
            None => to_core(dtype).and_then(|dtype| Form::of(shape.clone(), dtype, self.padding)),
        };
        let quantized_bits =
            if let DType::QFloat(scheme) = dtype { scheme.size_bits_value() } else { 0 };
        let quantized = (shape.num_elements() * quantized_bits).div_ceil(8) as u64;
        let (data_bytes, device_bytes) =
            form.as_ref().map_or((quantized, quantized), Form::ordinary_bytes);
        let identity = match value {
            Some(Value { host, .. }) => Identity::Host(Arc::as_ptr(host).addr()),
            None => Identity::Declared(param.id, data_bytes),
        };
        // Of an unknown layout, assume the one that makes the most channels.
        let is_in_order = value.map_or(shape.is_sorted(), |it| it.axes.order().is_none());
        let info = WeightInfo {
            path,
            shape: form.as_ref().map_or(shape, |form| form.layout.shape.clone()),
            data_bytes,
            device_bytes,
            form: form
                .filter(|it| (it.layout.dtype.is_float() || it.is_quantized()) && data_bytes > 0),
            is_table: at.is_in("Struct:Embedding"),
            is_filter: at.last().is_some_and(|(_, holder)| holder.contains("Conv")),
            is_whole_by_default: true,
            has_outputs_last: at.is_in("Struct:Linear") && is_in_order,
            module_types: at.types(),
            block: at.block(),
            original: *self.originals.entry(identity).or_insert(self.entries.len()),
        };
        let (id, is_initialized, device) = (param.id, param.is_initialized(), param.lazy_device());
        self.entries.push(Entry { info, id, is_initialized, device });
    }
}

impl Look for Lister<'_> {
    fn float<const D: usize>(&mut self, at: &Position, param: &Param<Tensor<D>>) {
        let default = || param.lazy_device().settings().float_dtype.into();
        self.add(at, param, if param.is_initialized() { param.dtype() } else { default() });
    }

    fn int<const D: usize>(&mut self, at: &Position, param: &Param<Tensor<D, Int>>) {
        let default = || param.lazy_device().settings().int_dtype.into();
        self.add(at, param, if param.is_initialized() { param.dtype() } else { default() });
    }

    fn bool<const D: usize>(&mut self, at: &Position, param: &Param<Tensor<D, Bool>>) {
        let default = || param.lazy_device().settings().bool_dtype.into();
        self.add(at, param, if param.is_initialized() { param.dtype() } else { default() });
    }
}
