//! Storage formats: what they round, what they leave alone, and what they cost.

use std::collections::BTreeSet;

use burn::module::{ModuleMapper, Param};
use burn::nn::{
    Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig, LinearLayout,
};
use burn::prelude::*;
use burn::tensor::quantization::{QuantLevel, QuantParam, QuantValue};
use burn::tensor::{DType, bf16, f16};
use burn_flex::Flex;
use burn_offload::{Error, MemorySize, ModelOptions, StorageFormat};
use burn_offload_models::Zoo;
use burn_offload_support::testing::{
    Weights, assert_same_steps, formats, is_same, scheme, values, zoo,
};

use crate::{CPU, Offloaded, SMALL, offload, twins, with_burns_kernels};

fn stored_as(format: StorageFormat) -> ModelOptions {
    ModelOptions::new().with_storage(format)
}

/// The nearest of PyTorch's values for an fp8 type. A tie goes to the even code.
fn nearest_of(name: &str) -> impl Fn(f32) -> f32 + use<> {
    let fixture: serde_json::Value =
        serde_json::from_str(include_str!("../fixtures/fp8.json")).unwrap();
    let bits: Vec<u32> = serde_json::from_value(fixture[name]["values"].clone()).unwrap();
    let sizes: Vec<_> =
        bits[..128].iter().map(|&it| f32::from_bits(it)).filter(|it| it.is_finite()).collect();
    move |value| {
        let distance = |code: &usize| ((sizes[*code] - value.abs()).abs().to_bits(), code % 2);
        sizes[(0..sizes.len()).min_by_key(distance).unwrap()].copysign(value)
    }
}

/// Rounds every matrix, without the library.
struct Round<F>(F);

impl<F: Fn(f32) -> f32> ModuleMapper<Flex> for Round<F> {
    fn map_float<const D: usize>(
        &mut self,
        param: Param<Tensor<Flex, D>>,
    ) -> Param<Tensor<Flex, D>> {
        param.map(|tensor| {
            let round = |value| if D > 1 { self.0(value) } else { value };
            let rounded = tensor.to_data().iter().map(round).collect();
            Tensor::from_data(TensorData::new(rounded, tensor.shape()), &CPU)
        })
    }
}

#[test]
fn a_cast_model_is_the_resident_one_with_rounded_weights() {
    with_burns_kernels(|| {
        type Rounding = Box<dyn Fn(f32) -> f32>;
        let roundings: [(_, Rounding); 4] = [
            (StorageFormat::Fp8E4m3, Box::new(nearest_of("e4m3"))),
            (StorageFormat::Fp8E5m2, Box::new(nearest_of("e5m2"))),
            (StorageFormat::F16, Box::new(|it| f16::from_f32(it).to_f32())),
            (StorageFormat::Bf16, Box::new(|it| bf16::from_f32(it).to_f32())),
        ];
        let (_, weights) = zoo::<Flex>(&CPU);
        let folder = tempfile::tempdir().unwrap();
        for (format, round) in roundings {
            // Thirds are no bf16, so that rounding to it has something to do.
            let source =
                Weights::of(&weights.fill(Zoo::<Flex>::new(&CPU)).map(&mut Round(|it| it / 3.0)));
            let rounded = Weights::of(&source.fill(Zoo::<Flex>::new(&CPU)).map(&mut Round(round)));
            assert!(rounded != source);
            let reference = rounded.fill(Zoo::<Flex>::new(&CPU));
            for budget in [20_000, 1 << 20] {
                let loader =
                    offload(budget).with_options(stored_as(format).with_default_exemptions(false));
                let model =
                    loader.load(Zoo::new(&CPU), source.checkpoint_in(folder.path())).unwrap();
                assert_eq!(model.forward(0).dtype(), DType::F32);
                assert_same_steps(&model, &reference, 3);
                assert!(Weights::of(&model) == rounded);
            }
            let loader =
                offload(SMALL).with_options(stored_as(format).with_default_exemptions(false));
            let model = loader.apply(source.fill(Zoo::new(&CPU))).unwrap();
            assert_same_steps(&model, &reference, 3);
            assert_same_steps(&offload(SMALL).restore(model).unwrap(), &reference, 1);
        }
    });
}

