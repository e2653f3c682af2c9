//! Lists a model's parameters for a safetensors file, with the names and axes that Burn saves.

use std::io;
use std::path::Path;

use burn::module::{Module, ModuleVisitor, Param};
use burn_backend::{Backend, DType, TensorData};
use burn_offload_core::model::Position;
use burn_offload_core::storage;
use burn_offload_core::storage::{Element, Exported};
use burn_tensor::{BasicOps, Bool, Int, Tensor};

use super::saving;
use super::walk::base_of;
use crate::backend::Lazy;
use crate::convert::ToCore;
use crate::{Error, OffloadBackend};

pub(crate) fn export<B: Backend>(
    model: &impl Module<OffloadBackend<B>>,
    path: &Path,
) -> Result<(), Error> {
    let mut lister = Lister::default();
    // An export replaces a file and never writes into one, so no checkpoint is at risk.
    saving::unguarded(|| model.visit(&mut lister));
    match lister.quantized {
        Some(weight) => Err(storage::refuse_quantized(path, &weight)),
        None => storage::export(path, lister.tensors),
    }
}

#[derive(Default)]
struct Lister {
    position: Position,
    tensors: Vec<Exported>,
    quantized: Option<String>,
}

impl Lister {
    fn add<B: Backend, const D: usize, K: BasicOps<B> + 'static>(
        &mut self,
        tensor: Tensor<B, D, K>,
        bytes_of: fn(TensorData) -> Vec<u8>,
    ) {
        let (element, shape) = (Element::Plain(tensor.dtype().to_core()), tensor.shape().to_core());
        let bytes = move || tensor.try_into_data().map(bytes_of).map_err(io::Error::other);
        self.tensors.push(Exported::new(self.position.path(), element, shape, bytes));
    }
}

impl<B: Backend> ModuleVisitor<OffloadBackend<B>> for Lister {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.position.enter(name, container);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.position.exit();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<OffloadBackend<B>, D>>) {
        let (tensor, name) = (param.transform_for_save().val(), self.position.path());
        let primitive = base_of(tensor.clone());
        let lazy = Lazy::within(&primitive).filter(|lazy| lazy.views.is_empty());
        match lazy.and_then(|lazy| Exported::of_cast(&name, lazy.weight.host(), &lazy.axes)) {
            Some(tensors) => self.tensors.extend(tensors),
            None if matches!(tensor.dtype(), DType::QFloat(_)) => self.quantized = Some(name),
            None => self.add(tensor, |data| data.as_bytes().to_vec()),
        }
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<OffloadBackend<B>, D, Int>>) {
        self.add(param.transform_for_save().val(), |data| data.as_bytes().to_vec());
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<OffloadBackend<B>, D, Bool>>) {
        self.add(param.transform_for_save().val(), |data| {
            data.iter::<bool>().map(u8::from).collect()
        });
    }
}
