//! Points a model's parameters at the tensors of a [`Checkpoint`].

use std::sync::Arc;

use burn::module::{Module, ModuleMapper, Param};
use burn_backend::Backend;
use burn_offload_core::model::{Filled, Matcher, Position};
use burn_offload_core::storage::{Element, Keyed};
use burn_offload_core::tensor::{Axes, DType, Shape};
use burn_tensor::{Bool, Int, Tensor};

use super::walk::is_permuted;
use crate::backend::{Lazy, Weight};
use crate::convert::{ToBurn, into_data};
use crate::runtime::Runtime;
use crate::{Checkpoint, Error, OffloadBackend};

pub(super) fn attach<B: Backend, M: Module<OffloadBackend<B>>>(
    runtime: &Runtime<B>,
    checkpoint: &Checkpoint,
    model: M,
    allow_unused: &[String],
) -> Result<(M, Filled), Error> {
    let matcher = Matcher::new(checkpoint, allow_unused)?;
    let mut attacher = Attacher { runtime, matcher, position: Position::default() };
    Ok((model.map(&mut attacher), attacher.matcher.finish()?))
}

struct Attacher<'a, B: Backend> {
    runtime: &'a Runtime<B>,
    matcher: Matcher<'a>,
    position: Position,
}

type Float<B, const D: usize> = Tensor<OffloadBackend<B>, D>;

impl<'a, B: Backend> Attacher<'a, B> {
    fn handle<const D: usize>(
        &mut self,
        found: (Keyed<'a>, Element, Shape),
        device: &B::Device,
    ) -> Option<Float<B, D>> {
        if found.2.num_elements() == 0 {
            return Some(Tensor::empty(found.2.to_burn(), device));
        }
        let runtime = self.runtime;
        let stored = self.matcher.weight(
            found,
            runtime.float_dtype(),
            runtime.padding(),
            runtime.core.host(),
        )?;
        let lazy = Lazy::new(Arc::new(Weight::new(stored, device)), Axes::default());
        Some(Tensor::from_primitive(lazy.into_primitive()))
    }
}

impl<B: Backend> ModuleMapper<OffloadBackend<B>> for Attacher<'_, B> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.position.enter(name, container);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.position.exit();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Float<B, D>>) -> Param<Float<B, D>> {
        let Some(found @ (keyed, ..)) = self.matcher.find_float(&self.position, D) else {
            return param;
        };
        let Some(mut handle) = self.handle::<D>(found, &param.lazy_device()) else { return param };
        let load = |handle| param.clone().transform_for_load(handle, param.id);
        let mut loaded = load(handle.clone());
        // A `Linear` with the column layout transposes for itself.
        if self.matcher.is_pytorch_matrix(&self.position, D)
            && !is_permuted(&loaded.val().into_primitive())
        {
            handle = handle.transpose();
            loaded = load(handle.clone());
        }
        // Until it is initialised, a parameter tells the shape that it would be saved in.
        let found = if param.is_initialized() { loaded.val().shape() } else { handle.shape() };
        if self.matcher.fits(keyed, &found, &param.lazy_shape()) { loaded } else { param }
    }

    fn map_int<const D: usize>(
        &mut self,
        param: Param<Tensor<OffloadBackend<B>, D, Int>>,
    ) -> Param<Tensor<OffloadBackend<B>, D, Int>> {
        let suits = |dtype: DType| dtype.is_int() || dtype.is_uint();
        let values = self.matcher.values(&self.position, &param.lazy_shape(), suits);
        let Some(data) = values.map(into_data) else { return param };
        let (tensor, id) = (Tensor::from_data(data, &param.lazy_device()), param.id);
        param.transform_for_load(tensor, id)
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<OffloadBackend<B>, D, Bool>>,
    ) -> Param<Tensor<OffloadBackend<B>, D, Bool>> {
        let suits = |dtype: DType| dtype.is_bool() || dtype.is_uint();
        let values = self.matcher.values(&self.position, &param.lazy_shape(), suits);
        let Some(data) = values.map(into_data) else { return param };
        let (tensor, id) =
            (Tensor::from_data(data.convert::<bool>(), &param.lazy_device()), param.id);
        param.transform_for_load(tensor, id)
    }
}
