//! Picks rows of a table, so that only they cross the link.

use burn::module::Param;
use burn::tensor::{Int, Tensor, module};
use burn_offload_core::runtime::Route;

use super::matrix::offloaded;
use crate::hook::Offloaded;
use crate::term::Change;
use crate::weight::{look_up, onload};

/// Burn's `embedding`. Unless the table is on the device anyway, the indices are read back and their
/// rows are uploaded like an activation.
///
/// # Panics
///
/// If the rows are looked up and an index is outside the table, or the table cannot be read.
pub fn embedding(table: &Param<Tensor<2>>, indices: Tensor<2, Int>) -> Tensor<3> {
    let has_rows = indices.shape().num_elements() > 0;
    let served = offloaded(table, &indices.device());
    let Some((weight, terms)) = served.filter(|it| has_rows && it.0.value.axes.order().is_none())
    else {
        return module::embedding(table.val(), indices);
    };
    Change::all_of(terms).fold(
        rows_of(weight, indices.clone()),
        |sum, Change { factors, scale }| {
            let rows = module::embedding(factors[0].clone(), indices.clone());
            sum + factors[1..].iter().fold(rows, |x, it| module::linear(x, it.clone(), None))
                * scale
        },
    )
}

fn rows_of(table: &Offloaded<2>, indices: Tensor<2, Int>) -> Tensor<3> {
    let (Offloaded { path, device, value, weight, .. }, [batch, count]) = (table, indices.dims());
    if weight.whole.route(batch * count, None) == Route::Whole {
        return module::embedding(onload(&weight.whole, &value.axes), indices);
    }
    let [len, width] = [0, 1].map(|axis| value.host.layout().shape[axis]);
    let row = |index: i64| {
        let row = usize::try_from(index).ok().filter(|&row| row < len);
        row.unwrap_or_else(|| panic!("index {index} is outside `{path}`, which has {len} rows"))
    };
    let wanted = Vec::from_iter(indices.into_data().iter().map(row));
    look_up::<2>(&weight.whole, value.host.rows(&wanted), device).reshape([batch, count, width])
}
