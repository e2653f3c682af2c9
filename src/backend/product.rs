//! Matrix products with a weight.

use burn_backend::{Backend, TensorMetadata};

use super::{Loan, OffloadTensor};

/// From this inner size on, writing a product out costs a few percent of computing it.
const LEAST_DEPTH: usize = 8192;
/// Multiply-adds, below which a fence's own cost would show.
const LEAST_WORK: u64 = 1 << 33;

/// Ends Fusion's chain after a deep product, as what follows gains little from joining it. Fused,
/// it must do without the fastest kernels, and is slower still if it has to feed a norm as well.
pub(super) fn end_chain_if_deep<B: Backend>(
    loan: &mut Loan<B>,
    lhs: &OffloadTensor<B>,
    rhs: &OffloadTensor<B>,
) {
    if !loan.has_leases() {
        return;
    }
    let (lhs, rhs) = (lhs.shape(), rhs.shape());
    let (Some(&depth), Some(&width)) = (lhs.last(), rhs.last()) else { return };
    if depth >= LEAST_DEPTH && lhs.num_elements() as u64 * width as u64 >= LEAST_WORK {
        loan.fence_afterwards();
    }
}
