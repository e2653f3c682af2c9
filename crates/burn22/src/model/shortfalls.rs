//! Says what a model pays because a hook sees no ops.

use std::sync::{Arc, Weak};

use burn_offload_core::grouping::WeightInfo;
use burn_offload_core::runtime::Registration;
use parking_lot::Mutex;

use crate::Report;
use crate::device::Onloaded;

/// The tables and stacks that are offloaded, of which an op mostly needs only a part.
#[derive(Default)]
pub(crate) struct Shortfalls(Mutex<Vec<Weak<Registration<Onloaded>>>>);

impl Shortfalls {
    pub(super) fn note(&self, weight: &WeightInfo, registration: &Arc<Registration<Onloaded>>) {
        if weight.is_table || (weight.shape.len() > 2 && !weight.is_filter) {
            let mut weights = self.0.lock();
            weights.retain(|it| it.strong_count() > 0);
            weights.push(Arc::downgrade(registration));
        }
    }

    /// Sentences that each start with a space. `outlived` weights were held past their eviction.
    pub fn describe(&self, report: &Report, outlived: u64) -> String {
        let weights = self.0.lock().clone();
        let mut text = String::new();
        if let Some(weight) = weights.iter().find_map(Weak::upgrade)
            && report.budget_bytes < report.stored_bytes
        {
            text += &format!(
                " `{}` moves whole, even for an op on a few of its rows, as Burn 0.22 shows no ops.",
                weight.path()
            );
        }
        let once: u64 = report.models.iter().map(|it| it.resident_bytes + it.offloaded_bytes).sum();
        if report.step_streamed_bytes.is_some_and(|bytes| bytes > once) {
            text += " A step moves some weights twice: each `val()` does, even for `dims()`.";
        }
        if outlived > 0 {
            text += &format!(
                " {outlived} results of `val()` were held beyond the budget; call it just before each use."
            );
        }
        text
    }
}
