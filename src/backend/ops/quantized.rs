use burn_backend::ops::QTensorOps;
use burn_backend::quantization::{QuantScheme, QuantizationParametersPrimitive};
use burn_backend::{
    Backend, BoolDType, ExecutionError, FloatDType, IntDType, Scalar, Shape, Slice, TensorData,
};

use crate::{Aliasing, OffloadBackend, OffloadQuantizedTensor, OffloadTensor};

impl<B: Backend> QTensorOps<Self> for OffloadBackend<B> {
    forward! { Never:
        q_from_data(data: TensorData, device: Device) -> Quant;
        dequantize(tensor: Quant, dtype: FloatDType) -> Float;
        q_to_device(tensor: Quant, device: Device) -> Quant;
        q_reshape(tensor: Quant, shape: Shape) -> Quant;
        q_detach(tensor: Quant) -> Quant;
        q_set_require_grad(tensor: Quant, require_grad: bool) -> Quant;
        q_expand(tensor: Quant, shape: Shape) -> Quant;
        q_transpose(tensor: Quant) -> Quant;
        q_swap_dims(tensor: Quant, dim1: usize, dim2: usize) -> Quant;
        q_permute(tensor: Quant, axes: [&[usize]]) -> Quant;
        q_flip(tensor: Quant, axes: [&[usize]]) -> Quant;
        q_select(tensor: Quant, dim: usize, indices: Int) -> Quant;
        q_slice(tensor: Quant, slices: [&[Slice]]) -> Quant;
        q_gather(dim: usize, tensor: Quant, indices: Int) -> Quant;
        q_repeat_dim(tensor: Quant, dim: usize, times: usize) -> Quant;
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
        q_matmul(lhs: FloatOrQuant, rhs: FloatOrQuant) -> FloatOrQuant;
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
        q_abs(tensor: Quant) -> Quant;
        q_cos(tensor: Quant) -> FloatOrQuant;
        q_sin(tensor: Quant) -> FloatOrQuant;
        q_tan(tensor: Quant) -> FloatOrQuant;
        q_cosh(tensor: Quant) -> FloatOrQuant;
        q_sinh(tensor: Quant) -> FloatOrQuant;
        q_tanh(tensor: Quant) -> FloatOrQuant;
        q_erf(tensor: Quant) -> FloatOrQuant;
        q_cat(tensors: Quants, dim: usize) -> Quant;
        q_argmax(tensor: Quant, dim: usize, out_dtype: IntDType) -> Int;
        q_argtopk(tensor: Quant, dim: usize, k: usize, out_dtype: IntDType) -> Int;
        q_topk(tensor: Quant, dim: usize, k: usize) -> Quant;
        q_argmin(tensor: Quant, dim: usize, out_dtype: IntDType) -> Int;
        q_max(tensor: Quant) -> Quant;
        q_max_dim(tensor: Quant, dim: usize) -> Quant;
        q_max_dim_with_indices(tensor: Quant, dim: usize, out_dtype: IntDType) -> (Quant, Int);
        q_min(tensor: Quant) -> Quant;
        q_min_dim(tensor: Quant, dim: usize) -> Quant;
        q_min_dim_with_indices(tensor: Quant, dim: usize, out_dtype: IntDType) -> (Quant, Int);
        q_max_abs(tensor: Quant) -> Quant;
        q_max_abs_dim(tensor: Quant, dim: usize) -> Quant;
        q_any(tensor: Quant, out_dtype: BoolDType) -> Bool;
        q_any_dim(tensor: Quant, dim: usize, out_dtype: BoolDType) -> Bool;
        q_all(tensor: Quant, out_dtype: BoolDType) -> Bool;
        q_all_dim(tensor: Quant, dim: usize, out_dtype: BoolDType) -> Bool;
        q_sort(tensor: Quant, dim: usize, descending: bool) -> Quant;
        q_sort_with_indices(
            tensor: Quant, dim: usize, descending: bool, out_dtype: IntDType
        ) -> (Quant, Int);
        q_argsort(tensor: Quant, dim: usize, descending: bool, out_dtype: IntDType) -> Int;
    }

    forward! { Possible:
        quantize_dynamic(tensor: Float, scheme: [&QuantScheme]) -> Quant;
    }

    fn quantize(
        tensor: OffloadTensor<B>,
        scheme: &QuantScheme,
        qparams: QuantizationParametersPrimitive<Self>,
    ) -> OffloadQuantizedTensor<B> {
        Self::with_inner([tensor, qparams.scales], Aliasing::Possible, |[tensor, scales]| {
            OffloadQuantizedTensor(B::quantize(
                tensor,
                scheme,
                QuantizationParametersPrimitive { scales },
            ))
        })
    }

    fn q_into_data(
        tensor: OffloadQuantizedTensor<B>,
    ) -> impl Future<Output = Result<TensorData, ExecutionError>> + Send {
        B::q_into_data(tensor.0)
    }

    fn q_device(tensor: &OffloadQuantizedTensor<B>) -> B::Device {
        B::q_device(&tensor.0)
    }

    fn q_is_require_grad(tensor: &OffloadQuantizedTensor<B>) -> bool {
        B::q_is_require_grad(&tensor.0)
    }
}