#[test]
fn activations_keep_a_narrow_type_too() {
    let weight = values(1, &[40, 24], DType::BF16);
    fn product<B: Backend>(weight: Tensor<B, 2>) -> Tensor<B, 2> {
        let input = values(2, &[3, 40], DType::BF16);
        Tensor::from_data(input, (&Default::default(), DType::BF16)).matmul(weight)
    }
    let rounded = weight.iter().map(nearest_of("e4m3")).collect();
    for (format, expected) in [
        (StorageFormat::Lossless, weight.clone()),
        (StorageFormat::Fp8E4m3, TensorData::new(rounded, [40, 24])),
    ] {
        let offload = offload(SMALL);
        let param = Param::from_tensor(Tensor::<Offloaded, 2>::from_data(
            weight.clone(),
            (&CPU, DType::BF16),
        ));
        let found = product(offload.with_options(stored_as(format)).apply(param).unwrap().val());
        assert_eq!(found.dtype(), DType::BF16);
        assert!(is_same(
            found,
            product(Tensor::<Flex, 2>::from_data(expected, (&CPU, DType::BF16)))
        ));
        assert!(offload.report().streamed_bytes < weight.bytes.len() as u64);
    }
}

#[test]
fn lossless_packing_moves_fewer_bytes_and_changes_no_bit() {
    let offload = offload(SMALL);
    let (model, reference) = twins(&offload, stored_as(StorageFormat::Lossless));
    assert_same_steps(&model, &reference, 4);
    assert!(Weights::of(&model) == Weights::of(&reference));
    let report = offload.report();
    assert!(report.stored_bytes < report.model_bytes / 2, "{report}");
    assert!(report.host_bytes + report.kept_bytes <= report.stored_bytes, "{report}");
}

#[test]
fn quantizing_at_load_gives_the_values_of_burns_quantizer() {
    use QuantValue::{Q4F, Q4S, Q8F, Q8S};
    let weight = values(3, &[20, 64], DType::F32);
    for value in [Q8S, Q8F, Q4S, Q4F] {
        for scheme in [scheme(value, None), scheme(value, Some(32))] {
            let expected =
                Tensor::<Flex, 2>::from_data(weight.clone(), &CPU).quantize_dynamic(&scheme);
            let (offload, param) =
                (offload(SMALL), Param::<Tensor<Offloaded, 2>>::from_data(weight.clone(), &CPU));
            let param = offload
                .with_options(stored_as(StorageFormat::Quantized(scheme)))
                .apply(param)
                .unwrap();
            assert!(is_same(param.val() * 1.0, expected.dequantize()), "{scheme:?}");
            let scales = if scheme.level == QuantLevel::Tensor { 1 } else { 40 };
            assert_eq!(
                offload.report().stored_bytes as usize,
                160 * value.size_bits() + 4 * scales
            );
        }
    }
}

#[test]
fn a_scheme_that_cannot_be_made_is_refused() {
    let good = scheme(QuantValue::Q8S, None);
    for (scheme, remedy) in [
        (good.with_value(QuantValue::E2M1), "Q8S, Q8F"),
        (good.with_param(QuantParam::F16), "must be F32"),
        (good.with_level(QuantLevel::block([2, 2])), "one dimension"),
        (good.with_level(QuantLevel::block([0])), "one dimension"),
    ] {
        let loader = offload(SMALL).with_options(stored_as(StorageFormat::Quantized(scheme)));
        let error = loader.dry_run(&Zoo::<Offloaded>::new(&CPU)).unwrap_err();
        assert!(
            matches!(error, Error::UnsupportedScheme { .. }) && error.to_string().contains(remedy)
        );
    }
}

