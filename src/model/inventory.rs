//! Lists a model's parameters without running an initialiser.

use std::collections::HashMap;
use std::ops::Deref;
use std::sync::Arc;

use burn::module::{Module, ModuleVisitor, Param, ParamId, Parameter};
use burn_backend::quantization::QuantLevel;
use burn_backend::{Backend, DType, Shape, TensorMetadata, TensorPrimitive, get_device_settings};
use burn_offload_core::error::NewError;
use burn_offload_core::grouping::WeightInfo;
use burn_offload_core::model::Position;
use burn_offload_core::storage::Form;
use burn_offload_core::tensor as core;
use burn_offload_core::tensor::{Axes, Padding};
use burn_tensor::{Bool, Int, Tensor};

use super::walk::base_of;
use crate::backend::{Lazy, QuantizedRepr, Repr, Weight};
use crate::convert::ToCore;
use crate::{Error, OffloadBackend, OffloadQuantizedTensor, OffloadTensor};

/// What a parameter holds at present.
pub(super) enum Holds<B: Backend> {
    /// Its initialiser has not run.
    Nothing,
    DeviceTensor,
    /// A weight on the host that belongs to no model yet.
    HostWeight(Arc<Weight<B>>),
    OffloadedWeight,
}

pub(super) struct Entry<B: Backend> {
    pub info: WeightInfo,
    pub id: ParamId,
    pub holds: Holds<B>,
    pub device: B::Device,
}

impl<B: Backend> Deref for Entry<B> {
    type Target = WeightInfo;

    fn deref(&self) -> &WeightInfo {
        &self.info
    }
}

/// Every parameter and running statistic, in the order of declaration.
pub(super) struct Inventory<B: Backend>(pub Vec<Entry<B>>);

impl<B: Backend> Inventory<B> {
    pub fn of(model: &impl Module<OffloadBackend<B>>, padding: Padding) -> Self {
        let (position, entries, originals) = Default::default();
        let mut visitor = Visitor { padding, position, entries, originals };
        model.visit(&mut visitor);
        Self(visitor.entries)
    }

    pub fn paths(&self) -> impl Iterator<Item = &str> + Clone {
        self.0.iter().map(|entry| &*entry.path)
    }

    pub fn check_is_fresh_on(&self, device: &B::Device) -> Result<(), Error> {
        for Entry { info, holds, device: found, .. } in &self.0 {
            if matches!(holds, Holds::OffloadedWeight) {
                return Err(Error::already_offloaded(info.path.clone()));
            }
            if found != device {
                return Err(Error::wrong_device(info.path.clone(), found, device));
            }
        }
        Ok(())
    }
}

/// What makes two entries the same weight.
#[derive(PartialEq, Eq, Hash)]
enum Identity {
    /// The address of a weight on the host, where contents have been compared.
    Host(usize),
    Declared(ParamId, u64),
}

/// What an entry says of its tensor.
struct Found {
    shape: core::Shape,
    bytes: (u64, u64),
    form: Option<Form>,
}

impl Found {
    fn ordinary(shape: Shape, dtype: DType, padding: Padding) -> Self {
        let form = Form::of(shape.to_core(), dtype.to_core(), padding);
        let bytes =
            form.as_ref().map_or_else(|| odd_quantized_bytes(&shape, dtype), Form::ordinary_bytes);
        let is_float = dtype.is_float() || matches!(dtype, DType::QFloat(_));
        Self { shape: shape.to_core(), bytes, form: form.filter(|_| is_float && bytes.0 > 0) }
    }

    fn on_host(form: &Form) -> Self {
        Self {
            shape: form.layout.shape.clone(),
            bytes: form.ordinary_bytes(),
            form: Some(form.clone()),
        }
    }
}

struct Visitor<B: Backend> {
    padding: Padding,
    position: Position,
    entries: Vec<Entry<B>>,
    originals: HashMap<Identity, usize>,
}

