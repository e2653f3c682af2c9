use burn_backend::ops::{FloatTensorOps, GridSampleOptions};
use burn_backend::tensor::{IndexingUpdateOp, IntTensor};
use burn_backend::{
    Backend, BoolDType, DType, Distribution, ExecutionError, FloatDType, IntDType, Scalar, Shape,
    Slice, TensorData, TensorMetadata,
};

use crate::backend::{Lazy, Repr, View, capture, lookup, matmul, with_floats, workarounds};
use crate::device::health::{self, as_read_error};
use crate::kernels::Value;
use crate::{Aliasing, OffloadBackend, OffloadTensor};

impl<B: Backend> FloatTensorOps<Self> for OffloadBackend<B> {
    forward! { Never:
        float_random(
            shape: Shape, distribution: Distribution, device: Device, dtype: FloatDType
        ) -> Float;
        float_zeros(shape: Shape, device: Device, dtype: FloatDType) -> Float;
        float_ones(shape: Shape, device: Device, dtype: FloatDType) -> Float;
        float_full(shape: Shape, fill_value: Scalar, device: Device, dtype: FloatDType) -> Float;
        float_into_int(tensor: Float, out_dtype: IntDType) -> Int;
        float_empty(shape: Shape, device: Device, dtype: FloatDType) -> Float;
        float_add(lhs: Float, rhs: Float) -> Float;
        float_add_scalar(lhs: Float, rhs: Scalar) -> Float;
        float_sub(lhs: Float, rhs: Float) -> Float;
        float_sub_scalar(lhs: Float, rhs: Scalar) -> Float;
        float_mul(lhs: Float, rhs: Float) -> Float;
        float_mul_scalar(lhs: Float, rhs: Scalar) -> Float;
        float_div(lhs: Float, rhs: Float) -> Float;
        float_div_scalar(lhs: Float, rhs: Scalar) -> Float;
        float_remainder(lhs: Float, rhs: Float) -> Float;
        float_remainder_scalar(lhs: Float, rhs: Scalar) -> Float;
        float_cross(lhs: Float, rhs: Float, dim: usize) -> Float;
        float_neg(tensor: Float) -> Float;
        float_recip(tensor: Float) -> Float;
        float_gather(dim: usize, tensor: Float, indices: Int) -> Float;
        float_gather_nd(data: Float, indices: Int) -> Float;
        float_equal(lhs: Float, rhs: Float, out_dtype: BoolDType) -> Bool;
        float_not_equal(lhs: Float, rhs: Float, out_dtype: BoolDType) -> Bool;
        float_equal_elem(lhs: Float, rhs: Scalar, out_dtype: BoolDType) -> Bool;
        float_not_equal_elem(lhs: Float, rhs: Scalar, out_dtype: BoolDType) -> Bool;
        float_greater(lhs: Float, rhs: Float, out_dtype: BoolDType) -> Bool;
        float_greater_elem(lhs: Float, rhs: Scalar, out_dtype: BoolDType) -> Bool;
        float_greater_equal(lhs: Float, rhs: Float, out_dtype: BoolDType) -> Bool;
        float_greater_equal_elem(lhs: Float, rhs: Scalar, out_dtype: BoolDType) -> Bool;
        float_lower(lhs: Float, rhs: Float, out_dtype: BoolDType) -> Bool;
        float_lower_elem(lhs: Float, rhs: Scalar, out_dtype: BoolDType) -> Bool;
        float_lower_equal(lhs: Float, rhs: Float, out_dtype: BoolDType) -> Bool;
        float_lower_equal_elem(lhs: Float, rhs: Scalar, out_dtype: BoolDType) -> Bool;
        float_exp(tensor: Float) -> Float;
        float_log(tensor: Float) -> Float;
        float_log1p(tensor: Float) -> Float;
        float_sqrt(tensor: Float) -> Float;
        float_cos(tensor: Float) -> Float;
        float_sin(tensor: Float) -> Float;
        float_tan(tensor: Float) -> Float;
        float_cosh(tensor: Float) -> Float;
        float_sinh(tensor: Float) -> Float;
        float_tanh(tensor: Float) -> Float;
        float_acos(tensor: Float) -> Float;
        float_acosh(tensor: Float) -> Float;
        float_asin(tensor: Float) -> Float;
        float_asinh(tensor: Float) -> Float;
        float_atan(tensor: Float) -> Float;
        float_atanh(tensor: Float) -> Float;
        float_atan2(lhs: Float, rhs: Float) -> Float;
        float_erf(tensor: Float) -> Float;
        float_argmax(tensor: Float, dim: usize, out_dtype: IntDType) -> Int;
        float_argtopk(tensor: Dense, dim: usize, k: usize, out_dtype: IntDType) -> Int;
        float_argmin(tensor: Float, dim: usize, out_dtype: IntDType) -> Int;
        float_any(tensor: Float, out_dtype: BoolDType) -> Bool;
        float_any_dim(tensor: Float, dim: usize, out_dtype: BoolDType) -> Bool;
        float_all(tensor: Float, out_dtype: BoolDType) -> Bool;
        float_all_dim(tensor: Float, dim: usize, out_dtype: BoolDType) -> Bool;
        float_argsort(tensor: Float, dim: usize, descending: bool, out_dtype: IntDType) -> Int;
        float_is_nan(tensor: Float, out_dtype: BoolDType) -> Bool;
        float_is_inf(tensor: Float, out_dtype: BoolDType) -> Bool;
    }