#[test]
fn scales_save_the_channels_that_plain_fp8_loses() {
    let sizes = [1e-6, 1.0, 1e5, 1e-3];
    let weight = Tensor::<Flex, 2>::from_data(values(4, &[32, 4], DType::F32), &CPU)
        * Tensor::<Flex, 1>::from_floats(sizes, &CPU).unsqueeze();
    for layout in [LinearLayout::Row, LinearLayout::Col] {
        let config = LinearConfig::new(32, 4).with_bias(false).with_layout(layout);
        let mut reference = config.init::<Flex>(&CPU);
        reference.weight = reference.weight.map(|_| weight.clone());
        let errors = |format| {
            let offload = offload(SMALL);
            let loader = offload.with_options(stored_as(format));
            let model = loader
                .load(config.init::<Offloaded>(&CPU), &mut Weights::of(&reference).store())
                .unwrap();
            let found = Tensor::from_data((model.weight.val() * 1.0).into_data(), &CPU);
            let errors =
                (found - weight.clone()).abs().max_dim(0) / weight.clone().abs().max_dim(0);
            (
                errors.into_data().iter().map(|it: f32| it < 0.07).collect::<Vec<_>>(),
                offload.report(),
            )
        };
        let (survive, report) = errors(StorageFormat::Fp8E4m3);
        assert_eq!(survive, [false, true, false, false]);
        let beyond = weight.clone().abs().greater_elem(464.0).int().sum().into_scalar();
        assert_eq!(report.saturated_values, beyond as u64);
        assert!(report.to_string().contains(&format!("saturated    {beyond} values")));
        let (survive, report) = errors(StorageFormat::Fp8Scaled);
        assert_eq!((survive, report.saturated_values), (vec![true; 4], 0));
    }
}

#[derive(Module, Debug)]
struct Denoiser<B: Backend> {
    words: Embedding<B>,
    proj_in: Linear<B>,
    blocks: Vec<Block<B>>,
    middle: Linear<B>,
    proj_out: Linear<B>,
}

#[derive(Module, Debug)]
struct Block<B: Backend> {
    norm1: AdaptiveNorm<B>,
    proj_out: Linear<B>,
}

#[derive(Module, Debug)]
struct AdaptiveNorm<B: Backend> {
    table: Param<Tensor<B, 2>>,
    plain: LayerNorm<B>,
    linear: Linear<B>,
}

fn denoiser() -> Denoiser<Offloaded> {
    let linear = || LinearConfig::new(16, 16).init(&CPU);
    let table = Param::from_data(values(0, &[16, 16], DType::F32), &CPU);
    let norm1 =
        AdaptiveNorm { table, plain: LayerNormConfig::new(16).init(&CPU), linear: linear() };
    Denoiser {
        words: EmbeddingConfig::new(16, 16).init(&CPU),
        proj_in: linear(),
        blocks: vec![Block { norm1, proj_out: linear() }],
        middle: linear(),
        proj_out: linear(),
    }
}

#[test]
fn exemptions_go_by_type_and_by_pattern() {
    let cast = |options: ModelOptions| {
        let offload = offload(SMALL);
        let loader = offload.with_options(options.with_storage(StorageFormat::Fp8E4m3));
        let plan = loader.dry_run(&denoiser())?;
        let _model = loader.apply(denoiser())?;
        assert_eq!(offload.report().stored_bytes, plan.stored_bytes);
        let cast = plan.weights.into_iter().filter(|it| it.stored_bytes < it.bytes);
        let paths: BTreeSet<_> =
            cast.map(|it| it.path.replace(".weight", "").replace("blocks.0", "b")).collect();
        Ok::<_, Error>(Vec::from_iter(paths).join(" "))
    };
    let (default, bare) =
        (ModelOptions::new, || ModelOptions::new().with_default_exemptions(false));
    for (options, expected) in [
        (default(), "b.norm1.linear b.proj_out middle"),
        (default().keep_precision("^middle$"), "b.norm1.linear b.proj_out"),
        (default().keep_precision_of_type("AdaptiveNorm").keep_resident("middle"), "b.proj_out"),
        (bare().keep_precision_of_type("Linear"), "b.norm1.table words"),
        (bare().keep_precision("blocks"), "middle proj_in proj_out words"),
    ] {
        assert_eq!(cast(options).unwrap(), expected);
    }
    assert!(matches!(
        cast(default().keep_precision("absent")),
        Err(Error::UnmatchedPattern { .. })
    ));
    let error = cast(default().keep_precision_of_type("Conv2d")).unwrap_err().to_string();
    assert!(error.contains("`Conv2d`") && error.contains("`AdaptiveNorm`"), "{error}");
}

#[test]
fn a_weight_that_is_tied_to_an_exempt_one_stays_whole_and_single() {
    let offload = offload(SMALL);
    let options =
        stored_as(StorageFormat::Fp8E4m3).with_default_exemptions(false).keep_precision("^head");
    let (model, reference) = twins(&offload, options);
    assert!(is_same(model.tokens.weight.val(), reference.tokens.weight.val()));
    assert!(!is_same(model.positions.val(), reference.positions.val()));
    assert_eq!(
        offload.report().model_bytes,
        offload.dry_run(&Zoo::<Offloaded>::new(&CPU)).unwrap().model_bytes
    );
}

