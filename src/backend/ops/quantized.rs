use burn_backend::ops::QTensorOps;
use burn_backend::quantization::{QuantScheme, QuantizationParametersPrimitive};
use burn_backend::{
    Backend, BoolDType, ExecutionError, FloatDType, IntDType, Scalar, Shape, Slice, TensorData,
    TensorMetadata, TensorPrimitive,
};

use crate::backend::{
    Lazy, LeasedOperands, Operand, QuantizedRepr, QuantizedResident, View, capture, product,
    with_floats,
};
use crate::device::failures;
use crate::{Aliasing, OffloadBackend, OffloadQuantizedTensor, OffloadTensor};

impl<B: Backend> QTensorOps<Self> for OffloadBackend<B> {
    forward! { Never:
        q_add(lhs: Quant, rhs: Quant) -> FloatOrQuant;
        q_add_scalar(lhs: Quant, rhs: Scalar) -> FloatOrQuant;
        q_clamp_min(tensor: Quant, min: Scalar) -> FloatOrQuant;
        q_clamp_max(tensor: Quant, max: Scalar) -> FloatOrQuant;
        q_clamp(tensor: Quant, min: Scalar, max: Scalar) -> FloatOrQuant;
        q_sub(lhs: Quant, rhs: Quant) -> FloatOrQuant;
        q_sub_scalar(lhs: Quant, rhs: Scalar) -> FloatOrQuant;
        q_mul(lhs: Quant, rhs: Quant) -> FloatOrQuant;
        q_mul_scalar(lhs: Quant, rhs: Scalar) -> FloatOrQuant;
        q_div(lhs: Quant, rhs: Quant) -> FloatOrQuant;
        q_div_scalar(lhs: Quant, rhs: Scalar) -> FloatOrQuant;
        q_neg(tensor: Quant) -> FloatOrQuant;
        q_recip(tensor: Quant) -> FloatOrQuant;
        q_sum(tensor: Quant) -> FloatOrQuant;
        q_sum_dim(tensor: Quant, dim: usize) -> FloatOrQuant;
        q_prod(tensor: Quant) -> FloatOrQuant;
        q_prod_dim(tensor: Quant, dim: usize) -> FloatOrQuant;
        q_mean(tensor: Quant) -> FloatOrQuant;
        q_mean_dim(tensor: Quant, dim: usize) -> FloatOrQuant;
        q_cumsum(tensor: Quant, dim: usize) -> FloatOrQuant;
        q_cumprod(tensor: Quant, dim: usize) -> FloatOrQuant;
        q_cummin(tensor: Quant, dim: usize) -> FloatOrQuant;
        q_cummax(tensor: Quant, dim: usize) -> FloatOrQuant;
        q_exp(tensor: Quant) -> FloatOrQuant;
        q_log(tensor: Quant) -> FloatOrQuant;
        q_log1p(tensor: Quant) -> FloatOrQuant;
        q_powf(lhs: Quant, rhs: Quant) -> FloatOrQuant;
        q_powi(lhs: Quant, rhs: Int) -> FloatOrQuant;
        q_powi_scalar(lhs: Quant, rhs: Scalar) -> FloatOrQuant;
        q_powf_scalar(tensor: Quant, value: Scalar) -> FloatOrQuant;
        q_sqrt(tensor: Quant) -> FloatOrQuant;
        q_cos(tensor: Quant) -> FloatOrQuant;
        q_sin(tensor: Quant) -> FloatOrQuant;
        q_tan(tensor: Quant) -> FloatOrQuant;
        q_cosh(tensor: Quant) -> FloatOrQuant;
        q_sinh(tensor: Quant) -> FloatOrQuant;
        q_tanh(tensor: Quant) -> FloatOrQuant;
        q_erf(tensor: Quant) -> FloatOrQuant;
        q_argmax(tensor: Quant, dim: usize, out_dtype: IntDType) -> Int;
        q_argtopk(tensor: Quant, dim: usize, k: usize, out_dtype: IntDType) -> Int;
        q_argmin(tensor: Quant, dim: usize, out_dtype: IntDType) -> Int;
        q_any(tensor: Quant, out_dtype: BoolDType) -> Bool;
        q_any_dim(tensor: Quant, dim: usize, out_dtype: BoolDType) -> Bool;
        q_all(tensor: Quant, out_dtype: BoolDType) -> Bool;
        q_all_dim(tensor: Quant, dim: usize, out_dtype: BoolDType) -> Bool;
        q_argsort(tensor: Quant, dim: usize, descending: bool, out_dtype: IntDType) -> Int;
    }

