//! Hands an op of either of Burn's CUDA backends to one of the kernels here.
//!
//! Whether a kernel covers an op depends only on shapes and types, as Fusion knows no strides when
//! the op is queued. An operand whose strides do not suit is copied at the launch.

mod adapted_linear;
mod attention;
mod card;
mod conv;
mod launch;
mod layer_norm;
mod linear;
mod operand;
#[cfg(test)]
mod tests;

use std::fmt::Debug;

use burn_backend::ops::{AttentionModuleOptions, ConvOptions};
use burn_backend::tensor::{BoolTensor, FloatTensor};
use burn_backend::{Backend, DType, Shape, TensorMetadata};
use burn_cubecl::tensor::CubeTensor;
use cubecl::cuda::CudaRuntime;

pub(crate) use card::{are_burns_products_faster_unfused, choose, launches};

use crate::device::cube::{self, BackendKind};
use adapted_linear::AdaptedLinear;
use attention::Attention;
use card::Card;
use conv::Conv;
use layer_norm::LayerNorm;
use linear::Linear;

type Tensor = CubeTensor<CudaRuntime>;

/// An op that a kernel covers, with its sizes.
trait Kernel: Debug + Send + Sync + 'static {
    fn name(&self) -> &'static str;

    fn output_shape(&self) -> Shape;

    /// In elements.
    fn output_strides(&self) -> Vec<usize> {
        operand::usual_strides(self.output_shape())
    }

    /// `inputs` has the float operands in the op's order, and then any mask.
    fn launch(&self, inputs: Vec<Tensor>, output: &Tensor);
}

pub(crate) struct Call(Box<dyn Kernel>);

impl Call {
    /// Also for a product whose right operand is one matrix.
    pub fn linear<B: Backend, T: TensorMetadata>(
        device: &B::Device,
        operands: [&T; 2],
        bias: Option<&T>,
    ) -> Option<Self> {
        Self::of::<B, _>(device, Some("burn_linear"), |card| Linear::covering(card, operands, bias))
    }

    /// The operands are the input, the weight, and the factors that the input meets in turn.
    pub fn adapted_linear<B: Backend, T: TensorMetadata>(
        device: &B::Device,
        operands: [&T; 4],
        bias: Option<&T>,
        scale: f64,
    ) -> Option<Self> {
        Self::of::<B, _>(device, None, |card| AdaptedLinear::covering(card, operands, bias, scale))
    }

    pub fn attention<B: Backend, T: TensorMetadata>(
        device: &B::Device,
        operands: [&T; 3],
        mask: Option<&BoolTensor<B>>,
        bias: Option<&T>,
        options: &AttentionModuleOptions,
    ) -> Option<Self> {
        Self::of::<B, _>(device, Some("burn_attention"), |card| {
            Attention::covering(card, operands, mask, bias, options)
        })
    }

    pub fn layer_norm<B: Backend, T: TensorMetadata>(
        device: &B::Device,
        operands: [&T; 2],
        bias: Option<&T>,
        epsilon: f64,
    ) -> Option<Self> {
        Self::of::<B, _>(device, Some("burn_layer_norm"), |_| {
            LayerNorm::covering(operands, bias, epsilon)
        })
    }

    pub fn conv2d<B: Backend, T: TensorMetadata>(
        device: &B::Device,
        operands: [&T; 2],
        bias: Option<&T>,
        options: &ConvOptions<2>,
    ) -> Option<Self> {
        Self::of::<B, _>(device, Some("burn_conv2d"), |_| Conv::covering(operands, bias, options))
    }

    /// `otherwise` is what the report calls the op when it is left to Burn.
    fn of<B: Backend, K: Kernel>(
        device: &B::Device,
        otherwise: Option<&'static str>,
        covering: impl FnOnce(Card) -> Option<K>,
    ) -> Option<Self> {
        let device = BackendKind::<CudaRuntime>::device_of::<B>(device)?;
        let kernel =
            card::for_op(device, BackendKind::<CudaRuntime>::is_fused::<B>()).and_then(covering);
        card::count(device, kernel.as_ref().map(K::name).or(otherwise)?);
        Some(Self(Box::new(kernel?)))
    }

    pub fn run<B: Backend>(
        self,
        floats: Vec<FloatTensor<B>>,
        mask: Option<BoolTensor<B>>,
    ) -> FloatTensor<B> {
        let (Self(kernel), dtype) = (self, floats[0].dtype());
        let (name, shape) = (kernel.name(), kernel.output_shape());
        cube::custom_op::<B, CudaRuntime>(name, floats, mask, (shape, dtype), move |inputs| {
            let output =
                operand::empty(&inputs[0], kernel.output_shape(), kernel.output_strides(), name);
            kernel.launch(inputs, &output);
            output
        })
    }
}

/// Whether all are bf16 or all are f16, and no axis is empty or beyond a kernel's `int`s.
fn are_halves<'a, T: TensorMetadata + 'a>(tensors: impl IntoIterator<Item = &'a T>) -> bool {
    let mut tensors = tensors.into_iter().peekable();
    let dtype = tensors.peek().map(|first| first.dtype());
    matches!(dtype, Some(DType::BF16 | DType::F16))
        && tensors
            .all(|it| Some(it.dtype()) == dtype && it.shape().iter().all(|&len| is_in_range(len)))
}

/// It leaves room to round up to a tile.
fn is_in_range(count: usize) -> bool {
    (1..=1 << 30).contains(&count)
}
