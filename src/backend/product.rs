//! Matrix products with a weight.

use burn_backend::{Backend, TensorMetadata};

use super::{Loan, OffloadTensor};

/// From this inner size on, writing a product out costs a few percent of computing it.
const LEAST_DEPTH: usize = 2048;
/// Multiply-adds, below which a fence's own cost would show.
const LEAST_WORK: u64 = 1 << 33;

/// Keeps Fusion from joining a large product with what follows it, on a device where the product
/// then gets a much faster kernel.
pub(super) fn keep_unfused_if_large<B: Backend>(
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
        loan.note_large_product();
    }
}
