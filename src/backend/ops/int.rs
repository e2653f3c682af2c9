use std::ops::Range;

use burn_backend::ops::IntTensorOps;
use burn_backend::tensor::{IndexingUpdateOp, IntTensor};
use burn_backend::{
    Backend, BoolDType, Distribution, ExecutionError, FloatDType, IntDType, Scalar, Shape, Slice,
    TensorData,
};

use crate::OffloadBackend;
use crate::device::health;

impl<B: Backend> IntTensorOps<Self> for OffloadBackend<B> {
    forward! { Never:
        int_empty, int_zeros, int_ones: (shape: Shape, device: Device, dtype: IntDType) -> Int;
        int_from_data: (data: TensorData, device: Device) -> Int;
        int_to_device: (tensor: Int, device: Device) -> Int;
        int_reshape, int_expand: (tensor: Int, shape: Shape) -> Int;
        int_slice: (tensor: Int, slices: [&[Slice]]) -> Int;
        int_slice_assign: (tensor: Int, slices: [&[Slice]], value: Int) -> Int;
        int_into_float: (tensor: Int, out_dtype: FloatDType) -> Float;
        int_mask_where: (tensor: Int, mask: Bool, value: Int) -> Int;
        int_mask_fill: (tensor: Int, mask: Bool, value: Scalar) -> Int;
        int_gather: (dim: usize, tensor: Int, indices: Int) -> Int;
        int_scatter_add: (dim: usize, tensor: Int, indices: Int, value: Int) -> Int;
        int_scatter_nd: (data: Int, indices: Int, values: Int, reduction: IndexingUpdateOp) -> Int;
        int_gather_nd, int_add, int_powi, int_sub, int_mul, int_div, int_remainder, int_matmul,
            bitwise_and, bitwise_or, bitwise_xor, bitwise_left_shift, bitwise_right_shift:
            (data: Int, indices: Int) -> Int;
        int_select: (tensor: Int, dim: usize, indices: Int) -> Int;
        int_select_add: (tensor: Int, dim: usize, indices: Int, value: Int) -> Int;
        int_repeat_dim: (tensor: Int, dim: usize, times: usize) -> Int;
        int_cat: (tensors: [Vec<IntTensor<B>>], dim: usize) -> Int;
        int_equal, int_not_equal, int_greater, int_greater_equal, int_lower, int_lower_equal:
            (lhs: Int, rhs: Int, out_dtype: BoolDType) -> Bool;
        int_equal_elem, int_not_equal_elem, int_greater_elem, int_greater_equal_elem,
            int_lower_elem, int_lower_equal_elem:
            (lhs: Int, rhs: Scalar, out_dtype: BoolDType) -> Bool;
        int_add_scalar, int_powi_scalar, int_powi_scalar_impl, int_clamp_min, int_clamp_max,
            int_sub_scalar, int_mul_scalar, int_div_scalar, int_remainder_scalar,
            bitwise_and_scalar, bitwise_or_scalar, bitwise_xor_scalar, bitwise_left_shift_scalar,
            bitwise_right_shift_scalar: (lhs: Int, rhs: Scalar) -> Int;
        int_clamp: (tensor: Int, min: Scalar, max: Scalar) -> Int;
        int_neg, int_sum, int_prod, int_mean, int_max, int_max_abs, int_min, int_abs, int_transpose,
            int_sign, bitwise_not: (tensor: Int) -> Int;
        int_full: (shape: Shape, fill_value: Scalar, device: Device, dtype: IntDType) -> Int;
        int_sum_dim, int_prod_dim, int_mean_dim, int_cumsum, int_cumprod, int_cummin, int_cummax,
            int_argmax, int_argmin, int_max_dim, int_max_abs_dim, int_min_dim:
            (tensor: Int, dim: usize) -> Int;
        int_argtopk, int_topk: (tensor: DenseInt, dim: usize, k: usize) -> Int;
        int_max_dim_with_indices, int_min_dim_with_indices: (tensor: Int, dim: usize) -> (Int, Int);
        int_swap_dims: (tensor: Int, dim1: usize, dim2: usize) -> Int;
        int_permute, int_flip: (tensor: Int, axes: [&[usize]]) -> Int;
        int_random:
            (shape: Shape, distribution: Distribution, device: Device, dtype: IntDType) -> Int;
        int_arange_step: (range: [Range<i64>], step: usize, device: Device, dtype: IntDType) -> Int;
        int_arange: (range: [Range<i64>], device: Device, dtype: IntDType) -> Int;
        int_any, int_all: (tensor: Int, out_dtype: BoolDType) -> Bool;
        int_any_dim, int_all_dim: (tensor: Int, dim: usize, out_dtype: BoolDType) -> Bool;
        int_sort, int_argsort: (tensor: Int, dim: usize, descending: bool) -> Int;
        int_sort_with_indices: (tensor: Int, dim: usize, descending: bool) -> (Int, Int);
        int_cast: (tensor: Int, dtype: IntDType) -> Int;
        int_unfold: (tensor: Int, dim: usize, size: usize, step: usize) -> Int;
    }

    fn int_into_data(
        tensor: IntTensor<B>,
    ) -> impl Future<Output = Result<TensorData, ExecutionError>> + Send {
        health::checked::<B, _>(vec![B::int_device(&tensor)], B::int_into_data(tensor))
    }

    fn int_device(tensor: &IntTensor<B>) -> B::Device {
        B::int_device(tensor)
    }
}
