//! A mixture of gated feed-forward layers.

mod banked;

use burn::module::Param;
use burn::tensor::{IndexingUpdateOp, Int, Tensor, s};
use burn_offload_kernels::routing::{Assignment, Routing, assign};

use super::matrix::{Matrix, Source};
use super::{Activation, gated, linear};

type Stack = Param<Tensor<3>>;

/// The weights of one layer's experts. Each expert computes `down(silu(gate(x)) × up(x))`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Experts<'a> {
    /// `gate`, `up` and `down`, each as `[experts, out, in]`. GGUF files have these.
    Stacked([&'a Stack; 3]),
    /// The same with `gate` and `up` in one tensor, where each expert has the gate's outputs first.
    Fused([&'a Stack; 2]),
    /// The same with the outputs of the gate and of `up` by turns.
    Interleaved([&'a Stack; 2]),
    /// Each expert's `gate`, `up` and `down` as `[in, out]`, which is how a `Linear` has them.
    Separate(Vec<[&'a Param<Tensor<2>>; 3]>),
}

/// [`Experts`] with what some models add to them. Plain ones convert into it.
#[derive(Clone, Debug)]
pub struct ExpertLayer<'a> {
    experts: Experts<'a>,
    activation: Activation,
    biases: Option<[Tensor<2>; 3]>,
    scales: Option<Tensor<1>>,
}

impl<'a> From<Experts<'a>> for ExpertLayer<'a> {
    fn from(experts: Experts<'a>) -> Self {
        Self { experts, activation: Activation::Silu, biases: None, scales: None }
    }
}

impl ExpertLayer<'_> {
    /// Applies each expert's gate in this way.
    #[must_use]
    pub fn with_activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Adds biases to `gate`, `up` and `down`, each as `[experts, out]`.
    #[must_use]
    pub fn with_biases(self, biases: [Tensor<2>; 3]) -> Self {
        Self { biases: Some(biases), ..self }
    }

    /// Multiplies each expert's results by a factor of its own.
    #[must_use]
    pub fn with_scales(self, scales: Tensor<1>) -> Self {
        Self { scales: Some(scales), ..self }
    }

    /// Returns `None` unless there are `count` experts of this width, which are all alike.
    fn hidden_size(&self, count: usize, width: usize) -> Option<usize> {
        let hidden = self.experts.hidden_size(count, width)?;
        let mut biases = self.biases.iter().flatten().zip([hidden, hidden, width]);
        let is_consistent = biases.all(|(it, outputs)| it.dims() == [count, outputs])
            && self.scales.iter().all(|it| it.dims() == [count]);
        is_consistent.then_some(hidden)
    }

    fn run(&self, expert: usize, x: Tensor<2>) -> Tensor<2> {
        let biased = |product: Tensor<2>, index: usize| {
            let biases = self.biases.iter().map(|all| all[index].clone().narrow(0, expert, 1));
            biases.fold(product, Tensor::add)
        };
        let ([gate, up], down) = self.experts.widen(expert, x);
        let hidden = gated(biased(gate, 0), biased(up, 1), self.activation);
        let scale = self.scales.iter().map(|it| it.clone().narrow(0, expert, 1).unsqueeze());
        scale.fold(biased(linear(hidden, down, None), 2), Tensor::mul)
    }
}

/// Sends each row of `x`, `[tokens, width]`, through the experts that its row of `scores` chooses,
/// and adds up their results by their shares. Only the chosen experts move, and the budget keeps
/// those that are used most.
///
/// # Panics
///
/// If the shapes disagree, or the routing takes no expert or more than there are.
pub fn routed_experts<'a>(
    x: Tensor<2>,
    scores: Tensor<2>,
    experts: impl Into<ExpertLayer<'a>>,
    routing: Routing,
) -> Tensor<2> {
    let (input, [tokens, count], experts) = (x.dims(), scores.dims(), experts.into());
    let hidden = experts.hidden_size(count, input[1]).filter(|_| tokens == input[0]);
    let hidden = hidden.unwrap_or_else(|| {
        let scores = [tokens, count];
        panic!("the experts' shapes do not fit an input of {input:?} and scores of {scores:?}")
    });
    if let Some(mixed) = banked::run([&x, &scores], &experts, hidden, routing) {
        return mixed;
    }
    let assignments = assign(&Vec::from_iter(scores.into_data().iter()), count, routing);
    let (mut mixed, device) = (x.zeros_like(), x.device());
    for (expert, Assignment { tokens, shares }) in assignments.into_iter().enumerate() {
        if !tokens.is_empty() {
            let tokens = Tensor::<1, Int>::from_data(&tokens[..], &device);
            let shares = Tensor::<1>::from_data(&shares[..], (&device, x.dtype())).unsqueeze_dim(1);
            let own = experts.run(expert, x.clone().select(0, tokens.clone())) * shares;
            mixed = mixed.select_assign(0, tokens, own, IndexingUpdateOp::Add);
        }
    }
    mixed
}

impl Experts<'_> {
    fn hidden_size(&self, count: usize, width: usize) -> Option<usize> {
        let hidden = match self {
            Self::Stacked([.., down]) | Self::Fused([.., down]) | Self::Interleaved([.., down]) => {
                down.base().dims()[2]
            }
            Self::Separate(experts) => experts.first()?[2].base().dims()[0],
        };
        let are = |stacks: &[&Stack], shapes: &[[usize; 2]]| {
            let shapes = shapes.iter().map(|&[outputs, inputs]| [count, outputs, inputs]);
            stacks.iter().map(|it| it.base().dims()).eq(shapes)
        };
        let (wide, tall) = ([width, hidden], [hidden, width]);
        let is_consistent = match self {
            Self::Stacked(all) => are(all, &[tall, tall, wide]),
            Self::Fused(all) | Self::Interleaved(all) => are(all, &[[2 * hidden, width], wide]),
            Self::Separate(experts) => {
                experts.len() == count
                    && experts
                        .iter()
                        .all(|all| all.map(|it| it.base().dims()) == [wide, wide, tall])
            }
        };
        is_consistent.then_some(hidden)
    }

    /// The products with an expert's gate and `up`, and its `down`.
    fn widen(&self, expert: usize, x: Tensor<2>) -> ([Tensor<2>; 2], Matrix<'_>) {
        let own = |stack| Matrix { source: Source::InStack(stack, expert), is_transposed: true };
        let project = |matrix| linear(x.clone(), matrix, None);
        let apart = |[gate, up, down]: [_; 3]| ([gate, up].map(project), down);
        match self {
            Self::Stacked(stacks) => apart(stacks.map(own)),
            Self::Separate(experts) => apart(experts[expert].map(Matrix::from)),
            Self::Fused([both, down]) => {
                let (both, down) = (project(own(both)), own(down));
                let hidden = both.dims()[1] / 2;
                ([0, hidden].map(|start| both.clone().narrow(1, start, hidden)), down)
            }
            Self::Interleaved([both, down]) => {
                let both = project(own(both));
                ([0, 1].map(|first| both.clone().slice(s![.., first..;2])), own(down))
            }
        }
    }
}
