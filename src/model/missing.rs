//! Deals with the parameters that a load has not filled.

use std::collections::{HashMap, HashSet};

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn_backend::{Backend, TensorMetadata};
use burn_tensor::{Bool, Int, Tensor};

use super::inventory::{Entry, Holds, Inventory};
use super::options::Patterns;
use super::walk::Primitive;
use crate::backend::Lazy;
use crate::{Error, OffloadBackend};

/// Checkpoints hold a tied weight once. Gives the other parameters with its id the same value.
pub(super) fn retie<B: Backend, M: Module<OffloadBackend<B>>>(model: M) -> M {
    let mut ties = Ties { loaded: HashMap::new() };
    model.visit(&mut ties);
    model.map(&mut ties)
}

/// Refuses parameters that would be left as initialised. `skipped` is what the source says it
/// did not fill, which catches those whose initialisers ran before the load.
pub(super) fn check<B: Backend>(
    inventory: &Inventory<B>,
    skipped: &HashSet<String>,
    allowed: &Patterns,
) -> Result<(), Error> {
    let is_missing = |entry: &&Entry<B>| match entry.holds {
        Holds::Nothing => true,
        Holds::DeviceTensor => skipped.contains(&entry.path),
        Holds::HostWeight(_) | Holds::OffloadedWeight => false,
    };
    let missing = inventory.0.iter().filter(is_missing).map(|entry| &entry.path);
    let paths: Vec<_> = missing.filter(|path| !allowed.cover(path)).cloned().collect();
    if paths.is_empty() { Ok(()) } else { Err(Error::MissingWeights { paths }) }
}

struct Ties<B: Backend> {
    /// Each as a checkpoint would hold it.
    loaded: HashMap<ParamId, Primitive<B>>,
}

fn is_loaded<B: Backend, const D: usize>(param: &Param<Tensor<OffloadBackend<B>, D>>) -> bool {
    param.is_initialized() && Lazy::within(&param.val().into_primitive()).is_some()
}

impl<B: Backend> ModuleVisitor<OffloadBackend<B>> for Ties<B> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<OffloadBackend<B>, D>>) {
        if is_loaded(param) {
            let saved = || param.transform_for_save().val().into_primitive();
            self.loaded.entry(param.id).or_insert_with(saved);
        }
    }
}

impl<B: Backend> ModuleMapper<OffloadBackend<B>> for Ties<B> {
    fn map_float<const D: usize>(
        &mut self,
        param: Param<Tensor<OffloadBackend<B>, D>>,
    ) -> Param<Tensor<OffloadBackend<B>, D>> {
        let Some(loaded) = self.loaded.get(&param.id).filter(|_| !is_loaded(&param)) else {
            return param;
        };
        let shape = match param.is_initialized() {
            true => param.transform_for_save().val().shape(),
            false => param.lazy_shape(),
        };
        if loaded.shape() != shape {
            return param;
        }
        let id = param.id;
        param.transform_for_load(Tensor::from_primitive(loaded.clone()), id)
    }

    // The defaults would run these parameters' initialisers.
    fn map_int<const D: usize>(
        &mut self,
        param: Param<Tensor<OffloadBackend<B>, D, Int>>,
    ) -> Param<Tensor<OffloadBackend<B>, D, Int>> {
        param
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<OffloadBackend<B>, D, Bool>>,
    ) -> Param<Tensor<OffloadBackend<B>, D, Bool>> {
        param
    }
}
