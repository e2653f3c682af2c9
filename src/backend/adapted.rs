//! A weight with adapters: `base + Σ scale × left × right`, which is never worked out as a whole.
//! Only differences from a whole parameter, which are mostly for biases and norms, are added to it.

use std::sync::Arc;

use burn_backend::ops::FloatTensorOps;
use burn_backend::{Backend, Slice, TensorMetadata};
use burn_offload_core::model::Strength;

use super::tiles::{self, Outputs};
use super::{OffloadBackend, OffloadTensor, Repr, View, matmul, with_kernel};
use crate::kernels::{self, describe};

#[derive(Clone)]
pub(crate) struct Adapted<B: Backend> {
    /// It has no adapters itself.
    pub base: OffloadTensor<B>,
    pub terms: Vec<Arc<Term<B>>>,
    pub path: Arc<str>,
}

#[derive(Clone)]
pub(crate) struct Term<B: Backend> {
    pub change: Change<B>,
    /// The factors as they were loaded. A view of one would not keep it counted in the budget.
    pub _loaded: Arc<[OffloadTensor<B>]>,
    pub scale: f64,
    pub strength: Arc<Strength>,
}

#[derive(Clone)]
pub(crate) enum Change<B: Backend> {
    /// Matrices whose matmul has the base's last two axes.
    Factors([OffloadTensor<B>; 2]),
    /// It has the base's shape.
    Difference(OffloadTensor<B>),
}

impl<B: Backend> Adapted<B> {
    pub fn into_tensor(self) -> OffloadTensor<B> {
        if self.terms.is_empty() { self.base } else { OffloadTensor(Repr::Adapted(Arc::new(self))) }
    }

    pub fn with_base(&self, base: OffloadTensor<B>) -> OffloadTensor<B> {
        Self { base, ..self.clone() }.into_tensor()
    }

    pub(super) fn refuse(&self) -> ! {
        panic!(
            "`{}` has an adapter, which only matmuls, row lookups, transposes and slices can \
             apply; merge the adapter into the checkpoint for this model",
            self.path
        )
    }

    pub(super) fn view(&self, view: View) -> OffloadTensor<B> {
        let (shape, rank) = (self.base.shape(), self.base.rank());
        let last_two = view.permutation(rank).and_then(|order| order.last_chunk().copied());
        let viewed = |[left, right]: [OffloadTensor<B>; 2]| match &view {
            View::Reshape(new) | View::Expand(new) if new.ends_with(&shape[rank - 2..]) => {
                [left, right]
            }
            View::Slice(slices) => {
                let of = |axis| slices.get(axis).copied().unwrap_or(Slice::full());
                [
                    left.view(View::Slice(vec![of(rank - 2), Slice::full()])),
                    right.view(View::Slice(vec![Slice::full(), of(rank - 1)])),
                ]
            }
            _ if last_two == Some([rank - 2, rank - 1]) => [left, right],
            _ if last_two == Some([rank - 1, rank - 2]) => {
                [right, left].map(OffloadBackend::float_transpose)
            }
            _ => self.refuse(),
        };
        let term = |term: &Arc<Term<B>>| {
            let change = match term.change.clone() {
                Change::Factors(factors) => Change::Factors(viewed(factors)),
                Change::Difference(whole) => Change::Difference(whole.view(view.clone())),
            };
            Arc::new(Term { change, ..Term::clone(term) })
        };
        let terms = self.terms.iter().map(term).collect();
        Self { base: self.base.clone().view(view), terms, path: self.path.clone() }.into_tensor()
    }

    /// Each change that has an effect, with its whole scale.
    fn active_changes(&self) -> impl Iterator<Item = (&Change<B>, f64)> {
        let scaled = self.terms.iter().map(|it| (&it.change, it.scale * it.strength.get()));
        scaled.filter(|(_, scale)| *scale != 0.0)
    }

