//! Gives an op only the slices that it takes of a weight's first stored axis.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use burn_backend::tensor::FloatTensor;
use burn_backend::{Backend, Shape, Slice, TensorPrimitive};
use burn_offload_core::runtime::Route;
use burn_offload_core::tensor::Axes;
use parking_lot::Mutex;

use super::lease::without_stealing;
use super::{Aliasing, Lazy, LeasedOperands, OffloadTensor, Operand, View, Weight};
use crate::device::{arrange, upload};

/// A range of a stack is cached one index at a time, and joined for its op, if it has no more
/// indices than this and takes no more than this part of the budget.
const MAX_JOINED: usize = 16;
const JOINED_SHARE_DIVISOR: u64 = 4;
/// Slices are fetched together while they take no more than this part of the budget.
const BATCH_SHARE_DIVISOR: u64 = 32;
/// Ranges that keep changing are no longer cached once they cover a weight this many times.
const MAX_OVERLAP: usize = 2;

/// The slices that ops have taken of a weight, by their range.
pub(super) struct Slices<B: Backend>(Mutex<HashMap<Range<usize>, Arc<Weight<B>>>>);

impl<B: Backend> Default for Slices<B> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

/// What an op gets in place of a handle.
pub(super) struct Narrowed<B: Backend> {
    pub handle: Lazy<B>,
    /// If present, the handle's views apply to this tensor instead of its weight.
    pub tensor: Option<TensorPrimitive<B>>,
}

/// Returns `None` if the op is to have the whole weight.
pub(super) fn narrow<B: Backend>(handle: &Lazy<B>) -> Option<Narrowed<B>> {
    let Lazy { weight, axes, .. } = handle;
    let registration = weight.registration().filter(|_| !handle.has_moved())?;
    let uploaded = |handle: Lazy<B>, range: Option<Range<usize>>| {
        let tensor = Some(arrange::<B>(look_up(weight, range), axes));
        Some(Narrowed { handle, tensor })
    };
    if !registration.is_divisible() {
        // An op on a bias must not lease its group if the matrix in that group is too large for the
        // budget.
        return registration.is_in_oversized_group().then(|| uploaded(handle.clone(), None))?;
    }

    let Cut { view, axis, range, step } = Cut::of(handle)?;
    let (stored, count) =
        (&weight.host().layout().shape, range.len().div_ceil(step.unsigned_abs()));
    let covering = aligned(weight, range.clone());
    let is_cacheable = stored.len() > 2 || has_room_for(weight, &covering);
    let rebased = |handle: Lazy<B>, slice: Slice| with_slice(handle, view, axis, slice);
    let (start, end) = (range.start - covering.start, range.end - covering.start);
    let within = Slice::new(start as isize, Some(end as isize), step);

    let budget = match registration.route(range.len(), is_cacheable.then_some(range.len())) {
        Route::Whole => return None,
        Route::Lookup => return uploaded(rebased(handle.clone(), within), Some(covering)),
        Route::Slices { budget } => budget,
    };
    let bytes = (weight.host().layout().data_bytes() / stored[0] * count) as u64;
    let is_small = count <= MAX_JOINED && bytes <= budget / JOINED_SHARE_DIVISOR;
    if stored.len() > 2 && range.len() > 1 && (is_small || step.abs() > 1) {
        let indices = match step > 0 {
            true => Vec::from_iter(range.step_by(step.unsigned_abs())),
            false => Vec::from_iter(range.rev().step_by(step.unsigned_abs())),
        };
        registration.count_temporary_copy();
        let tensor =
            Some(arrange::<B>(TensorPrimitive::Float(join(weight, &indices, budget)), axes));
        return Some(Narrowed { handle: rebased(handle.clone(), Slice::full()), tensor });
    }
    if range.len() > 1 && !has_room_for(weight, &covering) {
        return uploaded(rebased(handle.clone(), within), Some(covering));
    }
    let within = if range == covering && step == 1 { Slice::full() } else { within };
    let handle = Lazy { weight: slice(weight, covering), ..handle.clone() };
    Some(Narrowed { handle: rebased(handle, within), tensor: None })
}

