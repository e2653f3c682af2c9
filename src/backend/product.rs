//! Matrix products with a weight, and the cases in which Fusion must leave them alone.

use burn_backend::tensor::FloatTensor;
use burn_backend::{Backend, TensorMetadata};

use super::{Aliasing, Loan, OffloadBackend, OffloadTensor, Operand, Origin};

/// From this inner size on, writing a product out costs a few percent of computing it.
const LEAST_DEPTH: usize = 2048;
/// Multiply-adds, below which the extra launch would show.
const LEAST_WORK: u64 = 1 << 33;

pub(super) fn matmul<B: Backend>(lhs: OffloadTensor<B>, rhs: OffloadTensor<B>) -> OffloadTensor<B> {
    let mut loan = Loan::of([&lhs, &rhs].into_iter().map(Operand::Float), Aliasing::Never);
    let stays_alone = may_be_wrong_if_fused(&lhs, &rhs) || is_faster_alone(&loan, &lhs, &rhs);
    let product = B::float_matmul(loan.take(lhs), loan.take(rhs));
    OffloadTensor::from_inner(if stays_alone { end_chain::<B>(product) } else { product })
}

pub(super) fn linear<B: Backend>(
    x: OffloadTensor<B>,
    weight: OffloadTensor<B>,
    bias: Option<OffloadTensor<B>>,
) -> OffloadTensor<B> {
    let mut loan =
        Loan::of([&x, &weight].into_iter().chain(&bias).map(Operand::Float), Aliasing::Never);
    let stays_alone = may_be_wrong_if_fused(&x, &weight) || is_faster_alone(&loan, &x, &weight);
    let (x, weight, bias) = (loan.take(x), loan.take(weight), bias.map(|it| loan.take(it)));
    if !stays_alone {
        return OffloadTensor::from_inner(B::linear(x, weight, bias));
    }
    let product = end_chain::<B>(B::linear(x, weight, None));
    let Some(bias) = bias else { return OffloadTensor::from_inner(product) };
    let mut row = vec![1; product.rank() - 1];
    row.push(bias.shape().num_elements());
    OffloadTensor::from_inner(B::float_add(product, B::float_reshape(bias, row.into())))
}

/// This multiplies by the weight's transpose, so any product with a vector is taken to be at risk.
pub(super) fn linear_x_backward<B: Backend>(
    weight: OffloadTensor<B>,
    output_grad: OffloadTensor<B>,
) -> OffloadTensor<B> {
    let has_vector = output_grad.shape().iter().nth_back(1) == Some(&1) || weight.shape()[0] == 1;
    let stays_alone = has_vector && weight.origin() != Origin::Other && is_fused(&weight);
    let product =
        OffloadBackend::with_inner([weight, output_grad], Aliasing::Never, |[it, grad]| {
            B::linear_x_backward(it, grad)
        });
    OffloadTensor::from_inner(if stays_alone { end_chain::<B>(product) } else { product })
}

/// Burn 0.21's autotune can pick `fused_gemv_unit_perpendicular` for any product with a vector,
/// but that kernel is right only for one row times a row-major matrix.
fn may_be_wrong_if_fused<B: Backend>(lhs: &OffloadTensor<B>, rhs: &OffloadTensor<B>) -> bool {
    if lhs.origin() == Origin::Other && rhs.origin() == Origin::Other {
        return false;
    }
    let (rows, columns) = (lhs.shape().iter().nth_back(1).copied(), rhs.shape().last().copied());
    let is_unsuited = match rows {
        Some(1) => rhs.origin() != Origin::Weight,
        _ => columns == Some(1),
    };
    is_unsuited && is_fused(rhs)
}

/// By name, which also finds Fusion under other decorators and for every runtime.
fn is_fused<B: Backend>(tensor: &OffloadTensor<B>) -> bool {
    B::name(&tensor.device()).contains("fusion")
}

/// Fusion cannot join a permutation with anything, and this one moves nothing.
fn end_chain<B: Backend>(product: FloatTensor<B>) -> FloatTensor<B> {
    let same_order: Vec<_> = (0..product.rank()).collect();
    B::float_permute(product, &same_order)
}

/// On some devices a large product gets a much faster kernel if nothing is joined with it.
fn is_faster_alone<B: Backend>(
    loan: &Loan<B>,
    lhs: &OffloadTensor<B>,
    rhs: &OffloadTensor<B>,
) -> bool {
    if !loan.has_faster_unfused_products() {
        return false;
    }
    let (lhs, rhs) = (lhs.shape(), rhs.shape());
    let (Some(&depth), Some(&width)) = (lhs.last(), rhs.last()) else { return false };
    depth >= LEAST_DEPTH && lhs.num_elements() as u64 * width as u64 >= LEAST_WORK
}
