//! Lists a model's parameters for a safetensors file, with the names and axes that Burn saves.

use std::io;
use std::path::Path;

use burn::module::{Module, Param};
use burn::tensor::{Bool, DType, Int, Shape, Tensor, TensorData};
use burn_offload_core::model::Position;
use burn_offload_core::storage::{self, Element, Exported};
use burn_std::ExecutionError;

use super::hooks::Hooks;
use super::walk::{Float, Look, look};
use crate::Error;
use crate::convert::to_core;

pub(crate) fn export(model: &impl Module, path: &Path) -> Result<(), Error> {
    let mut lister = Lister { hooks: Hooks::of(model), tensors: Vec::new(), quantized: None };
    look(model, &mut lister);
    match lister.quantized {
        Some(weight) => Err(storage::refuse_quantized(path, &weight)),
        None => storage::export(path, lister.tensors),
    }
}

struct Lister {
    hooks: Hooks,
    tensors: Vec<Exported>,
    quantized: Option<String>,
}

impl Lister {
    fn add(
        &mut self,
        at: &Position,
        (dtype, shape): (DType, Shape),
        read: impl FnOnce() -> Result<TensorData, ExecutionError> + 'static,
    ) {
        let Some(element) = to_core(dtype).filter(|_| !matches!(dtype, DType::QFloat(_))) else {
            return self.quantized = Some(at.path());
        };
        let bytes = move || {
            let data = read().map_err(io::Error::other)?;
            Ok(match dtype {
                DType::Bool(_) => data.iter::<bool>().map(u8::from).collect(),
                _ => data.as_bytes().to_vec(),
            })
        };
        let (element, shape) = (Element::Plain(element), shape.to_vec().into());
        self.tensors.push(Exported::new(at.path(), element, shape, bytes));
    }
}

impl Look for Lister {
    fn float<const D: usize>(&mut self, at: &Position, param: &Float<D>) {
        let path = at.path();
        // Not by the parameter's own save, which would copy a checkpoint that an export never harms.
        let tensor = match self.hooks.get::<D>(&path).and_then(|it| it.behind(&param.val())) {
            Some(it) if it.value.host.form().is_quantized() => return self.quantized = Some(path),
            Some(it) => {
                let (saved, value) = it.value.as_saved(&it.mapper, &path);
                match value.and_then(|it| Exported::of_cast(&path, &it.host, &it.axes)) {
                    Some(tensors) => return self.tensors.extend(tensors),
                    None => saved,
                }
            }
            None => param.transform_for_save().val(),
        };
        self.add(at, (tensor.dtype(), tensor.shape()), move || tensor.try_into_data());
    }

    fn int<const D: usize>(&mut self, at: &Position, param: &Param<Tensor<D, Int>>) {
        let tensor = param.transform_for_save().val();
        self.add(at, (tensor.dtype(), tensor.shape()), move || tensor.try_into_data());
    }

    fn bool<const D: usize>(&mut self, at: &Position, param: &Param<Tensor<D, Bool>>) {
        let tensor = param.transform_for_save().val();
        self.add(at, (tensor.dtype(), tensor.shape()), move || tensor.try_into_data());
    }
}