/// A new tensor of these indices of the first axis, with its axes as stored.
pub(super) fn join<B: Backend>(
    weight: &Weight<B>,
    indices: &[usize],
    budget: u64,
) -> FloatTensor<B> {
    let layout = weight.host().layout();
    let mut shape = Shape::from(layout.shape.to_vec());
    shape[0] = indices.len();
    let one = |&index: &usize| {
        let covering = aligned(weight, index..index + 1);
        let handle = Lazy::new(slice(weight, covering.clone()), Axes::default());
        let within = View::Slice(vec![Slice::index((index - covering.start) as isize)]);
        OffloadTensor::lazy(if covering.len() > 1 { handle.with_view(within) } else { handle })
    };
    let slice_bytes = layout.with_length(0, weight.host().form().granule(0)).device_bytes();
    let batch = (budget / BATCH_SHARE_DIVISOR / slice_bytes).max(1) as usize;

    let empty = B::float_empty(shape.clone(), weight.device(), (*weight.dtype()).into());
    let mut place = Vec::from_iter(shape.iter().map(|&len| Slice::from(0..len)));
    (0..).step_by(batch).zip(indices.chunks(batch)).fold(empty, |joined, (first, indices)| {
        let slices = Vec::from_iter(indices.iter().map(one));
        LeasedOperands::of(slices.iter().map(Operand::Float), Aliasing::Never).run(|operands| {
            (first..).zip(slices).fold(joined, |joined, (index, slice)| {
                place[0] = Slice::from(index..index + 1);
                B::float_slice_assign(joined, &place, operands.take(slice))
            })
        })
    })
}

/// The first of a handle's views that takes only part of the first stored axis.
struct Cut {
    view: usize,
    /// Where the handle shows that axis.
    axis: usize,
    range: Range<usize>,
    step: isize,
}

impl Cut {
    /// Returns `None` if any view but a slice comes before it.
    fn of<B: Backend>(handle: &Lazy<B>) -> Option<Self> {
        let axis = handle.axes.order().map_or(Some(0), |it| it.iter().position(|&it| it == 0))?;
        let len = handle.weight.host().layout().shape[0];
        for (view, taken) in handle.views.iter().enumerate() {
            let View::Slice(slices) = taken else { return None };
            let Some(slice) = slices.get(axis) else { continue };
            let (range, step) = (slice.to_range(len), slice.step);
            if range.len() < len || step != 1 {
                return (!range.is_empty()).then_some(Self { view, axis, range, step });
            }
        }
        None
    }
}

/// Changes the range that one view takes of one axis, so that the handle fits a slice of its
/// weight. Earlier views must take all of that axis.
fn with_slice<B: Backend>(mut handle: Lazy<B>, view: usize, axis: usize, slice: Slice) -> Lazy<B> {
    for (index, taken) in handle.views[..=view].iter_mut().enumerate() {
        if let View::Slice(slices) = taken
            && let Some(own) = slices.get_mut(axis)
        {
            *own = if index == view { slice } else { Slice::full() };
        }
    }
    // A view that now takes everything would only cost the backend an op.
    let shape = handle.axes.arrange(&handle.weight.host().layout().shape);
    let is_everything = |(it, &len): (&Slice, _)| it.step == 1 && it.to_range(len).len() == len;
    if let View::Slice(slices) = &handle.views[0]
        && (view > 0 || slice == Slice::full())
        && slices.iter().zip(&shape).all(is_everything)
    {
        handle.views.remove(0);
    }
    handle
}

/// Widens a range of the first axis to the blocks that share a scale.
fn aligned<B: Backend>(weight: &Weight<B>, range: Range<usize>) -> Range<usize> {
    let (granule, len) = (weight.host().form().granule(0), weight.host().layout().shape[0]);
    range.start / granule * granule..range.end.next_multiple_of(granule).min(len)
}

fn has_room_for<B: Backend>(weight: &Weight<B>, range: &Range<usize>) -> bool {
    let slices = weight.slices.0.lock();
    slices.contains_key(range)
        || slices.keys().map(Range::len).sum::<usize>()
            < MAX_OVERLAP * weight.host().layout().shape[0]
}

fn slice<B: Backend>(weight: &Weight<B>, range: Range<usize>) -> Arc<Weight<B>> {
    let make = |range: &Range<usize>| {
        let made = weight.registration().expect("it was routed to slices").slice(range.clone());
        let made =
            made.unwrap_or_else(|error| panic!("could not slice `{}`: {error}", weight.path()));
        Weight::registered(made, weight.device())
    };
    weight.slices.0.lock().entry(range).or_insert_with_key(make).clone()
}

/// Uploads a range of the first axis, or all of it, as an ordinary tensor.
fn look_up<B: Backend>(weight: &Weight<B>, range: Option<Range<usize>>) -> TensorPrimitive<B> {
    let host = weight.host();
    let rows = without_stealing(|| {
        range.map_or_else(|| host.to_data(), |it| host.slice(0, it)?.to_data())
    });
    let rows = rows
        .unwrap_or_else(|error| panic!("could not look rows up in `{}`: {error}", weight.path()));
    weight.registration().inspect(|it| it.count_lookup(rows.bytes.len() as u64));
    upload(rows, weight.device())
}
