//! Gathers the parts' counters into a report.

use super::advice;
use super::banks::{BankTotals, Banks};
use super::executor::Executor;
use super::registry::{Registry, Tiers};
use super::scratch::Scratch;
use super::stats::Stats;
use crate::device::{DeviceMemory, Tensor};
use crate::engine::{CacheSummary, Engine, Prediction, Streaming};
use crate::{ModelReport, Report};

pub(super) struct Parts<'a, T: Tensor> {
    pub engine: &'a Engine,
    pub banks: &'a Banks<T>,
    pub registry: &'a Registry,
    pub scratch: &'a Scratch,
    pub stats: &'a Stats,
    pub executor: &'a Executor<T>,
}

/// A report without the fields that take time to work out, and what those need.
pub(super) struct Snapshot {
    report: Report,
    prediction: Option<Prediction>,
    cache: Option<CacheSummary>,
    banks: Option<BankTotals>,
    streaming: Streaming,
    tiers: Tiers,
    group_bytes: u64,
}

impl Snapshot {
    pub fn of<T: Tensor>(
        parts: Parts<T>,
        memory: Option<DeviceMemory>,
        prediction: Option<Prediction>,
    ) -> Self {
        let Parts { engine, banks, registry, scratch, stats, executor } = parts;
        let (totals, counters, host, staging) =
            (stats.totals(), engine.counters(), executor.host(), executor.staging());
        let (models, tiers, kept_bytes) =
            (registry.model_reports(engine), registry.tiers(engine), registry.kept_bytes());
        let sum = |field: fn(&ModelReport) -> u64| models.iter().map(field).sum();
        let cache = engine.memory().cache_summary(engine.groups());
        let mut report = Report {
            transport: executor.capabilities().transport,
            model_bytes: sum(|model| model.model_bytes),
            stored_bytes: sum(|model| model.stored_bytes),
            saturated_values: sum(|model| model.saturated_values),
            unused_tensor_count: sum(|model| model.unused_tensors.len() as u64),
            budget_bytes: kept_bytes
                + scratch.reserved()
                + engine.memory().budget()
                + banks.share(),
            weight_bytes: kept_bytes + scratch.in_use() + executor.block_bytes(),
            peak_weight_bytes: totals.peak_weight_bytes,
            kept_bytes,
            resident_bytes: sum(|model| model.resident_bytes),
            scratch_bytes: scratch.reserved(),
            window_bytes: engine.memory().window_bytes(),
            cache_bytes: cache.map_or(0, |cache| cache.cached_bytes),
            host_bytes: sum(|model| model.host_bytes),
            host_budget_bytes: host.budget,
            peak_host_bytes: host.quota.peak() + staging.bytes(),
            pinned_bytes: tiers.pinned,
            failed_pin_bytes: tiers.refused + staging.refused_bytes(),
            disk_bytes: tiers.disk,
            spilled_bytes: tiers.spilled,
            read_bytes: host.reads.bytes(),
            direct_read_bytes: host.reads.direct_bytes(),
            streamed_bytes: totals.streamed_bytes,
            step_streamed_bytes: engine.traffic().bytes_per_step(),
            cache_hit_rate: cache.map(|cache| cache.hit_rate),
            transfers: totals.transfers,
            row_lookups: totals.lookups,
            prefetch_hits: counters.hits,
            prefetch_misses: counters.misses,
            wrong_guesses: counters.wrong_guesses,
            wasted_transfers: counters.wasted_copies,
            over_budget_allocations: counters.overflows + scratch.overflows(),
            temporary_copies: totals.temporary_copies,
            plans: counters.plans,
            stall_seconds: totals.stall.as_secs_f64(),
            link_bytes_per_second: engine.timing().measured_link_speed(),
            device_used_bytes: memory.map(|memory| memory.total - memory.free),
            device_total_bytes: memory.map(|memory| memory.total),
            predicted_step_seconds: None,
            measured_step_seconds: engine.timing().typical_step().map(|step| step.as_secs_f64()),
            kernels: Default::default(),
            limit: String::new(),
            models,
        };
        let banks = banks.totals().inspect(|banks| add_banks(&mut report, banks));
        Self {
            report,
            // A prediction leaves out the cache's misses, and so would be wrong where there is a
            // cache.
            prediction: prediction.filter(|_| cache.is_none() && banks.is_none()),
            cache,
            banks,
            streaming: engine.streaming(),
            tiers,
            group_bytes: registry.device_bytes(),
        }
    }

    pub fn into_report(self) -> Report {
        let Self { mut report, prediction, cache, banks, streaming, tiers, group_bytes } = self;
        report.predicted_step_seconds = prediction.as_ref().map(|it| it.step().as_secs_f64());
        report.limit = match (banks, cache) {
            (Some(banks), _) => advice::describe_banks(&report, banks, &tiers),
            (None, Some(cache)) => advice::describe_cache(&report, cache, &tiers, group_bytes),
            (None, None) => {
                advice::describe_limit(&report, prediction.as_ref(), streaming, &tiers, group_bytes)
            }
        };
        report.limit += advice::describe_transport(&report);
        report
    }
}

fn add_banks(report: &mut Report, banks: &BankTotals) {
    report.weight_bytes += banks.device_bytes;
    report.cache_bytes += banks.device_bytes;
    report.host_bytes += banks.host_bytes;
    report.pinned_bytes += banks.host_bytes;
    report.disk_bytes = report.disk_bytes.saturating_sub(banks.host_bytes);
    report.streamed_bytes += banks.fetched_bytes;
    *report.step_streamed_bytes.get_or_insert(0) += banks.recently_fetched_bytes;
    report.cache_hit_rate = Some(1.0 - banks.misses as f64 / banks.uses.max(1) as f64);
}