#[test]
fn the_smallest_budget_counts_the_scratch_and_is_enough() {
    with_burns_kernels(|| {
        let (_, weights) = zoo::<Flex>(&CPU);
        for format in formats().into_iter().filter(|&format| format != StorageFormat::Lossless) {
            let offload = offload(1 << 20);
            let loader = offload.with_options(stored_as(format));
            let plan = loader.dry_run(&weights.fill(Zoo::<Offloaded>::new(&CPU))).unwrap();
            assert_eq!(plan.scratch_bytes, 4 * 24 * 24 * 3);

            offload.set_weight_budget(MemorySize::bytes(plan.smallest_budget_bytes - 1)).unwrap();
            let refused = loader.apply(weights.fill(Zoo::new(&CPU))).unwrap_err();
            assert!(
                refused.to_string().contains("that packed weights are expanded into"),
                "{refused}"
            );
            let model = refused.into_model();
            assert!(Weights::of(&model) == weights);

            offload.set_weight_budget(MemorySize::bytes(plan.smallest_budget_bytes)).unwrap();
            let model = loader.apply(model).unwrap();
            assert_same_steps(&model, &Weights::of(&model).fill(Zoo::<Flex>::new(&CPU)), 2);
            let report = offload.report();
            assert!(report.peak_weight_bytes > plan.scratch_bytes, "{report}");
            assert!(report.peak_weight_bytes <= plan.smallest_budget_bytes, "{report}");
            assert_eq!(
                (report.over_budget_allocations, report.stored_bytes),
                (0, plan.stored_bytes)
            );
            drop(model);
            assert_eq!(offload.report().scratch_bytes, 0);
        }
    });
}

#[test]
fn a_model_that_fits_only_when_cast_stays_on_the_device() {
    let offload = offload(40_000);
    let (model, _) = twins(&offload, stored_as(StorageFormat::Fp8E4m3));
    let _ = model.forward(0);
    let report = offload.report();
    assert!(report.model_bytes > 40_000);
    (1..4).for_each(|step| drop(model.forward(step)));
    assert_eq!(offload.report().streamed_bytes, report.streamed_bytes);
}

#[test]
fn a_packed_table_gives_rows_and_grows_the_scratch_only_if_it_must() {
    let config = EmbeddingConfig::new(1000, 15);
    let rows =
        |table: &Embedding<Offloaded>| table.forward(Tensor::from_ints([[999, 0, 273]], &CPU));
    for format in formats() {
        let source = Embedding {
            weight: Param::<Tensor<Flex, 2>>::from_data(values(5, &[1000, 15], DType::BF16), &CPU),
        };
        let offload = offload(1000);
        let loader = offload.with_options(stored_as(format).with_default_exemptions(false));
        let table = loader.load(config.init(&CPU), &mut Weights::of(&source).store()).unwrap();
        let whole = Tensor::<Flex, 2>::from_data(table.weight.val().into_data(), &CPU);
        let expected = whole.clone().select(0, Tensor::from_ints([999, 0, 273], &CPU));
        assert!(is_same(rows(&table), expected.unsqueeze()));
        assert_eq!(offload.report().peak_weight_bytes, 0);

        offload.set_weight_budget(MemorySize::bytes(100_000)).unwrap();
        assert!(is_same(table.weight.val().exp(), whole.clone().exp()));
        let report = offload.report();
        assert_eq!((report.scratch_bytes, report.over_budget_allocations), (60_000, 0));
        offload.set_weight_budget(MemorySize::bytes(50_000)).unwrap();
        assert!(is_same(table.weight.val().exp(), whole.exp()));
        assert_eq!(offload.report().over_budget_allocations, 1);
    }
}

#[test]
fn options_with_a_format_are_saved_and_read() {
    let read: ModelOptions = serde_json::from_str(r#"{ "storage": "fp8_e4m3" }"#).unwrap();
    assert_eq!(read, stored_as(StorageFormat::Fp8E4m3));
    for options in formats().map(|format| stored_as(format).keep_precision_of_type("Linear")) {
        assert_eq!(
            serde_json::from_value::<ModelOptions>(serde_json::json!(options)).unwrap(),
            options
        );
    }
}
