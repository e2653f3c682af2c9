//! Gives the explicit ops this crate's kernels.

use burn_backend::Backend;
use burn_offload_kernels::{ExpertsOp, Op};
use burn_offload_ops::launcher::{Chosen, Launcher};

use super::{OffloadBackend, OffloadTensor, banks, own_kernels};
use crate::kernels::{self, Value};

pub(super) struct OwnKernels;

impl<B: Backend> Launcher<OffloadBackend<B>> for OwnKernels {
    fn choose(&self, device: &B::Device, op: &Op) -> Option<Chosen> {
        #[cfg(feature = "wgpu")]
        if kernels::wgpu::serves::<B>(device, op) {
            return Some(Chosen::Wgpu(op.clone()));
        }
        kernels::choose::<B>(device, op).map(Chosen::Cuda)
    }

    fn run(&self, kernel: Chosen, operands: Vec<OffloadTensor<B>>) -> Vec<OffloadTensor<B>> {
        match kernel {
            Chosen::Cuda(kernel) => {
                let operands = operands.into_iter().map(|it| it.map_value(Value::into_direct));
                own_kernels::on_cuda(kernel, operands.collect(), None)
            }
            #[cfg(feature = "wgpu")]
            Chosen::Wgpu(op) => own_kernels::explicit_on_wgpu(op, operands),
            #[cfg(not(feature = "wgpu"))]
            Chosen::Wgpu(_) => unreachable!("it is never chosen without that feature"),
        }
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
