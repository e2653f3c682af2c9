//! Requests on a rayon pool, whose workers steal each other's jobs while they wait.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn_offload::{Aliasing, ModelOptions, OffloadBackend, StorageFormat};
use burn_offload_support::testing::{formats, round_to_bf16};
use rayon::prelude::*;

use crate::{CPU, Offloaded, offload};

/// Large enough that both unpacking and the product are split into rayon jobs.
const SHAPE: [usize; 2] = [512, 1024];
const WEIGHT_BYTES: u64 = 4 * 512 * 1024;
const REQUESTS: usize = 16;

fn within_the_time_limit(test: impl FnOnce() + Send + 'static) {
    let (done, ended) = mpsc::channel();
    thread::spawn(move || {
        test();
        done.send(())
    });
    ended.recv_timeout(Duration::from_secs(300)).expect("it has hung or panicked");
}

fn layers() -> Vec<Linear<Offloaded>> {
    let config = LinearConfig::new(SHAPE[0], SHAPE[1]).with_bias(false);
    round_to_bf16((0..3).map(|_| config.init(&CPU)).collect())
}

fn pool() -> rayon::ThreadPool {
    rayon::ThreadPoolBuilder::new().num_threads(4).build().unwrap()
}

#[test]
fn requests_end_with_the_same_numbers_and_within_the_budget_in_every_format() {
    within_the_time_limit(|| {
        let (resident, pool) = (layers(), pool());
        let serve = |model: &[Linear<Offloaded>]| {
            let outputs =
                model.iter().map(|it| it.forward(Tensor::<_, 2>::ones([2, SHAPE[0]], &CPU)));
            Vec::from_iter(outputs.map(Tensor::into_data))
        };
        for format in formats().into_iter().chain([StorageFormat::Native]) {
            let budget = if format == StorageFormat::Native { 5 } else { 8 } * WEIGHT_BYTES / 4;
            let offload = offload(budget);
            let loader = offload.with_options(ModelOptions::new().with_storage(format));
            let model = loader.apply(resident.clone()).unwrap();
            let expected = serve(&model);
            let requests = vec![model; REQUESTS].into_par_iter().with_max_len(1);
            assert!(pool.install(|| requests.all(|model| serve(&model) == expected)), "{format:?}");
            let report = offload.report();
            assert!(report.peak_weight_bytes <= budget, "{format:?}: {report}");
            assert_eq!(report.over_budget_allocations, 0, "{format:?}");
        }
    });
}

#[test]
fn an_extension_that_needs_the_workers_that_wait_for_it_ends_too() {
    within_the_time_limit(|| {
        let (offload, pool) = (offload(WEIGHT_BYTES), pool());
        let model = offload.apply(layers()).unwrap();
        let weight = |index: usize| model[index].weight.val();
        let (started, all_started) = mpsc::channel();
        OffloadBackend::with_inner([weight(0).into_primitive().tensor()], Aliasing::Never, |_| {
            for (weight, started) in (0..4).map(|_| (weight(1), started.clone())) {
                pool.spawn(move || {
                    started.send(()).unwrap();
                    drop(weight * 2.0);
                });
            }
            all_started.iter().take(4).for_each(drop);
            pool.install(|| ());
        });
        assert!(offload.report().over_budget_allocations > 0);
    });
}
