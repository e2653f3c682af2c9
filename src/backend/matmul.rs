//! Matmuls, and the cases in which Fusion must leave them alone.

use burn_backend::ops::FloatTensorOps;
use burn_backend::tensor::FloatTensor;
use burn_backend::{Backend, Slice, TensorMetadata, TensorPrimitive};

use super::few_rows;
use super::own_kernels::{Product, is_rounded};
use super::tiles::{self, Outputs};
use super::{
    Aliasing, LeasedOperands, OffloadBackend, OffloadQuantizedTensor, OffloadTensor, Operand,
    Origin, View, with_floats,
};
use crate::kernels;

type Primitive<B> = TensorPrimitive<OffloadBackend<B>>;

/// From this K on, writing a matmul's result to memory costs only a few percent of computing it.
const MIN_K: usize = 2048;
/// Multiply-adds, below which the extra launch would show.
const MIN_WORK: u64 = 1 << 33;

pub(super) fn matmul<B: Backend>(lhs: OffloadTensor<B>, rhs: OffloadTensor<B>) -> OffloadTensor<B> {
    if let Some(adapted) = rhs.as_adapted() {
        return adapted.linear(&lhs, None, |base| matmul(lhs.clone(), base));
    }
    if let Some(adapted) = lhs.as_adapted() {
        return adapted.times(rhs);
    }
    if let Some(tiles) = tiles::of(&rhs, Outputs::Columns) {
        return join(
            tiles.into_iter().map(|(_, tile)| matmul(lhs.clone(), tile)),
            Outputs::Columns,
        );
    }
    if let Some(tiles) = tiles::of(&lhs, Outputs::Rows) {
        return join(tiles.into_iter().map(|(_, tile)| matmul(tile, rhs.clone())), Outputs::Rows);
    }
    if is_rounded(&lhs) && rhs.as_lazy().is_none() {
        // A packed weight times a few columns is the transpose of a few rows times that weight.
        let [x, weight] = [rhs.clone(), lhs.clone()].map(OffloadBackend::float_transpose);
        if let Some(product) = Product::of(&x, &weight, None).filter(Product::reads_packed) {
            return OffloadBackend::float_transpose(product.run(x, weight, None));
        }
    }
    if let Some(product) = Product::of(&lhs, &rhs, None) {
        return product.run(lhs, rhs, None);
    }
    let operands =
        LeasedOperands::of([&lhs, &rhs].into_iter().map(Operand::Float), Aliasing::Never);
    let stays_alone = may_be_wrong_if_fused(&lhs, &rhs) || is_faster_alone(&lhs, &rhs);
    let multiply =
        if few_rows::suits(&lhs, &rhs) { few_rows::matmul::<B> } else { B::float_matmul };
    let output = operands.run(|operands| multiply(operands.take(lhs), operands.take(rhs)));
    OffloadTensor::from_inner(if stays_alone { end_chain::<B>(output) } else { output })
}

pub(super) fn q_matmul<B: Backend>(lhs: Primitive<B>, rhs: Primitive<B>) -> Primitive<B> {
    let stays_alone = has_vector(&lhs, &rhs);
    let operands = LeasedOperands::of([&lhs, &rhs].into_iter().map(Operand::of), Aliasing::Never);
    match operands.run(|operands| B::q_matmul(operands.take_either(lhs), operands.take_either(rhs)))
    {
        TensorPrimitive::Float(mut output) => {
            if stays_alone && is_fused::<B>(&B::float_device(&output)) {
                output = end_chain::<B>(output);
            }
            TensorPrimitive::Float(OffloadTensor::from_inner(output))
        }
        TensorPrimitive::QFloat(mut output) => {
            if stays_alone && is_fused::<B>(&B::q_device(&output)) {
                let same_order: Vec<_> = (0..output.rank()).collect();
                output = B::q_permute(output, &same_order);
            }
            TensorPrimitive::QFloat(OffloadQuantizedTensor::from_inner(output))
        }
    }
}

pub(super) fn linear<B: Backend>(
    x: OffloadTensor<B>,
    weight: OffloadTensor<B>,
    bias: Option<OffloadTensor<B>>,
) -> OffloadTensor<B> {
    if let Some(adapted) = weight.as_adapted() {
        return adapted.linear(&x, bias.as_ref(), |base| linear(x.clone(), base, bias.clone()));
    }
    if let Some(tiles) = tiles::of(&weight, Outputs::Columns) {
        let outputs = tiles.into_iter().map(|(columns, tile)| {
            let own = View::Slice(vec![Slice::from(columns)]);
            // A bias of one value is broadcast.
            let own = |bias: OffloadTensor<B>| match bias.shape().num_elements() {
                1 => bias,
                _ => bias.view(own),
            };
            linear(x.clone(), tile, bias.clone().map(own))
        });
        return join(outputs, Outputs::Columns);
    }
    if let Some(product) = Product::of(&x, &weight, bias.as_ref()) {
        return product.run(x, weight, bias);
    }
    let operands = LeasedOperands::of(
        [&x, &weight].into_iter().chain(&bias).map(Operand::Float),
        Aliasing::Never,
    );
    let stays_alone = may_be_wrong_if_fused(&x, &weight) || is_faster_alone(&x, &weight);
    let has_few_rows = few_rows::suits(&x, &weight);
    OffloadTensor::from_inner(operands.run(|operands| {
        let (x, weight, bias) =
            (operands.take(x), operands.take(weight), bias.map(|it| operands.take(it)));
        let output = match (has_few_rows, stays_alone) {
            (true, _) => few_rows::matmul::<B>(x, weight),
            (false, true) => end_chain::<B>(B::linear(x, weight, None)),
            (false, false) => return B::linear(x, weight, bias),
        };
        let Some(bias) = bias else { return output };
        let mut row = vec![1; output.rank() - 1];
        row.push(bias.shape().num_elements());
        B::float_add(output, B::float_reshape(bias, row.into()))
    }))
}

