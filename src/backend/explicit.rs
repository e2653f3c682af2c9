//! Gives the explicit ops this crate's kernels.

use burn_backend::Backend;
use burn_offload_kernels::{ExpertsOp, Kernel, Op};
use burn_offload_ops::launcher::Launcher;

use super::{OffloadBackend, OffloadTensor, banks, own_kernels};
use crate::kernels::{self, Value};

pub(super) struct OwnKernels;

impl<B: Backend> Launcher<OffloadBackend<B>> for OwnKernels {
    fn choose(&self, device: &B::Device, op: &Op) -> Option<Kernel> {
        kernels::choose::<B>(device, op)
    }

    fn run(&self, kernel: Kernel, operands: Vec<OffloadTensor<B>>) -> Vec<OffloadTensor<B>> {
        let operands = operands.into_iter().map(|it| it.map_value(Value::into_direct));
        own_kernels::on_cuda(kernel, operands.collect(), None)
    }

    fn has_adapter(&self, weight: &OffloadTensor<B>) -> bool {
        weight.as_adapted().inspect(|adapted| banks::dissolve(&adapted.base)).is_some()
    }

    fn run_banked(
        &self,
        op: &ExpertsOp,
        operands: Vec<OffloadTensor<B>>,
        parts: &[Vec<OffloadTensor<B>>],
    ) -> Result<OffloadTensor<B>, Vec<OffloadTensor<B>>> {
        banks::run(op, operands, parts)
    }
}
