use burn_backend::ops::QTensorOps;
use burn_backend::quantization::{QuantScheme, QuantizationParametersPrimitive};
use burn_backend::{
    Backend, ExecutionError, FloatDType, Shape, Slice, TensorData, TensorMetadata, TensorPrimitive,
};

use crate::backend::{
    Lazy, LeasedOperands, Operand, QuantizedRepr, QuantizedResident, View, capture, matmul,
    with_floats,
};
use crate::device::health::{self, Health};
use crate::{Aliasing, OffloadBackend, OffloadQuantizedTensor, OffloadTensor};

#[expect(
    clippy::missing_trait_methods,
    reason = "Burn's arithmetic on quantized tensors must go through the `dequantize` here"
)]
impl<B: Backend> QTensorOps<Self> for OffloadBackend<B> {
    forward! { Possible:
        q_expand: (tensor: Quant, shape: Shape) -> Quant;
        q_flip: (tensor: Quant, axes: [&[usize]]) -> Quant;
        q_select: (tensor: Quant, dim: usize, indices: Int) -> Quant;
        q_slice: (tensor: Quant, slices: [&[Slice]]) -> Quant;
        q_gather: (dim: usize, tensor: Quant, indices: Int) -> Quant;
        quantize_dynamic: (tensor: Float, scheme: [&QuantScheme]) -> Quant;
    }

    implement! {
        q_matmul: (lhs: [TensorPrimitive<Self>], rhs: [TensorPrimitive<Self>])
            -> [TensorPrimitive<Self>] = matmul::q_matmul(lhs, rhs);
        q_from_data: (data: TensorData, device: Device) -> Quant =
            capture::q_from_data(data, device);
        q_detach: (tensor: Quant) -> Quant = tensor.annotate(B::q_detach);
        q_set_require_grad: (tensor: Quant, require_grad: bool) -> Quant =
            tensor.annotate(|inner| B::q_set_require_grad(inner, require_grad));
        q_swap_dims: (tensor: Quant, dim1: usize, dim2: usize) -> Quant =
            tensor.view(View::SwapDims(dim1, dim2));
        q_permute: (tensor: Quant, axes: [&[usize]]) -> Quant =
            tensor.view(View::Permute(axes.to_vec()));
        q_reshape: (tensor: Quant, shape: Shape) -> Quant = tensor.view(View::Reshape(shape));
    }

    fn quantize(
        tensor: OffloadTensor<B>,
        scheme: &QuantScheme,
        qparams: QuantizationParametersPrimitive<Self>,
    ) -> OffloadQuantizedTensor<B> {
        with_floats([tensor, qparams.scales], Aliasing::Possible, |[tensor, scales]| {
            OffloadQuantizedTensor::from_inner(B::quantize(
                tensor,
                scheme,
                QuantizationParametersPrimitive { scales },
            ))
        })
    }

    fn dequantize(tensor: OffloadQuantizedTensor<B>, dtype: FloatDType) -> OffloadTensor<B> {
        // CubeCL's kernel takes a permuted tensor's values to lie in rows.
        let is_cubecl = Health::of::<B>(&Self::q_device(&tensor)).is_cubecl();
        if let Some((stored, views)) = tensor.unpermuted().filter(|_| is_cubecl) {
            return views.into_iter().fold(Self::dequantize(stored, dtype), OffloadTensor::view);
        }
        let origin = tensor.as_lazy().map(Lazy::origin);
        let operands =
            LeasedOperands::of([Operand::Quantized(&tensor)].into_iter(), Aliasing::Never);
        let floats = operands.run(|operands| B::dequantize(operands.take_quantized(tensor), dtype));
        let floats = OffloadTensor::from_inner(floats);
        origin.into_iter().fold(floats, OffloadTensor::with_origin)
    }

    fn q_into_data(
        tensor: OffloadQuantizedTensor<B>,
    ) -> impl Future<Output = Result<TensorData, ExecutionError>> + Send {
        let device = Self::q_device(&tensor);
        let read = match tensor.as_lazy().filter(|lazy| lazy.views.is_empty()) {
            Some(lazy) => Err(lazy.clone()),
            None => Ok(B::q_into_data(tensor.into_inner())),
        };
        async move {
            match read {
                Ok(from_device) => health::checked::<B, _>(vec![device], from_device).await,
                Err(on_host) => on_host.to_data(),
            }
        }
    }

    fn q_device(tensor: &OffloadQuantizedTensor<B>) -> B::Device {
        match &tensor.0 {
            QuantizedRepr::Resident(QuantizedResident { inner, .. }) => B::q_device(inner),
            QuantizedRepr::Lazy(lazy) => lazy.device.clone(),
        }
    }

    fn q_to_device(
        tensor: OffloadQuantizedTensor<B>,
        device: &B::Device,
    ) -> OffloadQuantizedTensor<B> {
        match tensor.as_lazy() {
            Some(lazy) => {
                OffloadQuantizedTensor::lazy(Lazy { device: device.clone(), ..lazy.clone() })
            }
            None => tensor.annotate(|inner| B::q_to_device(inner, device)),
        }
    }

    fn q_is_require_grad(tensor: &OffloadQuantizedTensor<B>) -> bool {
        matches!(&tensor.0, QuantizedRepr::Resident(QuantizedResident { inner, .. }) if B::q_is_require_grad(inner))
    }

    fn q_transpose(tensor: OffloadQuantizedTensor<B>) -> OffloadQuantizedTensor<B> {
        let rank = tensor.rank();
        tensor.view(View::SwapDims(rank - 2, rank - 1))
    }
}
