//! A product with a matrix, which moves whole, in tiles, or as a slice of a stack.

use burn::module::Param;
use burn::tensor::Tensor;
use burn_offload_core::grouping::MAX_EXPANSION;
use burn_offload_core::runtime::Route;

use super::matrix::{Matrix, Source, offloaded};
use super::product::{Operand, dense, reads_packed};
use crate::convert::arrange;
use crate::hook::Offloaded;
use crate::term::Change;
use crate::weight::look_up;

/// `x × weight + bias`, with `weight` as `[in, out]`.
///
/// A matrix that is larger than the budget runs in tiles. For a few rows, one in a format that rounds
/// is read as it is stored, and the sums then run in another order than Burn's.
///
/// # Panics
///
/// If the shapes disagree, or the weight cannot be brought onto the device.
pub fn linear<'a, const D: usize>(
    x: Tensor<D>,
    weight: impl Into<Matrix<'a>>,
    bias: Option<&Param<Tensor<1>>>,
) -> Tensor<D> {
    let (matrix, device, bias) = (weight.into(), x.device(), bias.map(Param::val));
    let (dims, input) = (matrix.dims(), x.dims());
    assert!(input[D - 1] == dims[0], "an input of {input:?} does not fit a weight of {dims:?}");
    match matrix.source {
        Source::Whole(param) => {
            if let Some((weight, terms)) = offloaded(param, &device) {
                let base = with_matrix(x.clone(), weight, matrix.is_transposed, bias);
                return Change::all_of(terms).fold(base, |sum, change| {
                    let change = if matrix.is_transposed { change.transposed() } else { change };
                    let apply = |x, factor| dense(x, factor, None);
                    sum + change.factors.into_iter().fold(x.clone(), apply) * change.scale
                });
            }
        }
        Source::InStack(param, index) => {
            if let Some((stack, [])) = offloaded(param, &device)
                && stack.value.axes.order().is_none_or(|order| order[0] == 0)
            {
                return with_slice(x, stack, index, matrix.is_transposed, bias);
            }
        }
    }
    dense(x, matrix.val(), bias)
}

fn with_matrix<const D: usize>(
    x: Tensor<D>,
    Offloaded { weight, value, device, .. }: &Offloaded<2>,
    is_transposed: bool,
    bias: Option<Tensor<1>>,
) -> Tensor<D> {
    let axes = if is_transposed { value.axes.then(&[1, 0]) } else { value.axes.clone() };
    let form = value.host.form();
    if form.layout.device_bytes() > MAX_EXPANSION && reads_packed(form, device) {
        weight.prefer_tiles();
    }
    let outputs_axis = axes.arrange(&[0, 1])[1];
    let Some(tiles) = weight.tiles(outputs_axis) else {
        return Operand::<2> { weight: &weight.whole, axes, index: None }.times(x, bias);
    };
    let mut start = 0;
    let products = tiles.iter().map(|tile| {
        let len = tile.host().layout().shape[outputs_axis];
        // A bias of one value is broadcast.
        let own = |it: Tensor<1>| if it.dims() == [1] { it } else { it.narrow(0, start, len) };
        let bias = bias.clone().map(own);
        start += len;
        Operand::<2> { weight: tile, axes: axes.clone(), index: None }.times(x.clone(), bias)
    });
    Tensor::cat(products.collect(), D - 1)
}

fn with_slice<const D: usize>(
    x: Tensor<D>,
    Offloaded { weight, value, device, .. }: &Offloaded<3>,
    index: usize,
    is_transposed: bool,
    bias: Option<Tensor<1>>,
) -> Tensor<D> {
    let axes = if is_transposed { value.axes.then(&[0, 2, 1]) } else { value.axes.clone() };
    match weight.whole.route(1, Some(1)) {
        Route::Whole => {
            Operand::<3> { weight: &weight.whole, axes, index: Some(index) }.times(x, bias)
        }
        Route::Slices { .. } => {
            // Indices that share a scale move together.
            let (granule, len) = (value.host.form().granule(0), value.host.layout().shape[0]);
            let start = index / granule * granule;
            let slice = weight.slice(start..len.min(start + granule));
            Operand::<3> { weight: &slice, axes, index: Some(index - start) }.times(x, bias)
        }
        Route::Lookup => {
            let slice = look_up::<3>(&weight.whole, value.host.rows(&[index]), device);
            dense(x, arrange(slice, &axes).squeeze_dim(0), bias)
        }
    }
}
