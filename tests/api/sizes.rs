//! Dry runs, reports and budgets that are too small.

use burn::module::{Param, ParamId};
use burn::prelude::*;
use burn_flex::Flex;
use burn_offload::{Error, MemorySize, ModelOptions, Offload, OffloadConfig, Placement, Report};
use burn_offload_models::Zoo;
use burn_offload_support::testing::{assert_same_steps, zoo};

use crate::{CPU, Offloaded, SMALL, offload, twins};

/// The zoo in floats: the tied table once, and batch norm with its two running statistics.
const CONV: u64 = 24 * 24 * 3 + 24;
const BLOCK: u64 = 2 * 24 + (24 * 44 + 44) + (44 * 24 + 24);
const ZOO: u64 = (50 + 32 + 8) * 24 + CONV + 4 * 24 + 6 * BLOCK;

#[test]
fn the_dry_run_and_the_report_count_every_byte_once() {
    let offload = offload(SMALL);
    let plan = offload.dry_run(&Zoo::<Offloaded>::new(&CPU)).unwrap();
    let size_of = |path| plan.modules.iter().find(|module| module.path == path).unwrap().bytes;
    assert_eq!(plan.model_bytes, 4 * ZOO);
    assert_eq!([size_of("conv"), size_of("trunk.blocks.5")], [4 * CONV, 4 * BLOCK]);
    assert_eq!(size_of("batch_norm"), 4 * 4 * 24);
    assert_eq!(plan.weights.last().unwrap().tied_to.as_deref(), Some("tokens.weight"));
    assert!(plan.to_string().contains("Plain `Tensor` fields are not counted"));

    let stays = |placement| matches!(placement, Placement::Kept | Placement::Resident);
    let staying = plan.weights.iter().filter(|it| it.tied_to.is_none() && stays(it.placement));
    let staying: u64 = staying.map(|weight| weight.bytes).sum();
    assert!(staying + plan.window_bytes <= SMALL);

    let _model = twins(&offload, ModelOptions::new());
    let report = offload.report();
    assert_eq!(report.model_bytes, 4 * ZOO);
    assert_eq!(report.kept_bytes + report.resident_bytes, staying);
}

#[test]
fn integer_buffers_count_and_stay_on_the_device() {
    let counts =
        Param::initialized(ParamId::new(), Tensor::<Offloaded, 1, Int>::arange(0..100, &CPU));
    let bytes = 100 * counts.val().dtype().size() as u64;
    let offload = offload(SMALL);
    let matrix = Param::from_tensor(Tensor::<Offloaded, 2>::ones([5, 5], &CPU));
    let (counts, _matrix) = offload.apply((counts, matrix)).unwrap();
    assert_eq!((offload.report().model_bytes, offload.report().kept_bytes), (bytes + 100, bytes));
    assert_eq!(counts.val().sum().into_scalar(), 4950);
}

#[test]
fn a_budget_that_is_too_small_names_the_weight_and_one_that_works() {
    let (reference, weights) = zoo::<Flex>(&CPU);
    let load = |offload: &Offload<Flex>| offload.load(Zoo::new(&CPU), &mut weights.store());
    let error = load(&offload(1000)).unwrap_err();
    let Error::BudgetTooSmall { weight, smallest_budget, .. } = &error else { panic!("{error}") };
    assert_eq!(weight, "conv.weight");
    assert!(error.to_string().ends_with(&smallest_budget.to_string()));
    assert_eq!(smallest_budget.as_bytes(), Some(4 * CONV));
    assert!(load(&offload(4 * CONV - 1)).is_err());

    let offload = offload(4 * CONV);
    assert_same_steps(&load(&offload).unwrap(), &reference, 3);
    let report = offload.report();
    assert_eq!((report.peak_weight_bytes, report.over_budget_allocations), (4 * CONV, 0));
}

#[test]
fn a_refused_apply_or_budget_change_loses_nothing() {
    let (reference, weights) = zoo::<Flex>(&CPU);
    let model = offload(1000).apply(weights.fill(Zoo::new(&CPU))).unwrap_err().into_model();
    let offload = offload(SMALL);
    let model = offload.apply(model).unwrap();

    let error = offload.set_weight_budget(MemorySize::bytes(1000)).unwrap_err();
    assert!(matches!(error, Error::BudgetTooSmall { .. }));
    assert_eq!(offload.report().budget_bytes, SMALL);
    assert_same_steps(&model, &reference, 2);
}

#[test]
fn models_share_one_budget_and_the_report_names_each() {
    let offload = offload(40_000);
    let named = |name| twins(&offload, ModelOptions::new().with_name(name));
    let (encoder, denoiser) = (named("encoder"), named("denoiser"));
    assert_same_steps(&encoder.0, &encoder.1, 1);
    assert_same_steps(&denoiser.0, &denoiser.1, 5);

    let report = offload.report();
    let residency: Vec<_> =
        report.models.iter().map(|it| (&*it.name, it.resident_bytes > 0)).collect();
    assert_eq!(residency, [("encoder", false), ("denoiser", true)]);
    assert!(report.peak_weight_bytes <= 40_000);
    assert!(report.to_string().contains("denoiser: "));
    let reread: Report = serde_json::from_value(serde_json::to_value(&report).unwrap()).unwrap();
    assert_eq!(reread, report);

    drop(denoiser);
    assert_eq!(offload.report().host_bytes, report.host_bytes / 2);
}

#[test]
fn a_percentage_needs_a_device_that_tells_its_size() {
    let config = OffloadConfig::new().with_weight_budget("50%".parse().unwrap());
    let error = Offload::<Flex>::new(&CPU, config).unwrap_err();
    assert!(matches!(error, Error::UnknownDeviceMemory { .. }));
}