    fn active_terms(&self) -> impl Iterator<Item = (&[OffloadTensor<B>; 2], f64)> {
        self.active_changes().filter_map(|(change, scale)| match change {
            Change::Factors(factors) => Some((factors, scale)),
            Change::Difference(_) => None,
        })
    }

    /// The base with the differences, and without the factors.
    pub(super) fn shifted_base(&self) -> OffloadTensor<B> {
        self.active_changes().fold(self.base.clone(), |sum, (change, scale)| match change {
            Change::Difference(whole) => add(sum, whole.clone(), scale),
            Change::Factors(_) => sum,
        })
    }

    /// For an op that cannot apply factors.
    pub(super) fn as_operand(&self) -> OffloadTensor<B> {
        let has_factors = self.terms.iter().any(|it| matches!(it.change, Change::Factors(_)));
        if has_factors { self.refuse() } else { self.shifted_base() }
    }

    /// Adds to `output`, which the base gave, what `op` makes of each term's factors.
    pub(super) fn add_terms(
        &self,
        output: OffloadTensor<B>,
        op: impl Fn([OffloadTensor<B>; 2]) -> OffloadTensor<B>,
    ) -> OffloadTensor<B> {
        self.active_terms()
            .fold(output, |sum, (factors, scale)| add(sum, op(factors.clone()), scale))
    }

    /// `x` times this weight, plus `bias`. `with_base` gives that for the base alone.
    pub(super) fn linear(
        &self,
        x: &OffloadTensor<B>,
        bias: Option<&OffloadTensor<B>>,
        with_base: impl FnOnce(OffloadTensor<B>) -> OffloadTensor<B>,
    ) -> OffloadTensor<B> {
        let (base, mut terms) = (self.shifted_base(), self.active_terms().peekable());
        let in_kernel = terms.peek().and_then(|&(factors, scale)| {
            Self::linear_in_one_kernel([x, &base], bias, factors, scale)
        });
        let terms = terms.skip(in_kernel.is_some().into());
        let output = in_kernel.unwrap_or_else(|| with_base(base));
        terms.fold(output, |sum, (factors, scale)| {
            let apply = |x, factor: &OffloadTensor<B>| matmul::linear(x, factor.clone(), None);
            add(sum, factors.iter().fold(x.clone(), apply), scale)
        })
    }

    fn linear_in_one_kernel(
        [x, base]: [&OffloadTensor<B>; 2],
        bias: Option<&OffloadTensor<B>>,
        [down, up]: &[OffloadTensor<B>; 2],
        scale: f64,
    ) -> Option<OffloadTensor<B>> {
        // The budget need not hold streamed factors beside the base, or a base that runs in tiles.
        let is_streamed = down.as_lazy().or(up.as_lazy()).is_some();
        if is_streamed || tiles::of(base, Outputs::Columns).is_some() {
            return None;
        }
        let operands = [x, base, down, up];
        let kernel = kernels::instead_of_burn::<B>(
            &x.device(),
            || describe::adapted_linear(operands, bias, scale),
            false,
        )?;
        Some(with_kernel(kernel, operands.into_iter().chain(bias).cloned(), None))
    }

    /// The base with its terms, times `x`.
    pub(super) fn times(&self, x: OffloadTensor<B>) -> OffloadTensor<B> {
        self.add_terms(matmul::matmul(self.shifted_base(), x.clone()), |factors| {
            factors.into_iter().rfold(x.clone(), |x, factor| {
                let shape = [&vec![1; x.rank() - 2], &factor.shape()[..]].concat();
                matmul::matmul(factor.view(View::Reshape(shape.into())), x)
            })
        })
    }
}

fn add<B: Backend>(sum: OffloadTensor<B>, term: OffloadTensor<B>, scale: f64) -> OffloadTensor<B> {
    OffloadBackend::float_add(sum, OffloadBackend::float_mul_scalar(term, scale.into()))
}
