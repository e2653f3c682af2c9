//! Lists a model's parameters without running an initialiser.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use burn::module::{
    Module, ModuleVisitor, Param, ParamId, Parameter, Reparameterization, Reparameterizer,
};
use burn::tensor::{Bool, DType, Device, Int, Tensor};
use burn_offload_core::error::NewError;
use burn_offload_core::grouping::WeightInfo;
use burn_offload_core::model::Position;
use burn_offload_core::storage::Form;
use burn_offload_core::tensor::{Padding, Shape};

use super::values::{Value, Values};
use crate::convert::to_core;
use crate::hook::{CONTAINER, Hook};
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
        if let Some((path, name)) = hooks_of(model).into_iter().next() {
            return Err(match name == Hook::<1>::NAME {
                true => Error::already_offloaded(path),
                false => Error::load(format_args!(
                    "`{path}` has the reparameterization `{name}`, which offloading would replace. \
                     Merge it first, with `Module::materialize`"
                )),
            });
        }
        // A `RunningState` would drop a hook and keep the stub. Attaching a harmless hook first
        // shows which parameters are such states.
        let mut lister = Lister::new(values, padding);
        model.clone().apply_reparameterization(Probe).visit(&mut lister);
        let Lister { mut entries, hooks, .. } = lister;
        let hooked: HashSet<_> = hooks.into_iter().map(|(path, _)| path).collect();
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

/// The path of each parameter that has a reparameterization, with the name of that.
pub(super) fn hooks_of(model: &impl Module) -> Vec<(String, String)> {
    let mut lister = Lister::new(None, Padding::None);
    model.visit(&mut lister);
    lister.hooks
}

struct Lister<'a> {
    padding: Padding,
    values: Option<&'a Values>,
    position: Position,
    entries: Vec<Entry>,
    originals: HashMap<Identity, usize>,
    hooks: Vec<(String, String)>,
}

impl<'a> Lister<'a> {
    fn new(values: Option<&'a Values>, padding: Padding) -> Self {
        let (position, entries, originals, hooks) = Default::default();
        Self { padding, values, position, entries, originals, hooks }
    }

    fn add<T: Parameter>(&mut self, param: &Param<T>, dtype: DType) {
        let (at, path) = (&self.position, self.position.path());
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
            form: form.filter(|form| form.layout.dtype.is_float() && data_bytes > 0),
            is_table: at.is_in("Struct:Embedding"),
            is_filter: at.last().is_some_and(|(_, holder)| holder.contains("Conv")),
            is_divisible: false,
            has_outputs_last: at.is_in("Struct:Linear") && is_in_order,
            module_types: at.types(),
            block: at.block(),
            original: *self.originals.entry(identity).or_insert(self.entries.len()),
        };
        let (id, is_initialized, device) = (param.id, param.is_initialized(), param.lazy_device());
        self.entries.push(Entry { info, id, is_initialized, device });
    }
}

impl ModuleVisitor for Lister<'_> {
    fn enter_module(&mut self, name: &str, container: &str) {
        if container == CONTAINER {
            self.hooks.push((self.position.path(), name.to_owned()));
        }
        self.position.enter(name, container);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.position.exit();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let default = || param.lazy_device().settings().float_dtype.into();
        self.add(param, if param.is_initialized() { param.dtype() } else { default() });
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        let default = || param.lazy_device().settings().int_dtype.into();
        self.add(param, if param.is_initialized() { param.dtype() } else { default() });
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        let default = || param.lazy_device().settings().bool_dtype.into();
        self.add(param, if param.is_initialized() { param.dtype() } else { default() });
    }
}
