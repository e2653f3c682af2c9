//! A weight with adapters: `base + Σ scale × left × right`, which is never worked out as a whole.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use burn_backend::ops::FloatTensorOps;
use burn_backend::{Backend, Slice, TensorMetadata};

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
    /// Matrices whose matmul has the base's last two axes.
    pub factors: [OffloadTensor<B>; 2],
    /// The factors as they were loaded. A view of one would not keep it counted in the budget.
    pub _loaded: Arc<[OffloadTensor<B>; 2]>,
    pub scale: f64,
    pub strength: Arc<Strength>,
}

/// All the terms of one adapter share it.
#[derive(Debug, Default)]
pub(crate) struct Strength(AtomicU64);

impl Strength {
    pub fn get(&self) -> f64 {
        f64::from_bits(self.0.load(Relaxed))
    }

    pub fn set(&self, strength: f64) {
        self.0.store(strength.to_bits(), Relaxed);
    }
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
        let last_two = view.permutation(rank).map(|order| [order[rank - 2], order[rank - 1]]);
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
            Arc::new(Term { factors: viewed(term.factors.clone()), ..Term::clone(term) })
        };
        let terms = self.terms.iter().map(term).collect();
        Self { base: self.base.clone().view(view), terms, path: self.path.clone() }.into_tensor()
    }

    /// The factors of each term that has an effect, with its whole scale.
    fn active_terms(&self) -> impl Iterator<Item = (&[OffloadTensor<B>; 2], f64)> {
        let scaled = self.terms.iter().map(|it| (&it.factors, it.scale * it.strength.get()));
        scaled.filter(|(_, scale)| *scale != 0.0)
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
        let mut terms = self.active_terms().peekable();
        let in_kernel = terms
            .peek()
            .and_then(|&(factors, scale)| self.linear_in_one_kernel(x, bias, factors, scale));
        let terms = terms.skip(in_kernel.is_some().into());
        let output = in_kernel.unwrap_or_else(|| with_base(self.base.clone()));
        terms.fold(output, |sum, (factors, scale)| {
            let apply = |x, factor: &OffloadTensor<B>| matmul::linear(x, factor.clone(), None);
            add(sum, factors.iter().fold(x.clone(), apply), scale)
        })
    }

    fn linear_in_one_kernel(
        &self,
        x: &OffloadTensor<B>,
        bias: Option<&OffloadTensor<B>>,
        [down, up]: &[OffloadTensor<B>; 2],
        scale: f64,
    ) -> Option<OffloadTensor<B>> {
        // The budget need not hold streamed factors beside the base, or a base that runs in tiles.
        let is_streamed = down.as_lazy().or(up.as_lazy()).is_some();
        if is_streamed || tiles::of(&self.base, Outputs::Columns).is_some() {
            return None;
        }
        let operands = [x, &self.base, down, up];
        let kernel = kernels::instead_of_burn::<B>(
            &x.device(),
            || describe::adapted_linear(operands, bias, scale),
            false,
        )?;
        Some(with_kernel(kernel, operands.into_iter().chain(bias).cloned(), None))
    }

    /// The base with its terms, times `x`.
    pub(super) fn times(&self, x: OffloadTensor<B>) -> OffloadTensor<B> {
        self.add_terms(matmul::matmul(self.base.clone(), x.clone()), |factors| {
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