impl<B: Backend> Visitor<B> {
    /// `axes` is absent where it is not known.
    fn add<T>(&mut self, param: &Param<T>, holds: Holds<B>, tensor: Found, axes: Option<&Axes>)
    where
        T: Parameter<Device = B::Device>,
    {
        let Found { shape, bytes: (data_bytes, device_bytes), form } = tensor;
        // Of an unknown layout, assume the one that makes the most channels.
        let has_outputs_last = self.position.is_in("Struct:Linear")
            && axes.map_or(shape.is_sorted(), |axes| axes.order().is_none());
        let identity = match &holds {
            Holds::HostWeight(weight) => Identity::Host(Arc::as_ptr(weight).addr()),
            _ => Identity::Declared(param.id, data_bytes),
        };
        let info = WeightInfo {
            path: self.position.path(),
            shape,
            data_bytes,
            device_bytes,
            form,
            is_table: self.position.is_in("Struct:Embedding"),
            is_filter: self.position.last().is_some_and(|(_, holder)| holder.contains("Conv")),
            is_whole_by_default: false,
            has_outputs_last,
            module_types: self.position.types(),
            block: self.position.block(),
            original: *self.originals.entry(identity).or_insert(self.entries.len()),
        };
        self.entries.push(Entry { info, id: param.id, holds, device: param.lazy_device() });
    }
}

impl<B: Backend> ModuleVisitor<OffloadBackend<B>> for Visitor<B> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.position.enter(name, container);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.position.exit();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<OffloadBackend<B>, D>>) {
        if !param.is_initialized() {
            let dtype = get_device_settings::<B>(&param.lazy_device()).float_dtype;
            let found = Found::ordinary(param.lazy_shape(), dtype.into(), self.padding);
            return self.add(param, Holds::Nothing, found, None);
        }
        let tensor = base_of(param.val());
        if let Some(Lazy { weight, axes, .. }) = Lazy::within(&tensor) {
            let holds = match weight.registration() {
                Some(_) => Holds::OffloadedWeight,
                None => Holds::HostWeight(weight.clone()),
            };
            return self.add(param, holds, Found::on_host(weight.host().form()), Some(axes));
        }
        let (mut holds, mut axes, mut can_move) = (Holds::DeviceTensor, Axes::default(), true);
        match &tensor {
            TensorPrimitive::Float(OffloadTensor(Repr::Resident(resident))) => {
                holds = resident.model_handle.as_ref().map_or(holds, |_| Holds::OffloadedWeight);
                axes = resident.axes.clone();
            }
            TensorPrimitive::QFloat(OffloadQuantizedTensor(QuantizedRepr::Resident(resident))) => {
                holds = resident.model_handle.as_ref().map_or(holds, |_| Holds::OffloadedWeight);
                can_move = resident.can_move;
            }
            _ => unreachable!("handles have been dealt with"),
        }
        let mut found =
            Found::ordinary(axes.stored(&tensor.shape()).into(), tensor.dtype(), self.padding);
        found.form.take_if(|_| !can_move);
        self.add(param, holds, found, Some(&axes));
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<OffloadBackend<B>, D, Int>>) {
        let (holds, dtype) = match param.is_initialized() {
            true => (Holds::DeviceTensor, param.val().dtype()),
            false => {
                (Holds::Nothing, get_device_settings::<B>(&param.lazy_device()).int_dtype.into())
            }
        };
        self.add(param, holds, Found::ordinary(param.lazy_shape(), dtype, self.padding), None);
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<OffloadBackend<B>, D, Bool>>) {
        let (holds, dtype) = match param.is_initialized() {
            true => (Holds::DeviceTensor, param.val().dtype()),
            false => {
                (Holds::Nothing, get_device_settings::<B>(&param.lazy_device()).bool_dtype.into())
            }
        };
        self.add(param, holds, Found::ordinary(param.lazy_shape(), dtype, self.padding), None);
    }
}

/// For a quantized tensor whose layout is not understood.
fn odd_quantized_bytes(shape: &Shape, dtype: DType) -> (u64, u64) {
    let DType::QFloat(scheme) = dtype else { unreachable!("every other type has a form") };
    let elements = shape.num_elements();
    let scales = match scheme.level {
        QuantLevel::Tensor => 1,
        QuantLevel::Block(block) => elements.div_ceil(block.num_elements()),
    };
    let scale_bytes = scheme.to_core().scale_dtype().size();
    let bytes = ((elements * scheme.size_bits_value()).div_ceil(8) + scales * scale_bytes) as u64;
    (bytes, bytes)
}
