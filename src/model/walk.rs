//! Keeps track of where a walk is in a model, and maps its float weights by path.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn_backend::{Backend, TensorPrimitive};
use burn_tensor::Tensor;

use crate::backend::{Lazy, Repr};
use crate::{Error, OffloadBackend, OffloadTensor, Refused};

/// A float weight, which may be quantized.
pub(super) type Primitive<B> = TensorPrimitive<OffloadBackend<B>>;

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
        self.steps.iter().position(is_list).map(|depth| self.path_of(depth + 1))
    }

    pub fn path_without_variants(&self) -> String {
        let fields = self.steps.iter().filter(|(_, container)| !container.starts_with("Enum:"));
        fields.map(|(name, _)| &**name).collect::<Vec<_>>().join(".")
    }

    /// The same for every element of a list.
    pub fn path_without_indices(&self) -> String {
        let names = self.steps.iter().map(|step| if is_list(step) { "" } else { &*step.0 });
        names.collect::<Vec<_>>().join(".")
    }

    /// The innermost field's name, and the type that has it.
    pub fn last(&self) -> Option<&(String, String)> {
        self.steps.last()
    }

    /// Of each module on the way, outermost first. Lists and tuples have none.
    pub fn types(&self) -> Vec<Option<String>> {
        let name = |(_, container): &(_, String)| Some(container.split_once(':')?.1.to_owned());
        self.steps.iter().map(name).collect()
    }

    pub fn is_in(&self, container: &str) -> bool {
        self.steps.last().is_some_and(|step| step.1 == container)
    }

    fn path_of(&self, depth: usize) -> String {
        self.steps[..depth].iter().map(|(name, _)| &**name).collect::<Vec<_>>().join(".")
    }
}

fn is_list((_, container): &(String, String)) -> bool {
    container == "Vec" || container == "Array"
}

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
        Some(error) => Err(Refused::new(error, model)),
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