    forward! { Possible:
        q_expand(tensor: Quant, shape: Shape) -> Quant;
        q_flip(tensor: Quant, axes: [&[usize]]) -> Quant;
        q_select(tensor: Quant, dim: usize, indices: Int) -> Quant;
        q_slice(tensor: Quant, slices: [&[Slice]]) -> Quant;
        q_gather(dim: usize, tensor: Quant, indices: Int) -> Quant;
        q_repeat_dim(tensor: Quant, dim: usize, times: usize) -> Quant;
        q_abs(tensor: Quant) -> Quant;
        q_cat(tensors: Quants, dim: usize) -> Quant;
        q_topk(tensor: Quant, dim: usize, k: usize) -> Quant;
        q_max(tensor: Quant) -> Quant;
        q_max_dim(tensor: Quant, dim: usize) -> Quant;
        q_max_dim_with_indices(tensor: Quant, dim: usize, out_dtype: IntDType) -> (Quant, Int);
        q_min(tensor: Quant) -> Quant;
        q_min_dim(tensor: Quant, dim: usize) -> Quant;
        q_min_dim_with_indices(tensor: Quant, dim: usize, out_dtype: IntDType) -> (Quant, Int);
        q_max_abs(tensor: Quant) -> Quant;
        q_max_abs_dim(tensor: Quant, dim: usize) -> Quant;
        q_sort(tensor: Quant, dim: usize, descending: bool) -> Quant;
        q_sort_with_indices(
            tensor: Quant, dim: usize, descending: bool, out_dtype: IntDType
        ) -> (Quant, Int);
        quantize_dynamic(tensor: Float, scheme: [&QuantScheme]) -> Quant;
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

    fn q_matmul(lhs: TensorPrimitive<Self>, rhs: TensorPrimitive<Self>) -> TensorPrimitive<Self> {
        product::q_matmul(lhs, rhs)
    }

    fn dequantize(tensor: OffloadQuantizedTensor<B>, dtype: FloatDType) -> OffloadTensor<B> {
        let origin = tensor.as_lazy().map(Lazy::origin);
        let operands =
            LeasedOperands::of([Operand::Quantized(&tensor)].into_iter(), Aliasing::Never);
        let floats = operands.run(|operands| B::dequantize(operands.take_quantized(tensor), dtype));
        let floats = OffloadTensor::from_inner(floats);
        origin.into_iter().fold(floats, OffloadTensor::with_origin)
    }

    fn q_from_data(data: TensorData, device: &B::Device) -> OffloadQuantizedTensor<B> {
        capture::q_from_data(data, device)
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
                Ok(from_device) => failures::check_after(&device, from_device.await),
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

    fn q_detach(tensor: OffloadQuantizedTensor<B>) -> OffloadQuantizedTensor<B> {
        tensor.annotate(B::q_detach)
    }

    fn q_set_require_grad(
        tensor: OffloadQuantizedTensor<B>,
        require_grad: bool,
    ) -> OffloadQuantizedTensor<B> {
        tensor.annotate(|inner| B::q_set_require_grad(inner, require_grad))
    }

    fn q_is_require_grad(tensor: &OffloadQuantizedTensor<B>) -> bool {
        matches!(&tensor.0, QuantizedRepr::Resident(QuantizedResident { inner, .. }) if B::q_is_require_grad(inner))
    }

    fn q_transpose(tensor: OffloadQuantizedTensor<B>) -> OffloadQuantizedTensor<B> {
        let rank = tensor.rank();
        tensor.view(View::SwapDims(rank - 2, rank - 1))
    }

    fn q_swap_dims(
        tensor: OffloadQuantizedTensor<B>,
        dim1: usize,
        dim2: usize,
    ) -> OffloadQuantizedTensor<B> {
        tensor.view(View::SwapDims(dim1, dim2))
    }

    fn q_permute(tensor: OffloadQuantizedTensor<B>, axes: &[usize]) -> OffloadQuantizedTensor<B> {
        tensor.view(View::Permute(axes.to_vec()))
    }

    fn q_reshape(tensor: OffloadQuantizedTensor<B>, shape: Shape) -> OffloadQuantizedTensor<B> {
        tensor.view(View::Reshape(shape))
    }
}
