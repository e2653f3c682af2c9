//! Says what limits a run, and what would lift that.

use super::banks::BankTotals;
use super::registry::Tiers;
use crate::device::TransportKind;
use crate::engine::{CacheSummary, Prediction, Streaming};
use crate::storage::Host;
use crate::{MemorySize, Report};

/// A step within this factor of its compute is not held up by the link.
const COMPUTE_BOUND: f64 = 1.05;

/// `group_bytes` is what all groups would take on the device.
pub(super) fn describe_limit(
    report: &Report,
    prediction: Option<&Prediction>,
    streaming: Streaming,
    tiers: &Tiers,
    group_bytes: u64,
) -> String {
    let set_aside = report.kept_bytes + report.scratch_bytes;
    let all_weights = MemorySize::at_least(set_aside + group_bytes);
    if report.models.iter().all(|model| model.offloaded_bytes == 0) {
        return "Compute limits the run: every weight stays on the device.".to_owned();
    }
    if streaming == Streaming::OnDemand {
        return "Prefetch is off, so every op waits for its weights.".to_owned();
    }
    if streaming == Streaming::Serial {
        return format!(
            "Uploads do not overlap compute on this backend. A budget of {all_weights} would end them."
        );
    }
    let Some(prediction) = prediction else {
        return "No step has repeated yet, so the limit is not known.".to_owned();
    };
    let compute = prediction.compute().as_secs_f64();
    if prediction.step().as_secs_f64() <= COMPUTE_BOUND * compute {
        return "Compute limits the run: a larger budget would gain little.".to_owned();
    }
    let advice = match 2 * tiers.packable > tiers.streamed {
        true => {
            " Lossless packing (`StorageFormat::Lossless`) would move fewer bytes for the same numbers."
        }
        false => "",
    };
    if tiers.reads_every_step {
        let enough = MemorySize::at_least(tiers.streamed + Host::MAX_WORKSPACE);
        return format!(
            "Reading from disk limits the run. A host budget of {enough} would end that.{advice}"
        );
    }
    let for_groups = prediction.budget_for(COMPUTE_BOUND, report.budget_bytes - set_aside);
    format!(
        "The link limits the run. A budget of {} would bring a step to about {:.1} ms.{advice}",
        MemorySize::at_least(set_aside + for_groups),
        compute * 1e3
    )
}

/// The advice for a model whose experts are in banks.
pub(super) fn describe_banks(report: &Report, banks: BankTotals, tiers: &Tiers) -> String {
    let lacking = banks.full_bytes.saturating_sub(banks.device_bytes) + tiers.streamed;
    if lacking == 0 {
        return "Compute limits the run: the cache has room for every weight.".to_owned();
    }
    format!(
        "The link limits the run: the cache has room for {:.0}% of the experts. A budget of {} \
         would hold them all.",
        100.0 * banks.device_bytes as f64 / banks.full_bytes as f64,
        MemorySize::at_least(report.budget_bytes + lacking)
    )
}

/// The advice for a model with sparse weights.
pub(super) fn describe_cache(
    report: &Report,
    cache: CacheSummary,
    tiers: &Tiers,
    group_bytes: u64,
) -> String {
    let everything = report.kept_bytes + report.scratch_bytes + group_bytes;
    let more = |bytes: u64| MemorySize::at_least((report.budget_bytes + bytes).min(everything));
    let device = if report.budget_bytes >= everything {
        "Compute limits the run: the cache has room for every weight.".to_owned()
    } else if tiers.streamed > 0 {
        format!(
            "Weights that every step uses leave the cache little room. A budget of {} would hold \
             them, and the cache would get the rest of a larger one.",
            more(tiers.streamed.saturating_sub(report.window_bytes))
        )
    } else {
        format!(
            "The data chooses which weights a step uses. A budget of {} would spare about {:.0}% of \
             the cache's misses.",
            more(cache.capacity),
            100.0 * cache.spared_by_doubling
        )
    };
    if tiers.lacking_for_sparse == 0 || report.budget_bytes >= everything {
        return device;
    }
    let enough = report.host_budget_bytes + tiers.lacking_for_sparse + Host::MAX_WORKSPACE;
    format!(
        "{device} A host budget of {} would keep misses off the disk.",
        MemorySize::at_least(enough)
    )
}

/// A sentence to append if weights stream by a slower way than the device has.
pub(super) fn describe_transport(report: &Report) -> &'static str {
    let streams = report.models.iter().any(|model| model.offloaded_bytes > 0);
    match report.transport == TransportKind::WgpuWrites && streams {
        true => {
            " Weights go through wgpu's `write_buffer`, which is several times slower than the link. \
             On Vulkan and Metal, make the `Offload` before anything else uses the device."
        }
        false => "",
    }
}
