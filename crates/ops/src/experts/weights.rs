//! The ways in which a layer can hold its experts.

use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::ops::FloatTensor;
use burn_offload_kernels::{Activation, Projection};

use crate::launcher::{Launcher, unwrap};
use crate::{gated, linear};

/// The weights of one layer's experts. Each expert computes `down(silu(gate(x)) × up(x))`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Experts<B: Backend> {
    /// `gate`, `up` and `down`, each as `[experts, out, in]`. GGUF files have these.
    Stacked([Tensor<B, 3>; 3]),
    /// The same with `gate` and `up` in one tensor, where each expert has the gate's outputs first.
    Fused([Tensor<B, 3>; 2]),
    /// The same with the outputs of the gate and of `up` by turns, as in gpt-oss.
    Interleaved([Tensor<B, 3>; 2]),
    /// Each expert's `gate`, `up` and `down` as `[in, out]`, which is how a `Linear` shows them.
    Separate(Vec<[Tensor<B, 2>; 3]>),
}

/// [`Experts`] with what some models add to them. Plain ones convert into it.
#[derive(Clone, Debug)]
pub struct ExpertLayer<B: Backend> {
    pub(super) experts: Experts<B>,
    pub(super) activation: Activation,
    pub(super) biases: Option<[Tensor<B, 2>; 3]>,
    pub(super) scales: Option<Tensor<B, 1>>,
}

impl<B: Backend> From<Experts<B>> for ExpertLayer<B> {
    fn from(experts: Experts<B>) -> Self {
        Self { experts, activation: Activation::Silu, biases: None, scales: None }
    }
}

impl<B: Backend> ExpertLayer<B> {
    /// Applies each expert's gate in this way.
    #[must_use]
    pub fn with_activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Adds biases to `gate`, `up` and `down`, each as `[experts, out]`.
    #[must_use]
    pub fn with_biases(self, biases: [Tensor<B, 2>; 3]) -> Self {
        Self { biases: Some(biases), ..self }
    }

    /// Multiplies each expert's results by a factor of its own.
    #[must_use]
    pub fn with_scales(self, scales: Tensor<B, 1>) -> Self {
        Self { scales: Some(scales), ..self }
    }

    /// Returns `None` unless there are `count` experts of this width, which are all alike.
    pub(super) fn hidden_size(&self, count: usize, width: usize) -> Option<usize> {
        let hidden = self.experts.hidden_size(count, width)?;
        let mut biases = self.biases.iter().flatten().zip([hidden, hidden, width]);
        let is_consistent = biases.all(|(it, outputs)| it.dims() == [count, outputs])
            && self.scales.iter().all(|it| it.dims() == [count]);
        is_consistent.then_some(hidden)
    }

    /// The biases and then the scales. Returns `None` if one is of another type.
    pub(super) fn extras(&self, dtype: DType) -> Option<Vec<FloatTensor<B>>> {
        let mut extras = of_type(self.biases.iter().flatten(), dtype)?;
        extras.extend(of_type(&self.scales, dtype)?);
        Some(extras)
    }

    /// The portable form of one expert.
    pub(super) fn run(&self, expert: usize, x: Tensor<B, 2>) -> Tensor<B, 2> {
        let project = |projection, x| linear(x, self.experts.matrix(expert, projection), None);
        let biased = |projection: Projection, product: Tensor<B, 2>| match &self.biases {
            Some(all) => product + all[projection as usize].clone().narrow(0, expert, 1),
            None => product,
        };
        // One product for both halves expands a packed matrix only once.
        let both = self.experts.fused().map(|it| linear(x.clone(), matrix_in(it, expert), None));
        let [gate, up] = [Projection::Gate, Projection::Up].map(|projection| match both.clone() {
            Some(both) => biased(projection, self.experts.half_of(both, projection)),
            None => biased(projection, project(projection, x.clone())),
        });
        let result = project(Projection::Down, gated(gate, up, self.activation));
        let scale = self.scales.iter().map(|it| it.clone().narrow(0, expert, 1).unsqueeze());
        scale.fold(biased(Projection::Down, result), Tensor::mul)
    }
}

