//! Says what a model pays because a hook sees no ops.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use burn_offload_core::grouping::WeightInfo;
use parking_lot::Mutex;

use crate::Report;
use crate::weight::Weight;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Matrix,
    Table,
    Stack,
}

/// The offloaded weights that an explicit op could take.
#[derive(Default)]
pub(crate) struct Shortfalls(Mutex<Vec<(Weak<Weight>, Kind)>>);

impl Shortfalls {
    pub(super) fn note(&self, info: &WeightInfo, weight: &Arc<Weight>) {
        let kind = match info.shape.len() {
            _ if info.is_filter || weight.whole.host().form().is_quantized() => return,
            _ if info.is_table => Kind::Table,
            2 => Kind::Matrix,
            3 if info.shape[0] > 1 => Kind::Stack,
            _ => return,
        };
        self.0.lock().push((Arc::downgrade(weight), kind));
    }

    pub(super) fn forget_dropped(&self) {
        self.0.lock().retain(|it| it.0.strong_count() > 0);
    }

    /// Sentences that each start with a space. `outlived` weights were held past their eviction.
    pub fn describe(&self, report: &Report, outlived: u64) -> String {
        let weights = self.0.lock().clone();
        let weights = weights.into_iter().filter_map(|(it, kind)| Some((it.upgrade()?, kind)));
        let weights = Vec::from_iter(weights.filter(|it| it.0.was_taken_whole.load(Relaxed)));
        let streams = report.budget_bytes < report.stored_bytes;
        let mut text = String::new();
        let mut advise = |applies: &dyn Fn(&Weight, Kind) -> bool, cost: &str| {
            if let Some((weight, kind)) = weights.iter().find(|it| applies(&it.0, it.1)) {
                let op = match kind {
                    Kind::Matrix => "linear",
                    Kind::Table => "embedding",
                    Kind::Stack => "routed_experts",
                };
                text +=
                    &format!(" `{}` {cost} at each `val()`; use `ops::{op}`.", weight.whole.path());
            }
        };
        advise(&|it, _| it.whole.is_in_oversized_group(), "goes beyond the budget");
        advise(
            &|it, kind| streams && kind != Kind::Matrix && !it.whole.is_in_oversized_group(),
            "moves whole",
        );
        let rounds = |it: &Weight| it.whole.host().form().codec().is_some_and(|it| it.rounds());
        advise(&|it, kind| kind == Kind::Matrix && rounds(it), "is expanded");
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
