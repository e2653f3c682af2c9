//! The rows for module ops.

use burn_backend::Backend;
use burn_backend::ops::{
    AttentionModuleOptions, ConvOptions, ConvTransposeOptions, DeformConvOptions, InterpolateMode,
    InterpolateOptions, UnfoldOptions,
};
use burn_backend::tensor::IntTensor;

use super::operand::LeasedOperands;
use super::operand::Values::Unit;
use super::row::Output::{Float, Int, Many};

/// A batch of two with four channels. A kernel of two takes it to its `_OUT`, or back.
const LINE: &[usize] = &[2, 4, 6];
const LINE_OUT: &[usize] = &[2, 4, 5];
const LINE_KERNEL: &[usize] = &[4, 4, 2];
const PLANE: &[usize] = &[2, 4, 4, 4];
const PLANE_OUT: &[usize] = &[2, 4, 3, 3];
const PLANE_KERNEL: &[usize] = &[4, 4, 2, 2];
const CUBE: &[usize] = &[2, 4, 3, 3, 3];
const CUBE_OUT: &[usize] = &[2, 4, 2, 2, 2];
const CUBE_KERNEL: &[usize] = &[4, 4, 2, 2, 2];
const BIAS: &[usize] = &[4];
const OFFSETS: &[usize] = &[2, 8, 3, 3];
const HEADS: &[usize] = &[1, 2, 8, 8];
/// Time, batch and classes.
const FRAMES: &[usize] = &[6, 2, 4];

fn conv<const N: usize>() -> ConvOptions<N> {
    ConvOptions::new([1; N], [0; N], [1; N], 1)
}

fn transposed<const N: usize>() -> ConvTransposeOptions<N> {
    ConvTransposeOptions::new([1; N], [0; N], [0; N], [1; N], 1)
}

fn deformed() -> DeformConvOptions<2> {
    DeformConvOptions::new([1; 2], [0; 2], [1; 2], 1, 1)
}

/// Each backend has its own type for these.
fn peaks_of_a_line<B: Backend>() -> IntTensor<B> {
    B::max_pool1d_with_indices(LeasedOperands::<B>::default().float(LINE), 2, 1, 0, 1, false)
        .indices
}

fn peaks_of_a_plane<B: Backend>() -> IntTensor<B> {
    let x = LeasedOperands::<B>::default().float(PLANE);
    B::max_pool2d_with_indices(x, [2; 2], [1; 2], [0; 2], [1; 2], false).indices
}

