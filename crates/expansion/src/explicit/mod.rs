//! wgpu's kernels for the explicit ops that would otherwise take most of a token's launches.

mod attention;
mod norm;
mod store_keys;

use burn_offload_core::tensor::DType;
use burn_offload_kernels::Op;
use cubecl::server::Handle;

use super::{Argument, Buffer, Client, cubecl, shared_floats};

/// The kernels count elements in 32 bits.
const MAX_ELEMENTS: usize = 1 << 29;

/// Contiguous values in f32.
#[derive(Clone)]
pub struct Tensor {
    pub client: Client,
    pub handle: Handle,
    pub shape: Vec<usize>,
}

impl Tensor {
    fn len(&self) -> usize {
        self.shape.iter().product()
    }

    fn empty(&self, shape: Vec<usize>) -> Self {
        let handle = self.client.empty(size_of::<f32>() * shape.iter().product::<usize>());
        Self { client: self.client.clone(), handle, shape }
    }

    fn empty_like(&self) -> Self {
        self.empty(self.shape.clone())
    }

    fn argument(&self) -> Argument {
        let bytes = size_of::<f32>() * self.len();
        assert!(bytes as u64 <= self.handle.size_in_used(), "an operand is shorter than its shape");
        // SAFETY: the handle has that many elements.
        unsafe { Argument::from_raw_parts(self.handle.clone(), self.len()) }
    }
}

pub fn covers(op: &Op) -> bool {
    let is_covered = |dtype, len| dtype == DType::F32 && (1..=MAX_ELEMENTS).contains(&len);
    match op {
        Op::RmsNorm(op) => {
            is_covered(op.input.dtype, op.input.shape.num_elements())
                && op.gain.dtype == op.input.dtype
                && op.input.shape.ends_with(&op.gain.shape)
                && op.addend.iter().all(|it| *it == op.input)
        }
        Op::CachedAttention(op) => {
            is_covered(op.dtype, op.tokens * op.heads * op.head_size)
                && op.visible.iter().all(|it| attention::covers(op, it))
        }
        _ => false,
    }
}

/// A covered op's name in reports, and for each output the operand whose shape it has.
pub fn describe(op: &Op) -> (&'static str, &'static [usize]) {
    match op {
        Op::RmsNorm(op) => ("rms_norm", if op.addend.is_some() { &[0, 0] } else { &[0] }),
        Op::CachedAttention(op) if op.visible.is_some() => ("cached_attention", &[0, 3, 4]),
        Op::CachedAttention(_) => ("store_keys", &[0, 3, 4]),
        _ => unreachable!("wgpu has no kernel for {op:?}"),
    }
}

/// Gives a covered op's outputs.
pub fn launch(op: &Op, operands: &[Tensor]) -> Vec<Tensor> {
    match op {
        Op::RmsNorm(op) => norm::launch(op, operands),
        Op::CachedAttention(op) => {
            let mut operands = operands.iter();
            let mut outputs = store_keys::launch(op, &mut operands);
            if let Some(visible) = &op.visible {
                let visibility = operands.next().expect("it follows the rotation");
                outputs[0] =
                    attention::launch((op, visible), &outputs, visibility, operands.next());
            }
            outputs.into()
        }
        _ => unreachable!("wgpu has no kernel for {op:?}"),
    }
}
