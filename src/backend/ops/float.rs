use burn_backend::ops::{FloatTensorOps, GridSampleOptions};
use burn_backend::tensor::IndexingUpdateOp;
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
        float_random:
            (shape: Shape, distribution: Distribution, device: Device, dtype: FloatDType) -> Float;
        float_zeros, float_ones, float_empty:
            (shape: Shape, device: Device, dtype: FloatDType) -> Float;
        float_full: (shape: Shape, fill_value: Scalar, device: Device, dtype: FloatDType) -> Float;
        float_into_int: (tensor: Float, out_dtype: IntDType) -> Int;
        float_add, float_sub, float_mul, float_div, float_remainder, float_atan2:
            (lhs: Float, rhs: Float) -> Float;
        float_add_scalar, float_sub_scalar, float_mul_scalar, float_div_scalar,
            float_remainder_scalar: (lhs: Float, rhs: Scalar) -> Float;
        float_cross: (lhs: Float, rhs: Float, dim: usize) -> Float;
        float_neg, float_recip, float_exp, float_log, float_log1p, float_sqrt, float_cos, float_sin,
            float_tan, float_cosh, float_sinh, float_tanh, float_acos, float_acosh, float_asin,
            float_asinh, float_atan, float_atanh, float_erf: (tensor: Float) -> Float;
        float_gather: (dim: usize, tensor: Float, indices: Int) -> Float;
        float_gather_nd: (data: Float, indices: Int) -> Float;
        float_equal, float_not_equal, float_greater, float_greater_equal, float_lower,
            float_lower_equal: (lhs: Float, rhs: Float, out_dtype: BoolDType) -> Bool;
        float_equal_elem, float_not_equal_elem, float_greater_elem, float_greater_equal_elem,
            float_lower_elem, float_lower_equal_elem:
            (lhs: Float, rhs: Scalar, out_dtype: BoolDType) -> Bool;
        float_argmax, float_argmin: (tensor: Float, dim: usize, out_dtype: IntDType) -> Int;
        float_argtopk: (tensor: Dense, dim: usize, k: usize, out_dtype: IntDType) -> Int;
        float_any, float_all, float_is_nan, float_is_inf:
            (tensor: Float, out_dtype: BoolDType) -> Bool;
        float_any_dim, float_all_dim: (tensor: Float, dim: usize, out_dtype: BoolDType) -> Bool;
        float_argsort: (tensor: Float, dim: usize, descending: bool, out_dtype: IntDType) -> Int;
    }

    forward! { Possible:
        float_repeat_dim: (tensor: Float, dim: usize, times: usize) -> Float;
        float_clamp_min, float_clamp_max, float_powi_scalar, float_powi_scalar_impl,
            float_powf_scalar, float_powf_scalar_impl: (lhs: Float, rhs: Scalar) -> Float;
        float_clamp: (tensor: Float, min: Scalar, max: Scalar) -> Float;
        float_scatter_add: (dim: usize, tensor: Float, indices: Int, value: Float) -> Float;
        float_scatter_nd:
            (data: Float, indices: Int, values: Float, reduction: IndexingUpdateOp) -> Float;
        float_select_add: (tensor: Float, dim: usize, indices: Int, value: Float) -> Float;
        float_slice_assign: (tensor: Float, slices: [&[Slice]], value: Float) -> Float;
        float_mask_where: (tensor: Float, mask: Bool, value: Float) -> Float;
        float_mask_fill: (tensor: Float, mask: Bool, value: Scalar) -> Float;
        float_sum, float_prod, float_mean, float_abs, float_round, float_floor, float_ceil,
            float_trunc, float_max, float_min, float_max_abs, float_sign: (tensor: Float) -> Float;
        float_prod_dim, float_cumsum, float_cumprod, float_cummin, float_cummax, float_max_dim,
            float_min_dim, float_max_abs_dim: (tensor: Float, dim: usize) -> Float;
        float_powf: (lhs: Float, rhs: Float) -> Float;
        float_powi: (lhs: Float, rhs: Int) -> Float;
        float_cat: (tensors: Floats, dim: usize) -> Float;
        float_topk: (tensor: Dense, dim: usize, k: usize) -> Float;
        float_max_dim_with_indices, float_min_dim_with_indices:
            (tensor: Float, dim: usize, indices_dtype: IntDType) -> (Float, Int);
        float_sort: (tensor: Float, dim: usize, descending: bool) -> Float;
        float_sort_with_indices:
            (tensor: Float, dim: usize, descending: bool, indices_dtype: IntDType) -> (Float, Int);
        float_grid_sample_2d: (tensor: Float, grid: Dense, options: GridSampleOptions) -> Float;
    }

    implement! {
        float_matmul: (lhs: Float, rhs: Float) -> Float = matmul::matmul(lhs, rhs);
        float_select: (tensor: Float, dim: usize, indices: Int) -> Float =
            lookup::select(tensor, dim, indices);
        float_sum_dim: (tensor: Float, dim: usize) -> Float =
            workarounds::sum_along(tensor, dim, B::float_sum_dim);
        float_mean_dim: (tensor: Float, dim: usize) -> Float =
            workarounds::sum_along(tensor, dim, B::float_mean_dim);
        float_from_data: (data: TensorData, device: Device) -> Float =
            capture::from_data(data, device).map_value(Value::into_constant);
        float_detach: (tensor: Float) -> Float = tensor.annotate(B::float_detach);
        float_set_require_grad: (tensor: Float, require_grad: bool) -> Float =
            tensor.annotate(|inner| B::float_set_require_grad(inner, require_grad));
        float_swap_dims: (tensor: Float, dim1: usize, dim2: usize) -> Float =
            tensor.view(View::SwapDims(dim1, dim2));
        float_permute: (tensor: Float, axes: [&[usize]]) -> Float =
            tensor.view(View::Permute(axes.to_vec()));
        float_reshape: (tensor: Float, shape: Shape) -> Float = tensor.view(View::Reshape(shape));
        float_expand: (tensor: Float, shape: Shape) -> Float = tensor.view(View::Expand(shape));
        float_slice: (tensor: Float, slices: [&[Slice]]) -> Float =
            tensor.view(View::Slice(slices.to_vec()));
        float_flip: (tensor: Float, axes: [&[usize]]) -> Float =
            tensor.view(View::Flip(axes.to_vec()));
        float_unfold: (tensor: Float, dim: usize, size: usize, step: usize) -> Float =
            tensor.view(View::Unfold { dim, size, step });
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

    fn float_transpose(tensor: OffloadTensor<B>) -> OffloadTensor<B> {
        let rank = tensor.rank();
        tensor.view_by(View::SwapDims(rank - 2, rank - 1), |inner, _| B::float_transpose(inner))
    }
}
