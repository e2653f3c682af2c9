//! Gives a registered model's parameters their hooks.

use std::collections::HashMap;
use std::sync::Arc;

use burn::module::{Module, Param};
use burn::tensor::Device;
use burn_offload_core::model::{Position, refused};
use burn_offload_core::runtime::ModelHandle;
use burn_offload_core::storage::SaveGuard;

use super::values::Values;
use super::walk::{Change, Float, identity, walk};
use crate::device::Onloaded;
use crate::hook::Hook;
use crate::weight::Weight;
use crate::{Error, Refused};

pub(super) struct Installer<'a> {
    pub device: Device,
    pub values: &'a Values,
    /// By path. A weight without one is kept on the device.
    pub weights: HashMap<&'a str, Arc<Weight>>,
    pub model_handle: Arc<ModelHandle<Onloaded>>,
    pub guard: Option<Arc<SaveGuard>>,
    pub failure: Option<Error>,
}

impl Installer<'_> {
    pub fn install<M: Module>(mut self, model: M) -> Result<M, Refused<M>> {
        let model = walk(model, &mut self);
        match self.failure {
            None => Ok(model),
            Some(error) => Err(refused(error, model)),
        }
    }
}

impl Change for Installer<'_> {
    fn float<const D: usize>(&mut self, at: &Position, param: Float<D>) -> Float<D> {
        let path = at.path();
        let Some(value) = self.values.get(&path) else { return param };
        if let Some(weight) = self.weights.get(&*path).cloned() {
            return Hook::param(
                identity(param),
                path,
                value.clone(),
                weight,
                self.guard.clone(),
                &self.device,
            );
        }
        match value.upload(&self.device.clone().with_autodiff_context_from(&param.lazy_device())) {
            Ok(tensor) => {
                let (id, mapper) = identity(param);
                let kept = Param::from_mapped_value(id, tensor, mapper.clone());
                if !self.weights.is_empty() {
                    return kept;
                }
                // With no hook, only this keeps the model in the budget and in reports.
                let model_handle = self.model_handle.clone();
                kept.save_mapper(move |tensor| {
                    let _ = &model_handle;
                    mapper.on_save(tensor)
                })
            }
            Err(error) => {
                self.failure = Some(error);
                param
            }
        }
    }
}
