//! Gives a tied parameter the value that a checkpoint holds only once, where the core finds that
//! certain.

use std::collections::{HashMap, HashSet};

use burn::module::{Module, ModuleMapper, Param};
use burn_backend::{Backend, TensorMetadata};
use burn_offload_core::grouping::Patterns;
use burn_offload_core::model::{Position, TieSource, Ties};
use burn_tensor::{Bool, Int, Tensor};

use super::walk::{Primitive, Visited, is_permuted, visit_weights};
use crate::backend::Lazy;
use crate::{Error, OffloadBackend};

type Float<B, const D: usize> = Param<Tensor<OffloadBackend<B>, D>>;

/// The paths of parameters that were made by transposing another. Call it before the load.
pub(super) fn transposed<B: Backend>(model: &impl Module<OffloadBackend<B>>) -> HashSet<String> {
    let mut paths = HashSet::new();
    visit_weights(model, |position, Visited { saved, .. }| {
        paths.extend(is_permuted(&saved).then(|| position.path()));
    });
    paths
}

/// Also returns, by path, why each doubtful tie was not made.
pub(super) fn restore<B: Backend, M: Module<OffloadBackend<B>>>(
    model: M,
    transposed: HashSet<String>,
    allowed_missing: &Patterns,
) -> Result<(M, HashMap<String, String>), Error> {
    let mut ties = Ties::new(transposed, allowed_missing);
    visit_weights(&model, |position, Visited { id, value, saved }| {
        if let Some(host) = Lazy::within(&saved).map(|it| it.weight.host().clone()) {
            let has_column_layout = is_permuted(&value) != is_permuted(&saved);
            ties.add_source(position, id.val(), TieSource { host, saved, has_column_layout });
        }
    });
    let mut filler = Filler { ties, position: Position::default() };
    Ok((model.map(&mut filler), filler.ties.finish()?))
}

struct Filler<'a, B: Backend> {
    ties: Ties<'a, Primitive<B>>,
    position: Position,
}

impl<B: Backend> ModuleMapper<OffloadBackend<B>> for Filler<'_, B> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.position.enter(name, container);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.position.exit();
    }

    fn map_float<const D: usize>(&mut self, param: Float<B, D>) -> Float<B, D> {
        if param.is_initialized() && Lazy::within(&param.val().into_primitive()).is_some() {
            return param;
        }
        let load = |saved: &Primitive<B>, transposes: bool| {
            let saved =
                (saved.rank() == D).then(|| Tensor::<_, D>::from_primitive(saved.clone()))?;
            let value = if transposes && D == 2 { saved.transpose() } else { saved };
            let shape = match param.is_initialized() {
                true => param.transform_for_save().val().shape(),
                false => param.lazy_shape(),
            };
            let tied = (value.shape() == shape)
                .then(|| param.clone().transform_for_load(value, param.id))?;
            let is_permuted = is_permuted(&tied.val().into_primitive());
            Some((tied, is_permuted))
        };
        self.ties.fill(&self.position, param.id.val(), load).unwrap_or(param)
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
