//! Adds up where the groups' bytes are, for reports.

use std::collections::BTreeMap;

use super::caching::sparse_file_bytes;
use super::{GroupRecord, GroupRecords, ModelRecord};
use crate::ModelReport;
use crate::engine::{Engine, ModelId};
use crate::storage::Pinning;

/// Where the groups' bytes are on the host.
#[derive(Default)]
pub(in crate::runtime) struct Tiers {
    pub pinned: u64,
    pub refused: u64,
    pub disk: u64,
    pub spilled: u64,
    /// The weights that every step copies in.
    pub streamed: u64,
    /// The part of them that lossless packing would shrink.
    pub packable: u64,
    pub reads_every_step: bool,
    /// The RAM that is lacking to keep all sparse weights off the disk.
    pub lacking_for_sparse: u64,
}

pub(super) fn model_report(
    (&id, model): (&ModelId, &ModelRecord),
    groups: &GroupRecords,
    engine: &Engine,
) -> ModelReport {
    let mut report = ModelReport {
        name: model.name.clone(),
        model_bytes: model.kept_data_bytes,
        stored_bytes: model.kept_data_bytes,
        saturated_values: 0,
        kept_bytes: model.kept_bytes,
        resident_bytes: 0,
        offloaded_bytes: 0,
        host_bytes: 0,
        streamed_bytes: model.streamed_bytes,
        groups: 0,
        unused_tensors: model.unused_tensors.clone(),
    };
    let mut device_bytes = 0u64;
    for (&group, record) in groups.iter().filter(|(_, record)| record.model == id) {
        let (members, bytes) = (record.on_host.members(), record.on_host.device_bytes());
        report.resident_bytes += if engine.groups()[group].is_resident() { bytes } else { 0 };
        report.host_bytes +=
            members.iter().filter(|it| it.pages().is_some()).map(|it| it.bytes()).sum::<u64>();
        if record.is_slice {
            continue;
        }
        for weight in members.iter().map(|member| member.weight()) {
            report.model_bytes += weight.form().ordinary_bytes().0;
            report.stored_bytes += weight.form().stored_bytes();
            report.saturated_values += weight.saturated;
        }
        (report.groups, device_bytes) = (report.groups + 1, device_bytes + bytes);
    }
    ModelReport { offloaded_bytes: device_bytes.saturating_sub(report.resident_bytes), ..report }
}

pub(super) fn tiers(
    models: &BTreeMap<ModelId, ModelRecord>,
    groups: &GroupRecords,
    room_for_sparse: u64,
    engine: &Engine,
) -> Tiers {
    let lacking_for_sparse = sparse_file_bytes(groups, engine).saturating_sub(room_for_sparse);
    let (mut tiers, mut slices_in_ram) = (Tiers { lacking_for_sparse, ..Tiers::default() }, 0);
    for (&id, GroupRecord { model, on_host, is_slice, .. }) in groups {
        for member in on_host.members() {
            let (pages, bytes, weight) = (member.pages(), member.bytes(), member.weight());
            match pages.as_ref().and_then(|pages| pages.pinning()) {
                Some(Pinning::Pinned { .. }) => tiers.pinned += bytes,
                Some(Pinning::Refused) => tiers.refused += bytes,
                _ => {}
            }
            match (is_slice, &pages) {
                (true, Some(_)) => slices_in_ram += bytes,
                (false, None) => tiers.disk += bytes,
                _ => {}
            }
            tiers.spilled += if weight.is_spilled() && !is_slice { bytes } else { 0 };
            if engine.groups().cycle.contains(&id) && !engine.groups()[id].is_resident() {
                tiers.streamed += bytes;
                if models[model].has_native_storage && weight.suits_lossless_packing() {
                    tiers.packable += bytes;
                }
                tiers.reads_every_step |= weight.is_in_file() && !on_host.is_cached();
            }
        }
    }
    Tiers { disk: tiers.disk.saturating_sub(slices_in_ram), ..tiers }
}
