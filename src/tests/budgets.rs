//! The device's own count of memory and traffic, against the budget and the report.

use std::thread;
use std::time::Duration;

use burn::module::Param;
use burn::prelude::*;
use burn::tensor::DType;
use burn_flex::Flex;
use burn_offload_models::{Stack, StackConfig, Zoo};
use burn_offload_support::testing::{assert_same_steps, zoo};

use super::{Behaviour, Offloaded, budget, simulated};
use crate::{Error, MemorySize, ModelOptions, Offload, OffloadConfig, StorageFormat};

const KIB: u64 = 1024;
const WIDTH: usize = 32;

/// Each block has two matrices of 8 KiB.
fn stack(offload: &Offload<Flex>, blocks: usize) -> Stack<Offloaded> {
    let model = StackConfig { blocks, width: WIDTH, hidden: 64 }.init(&Default::default());
    offload.apply(model).unwrap()
}

fn ones(tokens: usize) -> Tensor<Offloaded, 2> {
    Tensor::ones([tokens, WIDTH], &Default::default())
}

fn run(model: &Stack<Offloaded>, steps: usize) {
    (0..steps).for_each(|_| drop(model.forward(ones(1))));
}

#[test]
fn the_report_counts_what_the_device_saw() {
    let (offload, device) = simulated(&budget(64 * KIB), Behaviour::default());
    let model = stack(&offload, 10);
    run(&model, 10);
    offload.release();

    let (report, usage) = (offload.report(), device.usage.lock());
    assert_eq!(report.streamed_bytes, usage.copied_bytes);
    assert_eq!(report.transfers * 8 * KIB, usage.copied_bytes);
    assert_eq!(report.pinned_bytes, usage.pinned_bytes);
    assert_eq!(report.peak_weight_bytes, report.kept_bytes + usage.peak);
    assert_eq!((report.host_bytes, report.kept_bytes), (160 * KIB, 10 * 4 * WIDTH as u64));
    assert!(report.prefetch_hits > 10 * report.prefetch_misses, "{report}");
    assert!(report.predicted_step_seconds.is_some() && report.measured_step_seconds.is_some());
}

#[test]
fn a_model_that_fits_is_neither_pinned_nor_moved_again() {
    let (offload, device) = simulated(&budget(200 * KIB), Behaviour::default());
    let model = stack(&offload, 10);
    run(&model, 5);
    let usage = device.usage.lock();
    assert_eq!((usage.copied_bytes, usage.pinned_bytes), (160 * KIB, 0));
}

#[test]
fn the_report_names_the_limit_and_the_budget_that_lifts_it() {
    let slow_link = Behaviour { copy_delay: Duration::from_millis(20), ..Behaviour::default() };
    let (offload, _) = simulated(&budget(30 * KIB), slow_link);
    let model = stack(&offload, 4);
    run(&model, 4);
    let limit = offload.report().limit;
    let advice = limit.strip_prefix("The link limits the run. A budget of ").expect(&limit);
    let advised: MemorySize = advice.split(" would").next().unwrap().parse().unwrap();

    offload.set_weight_budget(advised).unwrap();
    run(&model, 4);
    assert!(offload.report().limit.starts_with("Compute limits"), "{}", offload.report());
}

#[test]
fn the_report_recommends_packing_where_it_would_help() {
    let recommends = |dtype: DType, storage| {
        let slow_link = Behaviour { copy_delay: Duration::from_millis(20), ..Behaviour::default() };
        let (offload, _) = simulated(&budget(30 * KIB), slow_link);
        let ones = || Tensor::<Offloaded, 2>::ones([32, 64], (&Default::default(), dtype));
        let loader = offload.with_options(ModelOptions::new().with_storage(storage));
        let model =
            loader.apply(Vec::from_iter((0..16).map(|_| Param::from_tensor(ones())))).unwrap();
        (0..4).for_each(|_| model.iter().for_each(|weight| drop(weight.val().exp())));
        let limit = offload.report().limit;
        assert!(limit.starts_with("The link limits"), "{limit}");
        limit.contains("StorageFormat::Lossless")
    };
    assert!(recommends(DType::BF16, StorageFormat::Native));
    assert!(!recommends(DType::BF16, StorageFormat::Lossless));
    assert!(!recommends(DType::F32, StorageFormat::Native));
}

#[test]
fn lowering_the_budget_and_releasing_give_memory_back() {
    let (offload, device) = simulated(&budget(200_000), Behaviour::default());
    let (reference, weights) = zoo::<Flex>(&Default::default());
    let model = offload.load(Zoo::new(&Default::default()), &mut weights.store()).unwrap();
    let allocated = || device.usage.lock().allocated;
    assert_same_steps(&model, &reference, 2);
    let everything = allocated();

    offload.set_weight_budget(MemorySize::bytes(50_000)).unwrap();
    assert!(allocated() == 0 && everything > 50_000);
    assert_same_steps(&model, &reference, 3);
    assert!((1..=50_000).contains(&allocated()));
    offload.release();
    assert_eq!(allocated(), 0);
    assert_same_steps(&model, &reference, 3);
    offload.set_weight_budget(MemorySize::bytes(200_000)).unwrap();
    assert_same_steps(&model, &reference, 2);
    assert_eq!(allocated(), everything);
    assert_eq!(device.races(), [""; 0]);
}

