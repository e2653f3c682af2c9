//! Gathers the counters into a report.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use burn_backend::Backend;

use super::trace::Trace;
use super::{Runtime, State};
use crate::engine::ModelId;
use crate::storage::Pinning;
use crate::{ModelReport, Report};

#[derive(Default)]
pub(super) struct Totals {
    pub models: u64,
    pub peak_weight_bytes: u64,
    pub streamed_bytes: u64,
    pub transfers: u64,
    pub lookups: u64,
    pub temporary_copies: u64,
    pub stall: Duration,
}

impl<B: Backend> Runtime<B> {
    pub fn trace(&self) -> Option<Trace> {
        let mut state = self.state.lock();
        self.catch_up(&mut state);
        state.trace.clone()
    }

    pub fn report(&self) -> Report {
        let memory = self.transport.memory();
        let mut state = self.state.lock();
        self.catch_up(&mut state);
        let prediction = state.engine.prediction();
        let (engine, totals) = (&state.engine, &state.totals);
        let counters = engine.counters();
        let models: Vec<_> = state.models.keys().map(|&id| state.model_report(id)).collect();
        let sum = |field: fn(&ModelReport) -> u64| models.iter().map(field).sum();
        let tiers = state.tiers();
        let mut report = Report {
            transport: self.transport.kind(),
            model_bytes: sum(|model| model.model_bytes),
            stored_bytes: sum(|model| model.stored_bytes),
            saturated_values: sum(|model| model.saturated_values),
            unused_tensor_count: sum(|model| model.unused_tensors.len() as u64),
            budget_bytes: state.set_aside() + engine.budget(),
            weight_bytes: state.weight_bytes(),
            peak_weight_bytes: totals.peak_weight_bytes,
            kept_bytes: state.kept_bytes,
            resident_bytes: sum(|model| model.resident_bytes),
            scratch_bytes: state.scratch.reserved,
            window_bytes: engine.window_bytes(),
            host_bytes: sum(|model| model.host_bytes),
            host_budget_bytes: self.host.budget,
            peak_host_bytes: self.host.ledger.peak() + self.supply.staging.bytes.load(Relaxed),
            pinned_bytes: tiers.pinned,
            failed_pin_bytes: tiers.refused + self.supply.staging.refused_bytes.load(Relaxed),
            disk_bytes: tiers.disk,
            spilled_bytes: tiers.spilled,
            read_bytes: self.host.reads.bytes.load(Relaxed),
            direct_read_bytes: self.host.reads.direct_bytes.load(Relaxed),
            streamed_bytes: totals.streamed_bytes,
            transfers: totals.transfers,
            row_lookups: totals.lookups,
            prefetch_hits: counters.hits,
            prefetch_misses: counters.misses,
            wrong_guesses: counters.wrong_guesses,
            wasted_transfers: counters.wasted_copies,
            over_budget_allocations: counters.overflows + state.scratch.overflows,
            temporary_copies: totals.temporary_copies,
            plans: counters.plans,
            stall_seconds: totals.stall.as_secs_f64(),
            link_bytes_per_second: engine.measured_link_speed(),
            device_used_bytes: memory.map(|memory| memory.total - memory.free),
            device_total_bytes: memory.map(|memory| memory.total),
            predicted_step_seconds: None,
            measured_step_seconds: engine.measured_step().map(|step| step.as_secs_f64()),
            kernels: crate::kernels::launches::<B>(&self.device),
            limit: String::new(),
            models,
        };
        let streaming = engine.streaming();
        drop(state);

        // Forecasts take milliseconds, for which ops should not wait.
        report.predicted_step_seconds = prediction.as_ref().map(|it| it.step().as_secs_f64());
        report.limit = self.describe_limit(&report, prediction.as_ref(), streaming, &tiers);
        report
    }
}

impl<B: Backend> State<B> {
    fn model_report(&self, id: ModelId) -> ModelReport {
        let model = &self.models[&id];
        let mut report = ModelReport {
            name: model.name.clone(),
            model_bytes: model.kept_data_bytes,
            stored_bytes: model.kept_data_bytes,
            saturated_values: 0,
            kept_bytes: model.kept_bytes,
            resident_bytes: 0,
            offloaded_bytes: 0,
            host_bytes: 0,
            groups: 0,
            unused_tensors: model.unused_tensors.clone(),
        };
        for (&group, record) in self.groups.iter().filter(|(_, record)| record.model == id) {
            for item in &record.cargo.items {
                report.model_bytes += item.weight.form().ordinary_bytes().0;
                report.stored_bytes += item.weight.form().stored_bytes();
                report.saturated_values += item.weight.saturated;
                report.host_bytes += item.pages().map_or(0, |_| item.bytes());
            }
            report.groups += 1;
            match self.engine.is_resident(group) {
                true => report.resident_bytes += record.spec.bytes,
                false => report.offloaded_bytes += record.spec.bytes,
            }
        }
        report
    }

    fn tiers(&self) -> Tiers {
        let mut tiers = Tiers::default();
        for (&id, item) in
            self.groups.iter().flat_map(|(id, it)| it.cargo.items.iter().map(move |it| (id, it)))
        {
            let pages = item.pages();
            tiers.spilled += if item.weight.is_spilled() { item.bytes() } else { 0 };
            match pages.as_ref().map(|pages| pages.pinning()) {
                Some(Some(Pinning::Pinned { .. })) => tiers.pinned += item.bytes(),
                Some(Some(Pinning::Refused)) => tiers.refused += item.bytes(),
                Some(_) => {}
                None => tiers.disk += item.bytes(),
            }
            if self.engine.is_in_cycle(id) && !self.engine.is_resident(id) {
                tiers.streamed += item.bytes();
                let is_native = self.models[&self.groups[&id].model].has_native_storage;
                if is_native && item.weight.suits_lossless_packing() {
                    tiers.packable += item.bytes();
                }
                tiers.reads_every_step |= pages.is_none() && !self.groups[&id].cargo.is_cached();
            }
        }
        tiers
    }
}

#[derive(Default)]
pub(super) struct Tiers {
    pinned: u64,
    refused: u64,
    disk: u64,
    spilled: u64,
    /// The weights that every step brings in.
    pub streamed: u64,
    /// The part of them that lossless packing would shrink.
    pub packable: u64,
    pub reads_every_step: bool,
}
