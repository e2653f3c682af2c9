use burn_backend::ops::BoolTensorOps;
use burn_backend::tensor::{BoolTensor, IntTensor};
use burn_backend::{
    Backend, BoolDType, ExecutionError, FloatDType, IntDType, Scalar, Shape, Slice, TensorData,
};

use crate::OffloadBackend;
use crate::device::health;

impl<B: Backend> BoolTensorOps<Self> for OffloadBackend<B> {
    forward! { Never:
        bool_empty, bool_zeros, bool_ones: (shape: Shape, device: Device, dtype: BoolDType) -> Bool;
        bool_from_data: (data: TensorData, device: Device) -> Bool;
        bool_into_int: (tensor: Bool, out_dtype: IntDType) -> Int;
        bool_into_float: (tensor: Bool, out_dtype: FloatDType) -> Float;
        bool_to_device: (tensor: Bool, device: Device) -> Bool;
        bool_reshape, bool_expand: (tensor: Bool, shape: Shape) -> Bool;
        bool_slice: (tensor: Bool, slices: [&[Slice]]) -> Bool;
        bool_slice_assign: (tensor: Bool, slices: [&[Slice]], value: Bool) -> Bool;
        bool_mask_where: (tensor: Bool, mask: Bool, value: Bool) -> Bool;
        bool_mask_fill: (tensor: Bool, mask: Bool, value: Scalar) -> Bool;
        bool_gather: (dim: usize, tensor: Bool, indices: Int) -> Bool;
        bool_scatter_or: (dim: usize, tensor: Bool, indices: Int, value: Bool) -> Bool;
        bool_select: (tensor: Bool, dim: usize, indices: Int) -> Bool;
        bool_select_or: (tensor: Bool, dim: usize, indices: Int, value: Bool) -> Bool;
        bool_repeat_dim: (tensor: Bool, dim: usize, times: usize) -> Bool;
        bool_cat: (tensors: [Vec<BoolTensor<B>>], dim: usize) -> Bool;
        bool_equal, bool_not_equal, bool_and, bool_or, bool_xor: (lhs: Bool, rhs: Bool) -> Bool;
        bool_equal_elem, bool_not_equal_elem: (lhs: Bool, rhs: Scalar) -> Bool;
        bool_not, bool_transpose, bool_any, bool_all: (tensor: Bool) -> Bool;
        bool_swap_dims: (tensor: Bool, dim1: usize, dim2: usize) -> Bool;
        bool_permute, bool_flip: (tensor: Bool, axes: [&[usize]]) -> Bool;
        bool_any_dim, bool_all_dim: (tensor: Bool, dim: usize) -> Bool;
        bool_unfold: (tensor: Bool, dim: usize, size: usize, step: usize) -> Bool;
    }

    fn bool_into_data(
        tensor: BoolTensor<B>,
    ) -> impl Future<Output = Result<TensorData, ExecutionError>> + Send {
        health::checked::<B, _>(vec![B::bool_device(&tensor)], B::bool_into_data(tensor))
    }

    fn bool_device(tensor: &BoolTensor<B>) -> B::Device {
        B::bool_device(tensor)
    }

    fn bool_argwhere(
        tensor: BoolTensor<B>,
        out_dtype: IntDType,
    ) -> impl Future<Output = IntTensor<B>> + 'static + Send {
        // It reads the tensor, and its result's shape tells what it found.
        let (device, found) = (B::bool_device(&tensor), B::bool_argwhere(tensor, out_dtype));
        let found = health::checked::<B, _>(vec![device], async { Ok(found.await) });
        async { found.await.unwrap_or_else(|error| panic!("{error}")) }
    }
}
