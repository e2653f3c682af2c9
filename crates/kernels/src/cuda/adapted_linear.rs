//! A matmul with `weight + scale × down × up`, in two launches.
//!
//! The first gives the narrow `scale × input × down`. The second treats that times `up` as a few
//! more steps along K, so the output is written once and never read back.

use burn_offload_core::tensor::DType;

use super::linear::{Epilogue, Linear};
use super::{Buffer, Described, Output, Tensor, linear_narrow};
use crate::op::are_floats;
use crate::{Card, LinearOp, LoraFactors};

#[derive(Clone, Debug)]
pub(crate) struct AdaptedLinear {
    down: Linear,
    pub base: Linear,
    scale: f64,
}

impl AdaptedLinear {
    pub fn new(card: Card, op: &LinearOp, lora: &LoraFactors) -> Option<Self> {
        let base = Linear::new(card, &op.input, &op.weight, op.bias.as_ref())?;
        let down = Linear::new(card, &op.input, &lora.down, None)?;
        let up_shape = [*down.output.last()?, *base.output.last()?];
        let is_covered = are_floats([&op.input, &lora.up]) && *lora.up.shape == up_shape;
        is_covered.then_some(Self { down, base, scale: lora.scale })
    }

    pub fn in_each_tile_size(&self) -> [Self; 3] {
        let [down, base] = [&self.down, &self.base].map(Linear::in_each_tile_size);
        std::array::from_fn(|it| Self { down: down[it].clone(), base: base[it].clone(), ..*self })
    }

    pub fn launch<B: Buffer>(
        &self,
        mut inputs: impl Iterator<Item = Tensor<B>>,
        output: &Tensor<B>,
    ) {
        let [input, weight, down, up] = [(); 4].map(|()| inputs.next().expect("there are four"));
        let narrow = input.padded_like(self.down.output.clone(), self.name());
        match linear_narrow::covers(&down) {
            true => linear_narrow::launch([&input, &down], self.scale, &narrow),
            false => self.down.run([&input, &down], None, Epilogue::Scale(self.scale), &narrow),
        }
        self.base.run([&input, &weight], inputs.next(), Epilogue::Add([&narrow, &up]), output);
    }
}

impl Described for AdaptedLinear {
    fn name(&self) -> &'static str {
        if self.base.uses_wgmma { "adapted_linear_wgmma" } else { "adapted_linear_mma" }
    }

    fn outputs(&self, dtype: DType) -> Vec<Output> {
        self.base.outputs(dtype)
    }
}
