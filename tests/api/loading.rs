//! The ways in and out.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use burn::module::{Param, ParamId};
use burn::nn::LinearConfig;
use burn::prelude::*;
use burn::record::{BinBytesRecorder, FullPrecisionSettings, NamedMpkFileRecorder, Recorder};
use burn_flex::Flex;
use burn_offload::{Error, ModelOptions};
use burn_offload_models::Zoo;
use burn_offload_support::testing::{Weights, assert_same_steps, is_same, zoo};
use burn_store::{BurnpackStore, ModuleSnapshot, PathFilter};

use crate::{CPU, Offloaded, SMALL, offload, twins};

/// Parameters of one shape, whose initialisers count their calls.
fn counted(count: usize, calls: &Arc<AtomicUsize>) -> Vec<Param<Tensor<Offloaded, 2>>> {
    let param = |_| {
        let calls = calls.clone();
        let init = move |device: &_, _| {
            Tensor::full([4, 4], calls.fetch_add(1, Ordering::Relaxed) as f32, device)
        };
        Param::uninitialized(ParamId::new(), init, CPU, false, [4, 4].into())
    };
    (0..count).map(param).collect()
}

fn assert_numbered(params: &[Param<Tensor<Offloaded, 2>>]) {
    for (number, param) in params.iter().enumerate() {
        assert_eq!(param.val().mean().into_scalar(), number as f32);
    }
}

#[test]
fn no_initialiser_runs_for_a_weight_that_the_checkpoint_holds() {
    let weights = Weights::of(&counted(20, &Arc::default()));
    let (offload, calls) = (offload(200), Arc::default());
    let model = counted(20, &calls);
    offload.dry_run(&model).unwrap();
    let model = offload.load(model, &mut weights.store()).unwrap();

    assert_eq!(offload.report().peak_weight_bytes, 0);
    assert_numbered(&model);
    assert_eq!(calls.load(Ordering::Relaxed), 0);
}

#[test]
fn lazy_parameters_of_one_shape_stay_distinct() {
    let offload = offload(200);
    let model = offload.apply(counted(20, &Arc::default())).unwrap();
    assert_numbered(&model);
    assert_eq!(offload.report().model_bytes, 20 * 64);
}

#[test]
fn burnpack_and_recorders_load_too() {
    let (reference, _) = zoo::<Flex>(&CPU);
    let folder = tempfile::tempdir().unwrap();
    let (pack, record) = (folder.path().join("zoo.bpk"), folder.path().join("zoo"));
    let recorder = NamedMpkFileRecorder::<FullPrecisionSettings>::new();
    reference.save_into(&mut BurnpackStore::from_file(&pack)).unwrap();
    reference.clone().save_file(&record, &recorder).unwrap();

    let offloads = [offload(SMALL), offload(SMALL)];
    let models = [
        offloads[0].load(Zoo::new(&CPU), &mut BurnpackStore::from_file(&pack)),
        offloads[1].load_with(Zoo::new(&CPU), |it| it.load_file(&record, &recorder, &CPU)),
    ];
    for (offload, model) in offloads.iter().zip(models) {
        assert_eq!(offload.report().peak_weight_bytes, offload.report().kept_bytes);
        assert_same_steps(&model.unwrap(), &reference, 3);
    }
}

#[test]
fn a_loaded_model_can_be_applied_restored_and_applied_again() {
    let (reference, weights) = zoo::<Flex>(&CPU);
    let offload = offload(SMALL);
    let mut model = weights.fill(Zoo::<Offloaded>::new(&CPU));
    for _ in 0..2 {
        model = offload.apply(model).unwrap();
        assert_same_steps(&model, &reference, 2);
        model = offload.restore(model).unwrap();

        let before = offload.report();
        assert_same_steps(&model, &reference, 2);
        assert_eq!((before.weight_bytes, before.models.len()), (0, 0));
        assert_eq!(offload.report().streamed_bytes, before.streamed_bytes);
    }
}

#[test]
fn applying_twice_is_an_error_that_hands_the_model_back() {
    let (model, reference) = twins(&offload(SMALL), ModelOptions::new());
    let refused = offload(SMALL).apply(model).unwrap_err();
    assert!(matches!(refused.error(), Error::AlreadyOffloaded { .. }));
    assert!(refused.to_string().contains("`restore`"));
    assert_same_steps(&refused.into_model(), &reference, 1);
}

