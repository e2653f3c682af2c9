//! Lists a model's parameters without running an initialiser.

use std::collections::HashMap;
use std::sync::Arc;

use burn::module::{Module, ModuleVisitor, Param, ParamId, Parameter};
use burn_backend::quantization::{QuantLevel, QuantParam};
use burn_backend::{Backend, DType, Shape, TensorMetadata, TensorPrimitive, get_device_settings};
use burn_tensor::{Bool, Int, Tensor};

use super::walk::Position;
use crate::backend::Repr;
use crate::runtime::{Layout, Padding, Weight};
use crate::{Error, OffloadBackend};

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
    pub path: String,
    pub id: ParamId,
    pub holds: Holds<B>,
    pub device: B::Device,
    /// As it is stored.
    pub shape: Shape,
    pub data_bytes: u64,
    pub device_bytes: u64,
    /// Only float tensors with some elements can be.
    pub is_offloadable: bool,
    pub is_table: bool,
    /// Its element of the outermost list of modules.
    pub block: Option<String>,
    /// The first entry with the same weight, which is this one unless it is tied.
    pub original: usize,
}

/// Every parameter and running statistic, in the order of declaration.
pub(super) struct Inventory<B: Backend>(pub Vec<Entry<B>>);

impl<B: Backend> Inventory<B> {
    pub fn of(model: &impl Module<OffloadBackend<B>>, padding: Padding) -> Self {
        let (position, entries, originals) = Default::default();
        let mut survey = Survey { padding, position, entries, originals };
        model.visit(&mut survey);
        Self(survey.entries)
    }

    pub fn paths(&self) -> impl Iterator<Item = &str> + Clone {
        self.0.iter().map(|entry| &*entry.path)
    }

    /// The entries that are not tied to an earlier one, with their indices.
    pub fn originals(&self) -> impl Iterator<Item = (usize, &Entry<B>)> {
        self.0.iter().enumerate().filter(|(index, entry)| entry.original == *index)
    }

    /// The elements that a load or an apply will go through.
    pub fn float_elements(&self) -> u64 {
        let floats = self.0.iter().filter(|entry| entry.is_offloadable);
        floats.map(|entry| entry.shape.num_elements() as u64).sum()
    }

    pub fn check_is_fresh_on(&self, device: &B::Device) -> Result<(), Error> {
        for Entry { path, holds, device: found, .. } in &self.0 {
            let path = path.clone();
            if matches!(holds, Holds::OffloadedWeight) {
                return Err(Error::AlreadyOffloaded { path });
            }
            if found != device {
                let (found, expected) = (format!("{found:?}"), format!("{device:?}"));
                return Err(Error::WrongDevice { path, found, expected });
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

struct Survey<B: Backend> {
    padding: Padding,
    position: Position,
    entries: Vec<Entry<B>>,
    originals: HashMap<Identity, usize>,
}

impl<B: Backend> Survey<B> {
    fn add<T>(&mut self, param: &Param<T>, holds: Holds<B>, shape: Shape, dtype: DType)
    where
        T: Parameter<Device = B::Device>,
    {
        let (data_bytes, device_bytes) = sizes(&shape, dtype, self.padding);
        let identity = match &holds {
            Holds::HostWeight(weight) => Identity::Host(Arc::as_ptr(weight).addr()),
            _ => Identity::Declared(param.id, data_bytes),
        };
        self.entries.push(Entry {
            path: self.position.path(),
            id: param.id,
            holds,
            device: param.lazy_device(),
            shape,
            data_bytes,
            device_bytes,
            is_offloadable: dtype.is_float() && data_bytes > 0,
            is_table: self.position.is_in("Struct:Embedding"),
            block: self.position.block(),
            original: *self.originals.entry(identity).or_insert(self.entries.len()),
        });
    }
}

impl<B: Backend> ModuleVisitor<OffloadBackend<B>> for Survey<B> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.position.enter(name, container);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.position.exit();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<OffloadBackend<B>, D>>) {
        if !param.is_initialized() {
            let dtype = get_device_settings::<B>(&param.lazy_device()).float_dtype;
            return self.add(param, Holds::Nothing, param.lazy_shape(), dtype.into());
        }
        let tensor = param.val().into_primitive();
        let (shape, dtype) = (tensor.shape(), tensor.dtype());
        let TensorPrimitive::Float(float) = tensor else {
            return self.add(param, Holds::DeviceTensor, shape, dtype);
        };
        let (holds, shape) = match float.0 {
            Repr::Resident(resident) if resident.claim.is_some() => (Holds::OffloadedWeight, shape),
            Repr::Resident(resident) => (Holds::DeviceTensor, resident.axes.stored(&shape).into()),
            Repr::Lazy(lazy) => {
                let shape = lazy.weight.host().layout().shape.clone();
                match lazy.weight.home() {
                    Some(_) => (Holds::OffloadedWeight, shape),
                    None => (Holds::HostWeight(lazy.weight.clone()), shape),
                }
            }
        };
        self.add(param, holds, shape, dtype);
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<OffloadBackend<B>, D, Int>>) {
        let (holds, dtype) = match param.is_initialized() {
            true => (Holds::DeviceTensor, param.val().dtype()),
            false => {
                (Holds::Nothing, get_device_settings::<B>(&param.lazy_device()).int_dtype.into())
            }
        };
        self.add(param, holds, param.lazy_shape(), dtype);
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<OffloadBackend<B>, D, Bool>>) {
        let (holds, dtype) = match param.is_initialized() {
            true => (Holds::DeviceTensor, param.val().dtype()),
            false => {
                (Holds::Nothing, get_device_settings::<B>(&param.lazy_device()).bool_dtype.into())
            }
        };
        self.add(param, holds, param.lazy_shape(), dtype);
    }
}

/// A tensor's own size, and its size on the device.
fn sizes(shape: &Shape, dtype: DType, padding: Padding) -> (u64, u64) {
    let DType::QFloat(scheme) = dtype else {
        let layout = Layout::new(shape.clone(), dtype, padding);
        return (layout.data_bytes() as u64, layout.device_bytes());
    };
    let elements = shape.num_elements();
    let scales = match scheme.level {
        QuantLevel::Tensor => 1,
        QuantLevel::Block(block) => elements.div_ceil(block.num_elements()),
    };
    let scale_bytes = match scheme.param {
        QuantParam::F32 => 4,
        QuantParam::F16 | QuantParam::BF16 => 2,
        QuantParam::UE8M0 | QuantParam::UE4M3 => 1,
    };
    let bytes = ((elements * scheme.size_bits_value()).div_ceil(8) + scales * scale_bytes) as u64;
    (bytes, bytes)
}
