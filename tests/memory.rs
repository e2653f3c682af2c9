//! The process's own memory against the budgets. It is a binary of its own, with one test, since
//! any other would show in the figures.
#![cfg(target_os = "linux")]

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use burn::module::{Initializer, Param};
use burn::prelude::*;
use burn_flex::{Flex, FlexDevice};
use burn_offload::{Checkpoint, MemorySize, Offload, OffloadBackend, OffloadConfig, Report};
use burn_offload_support::anonymous_memory;
use burn_store::SafetensorsStore;
use serde_json::{Map, json};

const MIB: u64 = 1 << 20;
const COUNT: u64 = 192;
const SIDE: usize = 512;
const WEIGHT_BUDGET: u64 = 8 * MIB;
/// Threads, tables, and the tensor that is on its way.
const CONSTANT: u64 = 16 * MIB;

type Matrices = Vec<Param<Tensor<OffloadBackend<Flex>, 2>>>;

/// The most that memory grew while loading and running, and the report.
fn growth(
    config: OffloadConfig,
    load: impl FnOnce(&Offload<Flex>, Matrices) -> Matrices + Send,
) -> (u64, Report) {
    let (before, is_done) = (anonymous_memory().unwrap(), AtomicBool::new(false));
    thread::scope(|scope| {
        let sampler = scope.spawn(|| {
            let mut peak = before;
            while !is_done.load(Relaxed) {
                peak = peak.max(anonymous_memory().unwrap());
                thread::sleep(Duration::from_micros(200));
            }
            peak
        });
        let runner = scope.spawn(|| {
            let config = config.with_weight_budget(MemorySize::bytes(WEIGHT_BUDGET));
            let offload = Offload::new(&FlexDevice, config).unwrap();
            let matrix = |_| Initializer::Zeros.init([SIDE, SIDE], &FlexDevice);
            let model = load(&offload, (0..COUNT).map(matrix).collect());
            for (index, matrix) in (0..3).flat_map(|_| model.iter().enumerate()) {
                // A column needs all of the matrix, where a row would move alone.
                let corner = (matrix.val().slice(s![.., -1..]) * 1.0).slice(s![-1.., ..]);
                assert_eq!(corner.into_scalar().to_le_bytes(), [index as u8 % 100 + 1; 4]);
            }
            offload.report()
        });
        let report = runner.join();
        is_done.store(true, Relaxed);
        (sampler.join().unwrap() - before, report.unwrap())
    })
}

#[test]
fn the_process_holds_what_the_budgets_allow_from_set_up_on() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    let entry = |index: u64| {
        let offsets = [index * MIB, (index + 1) * MIB];
        (
            index.to_string(),
            json!({ "dtype": "F32", "shape": [SIDE, SIDE], "data_offsets": offsets }),
        )
    };
    let header = serde_json::to_vec(&(0..COUNT).map(entry).collect::<Map<_, _>>()).unwrap();
    let mut file = std::fs::File::create(&path).unwrap();
    file.write_all(&[&(header.len() as u64).to_le_bytes()[..], &header].concat()).unwrap();
    (0..COUNT)
        .for_each(|index| file.write_all(&vec![index as u8 % 100 + 1; MIB as usize]).unwrap());

    let in_place =
        |it: &Offload<Flex>, model| it.load(model, Checkpoint::open(&path).unwrap()).unwrap();
    let stored = |it: &Offload<Flex>, model| {
        it.load(model, &mut SafetensorsStore::from_file(&path)).unwrap()
    };
    let roomy = || OffloadConfig::new().with_host_budget(MemorySize::bytes(400 * MIB));
    let tight =
        || roomy().with_host_budget(MemorySize::bytes(32 * MIB)).with_spill_folder(folder.path());

    for (grown, report) in [growth(tight(), in_place), growth(tight(), stored)] {
        assert!(grown <= 32 * MIB + WEIGHT_BUDGET + CONSTANT, "{grown} for {report}");
    }
    for (grown, report) in [growth(roomy(), in_place), growth(roomy(), stored)] {
        let streamed = report.models[0].offloaded_bytes;
        assert!(
            (streamed - CONSTANT..=streamed + WEIGHT_BUDGET + CONSTANT).contains(&grown),
            "{grown} for {report}"
        );
    }
}
