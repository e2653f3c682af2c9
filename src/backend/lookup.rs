//! Picks rows of an offloaded weight by a tensor of indices, so that only they cross the link.

use burn_backend::ops::IntTensorOps;
use burn_backend::tensor::{FloatTensor, IntTensor};
use burn_backend::{Backend, TensorData, TensorMetadata, TensorPrimitive, read_sync};
use burn_offload_core::runtime::Route;

use super::{Aliasing, Lazy, OffloadBackend, OffloadTensor, matmul, slices, with_floats};
use crate::convert::into_data;
use crate::device::arrange;

/// For an `Embedding`.
pub(super) fn embedding<B: Backend>(
    table: OffloadTensor<B>,
    indices: IntTensor<B>,
) -> OffloadTensor<B> {
    if let Some(adapted) = table.as_adapted() {
        let rows = |table| embedding(table, indices.clone());
        let term = |[left, right]: [_; 2]| matmul::linear(rows(left), right, None);
        return adapted.add_terms(rows(adapted.shifted_base()), term);
    }
    pick(table, 0, indices, None, B::embedding)
}

pub(super) fn select<B: Backend>(
    weight: OffloadTensor<B>,
    axis: usize,
    indices: IntTensor<B>,
) -> OffloadTensor<B> {
    if let Some(adapted) = weight.as_adapted().filter(|it| it.base.rank() == 2) {
        let picked = |matrix| select(matrix, axis, indices.clone());
        return adapted.add_terms(picked(adapted.shifted_base()), |[left, right]| match axis {
            0 => matmul::matmul(picked(left), right),
            _ => matmul::matmul(left, picked(right)),
        });
    }
    pick(weight, axis, indices, Some(1), |rows, indices| B::float_select(rows, axis, indices))
}

/// Runs `op`, which picks what `indices` name of `axis`. With a `slice_length`, rows may be cached.
fn pick<B: Backend>(
    weight: OffloadTensor<B>,
    axis: usize,
    indices: IntTensor<B>,
    slice_length: Option<usize>,
    op: impl FnOnce(FloatTensor<B>, IntTensor<B>) -> FloatTensor<B> + Send,
) -> OffloadTensor<B> {
    let fetched = weight.as_lazy().and_then(|handle| fetch(handle, axis, &indices, slice_length));
    OffloadTensor::from_inner(match fetched {
        // The op still runs, over just those rows, so that its result is laid out as ever.
        Some((rows, renumbered)) => op(rows, renumbered),
        None => with_floats([weight], Aliasing::Never, |[weight]| op(weight, indices)),
    })
}

/// The rows that are wanted, with the indices that pick them there.
fn fetch<B: Backend>(
    handle: &Lazy<B>,
    axis: usize,
    indices: &IntTensor<B>,
    slice_length: Option<usize>,
) -> Option<(FloatTensor<B>, IntTensor<B>)> {
    let Lazy { weight, axes, views, shape, device } = handle;
    let is_first_stored_axis = axes.order().map_or(axis, |order| order[axis]) == 0;
    let registration = weight.registration()?;
    let count = indices.shape().num_elements();
    let can_renumber = (count as u64) < 1 << (8 * indices.dtype().size() - 1);
    if !is_first_stored_axis
        || !views.is_empty()
        || shape.num_dims() < 2
        || count == 0
        || !can_renumber
    {
        return None;
    }
    let route = registration.route(count, slice_length.filter(|_| !handle.has_moved()));
    if route == Route::Whole {
        return None;
    }

    let wanted = read::<B>(indices.clone(), shape[axis], weight.path());
    let (rows, renumbered) = match route {
        Route::Slices { budget } => {
            let mut distinct = wanted.clone();
            distinct.sort_unstable();
            distinct.dedup();
            let places = wanted.iter().map(|row| distinct.partition_point(|it| it < row) as i64);
            let places = TensorData::new(places.collect(), indices.shape());
            (
                slices::join(weight, &distinct, budget),
                B::int_from_data(places.convert_dtype(indices.dtype()), device),
            )
        }
        _ => {
            let rows = weight.host().rows(&wanted);
            let rows = rows.unwrap_or_else(|error| {
                panic!("could not look rows up in `{}`: {error}", weight.path())
            });
            registration.count_lookup(rows.bytes.len() as u64);
            let in_order = B::int_arange(0..count as i64, device, indices.dtype().into());
            (B::float_from_data(into_data(rows), device), B::int_reshape(in_order, indices.shape()))
        }
    };
    Some((arrange::<B>(TensorPrimitive::Float(rows), axes).tensor(), renumbered))
}

/// Waits for the indices into `path`, which has `len` rows.
fn read<B: Backend>(indices: IntTensor<B>, len: usize, path: &str) -> Vec<usize> {
    let indices = read_sync(OffloadBackend::<B>::int_into_data(indices))
        .unwrap_or_else(|error| panic!("could not read the indices into `{path}`: {error}"));
    let row = |index: i64| {
        let row = usize::try_from(index).ok().filter(|&row| row < len);
        row.unwrap_or_else(|| panic!("index {index} is outside `{path}`, which has {len} rows"))
    };
    indices.iter().map(row).collect()
}