#[test]
fn saving_writes_the_true_weights() {
    let offload = offload(SMALL);
    let (model, reference) = twins(&offload, ModelOptions::new());
    assert_same_steps(&model, &reference, 2);
    assert!(Weights::of(&model) == Weights::of(&reference));

    let recorder = BinBytesRecorder::<FullPrecisionSettings>::new();
    let bytes = recorder.record(model.into_record(), ()).unwrap();
    let reloaded = Zoo::<Flex>::new(&CPU).load_record(recorder.load(bytes, &CPU).unwrap());
    assert_same_steps(&reloaded, &reference, 1);
}

#[test]
fn a_tied_weight_is_stored_once_and_may_be_absent_from_the_checkpoint() {
    let (reference, weights) = zoo::<Flex>(&CPU);
    let once = 4 * (reference.num_params() - reference.head.num_params()) as u64;
    let mut headless = burn_store::SafetensorsStore::from_bytes(None)
        .filter(PathFilter::new().with_predicate(|path, _| path != "head"));
    reference.save_into(&mut headless).unwrap();

    for mut store in
        [weights.store(), Weights(headless.get_bytes().unwrap()).store().allow_partial(true)]
    {
        let offload = offload(SMALL);
        let model = offload.load(Zoo::new(&CPU), &mut store).unwrap();
        assert_same_steps(&model, &reference, 2);
        let report = offload.report();
        assert_eq!((report.model_bytes, report.host_bytes + report.kept_bytes), (once, once));
    }
}

#[test]
fn weights_that_were_tied_once_and_differ_now_stay_apart() {
    let (mut reference, _) = zoo::<Flex>(&CPU);
    reference.head = reference.head.map(|head| head * 2.0);
    let model = offload(SMALL).load(Zoo::new(&CPU), &mut Weights::of(&reference).store());
    assert_same_steps(&model.unwrap(), &reference, 2);
}

#[test]
fn missing_weights_are_listed_unless_they_are_allowed() {
    let weights = Weights::of(&counted(2, &Arc::default()));
    let load = |options| {
        let model = counted(4, &Arc::new(AtomicUsize::new(2)));
        offload(200).with_options(options).load(model, &mut weights.store().allow_partial(true))
    };
    let error = load(ModelOptions::new().allow_missing("2")).unwrap_err();
    assert!(matches!(&error, Error::MissingWeights { paths, .. } if paths == &["3"]), "{error}");
    assert_numbered(&load(ModelOptions::new().allow_missing("[23]")).unwrap());
}

#[test]
fn a_store_that_fails_gives_an_error_and_leaves_nothing() {
    let offload = offload(SMALL);
    let weights = Weights::of(&LinearConfig::new(4, 6).init::<Flex>(&CPU));
    let truncated = Weights(weights.0[..weights.0.len() - 9].to_vec());
    for (weights, outputs) in [(weights, 8), (truncated, 6)] {
        let model = LinearConfig::new(4, outputs).init::<Offloaded>(&CPU);
        let error = offload.load(model, &mut weights.store()).unwrap_err();
        assert!(matches!(error, Error::Load { .. }), "{error}");
    }
    assert!(offload.report().models.is_empty());
    // Tensors made afterwards are ordinary ones again.
    let data = TensorData::from([1.0f32, 2.0]);
    let tensor = Tensor::<Offloaded, 1>::from_data(data.clone(), &CPU);
    assert!(!format!("{tensor:?}").contains("Offloaded("));
    assert!(is_same(tensor, Tensor::<Flex, 1>::from_data(data, &CPU)));
}

#[test]
fn progress_rises_to_the_total() {
    let (_, weights) = zoo::<Flex>(&CPU);
    for applies in [false, true] {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let notes = seen.clone();
        let loader = offload(SMALL)
            .with_options(ModelOptions::new())
            .on_progress(move |progress| notes.lock().unwrap().push(progress));
        match applies {
            true => drop(loader.apply(weights.fill(Zoo::new(&CPU))).unwrap()),
            false => drop(loader.load(Zoo::new(&CPU), &mut weights.store()).unwrap()),
        }
        let seen = seen.lock().unwrap();
        assert!(seen.len() > 20 && seen.is_sorted_by_key(|progress| progress.done));
        assert!(seen[0].done < seen[0].total / 4);
        assert_eq!(seen[seen.len() - 1].done, seen[0].total);
    }
}
