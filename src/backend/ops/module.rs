use burn_backend::Backend;
use burn_backend::ops::{
    AttentionModuleOptions, ConvOptions, ConvTransposeOptions, DeformConv2dBackward,
    DeformConvOptions, InterpolateOptions, MaxPool1dBackward, MaxPool1dWithIndices,
    MaxPool2dBackward, MaxPool2dWithIndices, ModuleOps, UnfoldOptions,
};
use burn_backend::tensor::BoolTensor;

use crate::backend::{attention, conv, lookup, matmul, norm};
use crate::{OffloadBackend, OffloadTensor};

impl<B: Backend> ModuleOps<Self> for OffloadBackend<B> {
    forward! { Never:
        embedding_backward: (weights: Float, output_grad: Float, indices: Int) -> Float;
        deform_conv2d: (x: Float, offset: Float, weight: Float, mask: MaybeFloat, bias: MaybeFloat,
            options: [DeformConvOptions<2>]) -> Float;
        has_ctc_loss_backward: () -> bool;
    }

    convolutions! {
        conv1d(x: Float, weight: Float, @bias; ConvOptions<1>) WideIfTuned;
        conv1d_x_backward(x: Float, weight: Float, grad: Float; ConvOptions<1>) Narrow;
        conv1d_weight_backward(x: Float, weight: Float, grad: Float; ConvOptions<1>) WideIfTuned;
        conv2d_x_backward(x: Float, weight: Float, grad: Float; ConvOptions<2>) Narrow;
        conv2d_weight_backward(x: Float, weight: Float, grad: Float; ConvOptions<2>) WideIfTuned;
        conv3d_x_backward(x: Float, weight: Float, grad: Float; ConvOptions<3>) Narrow;
        conv3d_weight_backward(x: Float, weight: Float, grad: Float; ConvOptions<3>) WideIfTuned;
        conv_transpose1d(x: Float, weight: Float, @bias; ConvTransposeOptions<1>) Narrow;
        conv_transpose1d_x_backward(weight: Float, grad: Float; ConvTransposeOptions<1>) WideIfTuned;
        conv_transpose1d_weight_backward(
            x: Float, weight: Float, grad: Float; ConvTransposeOptions<1>
        ) WideIfTuned;
        conv_transpose2d(x: Float, weight: Float, @bias; ConvTransposeOptions<2>) Narrow;
        conv_transpose2d_x_backward(weight: Float, grad: Float; ConvTransposeOptions<2>) WideIfTuned;
        conv_transpose2d_weight_backward(
            x: Float, weight: Float, grad: Float; ConvTransposeOptions<2>
        ) WideIfTuned;
        conv_transpose3d(x: Float, weight: Float, @bias; ConvTransposeOptions<3>) Narrow;
        conv_transpose3d_x_backward(weight: Float, grad: Float; ConvTransposeOptions<3>) WideIfTuned;
        conv_transpose3d_weight_backward(
            x: Float, weight: Float, grad: Float; ConvTransposeOptions<3>
        ) WideIfTuned;
    }

