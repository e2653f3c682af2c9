//! A few rows times a weight, which may be packed.

use burn_offload_core::tensor::{DType, Shape};

use super::product::{self, MATVEC, Rows};
use super::{Buffer, Described, Output, Tensor};
use crate::LinearOp;

/// With more rows, the multiplications take longer than reading a dense weight.
pub(super) const MAX_ROWS: usize = 8;

#[derive(Clone, Debug)]
pub(crate) struct Matvec {
    output: Shape,
}

impl Matvec {
    pub fn new(op: &LinearOp) -> Option<Self> {
        Some(Self { output: op.few_rows(MAX_ROWS)? })
    }

    pub fn launch<B: Buffer>(
        &self,
        mut inputs: impl Iterator<Item = Tensor<B>>,
        output: &Tensor<B>,
    ) {
        let [input, weight] = [(); 2].map(|()| inputs.next().expect("a matmul has two operands"));
        let ((stored, layout), bias) = (weight.as_weight(self.name()), inputs.next());
        let [input, output] = [&input, output].map(|it| it.as_matrix(self.name()));
        product::launch(&input, (&stored, &layout), Rows::All { bias: bias.as_ref() }, &output);
    }
}

impl Described for Matvec {
    fn name(&self) -> &'static str {
        MATVEC.entry_point
    }

    fn outputs(&self, dtype: DType) -> Vec<Output> {
        vec![Output::padded(self.output.clone(), dtype)]
    }
}
