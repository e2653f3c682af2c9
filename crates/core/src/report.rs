//! What an `Offload` has done so far.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::device::TransportKind;
use crate::error::unused_warning;
use crate::size::Rounded;

/// Where the weights are, what has moved, and where the time went. It prints as a table.
///
/// Sizes on the device and the host include the padding that the device gives to rows. Counts
/// and `stall_seconds` are totals since the `Offload` was made.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// How weights reach the device.
    pub transport: TransportKind,
    /// The weights of all models, without padding. Tied weights count once.
    pub model_bytes: u64,
    /// The same in their storage formats.
    pub stored_bytes: u64,
    /// Values that were beyond their storage format's range, and became its largest.
    pub saturated_values: u64,
    /// Tensors of the models' checkpoints that they do not use. Each model's part names them.
    #[serde(default)]
    pub unused_tensor_count: u64,
    /// The weight budget in force.
    pub budget_bytes: u64,
    /// The device memory that weights take now.
    pub weight_bytes: u64,
    /// The most that they have taken.
    pub peak_weight_bytes: u64,
    /// Weights that never leave the device: small ones, and those kept by pattern.
    pub kept_bytes: u64,
    /// Weights that the present plan leaves on the device.
    pub resident_bytes: u64,
    /// The device memory that the plan has for the others to take turns in.
    pub window_bytes: u64,
    /// Sparse weights, such as experts, that the device's cache holds now.
    #[serde(default)]
    pub cache_bytes: u64,
    /// The part of the budget that packed weights are expanded into.
    pub scratch_bytes: u64,
    /// The host budget in force.
    pub host_budget_bytes: u64,
    /// The most host memory that weights and the staging ring have taken.
    pub peak_host_bytes: u64,
    /// Weights in host memory.
    pub host_bytes: u64,
    /// The part of them that is pinned.
    pub pinned_bytes: u64,
    /// Host memory that could not be pinned. Weights in it go through the staging ring.
    pub failed_pin_bytes: u64,
    /// Weights that are not in host memory, but only in a checkpoint or a spill file.
    pub disk_bytes: u64,
    /// Weights that have been written to a spill file.
    pub spilled_bytes: u64,
    /// All that has been read from files.
    pub read_bytes: u64,
    /// The part of that which bypassed the page cache.
    pub direct_read_bytes: u64,
    /// All that has gone from the host to the device, kept weights aside.
    pub streamed_bytes: u64,
    /// What a step copies to the device, as the mean of the last sixteen. Row lookups are left out.
    #[serde(default)]
    pub step_streamed_bytes: Option<u64>,
    /// If there are sparse weights, such as experts: the share of their uses that the cache has
    /// served, from 0 to 1.
    #[serde(default)]
    pub cache_hit_rate: Option<f64>,
    /// Copies of a group, a slice or a tile.
    pub transfers: u64,
    /// Lookups that moved rows of a weight and not the weight.
    pub row_lookups: u64,
    /// Uses of a group whose copy had been started ahead of time.
    pub prefetch_hits: u64,
    /// Uses that had to start the copy themselves.
    pub prefetch_misses: u64,
    /// Uses of another group than the one expected.
    pub wrong_guesses: u64,
    /// Copies that no op used.
    pub wasted_transfers: u64,
    /// Allocations beyond the budget, for an op that needed more than all of it at once.
    pub over_budget_allocations: u64,
    /// Short-lived copies of a weight, outside the budget: for an op whose result might alias
    /// it, or because it has been moved to another device.
    pub temporary_copies: u64,
    /// Residency plans adopted.
    pub plans: u64,
    /// The time that threads have waited for weights. The device may be computing meanwhile.
    pub stall_seconds: f64,
    /// The speed of recent copies, with any wait for the disk.
    pub link_bytes_per_second: Option<f64>,
    /// The driver's figure for the memory in use on the device, by every process.
    pub device_used_bytes: Option<u64>,
    /// The device's memory.
    pub device_total_bytes: Option<u64>,
    /// What the planner expects of a step, from the measured link and compute times. There is no
    /// prediction for a model with sparse weights.
    pub predicted_step_seconds: Option<f64>,
    /// The median of the last few steps. A step is one pass round the learned order.
    pub measured_step_seconds: Option<f64>,
    /// On CUDA, how often each of this crate's `Kernels` has run on the device, by
    /// any `Offload` or none. A name that begins with `burn_` counts ops that were left to Burn.
    #[serde(default)]
    pub kernels: BTreeMap<String, u64>,
    /// A sentence on what limits the run, and what budget would lift that.
    pub limit: String,
    /// Each model that is alive.
    pub models: Vec<ModelReport>,
}

/// One model's part of a [`Report`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ModelReport {
    /// The name from its options, or else its type's.
    pub name: String,
    /// Its weights, without padding.
    pub model_bytes: u64,
    /// The same in their storage format.
    pub stored_bytes: u64,
    /// Its values that saturated when they were cast.
    pub saturated_values: u64,
    /// Those that never leave the device.
    pub kept_bytes: u64,
    /// Those that the present plan leaves there.
    pub resident_bytes: u64,
    /// Those that come to the device when they are needed.
    pub offloaded_bytes: u64,
    /// Its weights in host memory.
    pub host_bytes: u64,
    /// Its share of all that has been sent to the device, with copies that are still under way.
    #[serde(default)]
    pub streamed_bytes: u64,
    /// How many groups its weights form.
    pub groups: u64,
    /// The tensors of its checkpoint that it does not use, apart from known leftovers and those
    /// that `allow_unused` names.
    #[serde(default)]
    pub unused_tensors: Vec<String>,
}

