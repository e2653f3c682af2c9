//! Looks rows up in an offloaded table on the host, so that only they cross the link.

use burn_backend::tensor::{FloatTensor, IntTensor};
use burn_backend::{Backend, TensorMetadata, read_sync};
use burn_offload_core::tensor::Axes;

use super::{Aliasing, OffloadTensor, with_floats};
use crate::convert::into_data;

/// Runs `op`, which picks the rows of `table` that `indices` name.
pub(super) fn rows<B: Backend>(
    table: OffloadTensor<B>,
    indices: IntTensor<B>,
    op: impl FnOnce(FloatTensor<B>, IntTensor<B>) -> FloatTensor<B> + Send,
) -> OffloadTensor<B> {
    OffloadTensor::from_inner(match fetch(&table, &indices) {
        // The op still runs, over just those rows, so that its result is laid out as ever.
        Some((rows, renumbered)) => op(rows, renumbered),
        None => with_floats([table], Aliasing::Never, |[table]| op(table, indices)),
    })
}

/// The rows in the order of `indices`, with the indices that pick them in that order.
fn fetch<B: Backend>(
    table: &OffloadTensor<B>,
    indices: &IntTensor<B>,
) -> Option<(FloatTensor<B>, IntTensor<B>)> {
    let table = table.as_lazy()?;
    let is_as_stored = table.axes == Axes::default() && table.views.is_empty();
    let registered =
        table.weight.registration().filter(|_| is_as_stored && table.shape.num_dims() == 2)?;
    let count = indices.shape().num_elements();
    let bytes = (count * table.weight.host().layout().row_bytes()) as u64;
    let can_renumber = (count as u64) < 1 << (8 * indices.dtype().size() - 1);
    if count == 0 || !can_renumber || !registered.prefers_lookup(bytes) {
        return None;
    }

    let path = registered.path();
    let wanted = read_sync(B::int_into_data(indices.clone()))
        .unwrap_or_else(|error| panic!("could not read the indices into `{path}`: {error}"));
    let row = |index: i64| {
        let row = usize::try_from(index).ok().filter(|&row| row < table.shape[0]);
        row.unwrap_or_else(|| {
            panic!("index {index} is outside `{path}`, which has {} rows", table.shape[0])
        })
    };
    let rows = table.weight.host().rows(&wanted.iter().map(row).collect::<Vec<_>>());
    let rows = rows.unwrap_or_else(|error| panic!("could not look rows up in `{path}`: {error}"));
    registered.count_lookup(bytes);
    let renumbered = B::int_arange(0..count as i64, &table.device, indices.dtype().into());
    Some((
        B::float_from_data(into_data(rows), &table.device),
        B::int_reshape(renumbered, indices.shape()),
    ))
}