/// This multiplies by the weight's transpose, so any matmul with a vector is taken to be at risk.
pub(super) fn linear_x_backward<B: Backend>(
    weight: OffloadTensor<B>,
    output_grad: OffloadTensor<B>,
) -> OffloadTensor<B> {
    if weight.as_adapted().is_some() {
        return linear(output_grad, OffloadBackend::float_transpose(weight), None);
    }
    if let Some(tiles) = tiles::of(&weight, Outputs::Rows) {
        let outputs =
            tiles.into_iter().map(|(_, tile)| linear_x_backward(tile, output_grad.clone()));
        return join(outputs, Outputs::Columns);
    }
    let has_vector = rows(&output_grad) == Some(1) || rows(&weight) == Some(1);
    let stays_alone = has_vector && is_fused::<B>(&weight.device());
    let output = with_floats([weight, output_grad], Aliasing::Never, |[weight, grad]| {
        B::linear_x_backward(weight, grad)
    });
    OffloadTensor::from_inner(if stays_alone { end_chain::<B>(output) } else { output })
}

/// Burn follows this matmul with sums over the batch. If Fusion could get that wrong, the two run
/// separately here.
pub(super) fn linear_weight_backward<B: Backend>(
    x: OffloadTensor<B>,
    output_grad: OffloadTensor<B>,
) -> OffloadTensor<B> {
    let shape @ [inputs, outputs] = [&x, &output_grad].map(|it| columns(it).unwrap_or(0));
    if (inputs != 1 && outputs != 1) || !is_fused::<B>(&x.device()) {
        return OffloadTensor::from_inner(with_floats(
            [x, output_grad],
            Aliasing::Never,
            |[x, grad]| B::linear_weight_backward(x, grad),
        ));
    }
    let outputs = matmul(OffloadBackend::float_transpose(x), output_grad);
    let sum = (0..outputs.rank() - 2).fold(outputs, OffloadBackend::float_sum_dim);
    OffloadBackend::float_reshape(sum, shape.into())
}

/// Joins the matmuls with a matrix's tiles.
fn join<B: Backend>(
    outputs: impl Iterator<Item = OffloadTensor<B>>,
    along: Outputs,
) -> OffloadTensor<B> {
    let outputs = Vec::from_iter(outputs);
    let axis = outputs[0].rank() + along as usize - 2;
    OffloadBackend::float_cat(outputs, axis)
}

/// Burn 0.21's autotune can pick `fused_gemv_unit_perpendicular` for any matmul with a vector,
/// but that kernel is right only for one row times a row-major matrix. Backends hide their
/// strides, so only a weight is known to be row-major.
fn may_be_wrong_if_fused<B: Backend>(lhs: &OffloadTensor<B>, rhs: &OffloadTensor<B>) -> bool {
    let is_suited = || rows(lhs) == Some(1) && rhs.origin() == Origin::Weight;
    has_vector(lhs, rhs) && !is_suited() && is_fused::<B>(&rhs.device())
}

fn has_vector(lhs: &impl TensorMetadata, rhs: &impl TensorMetadata) -> bool {
    rows(lhs) == Some(1) || columns(rhs) == Some(1)
}

fn rows(matrix: &impl TensorMetadata) -> Option<usize> {
    matrix.shape().iter().nth_back(1).copied()
}

fn columns(matrix: &impl TensorMetadata) -> Option<usize> {
    matrix.shape().last().copied()
}

/// By name, which also finds Fusion under other decorators and for every runtime.
fn is_fused<B: Backend>(device: &B::Device) -> bool {
    B::name(device).contains("fusion")
}

/// Fusion cannot join a permutation with anything, and this one moves nothing.
fn end_chain<B: Backend>(output: FloatTensor<B>) -> FloatTensor<B> {
    let same_order: Vec<_> = (0..output.rank()).collect();
    B::float_permute(output, &same_order)
}

/// On some devices a large matmul gets a much faster kernel if nothing is joined with it.
fn is_faster_alone<B: Backend>(lhs: &OffloadTensor<B>, rhs: &OffloadTensor<B>) -> bool {
    let is_offloaded = lhs.as_lazy().or(rhs.as_lazy()).is_some();
    is_offloaded
        && is_large(lhs, rhs)
        && kernels::are_burns_matmuls_faster_unfused::<B>(&rhs.device())
}

fn is_large(lhs: &impl TensorMetadata, rhs: &impl TensorMetadata) -> bool {
    let (lhs, rhs) = (lhs.shape(), rhs.shape());
    let (Some(&k), Some(&width)) = (lhs.last(), rhs.last()) else { return false };
    k >= MIN_K && lhs.num_elements() as u64 * width as u64 >= MIN_WORK
}