    forward! { Possible:
        float_repeat_dim(tensor: Float, dim: usize, times: usize) -> Float;
        float_clamp_min(tensor: Float, min: Scalar) -> Float;
        float_clamp_max(tensor: Float, max: Scalar) -> Float;
        float_clamp(tensor: Float, min: Scalar, max: Scalar) -> Float;
        float_scatter_add(dim: usize, tensor: Float, indices: Int, value: Float) -> Float;
        float_scatter_nd(
            data: Float, indices: Int, values: Float, reduction: IndexingUpdateOp
        ) -> Float;
        float_select_add(tensor: Float, dim: usize, indices: Int, value: Float) -> Float;
        float_slice_assign(tensor: Float, slices: [&[Slice]], value: Float) -> Float;
        float_mask_where(tensor: Float, mask: Bool, value: Float) -> Float;
        float_mask_fill(tensor: Float, mask: Bool, value: Scalar) -> Float;
        float_sum(tensor: Float) -> Float;
        float_prod(tensor: Float) -> Float;
        float_prod_dim(tensor: Float, dim: usize) -> Float;
        float_mean(tensor: Float) -> Float;
        float_cumsum(tensor: Float, dim: usize) -> Float;
        float_cumprod(tensor: Float, dim: usize) -> Float;
        float_cummin(tensor: Float, dim: usize) -> Float;
        float_cummax(tensor: Float, dim: usize) -> Float;
        float_powf(lhs: Float, rhs: Float) -> Float;
        float_powi(lhs: Float, rhs: Int) -> Float;
        float_powi_scalar(lhs: Float, rhs: Scalar) -> Float;
        float_powi_scalar_impl(lhs: Float, rhs: Scalar) -> Float;
        float_powf_scalar(tensor: Float, value: Scalar) -> Float;
        float_powf_scalar_impl(tensor: Float, value: Scalar) -> Float;
        float_abs(tensor: Float) -> Float;
        float_round(tensor: Float) -> Float;
        float_floor(tensor: Float) -> Float;
        float_ceil(tensor: Float) -> Float;
        float_trunc(tensor: Float) -> Float;
        float_cat(tensors: Floats, dim: usize) -> Float;
        float_topk(tensor: Dense, dim: usize, k: usize) -> Float;
        float_max(tensor: Float) -> Float;
        float_max_dim(tensor: Float, dim: usize) -> Float;
        float_max_dim_with_indices(
            tensor: Float, dim: usize, indices_dtype: IntDType
        ) -> (Float, Int);
        float_min(tensor: Float) -> Float;
        float_min_dim(tensor: Float, dim: usize) -> Float;
        float_min_dim_with_indices(
            tensor: Float, dim: usize, indices_dtype: IntDType
        ) -> (Float, Int);
        float_max_abs(tensor: Float) -> Float;
        float_max_abs_dim(tensor: Float, dim: usize) -> Float;
        float_sign(tensor: Float) -> Float;
        float_sort(tensor: Float, dim: usize, descending: bool) -> Float;
        float_sort_with_indices(
            tensor: Float, dim: usize, descending: bool, indices_dtype: IntDType
        ) -> (Float, Int);
        float_grid_sample_2d(tensor: Float, grid: Dense, options: GridSampleOptions) -> Float;
    }

    fn float_matmul(lhs: OffloadTensor<B>, rhs: OffloadTensor<B>) -> OffloadTensor<B> {
        matmul::matmul(lhs, rhs)
    }

    fn float_sum_dim(tensor: OffloadTensor<B>, dim: usize) -> OffloadTensor<B> {
        workarounds::sum_along(tensor, dim, B::float_sum_dim)
    }

    fn float_mean_dim(tensor: OffloadTensor<B>, dim: usize) -> OffloadTensor<B> {
        workarounds::sum_along(tensor, dim, B::float_mean_dim)
    }

