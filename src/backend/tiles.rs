//! Cuts a matrix that is too large for the budget, or to be expanded at once, into tiles for a matmul
//! that takes one at a time.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use burn_backend::{Backend, Shape};
use burn_offload_core::grouping::MAX_EXPANSION;
use parking_lot::Mutex;

use super::own_kernels::is_rounded;
use super::{Lazy, OffloadTensor, View, Weight};
use crate::kernels;

/// The axis of a matmul's operand that its output has too.
#[derive(Clone, Copy)]
pub(super) enum Outputs {
    Rows = 0,
    Columns = 1,
}

/// A matrix's tiles along each stored axis, once a matmul has wanted them.
pub(super) struct Tiles<B: Backend> {
    by_axis: Mutex<[Vec<Arc<Weight<B>>>; 2]>,
    /// Whether the runtime has been told to cut it whatever the budget.
    are_preferred: AtomicBool,
}

impl<B: Backend> Default for Tiles<B> {
    fn default() -> Self {
        Self { by_axis: Mutex::default(), are_preferred: false.into() }
    }
}

/// Each tile of `operand` with its range of outputs. Returns `None` unless it must and can be cut.
pub(super) fn of<B: Backend>(
    operand: &OffloadTensor<B>,
    outputs: Outputs,
) -> Option<Vec<(Range<usize>, OffloadTensor<B>)>> {
    let handle = operand.as_lazy().filter(|handle| !handle.has_moved())?;
    let (weight, registration) = (&handle.weight, handle.weight.registration()?);
    if weight.host().layout().device_bytes() > MAX_EXPANSION && is_rounded(operand) {
        // Burn's kernels can round tiles differently, so under them a matrix that fits stays whole.
        let are_preferred =
            kernels::reads_rounded::<B>(&handle.device) && stored_axes(handle).is_some();
        if weight.tiles.are_preferred.swap(are_preferred, Relaxed) != are_preferred {
            registration.prefer_tiles(are_preferred);
        }
    }
    if !registration.is_in_oversized_group() {
        // The budget may have grown.
        *weight.tiles.by_axis.lock() = Default::default();
        return None;
    }
    let axis = stored_axes(handle)?[outputs as usize];
    let (length, length_of) =
        (registration.tile_length(axis)?, |it: &Weight<B>| it.host().layout().shape[axis]);
    let tiles = &mut weight.tiles.by_axis.lock()[axis];
    if tiles.first().is_none_or(|first| length_of(first) != length) {
        let made = registration.tiles(axis, length);
        let made = made.unwrap_or_else(|error| {
            panic!("could not cut `{}` into tiles: {error}", weight.path())
        });
        *tiles = made.into_iter().map(|it| Weight::registered(it, weight.device())).collect();
    }
    let place = |(start, tile): (usize, &Arc<Weight<B>>)| {
        (start..start + length_of(tile), OffloadTensor::lazy(with_views_of(handle, tile)))
    };
    Some((0..).step_by(length).zip(tiles.iter()).map(place).collect())
}

/// The stored axes that are the handle's last two, if its views do no more than transpose a matrix
/// and give it axes for a batch.
fn stored_axes<B: Backend>(handle: &Lazy<B>) -> Option<[usize; 2]> {
    let stored = &handle.weight.host().layout().shape;
    (stored.len() == 2).then_some(())?;
    let (mut axes, mut rank): ([usize; 2], _) = (handle.axes.arrange(&[0, 1]).try_into().ok()?, 2);
    for view in &handle.views {
        match view {
            View::Reshape(shape) | View::Expand(shape) => {
                shape.ends_with(&axes.map(|axis| stored[axis])).then_some(())?;
                rank = shape.num_dims();
            }
            _ => {
                let order = view.permutation(rank)?;
                let [first, second] = order.last_chunk()?.map(|it| it.checked_sub(rank - 2));
                axes = [axes[first?], axes[second?]];
            }
        }
    }
    Some(axes)
}

/// The same views give the backend the same strides, and so the same kernels.
fn with_views_of<B: Backend>(handle: &Lazy<B>, tile: &Arc<Weight<B>>) -> Lazy<B> {
    handle.views.iter().fold(Lazy::new(tile.clone(), handle.axes.clone()), |tile, view| {
        let matrix = &tile.shape[tile.shape.num_dims() - 2..];
        let fitted = |shape: &Shape| [&shape[..shape.num_dims() - 2], matrix].concat().into();
        tile.with_view(match view {
            View::Reshape(shape) => View::Reshape(fitted(shape)),
            View::Expand(shape) => View::Expand(fitted(shape)),
            permutation => permutation.clone(),
        })
    })
}
