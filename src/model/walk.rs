//! Visits and maps a model's float weights by path.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn_backend::{Backend, TensorPrimitive};
use burn_offload_core::model::{Position, refused};
use burn_tensor::Tensor;

use crate::backend::{Lazy, Repr};
use crate::{Error, OffloadBackend, OffloadTensor, Refused};

/// A float weight, which may be quantized.
pub(super) type Primitive<B> = TensorPrimitive<OffloadBackend<B>>;

/// The weight under any adapters.
pub(super) fn base_of<B: Backend, const D: usize>(
    tensor: Tensor<OffloadBackend<B>, D>,
) -> Primitive<B> {
    match tensor.into_primitive() {
        TensorPrimitive::Float(float) => TensorPrimitive::Float(float.without_adapters()),
        quantized => quantized,
    }
}

/// Whether it shows its axes in another order than they are stored in.
pub(super) fn is_permuted<B: Backend>(tensor: &Primitive<B>) -> bool {
    match tensor {
        TensorPrimitive::Float(OffloadTensor(Repr::Resident(it))) => it.axes.order().is_some(),
        _ => {
            Lazy::within(tensor).is_some_and(|it| it.axes.order().is_some() || !it.views.is_empty())
        }
    }
}

/// An initialised float parameter.
pub(super) struct Visited<B: Backend> {
    pub id: ParamId,
    pub value: Primitive<B>,
    /// As a checkpoint would hold it.
    pub saved: Primitive<B>,
}

/// Runs no initialiser.
pub(super) fn visit_weights<B: Backend>(
    model: &impl Module<OffloadBackend<B>>,
    visit: impl FnMut(&Position, Visited<B>),
) {
    model.visit(&mut WeightVisitor { position: Position::default(), visit });
}

struct WeightVisitor<F> {
    position: Position,
    visit: F,
}

impl<B: Backend, F: FnMut(&Position, Visited<B>)> ModuleVisitor<OffloadBackend<B>>
    for WeightVisitor<F>
{
    fn enter_module(&mut self, name: &str, container: &str) {
        self.position.enter(name, container);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.position.exit();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<OffloadBackend<B>, D>>) {
        if param.is_initialized() {
            let [value, saved] = [param.val(), param.transform_for_save().val()].map(base_of);
            (self.visit)(&self.position, Visited { id: param.id, value, saved });
        }
    }
}

/// Replaces each float weight by what `change` makes of it and its path. Lazy parameters are
/// initialised one at a time on the way, and adapters stay attached.
pub(super) fn map_weights<B: Backend, M: Module<OffloadBackend<B>>>(
    model: M,
    mut change: impl FnMut(&str, Primitive<B>) -> Primitive<B>,
) -> M {
    map_adapted_weights(model, |path, weight| match weight {
        TensorPrimitive::Float(OffloadTensor(Repr::Adapted(adapted))) => {
            let base = change(path, TensorPrimitive::Float(adapted.base.clone()));
            TensorPrimitive::Float(adapted.with_base(base.tensor()))
        }
        plain => change(path, plain),
    })
}

/// Like [`map_weights`], but `change` gets each weight together with its adapters.
pub(super) fn map_adapted_weights<B: Backend, M: Module<OffloadBackend<B>>>(
    model: M,
    change: impl FnMut(&str, Primitive<B>) -> Primitive<B>,
) -> M {
    model.map(&mut WeightMapper { position: Position::default(), change })
}

/// Like [`map_weights`]. After a failure the other weights stay as they are, so the model is whole.
pub(super) fn try_map_weights<B: Backend, M: Module<OffloadBackend<B>>>(
    model: M,
    mut change: impl FnMut(&str, &Primitive<B>) -> Result<Primitive<B>, Error>,
) -> Result<M, Refused<M>> {
    let mut failure = None;
    let model = map_weights(model, |path, tensor| match failure {
        None => change(path, &tensor).map_err(|error| failure = Some(error)).unwrap_or(tensor),
        Some(_) => tensor,
    });
    match failure {
        None => Ok(model),
        Some(error) => Err(refused(error, model)),
    }
}

struct WeightMapper<F> {
    position: Position,
    change: F,
}

impl<B, F> ModuleMapper<OffloadBackend<B>> for WeightMapper<F>
where
    B: Backend,
    F: FnMut(&str, Primitive<B>) -> Primitive<B>,
{
    fn enter_module(&mut self, name: &str, container: &str) {
        self.position.enter(name, container);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.position.exit();
    }

    fn map_float<const D: usize>(
        &mut self,
        param: Param<Tensor<OffloadBackend<B>, D>>,
    ) -> Param<Tensor<OffloadBackend<B>, D>> {
        let path = self.position.path();
        param.map(|tensor| Tensor::from_primitive((self.change)(&path, tensor.into_primitive())))
    }
}
