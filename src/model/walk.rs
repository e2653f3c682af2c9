//! Keeps track of where a walk is in a model, and maps its float weights by path.

use burn::module::{Module, ModuleMapper, Param};
use burn_backend::{Backend, TensorPrimitive};
use burn_tensor::Tensor;

use crate::{OffloadBackend, OffloadTensor};

#[derive(Default)]
pub(super) struct Position {
    /// Each field's name, and the type of the container that has it.
    steps: Vec<(String, String)>,
}

impl Position {
    pub fn enter(&mut self, name: &str, container: &str) {
        self.steps.push((name.to_owned(), container.to_owned()));
    }

    pub fn exit(&mut self) {
        self.steps.pop();
    }

    pub fn path(&self) -> String {
        self.path_of(self.steps.len())
    }

    /// The path of the enclosing element of the outermost list.
    pub fn block(&self) -> Option<String> {
        let is_list = |(_, container): &(_, String)| container == "Vec" || container == "Array";
        self.steps.iter().position(is_list).map(|depth| self.path_of(depth + 1))
    }

    pub fn is_in_embedding(&self) -> bool {
        self.steps.last().is_some_and(|(_, container)| container == "Struct:Embedding")
    }

    fn path_of(&self, depth: usize) -> String {
        self.steps[..depth].iter().map(|(name, _)| &**name).collect::<Vec<_>>().join(".")
    }
}

/// Replaces each float weight by what `change` makes of it and its path. Lazy parameters are
/// initialised one at a time on the way.
pub(super) fn map_weights<B: Backend, M: Module<OffloadBackend<B>>>(
    model: M,
    change: impl FnMut(&str, OffloadTensor<B>) -> OffloadTensor<B>,
) -> M {
    model.map(&mut WeightMapper { position: Position::default(), change })
}

struct WeightMapper<F> {
    position: Position,
    change: F,
}

impl<B, F> ModuleMapper<OffloadBackend<B>> for WeightMapper<F>
where
    B: Backend,
    F: FnMut(&str, OffloadTensor<B>) -> OffloadTensor<B>,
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
        param.map(|tensor| {
            Tensor::from_primitive(match tensor.into_primitive() {
                TensorPrimitive::Float(float) => {
                    TensorPrimitive::Float((self.change)(&self.position.path(), float))
                }
                quantized => quantized,
            })
        })
    }
}