impl fmt::Display for TransportKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cuda => "cuda",
            Self::Portable => "portable",
            Self::Wgpu => "wgpu",
            Self::WgpuWrites => "wgpu_writes",
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (label, value) in self.memory_rows().into_iter().chain(self.traffic_rows()) {
            if let Some(value) = value {
                writeln!(f, "{label:<12} {value}")?;
            }
        }
        for model in &self.models {
            let ModelReport { name, groups, .. } = model;
            let [size, kept, resident, offloaded] =
                [model.model_bytes, model.kept_bytes, model.resident_bytes, model.offloaded_bytes]
                    .map(Rounded);
            write!(f, "{:<12} {name}: {size} in {groups} groups; ", "model")?;
            writeln!(f, "{kept} kept, {resident} resident, {offloaded} offloaded")?;
            if !model.unused_tensors.is_empty() {
                writeln!(f, "{:<12} {}", "unused", unused_warning(name, &model.unused_tensors))?;
            }
        }
        f.write_str(&self.limit)
    }
}

/// A label, and a value unless there is nothing to say.
type Row = (&'static str, Option<String>);

impl Report {
    fn memory_rows(&self) -> Vec<Row> {
        let [budget, now, peak] =
            [self.budget_bytes, self.weight_bytes, self.peak_weight_bytes].map(Rounded);
        let [kept, resident, window] =
            [self.kept_bytes, self.resident_bytes, self.window_bytes].map(Rounded);
        let [host, pinned, failed] =
            [self.host_bytes, self.pinned_bytes, self.failed_pin_bytes].map(Rounded);
        let [host_budget, disk, spilled, read, direct] = [
            self.host_budget_bytes,
            self.disk_bytes,
            self.spilled_bytes,
            self.read_bytes,
            self.direct_read_bytes,
        ]
        .map(Rounded);
        let driver = self.device_used_bytes.zip(self.device_total_bytes);
        let (over, copies) = (self.over_budget_allocations, self.temporary_copies);
        vec![
            ("transport", Some(self.transport.to_string())),
            ("weights", Some(format!("{}, under a budget of {budget}", Rounded(self.model_bytes)))),
            (
                "stored",
                (self.scratch_bytes > 0 || self.stored_bytes != self.model_bytes).then(|| {
                    let [stored, scratch] = [self.stored_bytes, self.scratch_bytes].map(Rounded);
                    format!("{stored}, expanded in {scratch} of scratch")
                }),
            ),
            (
                "saturated",
                (self.saturated_values > 0).then(|| {
                    format!(
                        "{} values; `Fp8Scaled` or `keep_precision` would keep them",
                        self.saturated_values
                    )
                }),
            ),
            ("device", Some(format!("{now} of weights now, {peak} at the peak"))),
            ("plan", Some(format!("{kept} kept, {resident} resident, {window} window"))),
            ("host", Some(format!("{host} of a budget of {host_budget}, {pinned} pinned"))),
            (
                "disk",
                (self.disk_bytes + self.read_bytes > 0).then(|| {
                    format!(
                        "{disk} of weights, {spilled} spilled; {read} read, {direct} by direct I/O"
                    )
                }),
            ),
            ("pinning", (self.failed_pin_bytes > 0).then(|| format!("failed for {failed}"))),
            (
                "driver",
                driver.map(|(used, all)| format!("{} of {} in use", Rounded(used), Rounded(all))),
            ),
            (
                "over budget",
                (over + copies > 0)
                    .then(|| format!("{over} allocations, {copies} temporary copies")),
            ),
        ]
    }

    fn traffic_rows(&self) -> Vec<Row> {
        let Self { transfers, row_lookups, prefetch_hits, prefetch_misses, .. } = self;
        let Self { wrong_guesses, wasted_transfers, stall_seconds, .. } = self;
        let millis = |seconds: Option<f64>| {
            seconds.map_or("?".to_owned(), |it| format!("{:.1} ms", it * 1e3))
        };
        let [measured, predicted] =
            [self.measured_step_seconds, self.predicted_step_seconds].map(millis);
        let streamed = Rounded(self.streamed_bytes);
        let kernels: Vec<_> =
            self.kernels.iter().map(|(name, count)| format!("{count} {name}")).collect();
        vec![
            ("kernels", (!kernels.is_empty()).then(|| kernels.join(", "))),
            (
                "streamed",
                Some(format!("{streamed} in {transfers} transfers and {row_lookups} row lookups")),
            ),
            (
                "each step",
                self.step_streamed_bytes.map(|bytes| format!("{} streamed", Rounded(bytes))),
            ),
            (
                "cache",
                self.cache_hit_rate.map(|rate| {
                    format!("{} held, {:.0}% hits", Rounded(self.cache_bytes), 100.0 * rate)
                }),
            ),
            ("link", self.link_bytes_per_second.map(|speed| format!("{:.1} GB/s", speed / 1e9))),
            ("prefetch", Some(format!("{prefetch_hits} hits, {prefetch_misses} misses"))),
            (
                "order",
                Some(format!("{wrong_guesses} wrong guesses, {wasted_transfers} wasted transfers")),
            ),
            ("stalls", Some(format!("{stall_seconds:.3} s"))),
            (
                "step",
                self.measured_step_seconds
                    .map(|_| format!("{measured} measured, {predicted} predicted")),
            ),
        ]
    }
}
