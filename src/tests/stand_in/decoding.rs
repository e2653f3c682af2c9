//! What a token of a mixture launches, and the memory that its banks take.

use burn::tensor::{DType, IntDType, set_default_dtypes};
use burn_flex::Flex;
use burn_offload_models::decoder::{Decoder, DecoderConfig, ExpertLayout, KvCache};
use burn_offload_support::testing::Weights;
use burn_offload_support::testing::alone::is_alone;

use super::{Run, StandIn};
use crate::tests::budget;
use crate::tests::gpu::{DEVICE, Fused};
use crate::{MemorySize, ModelOptions, Offload, OffloadBackend, StorageFormat};

const LAYERS: usize = 3;
const TOKENS: usize = 10;

fn decode(experts: usize, expert_layout: ExpertLayout) {
    let config = DecoderConfig {
        vocab_size: 64,
        hidden_size: 64,
        intermediate_size: 64,
        num_hidden_layers: LAYERS,
        num_attention_heads: 1,
        num_local_experts: experts,
        num_experts_per_tok: 2,
        qk_norm: true,
        expert_layout,
        ..DecoderConfig::default()
    }
    .architecture()
    .unwrap();
    set_default_dtypes::<Fused>(&DEVICE, DType::BF16, IntDType::I32).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let file = Weights::of(&Decoder::<Flex>::new(&config, &Default::default()))
        .checkpoint_in(folder.path());
    // The weights other than the experts, and a quarter of those.
    let bytes = 90_000 + (LAYERS * experts * 3 * 64 * 64 / 4) as u64;
    let offload = Offload::<Fused>::new(&DEVICE, budget(bytes)).unwrap();
    let loader = offload.with_options(ModelOptions::new().with_storage(StorageFormat::Fp8E4m3));
    let model = loader.load(Decoder::<OffloadBackend<Fused>>::new(&config, &DEVICE), file).unwrap();

    let mut cache = KvCache::new(&config);
    for tokens in [&[1; 100][..]].into_iter().chain([&[2][..]; TOKENS]) {
        model.forward(tokens, &mut cache).into_data();
    }
    let report = offload.report();
    let counts = ["routed_experts", "cached_attention"].map(|name| report.kernels[name] as usize);
    assert_eq!(counts, [LAYERS * (TOKENS + 1), LAYERS * TOKENS], "{report}");
    assert!(!report.kernels.keys().any(|name| name.starts_with("burn_")), "{report}");
    assert!(report.peak_weight_bytes <= bytes && report.cache_bytes > bytes / 4, "{report}");

    offload.set_weight_budget(MemorySize::bytes(bytes / 2)).unwrap();
    assert!(offload.report().weight_bytes <= bytes / 2);
    drop(model);
    let report = offload.report();
    assert_eq!((report.weight_bytes, report.host_bytes), (0, 0));
}

#[test]
fn launches_do_not_grow_with_the_experts() {
    if is_alone() {
        let experts = std::env::var("EXPERTS").unwrap().parse().unwrap();
        return decode(
            experts,
            if experts == 32 { ExpertLayout::Separate } else { ExpertLayout::Stacked },
        );
    }
    let stand_in = StandIn::with_compiler();
    let [few, many] = ["32", "64"].map(|it| Run::of(stand_in.command(90).env("EXPERTS", it)));
    let passes = LAYERS * (TOKENS + 1);
    assert_eq!([&few, &many].map(|run| run.count("launch route")), [passes; 2]);
    assert!(many.count("launch experts_mma") <= 3 * 4 * LAYERS);
    assert!(few.count("launch").max(many.count("launch")) <= 20 * passes, "{:?}", many.calls);
}