#[test]
fn budgets_and_reports_are_safe_while_another_thread_runs() {
    let (offload, device) = simulated(&budget(50_000), Behaviour::default());
    let (reference, weights) = zoo::<Flex>(&Default::default());
    let model = offload.load(Zoo::new(&Default::default()), &mut weights.store()).unwrap();
    let runner = thread::spawn(move || assert_same_steps(&model, &reference, 30));
    for bytes in [45_000, 200_000, 70_000].into_iter().cycle().take_while(|_| !runner.is_finished())
    {
        offload.set_weight_budget(MemorySize::bytes(bytes)).unwrap();
        assert!(offload.report().weight_bytes <= bytes);
        offload.release();
        thread::sleep(Duration::from_millis(1));
    }
    runner.join().unwrap();
    assert_eq!(device.races(), [""; 0]);
}

#[test]
fn a_second_model_fits_after_the_first_is_dropped() {
    let (offload, device) = simulated(&budget(170 * KIB), Behaviour::default());
    let first = stack(&offload, 10);
    run(&first, 2);
    drop(first);
    assert_eq!(device.usage.lock().allocated, 0);
    assert_eq!(offload.report().weight_bytes, 0);

    let second = stack(&offload, 10);
    run(&second, 2);
    assert_eq!(offload.report().resident_bytes, 160 * KIB);
}

#[test]
fn a_percentage_is_a_share_of_the_card() {
    let (offload, _) = simulated(&OffloadConfig::new(), Behaviour::default());
    offload.set_weight_budget("25%".parse::<MemorySize>().unwrap()).unwrap();
    assert_eq!(offload.report().budget_bytes, Behaviour::default().total_memory / 4);
    let error = offload.set_weight_budget("2GiB".parse::<MemorySize>().unwrap()).unwrap_err();
    assert!(matches!(error, Error::LargerThanDevice { .. }), "{error}");
}

#[test]
fn an_automatic_budget_survives_a_growing_cache_and_a_large_decoder() {
    const CARD: u64 = 400 * KIB;
    const ACTIVATIONS: u64 = 16 * KIB;
    let config = OffloadConfig::new().with_headroom(MemorySize::bytes(40 * KIB));
    let (offload, device) =
        simulated(&config, Behaviour { total_memory: CARD, ..Behaviour::default() });
    let (looping, decoder) = (stack(&offload, 40), stack(&offload, 2));
    let occupy = |bytes| {
        let kept_bytes = offload.report().kept_bytes;
        let mut usage = device.usage.lock();
        usage.foreign = kept_bytes + bytes;
        assert!(usage.foreign + usage.allocated <= CARD, "{bytes} bytes of activations do not fit");
    };
    // Like a backend's pool, the device keeps what activations have once needed.
    let mut pool = ACTIVATIONS;
    for run in 0..2 {
        for step in 0..10 {
            pool = pool.max(ACTIVATIONS + step * 10 * KIB);
            occupy(pool);
            // The driver is asked only every few milliseconds.
            thread::sleep(Duration::from_millis(10));
            drop(looping.forward(ones(1)));
        }
        let held = device.usage.lock().allocated;
        assert!(held > (CARD - pool) / 2, "run {run} leaves the card unused: {held}");

        let normed = decoder.blocks[0].up.forward(ones(10));
        pool = pool.max(10 * ACTIVATIONS + 90 * KIB);
        occupy(pool);
        drop((normed, decoder.forward(ones(10))));
    }
    assert_eq!(offload.report().over_budget_allocations, 0);
}

#[test]
fn the_trace_has_copies_compute_and_stalls() {
    let slow_link = Behaviour { copy_delay: Duration::from_millis(2), ..Behaviour::default() };
    let (offload, _) = simulated(&budget(30 * KIB).with_trace(true), slow_link);
    let model = stack(&offload, 4);
    run(&model, 3);
    offload.release();
    let file = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    offload.write_trace(&file).unwrap();

    let trace: serde_json::Value = serde_json::from_slice(&std::fs::read(&file).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let spans = |category| events.iter().filter(move |event| event["cat"] == category);
    assert_eq!(spans("copy").count() as u64, offload.report().transfers);
    for category in ["copy", "compute", "stall"] {
        assert!(spans(category).any(|span| span["dur"].as_f64() > Some(0.0)), "{category}");
        assert!(spans(category).all(|span| span["name"].as_str().unwrap().starts_with("blocks.")));
    }
}