    fn float_from_data(data: TensorData, device: &B::Device) -> OffloadTensor<B> {
        capture::from_data(data, device).map_value(Value::into_constant)
    }

    fn float_into_data(
        tensor: OffloadTensor<B>,
    ) -> impl Future<Output = Result<TensorData, ExecutionError>> + Send {
        // Called here and not inside the future, so that the read joins this thread's stream.
        let device = tensor.device();
        let read = match tensor.without_adapters().0 {
            Repr::Resident(resident) => {
                Ok((resident.batch, B::float_into_data(resident.value.into_inner())))
            }
            Repr::Lazy(lazy) => Err(lazy),
            Repr::Adapted(_) => unreachable!("a base has no adapters"),
        };
        async move {
            match read {
                Ok((batch, from_device)) => {
                    batch.check().map_err(as_read_error)?;
                    health::checked::<B, _>(vec![device], from_device).await
                }
                Err(on_host) => on_host.to_data(),
            }
        }
    }

    fn float_device(tensor: &OffloadTensor<B>) -> B::Device {
        tensor.device()
    }

    fn float_to_device(tensor: OffloadTensor<B>, device: &B::Device) -> OffloadTensor<B> {
        if Self::float_device(&tensor) == *device {
            return tensor.annotate(|inner| B::float_to_device(inner, device));
        }
        match tensor.0 {
            Repr::Resident(it) => OffloadTensor::from_inner(B::float_to_device(
                it.into_inner(),
                health::watch::<B>(device),
            )),
            // Copying a whole model across could fill that device, so the weight stays a handle.
            Repr::Lazy(lazy) => {
                OffloadTensor::lazy(Lazy { device: device.clone(), ..(*lazy).clone() })
            }
            Repr::Adapted(adapted) => adapted.refuse(),
        }
    }

    fn float_detach(tensor: OffloadTensor<B>) -> OffloadTensor<B> {
        tensor.annotate(B::float_detach)
    }

    fn float_set_require_grad(tensor: OffloadTensor<B>, require_grad: bool) -> OffloadTensor<B> {
        tensor.annotate(|inner| B::float_set_require_grad(inner, require_grad))
    }

    fn float_is_require_grad(tensor: &OffloadTensor<B>) -> bool {
        matches!(&tensor.0, Repr::Resident(resident) if resident.value.as_inner().is_some_and(B::float_is_require_grad))
    }

    fn float_cast(tensor: OffloadTensor<B>, dtype: FloatDType) -> OffloadTensor<B> {
        let (from, to) = (tensor.dtype(), DType::from(dtype));
        if from == to {
            return tensor.annotate(|inner| B::float_cast(inner, dtype));
        }
        // Between types of one size, a backend may only relabel the memory.
        let aliasing = if from.size() == to.size() { Aliasing::Possible } else { Aliasing::Never };
        OffloadTensor::from_inner(with_floats([tensor], aliasing, |[it]| B::float_cast(it, dtype)))
    }

    fn float_select(
        tensor: OffloadTensor<B>,
        dim: usize,
        indices: IntTensor<B>,
    ) -> OffloadTensor<B> {
        lookup::select(tensor, dim, indices)
    }

    fn float_transpose(tensor: OffloadTensor<B>) -> OffloadTensor<B> {
        let rank = tensor.rank();
        tensor.view_by(View::SwapDims(rank - 2, rank - 1), |inner, _| B::float_transpose(inner))
    }

    fn float_swap_dims(tensor: OffloadTensor<B>, dim1: usize, dim2: usize) -> OffloadTensor<B> {
        tensor.view(View::SwapDims(dim1, dim2))
    }

    fn float_permute(tensor: OffloadTensor<B>, axes: &[usize]) -> OffloadTensor<B> {
        tensor.view(View::Permute(axes.to_vec()))
    }

    fn float_reshape(tensor: OffloadTensor<B>, shape: Shape) -> OffloadTensor<B> {
        tensor.view(View::Reshape(shape))
    }

    fn float_expand(tensor: OffloadTensor<B>, shape: Shape) -> OffloadTensor<B> {
        tensor.view(View::Expand(shape))
    }

    fn float_slice(tensor: OffloadTensor<B>, slices: &[Slice]) -> OffloadTensor<B> {
        tensor.view(View::Slice(slices.to_vec()))
    }

    fn float_flip(tensor: OffloadTensor<B>, axes: &[usize]) -> OffloadTensor<B> {
        tensor.view(View::Flip(axes.to_vec()))
    }

    fn float_unfold(
        tensor: OffloadTensor<B>,
        dim: usize,
        size: usize,
        step: usize,
    ) -> OffloadTensor<B> {
        tensor.view(View::Unfold { dim, size, step })
    }
}
