//! Weights that Burn has quantized.

use burn::module::Param;
use burn::prelude::*;
use burn::record::{BinBytesRecorder, FullPrecisionSettings, Recorder};
use burn::tensor::quantization::{QuantScheme, QuantValue};
use burn::tensor::{DType, Transaction};
use burn_flex::Flex;
use burn_offload::{Checkpoint, Offload};
use burn_offload_models::Zoo;
use burn_offload_support::testing::{
    assert_same_steps, is_same, quantize_blocks, scheme, values, zoo,
};
use burn_store::{BurnpackStore, ModuleSnapshot};

use crate::{CPU, Offloaded, offload};

/// Less than the quantized blocks take.
const TIGHT: u64 = 15_000;

fn schemes() -> [QuantScheme; 3] {
    [
        scheme(QuantValue::Q8S, None),
        scheme(QuantValue::Q8F, Some(4)),
        scheme(QuantValue::Q4S, Some(4)),
    ]
}

fn assert_streams_packed(offload: &Offload<Flex>, model: &Zoo<Offloaded>, reference: &Zoo<Flex>) {
    assert_same_steps(model, reference, 3);
    assert!(matches!(model.trunk.blocks[0].up.weight.dtype(), DType::QFloat(_)));
    let report = offload.report();
    assert!(report.peak_weight_bytes <= TIGHT && report.temporary_copies == 0, "{report}");
    assert_eq!(report.scratch_bytes, 4 * 24 * 44);
    assert!(report.streamed_bytes <= 3 * (report.stored_bytes + 4 * 50 * 24), "{report}");
}

#[test]
fn an_applied_model_streams_them_as_they_are() {
    for scheme in schemes() {
        let ((reference, weights), offload) = (zoo::<Flex>(&CPU), offload(TIGHT));
        let reference = quantize_blocks(reference, scheme);
        let model = offload.apply(quantize_blocks(weights.fill(Zoo::new(&CPU)), scheme)).unwrap();
        assert_streams_packed(&offload, &model, &reference);
        assert_same_steps(&offload.restore(model).unwrap(), &reference, 1);
    }
}

#[test]
fn they_load_from_a_recorder_a_store_and_a_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.bpk");
    let recorder = BinBytesRecorder::<FullPrecisionSettings>::default();
    // Burnpack refuses Flex's 4-bit tensors, which have a byte for each value.
    for scheme in schemes().into_iter().filter(|scheme| scheme.size_bits_value() == 8) {
        let source = quantize_blocks(zoo::<Flex>(&CPU).0, scheme);
        source.save_into(&mut BurnpackStore::from_file(&path).overwrite(true)).unwrap();
        let bytes = Recorder::<Flex>::record(&recorder, source.into_record(), ()).unwrap();
        let mut reference = Zoo::<Flex>::new(&CPU);
        reference.load_from(&mut BurnpackStore::from_file(&path)).unwrap();

        for way in 0..3 {
            let (offload, model) = (offload(TIGHT), Zoo::<Offloaded>::new(&CPU));
            let model = match way {
                0 => offload.load(model, Checkpoint::open(&path).unwrap()),
                1 => offload.load(model, &mut BurnpackStore::from_file(&path)),
                _ => offload.load_with(model, |it| {
                    recorder.load(bytes.clone(), &CPU).map(|record| it.load_record(record))
                }),
            };
            let model = model.unwrap();
            assert_streams_packed(&offload, &model, &reference);

            let mut store = BurnpackStore::from_bytes(None);
            model.save_into(&mut store).unwrap();
            let mut saved = Zoo::<Flex>::new(&CPU);
            saved
                .load_from(&mut BurnpackStore::from_bytes(Some(store.get_bytes().unwrap())))
                .unwrap();
            assert_same_steps(&saved, &reference, 1);
            let error = offload.export(&model, folder.path().join("export")).unwrap_err();
            assert!(error.to_string().contains("BurnpackStore"), "{error}");
        }
    }
}

fn results<B: Backend>(weight: Tensor<B, 2>) -> Vec<TensorData> {
    let device = weight.device();
    let input = Tensor::<B, 2>::from_data(values(1, &[3, 8], DType::F32), &device);
    let read = Transaction::default().register(weight.clone()).execute();
    let computed = [
        input.clone().matmul(weight.clone().reshape([8, 12])),
        input.matmul(weight.clone().transpose()),
        weight.clone().select(0, Tensor::from_ints([5, 0], &device)).dequantize(),
        weight.clone().narrow(0, 2, 4).dequantize(),
        weight.clone() + weight.clone(),
        weight.clone().transpose(),
        weight,
    ];
    computed.into_iter().map(Tensor::into_data).chain(read).collect()
}

#[test]
fn other_ops_on_them_agree_with_the_plain_backend() {
    let data = values(0, &[12, 8], DType::F32);
    for scheme in schemes() {
        let expected = Tensor::<Flex, 2>::from_data(data.clone(), &CPU).quantize_dynamic(&scheme);
        let weight =
            Tensor::<Offloaded, 2>::from_data(data.clone(), &CPU).quantize_dynamic(&scheme);
        let offload = offload(TIGHT);
        let param = offload.apply(Param::from_tensor(weight)).unwrap();
        assert_eq!(offload.report().kept_bytes, 0);
        assert_eq!(results(param.val()), results(expected));
    }
}

#[test]
fn one_that_was_permuted_on_the_device_stays_there() {
    let quantized = Tensor::<Offloaded, 2>::from_data(values(0, &[12, 8], DType::F32), &CPU)
        .quantize_dynamic(&schemes()[0])
        .transpose();
    let offload = offload(TIGHT);
    let param = offload.apply(Param::from_tensor(quantized.clone())).unwrap();
    assert_eq!(offload.report().kept_bytes, 12 * 8 + 4);
    assert!(is_same(param.val().dequantize(), quantized.dequantize()));
}