    forward! { Possible:
        linear_bias_backward: (output_grad: Float) -> Float;
        conv1d_bias_backward, conv2d_bias_backward, conv3d_bias_backward,
            conv_transpose1d_bias_backward, conv_transpose2d_bias_backward,
            conv_transpose3d_bias_backward: (x: Float, bias: Float, output_grad: Float) -> Float;
        unfold4d: (x: Float, kernel_size: [[usize; 2]], options: UnfoldOptions) -> Float;
        avg_pool1d: (x: Float, kernel_size: usize, stride: usize, padding: usize,
            count_include_pad: bool, ceil_mode: bool) -> Float;
        avg_pool1d_backward: (x: Float, grad: Float, kernel_size: usize, stride: usize,
            padding: usize, count_include_pad: bool, ceil_mode: bool) -> Float;
        avg_pool2d: (x: Float, kernel_size: [[usize; 2]], stride: [[usize; 2]],
            padding: [[usize; 2]], count_include_pad: bool, ceil_mode: bool) -> Float;
        avg_pool2d_backward: (x: Float, grad: Float, kernel_size: [[usize; 2]],
            stride: [[usize; 2]], padding: [[usize; 2]], count_include_pad: bool, ceil_mode: bool)
            -> Float;
        adaptive_avg_pool2d: (x: Float, output_size: [[usize; 2]]) -> Float;
        adaptive_avg_pool2d_backward, adaptive_avg_pool1d_backward:
            (x: Float, grad: Float) -> Float;
        adaptive_avg_pool1d: (x: Float, output_size: usize) -> Float;
        max_pool1d: (x: Float, kernel_size: usize, stride: usize, padding: usize, dilation: usize,
            ceil_mode: bool) -> Float;
        max_pool2d: (x: Float, kernel_size: [[usize; 2]], stride: [[usize; 2]],
            padding: [[usize; 2]], dilation: [[usize; 2]], ceil_mode: bool) -> Float;
        max_pool1d_with_indices: (x: Float, kernel_size: usize, stride: usize, padding: usize,
            dilation: usize, ceil_mode: bool)
            -> {MaxPool1dWithIndices: output: Float, indices: Int};
        max_pool1d_with_indices_backward: (x: Float, kernel_size: usize, stride: usize,
            padding: usize, dilation: usize, ceil_mode: bool, output_grad: Float, indices: Int)
            -> {MaxPool1dBackward: x_grad: Float};
        max_pool2d_with_indices: (x: Float, kernel_size: [[usize; 2]], stride: [[usize; 2]],
            padding: [[usize; 2]], dilation: [[usize; 2]], ceil_mode: bool)
            -> {MaxPool2dWithIndices: output: Float, indices: Int};
        max_pool2d_with_indices_backward: (x: Float, kernel_size: [[usize; 2]],
            stride: [[usize; 2]], padding: [[usize; 2]], dilation: [[usize; 2]], ceil_mode: bool,
            output_grad: Float, indices: Int) -> {MaxPool2dBackward: x_grad: Float};
        deform_conv2d_backward: (x: Float, offset: Float, weight: Float, mask: MaybeFloat,
            bias: MaybeFloat, output_grad: Float, options: [DeformConvOptions<2>]) ->
            {DeformConv2dBackward: x_grad: Float, offset_grad: Float, weight_grad: Float,
            mask_grad: MaybeFloat, bias_grad: MaybeFloat};
        interpolate: (x: Float, output_size: [[usize; 2]], options: InterpolateOptions) -> Float;
        interpolate_backward: (x: Float, grad: Float, output_size: [[usize; 2]],
            options: InterpolateOptions) -> Float;
        ctc_loss: (log_probs: Float, targets: Int, input_lengths: Int, target_lengths: Int,
            blank: usize) -> Float;
        ctc_loss_backward: (log_probs: Float, targets: Int, input_lengths: Int, target_lengths: Int,
            grad_loss: Float, blank: usize) -> Float;
        rfft: (signal: Float, dim: usize, n: [Option<usize>]) -> (Float, Float);
        irfft: (spectrum_re: Float, spectrum_im: Float, dim: usize, n: [Option<usize>]) -> Float;
    }

    implement! {
        linear: (x: Float, weight: Float, bias: MaybeFloat) -> Float =
            matmul::linear(x, weight, bias);
        linear_x_backward: (weight: Float, output_grad: Float) -> Float =
            matmul::linear_x_backward(weight, output_grad);
        linear_weight_backward: (x: Float, output_grad: Float) -> Float =
            matmul::linear_weight_backward(x, output_grad);
        attention: (query: Float, key: Float, value: Float, mask: [Option<BoolTensor<B>>],
            bias: MaybeFloat, options: AttentionModuleOptions) -> Float =
            attention::attention([query, key, value], mask, bias, options);
        conv2d: (x: Float, weight: Float, bias: MaybeFloat, options: [ConvOptions<2>]) -> Float =
            conv::conv([x, weight], bias, options, B::conv2d);
        conv3d: (x: Float, weight: Float, bias: MaybeFloat, options: [ConvOptions<3>]) -> Float =
            conv::conv([x, weight], bias, options, B::conv3d);
        layer_norm: (tensor: Float, gamma: Float, beta: MaybeFloat, epsilon: f64) -> Float =
            norm::layer_norm(tensor, gamma, beta, epsilon);
        embedding: (weights: Float, indices: Int) -> Float = lookup::embedding(weights, indices);
    }
}