rows! { it:
    [embedding] (it.matrix(), it.indices(&[1, 3], 8)) => Float;
    [embedding] (it.matrix(), it.indices(&[3, 8], 8)) => Float;
    [embedding_backward] (it.matrix(), it.float(&[1, 3, 12]), it.indices(&[1, 3], 8)) => Float;
    [linear] (it.float(&[2, 3, 8]), it.matrix(), Some(it.float(&[12]))) => Float;
    [linear] (it.float(&[1, 8]), it.matrix(), None) => Float;
    [linear_x_backward] (it.matrix(), it.float(&[3, 12])) => Float;
    [linear_x_backward] (it.matrix(), it.row()) => Float;
    [linear_weight_backward] (it.float(&[3, 8]), it.float(&[3, 12])) => Float;
    [linear_bias_backward] (it.matrix()) => Float;
    [linear_bias_backward] (it.row()) => Float;
    [layer_norm] (it.matrix(), it.float(&[12]), Some(it.float(&[12])), 1e-5) => Float;
    [attention] (
        it.float_of(HEADS, Unit),
        it.float_of(HEADS, Unit),
        it.float(HEADS),
        Some(it.mask(HEADS, 5)),
        Some(it.float(HEADS)),
        AttentionModuleOptions::default(),
    ) => Float;

    [conv1d] (it.float(LINE), it.float(LINE_KERNEL), Some(it.float(BIAS)), conv()) => Float;
    [conv2d] (it.float(PLANE), it.float(PLANE_KERNEL), Some(it.float(BIAS)), conv()) => Float;
    [conv3d] (it.float(CUBE), it.float(CUBE_KERNEL), Some(it.float(BIAS)), conv()) => Float;
    [conv1d_x_backward conv1d_weight_backward]
        (it.float(LINE), it.float(LINE_KERNEL), it.float(LINE_OUT), conv()) => Float;
    [conv2d_x_backward conv2d_weight_backward]
        (it.float(PLANE), it.float(PLANE_KERNEL), it.float(PLANE_OUT), conv()) => Float;
    [conv3d_x_backward conv3d_weight_backward]
        (it.float(CUBE), it.float(CUBE_KERNEL), it.float(CUBE_OUT), conv()) => Float;
    [conv1d_bias_backward conv_transpose1d_bias_backward]
        (it.float(LINE), it.float(BIAS), it.float(LINE_OUT)) => Float;
    [conv2d_bias_backward conv_transpose2d_bias_backward]
        (it.float(PLANE), it.float(BIAS), it.float(PLANE_OUT)) => Float;
    [conv3d_bias_backward conv_transpose3d_bias_backward]
        (it.float(CUBE), it.float(BIAS), it.float(CUBE_OUT)) => Float;

    [conv_transpose1d]
        (it.float(LINE_OUT), it.float(LINE_KERNEL), Some(it.float(BIAS)), transposed()) => Float;
    [conv_transpose2d]
        (it.float(PLANE_OUT), it.float(PLANE_KERNEL), Some(it.float(BIAS)), transposed()) => Float;
    [conv_transpose3d]
        (it.float(CUBE_OUT), it.float(CUBE_KERNEL), Some(it.float(BIAS)), transposed()) => Float;
    [conv_transpose1d_x_backward] (it.float(LINE_KERNEL), it.float(LINE), transposed()) => Float;
    [conv_transpose2d_x_backward] (it.float(PLANE_KERNEL), it.float(PLANE), transposed()) => Float;
    [conv_transpose3d_x_backward] (it.float(CUBE_KERNEL), it.float(CUBE), transposed()) => Float;
    [conv_transpose1d_weight_backward]
        (it.float(LINE_OUT), it.float(LINE_KERNEL), it.float(LINE), transposed()) => Float;
    [conv_transpose2d_weight_backward]
        (it.float(PLANE_OUT), it.float(PLANE_KERNEL), it.float(PLANE), transposed()) => Float;
    [conv_transpose3d_weight_backward]
        (it.float(CUBE_OUT), it.float(CUBE_KERNEL), it.float(CUBE), transposed()) => Float;

    [deform_conv2d] (
        it.float(PLANE),
        it.float_of(OFFSETS, Unit),
        it.float(PLANE_KERNEL),
        Some(it.float(PLANE_OUT)),
        Some(it.float(BIAS)),
        deformed(),
    ) => Float;
    [deform_conv2d_backward] (
        it.float(PLANE),
        it.float_of(OFFSETS, Unit),
        it.float(PLANE_KERNEL),
        Some(it.float(PLANE_OUT)),
        Some(it.float(BIAS)),
        it.float(PLANE_OUT),
        deformed(),
    ) => |all| {
        let (mask, bias) = (all.mask_grad.unwrap(), all.bias_grad.unwrap());
        Many([all.x_grad, all.offset_grad, all.weight_grad, mask, bias].map(Float).into())
    };
    [unfold4d] (it.float(PLANE), [2; 2], UnfoldOptions::new([1; 2], [0; 2], [1; 2])) => Float;
    [unfold4d] (it.float(PLANE), [1; 2], UnfoldOptions::new([1; 2], [0; 2], [1; 2])) => Float;

    [avg_pool1d] (it.float(LINE), 2, 1, 0, true, false) => Float;
    [avg_pool2d] (it.float(PLANE), [2; 2], [1; 2], [0; 2], true, false) => Float;
    [avg_pool1d_backward] (it.float(LINE), it.float(LINE_OUT), 2, 1, 0, true, false) => Float;
    [avg_pool2d_backward]
        (it.float(PLANE), it.float(PLANE_OUT), [2; 2], [1; 2], [0; 2], true, false) => Float;
    [adaptive_avg_pool1d] (it.float(LINE), 6) => Float;
    [adaptive_avg_pool2d] (it.float(PLANE), [3; 2]) => Float;
    [adaptive_avg_pool1d_backward] (it.float(LINE), it.float(LINE_OUT)) => Float;
    [adaptive_avg_pool2d_backward] (it.float(PLANE), it.float(PLANE_OUT)) => Float;
    [max_pool1d] (it.float(LINE), 2, 1, 0, 1, false) => Float;
    [max_pool2d] (it.float(PLANE), [2; 2], [1; 2], [0; 2], [1; 2], false) => Float;
    [max_pool1d_with_indices] (it.float(LINE), 2, 1, 0, 1, false)
        => |both| Many(vec![Float(both.output), Int(both.indices)]);
    [max_pool2d_with_indices] (it.float(PLANE), [2; 2], [1; 2], [0; 2], [1; 2], false)
        => |both| Many(vec![Float(both.output), Int(both.indices)]);
    [max_pool1d_with_indices_backward]
        (it.float(LINE), 2, 1, 0, 1, false, it.float(LINE_OUT), peaks_of_a_line::<B>())
        => |all| Float(all.x_grad);
    [max_pool2d_with_indices_backward] (
        it.float(PLANE), [2; 2], [1; 2], [0; 2], [1; 2], false,
        it.float(PLANE_OUT), peaks_of_a_plane::<B>(),
    ) => |all| Float(all.x_grad);
    [interpolate] (it.float(PLANE), [6; 2], InterpolateOptions::new(InterpolateMode::Bilinear)) => Float;
    [interpolate] (it.float(PLANE), [4; 2], InterpolateOptions::new(InterpolateMode::Nearest)) => Float;
    [interpolate_backward] (
        it.float(PLANE), it.float(PLANE_OUT), [3; 2],
        InterpolateOptions::new(InterpolateMode::Nearest),
    ) => Float;

    [ctc_loss] (it.float(FRAMES), it.ints([[1, 2], [3, 1]]), it.ints([6, 5]), it.ints([2, 2]), 0) => Float;
    [ctc_loss_backward] (
        it.float(FRAMES), it.ints([[1, 2], [3, 1]]), it.ints([6, 5]), it.ints([2, 2]),
        it.float(&[2]), 0,
    ) => Float;
    [rfft] (it.float(&[4, 8]), 1, None) => |(real, imaginary)| Many(vec![Float(real), Float(imaginary)]);
    [irfft] (it.float(&[4, 5]), it.float(&[4, 5]), 1, None) => Float;
}
