//! A parameter as the operand of a product.

use std::sync::Arc;

use burn::module::Param;
use burn::tensor::{Device, Tensor};

use crate::hook::{Hook, Offloaded};
use crate::term::Term;

/// A parameter, or its transpose, that has not been read. A `&Param` converts into one.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a> {
    pub(super) source: Source<'a>,
    pub(super) is_transposed: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Source<'a> {
    Whole(&'a Param<Tensor<2>>),
    /// An index of the first axis.
    InStack(&'a Param<Tensor<3>>, usize),
}

impl<'a> From<&'a Param<Tensor<2>>> for Matrix<'a> {
    fn from(param: &'a Param<Tensor<2>>) -> Self {
        Self { source: Source::Whole(param), is_transposed: false }
    }
}

impl Matrix<'_> {
    /// As a head multiplies by the table that it is tied to.
    #[must_use]
    pub fn transpose(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    /// Its rows and columns. No weight moves for this.
    pub fn dims(self) -> [usize; 2] {
        let [rows, columns] = match self.source {
            Source::Whole(param) => param.base().dims(),
            Source::InStack(param, _) => [1, 2].map(|axis| param.base().dims()[axis]),
        };
        if self.is_transposed { [columns, rows] } else { [rows, columns] }
    }

    pub(super) fn val(self) -> Tensor<2> {
        let matrix = match self.source {
            Source::Whole(param) => param.val(),
            Source::InStack(param, index) => param.val().narrow(0, index, 1).squeeze_dim(0),
        };
        if self.is_transposed { matrix.transpose() } else { matrix }
    }
}

/// The parameter's weight and adapters, if an op on `device` can do without its `val()`.
pub(super) fn offloaded<'a, const D: usize>(
    param: &'a Param<Tensor<D>>,
    device: &Device,
) -> Option<(&'a Offloaded<D>, &'a [Arc<Term>])> {
    let hook = param.reparameterization::<Hook<D>>()?;
    let offloaded = hook.for_op(&param.base())?;
    // Autodiff keeps an op's operands for later, by when their memory may have been refilled.
    let is_served = !device.is_autodiff()
        && *device == offloaded.device
        && !offloaded.value.host.form().is_quantized();
    is_served.then_some((offloaded, &hook.terms))
}