impl<B: Backend> Experts<B> {
    fn hidden_size(&self, count: usize, width: usize) -> Option<usize> {
        let hidden = match self {
            Self::Stacked([.., down]) | Self::Fused([.., down]) | Self::Interleaved([.., down]) => {
                down.dims()[2]
            }
            Self::Separate(experts) => experts.first()?[2].dims()[0],
        };
        let (widening, narrowing) = ([count, hidden, width], [count, width, hidden]);
        let is_consistent = match self {
            Self::Stacked(all) => all.iter().map(Tensor::dims).eq([widening, widening, narrowing]),
            Self::Fused(all) | Self::Interleaved(all) => {
                all.iter().map(Tensor::dims).eq([[count, 2 * hidden, width], narrowing])
            }
            Self::Separate(experts) => {
                let shapes = [[width, hidden], [width, hidden], [hidden, width]];
                experts.len() == count
                    && experts.iter().all(|it| it.iter().map(Tensor::dims).eq(shapes))
            }
        };
        is_consistent.then_some(hidden)
    }

    /// As [`Launcher::run_banked`] takes them. Returns `None` if the kernels cannot read them all.
    pub(super) fn parts(
        &self,
        launcher: &dyn Launcher<B>,
        dtype: DType,
    ) -> Option<Vec<Vec<FloatTensor<B>>>> {
        let of_stacks =
            |stacks: &[Tensor<B, 3>]| stacks.iter().map(|it| of_type([it], dtype)).collect();
        let parts: Option<Vec<_>> = match self {
            Self::Stacked(stacks) => of_stacks(stacks),
            Self::Fused(stacks) | Self::Interleaved(stacks) => of_stacks(stacks),
            Self::Separate(all) => {
                (0..3).map(|at| of_type(all.iter().map(|it| &it[at]), dtype)).collect()
            }
        };
        parts.filter(|parts| !parts.iter().flatten().any(|it| launcher.has_adapter(it)))
    }

    /// As `[in, out]`.
    pub(super) fn matrix(&self, expert: usize, projection: Projection) -> Tensor<B, 2> {
        match (self, projection) {
            (Self::Separate(experts), _) => experts[expert][projection as usize].clone(),
            (Self::Stacked(stacks), _) => matrix_in(&stacks[projection as usize], expert),
            (Self::Fused([_, down]) | Self::Interleaved([_, down]), Projection::Down) => {
                matrix_in(down, expert)
            }
            (Self::Fused([both, _]) | Self::Interleaved([both, _]), _) => {
                self.half_of(matrix_in(both, expert), projection)
            }
        }
    }

    /// The stack that has both the gates and `up`, if there is one.
    fn fused(&self) -> Option<&Tensor<B, 3>> {
        match self {
            Self::Fused([both, _]) | Self::Interleaved([both, _]) => Some(both),
            Self::Stacked(_) | Self::Separate(_) => None,
        }
    }

    /// The columns of the gate or of `up`.
    fn half_of(&self, both: Tensor<B, 2>, projection: Projection) -> Tensor<B, 2> {
        let (hidden, index) = (both.dims()[1] / 2, projection as usize);
        match self {
            Self::Interleaved(_) => both.slice(s![.., index..;2]),
            _ => both.narrow(1, index * hidden, hidden),
        }
    }
}

fn of_type<'a, B: Backend, const D: usize>(
    tensors: impl IntoIterator<Item = &'a Tensor<B, D>>,
    dtype: DType,
) -> Option<Vec<FloatTensor<B>>> {
    tensors.into_iter().map(|it| (it.dtype() == dtype).then(|| unwrap(it.clone()))).collect()
}

fn matrix_in<B: Backend>(stack: &Tensor<B, 3>, expert: usize) -> Tensor<B, 2> {
    stack.clone().narrow(0, expert, 1).squeeze_dim::<2>(0).transpose()
}
