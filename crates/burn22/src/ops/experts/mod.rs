//! A mixture of gated feed-forward layers.

use burn::module::Param;
use burn::tensor::activation::sigmoid;
use burn::tensor::{IndexingUpdateOp, Int, Tensor, s};
use burn_offload_kernels::Op;
use burn_offload_kernels::routing::{Assignment, Routing, assign};

use super::launcher::{Call, spec, unwrap, wrap};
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

    fn has_count(&self, count: usize) -> bool {
        self.experts.has_count(count)
            && self.biases.iter().flatten().all(|it| it.dims()[0] == count)
            && self.scales.iter().all(|it| it.dims() == [count])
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
/// and adds up their results by their shares. The scores are read back, and only the chosen experts
/// move. The budget keeps those that are used most.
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
    assert!(
        tokens == input[0] && experts.has_count(count),
        "the experts' shapes do not fit an input of {input:?} and scores of {:?}",
        [tokens, count]
    );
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

/// `routed + sigmoid(x × gate) × shared`, which adds the result of an expert that every token
/// takes. `gate` is `[width, 1]`, and the others are `[tokens, width]`.
pub fn add_shared_expert(
    routed: Tensor<2>,
    shared: Tensor<2>,
    x: Tensor<2>,
    gate: Tensor<2>,
) -> Tensor<2> {
    let op = || {
        let (input, gate) = (spec(&x)?, spec(&gate)?);
        let is_covered = (&gate.shape[..], gate.dtype) == (&[input.shape[1], 1], input.dtype)
            && spec(&routed)? == input
            && spec(&shared)? == input;
        is_covered.then_some(Op::SharedExpert(input))
    };
    let Some(call) = Call::of(&x.device(), op) else {
        return routed + sigmoid(x.matmul(gate)) * shared;
    };
    let [sum] = call.run([routed, shared, x, gate].map(unwrap).into());
    wrap(sum)
}

impl Experts<'_> {
    fn has_count(&self, count: usize) -> bool {
        let stacks: &[_] = match self {
            Self::Stacked(stacks) => stacks,
            Self::Fused(stacks) | Self::Interleaved(stacks) => stacks,
            Self::Separate(experts) => return experts.len() == count,
        };
        stacks.iter().all(|it| it.base().dims()[0] == count)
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
