//! Models that others wrote, as they come from crates.io.

use burn::nn::conv::{
    Conv1dConfig, Conv2dConfig, Conv3dConfig, ConvTranspose1dConfig, ConvTranspose2dConfig,
    ConvTranspose3dConfig, DeformConv2dConfig,
};
use burn::nn::gru::GruConfig;
use burn::nn::transformer::{
    TransformerDecoderConfig, TransformerDecoderInput, TransformerEncoderConfig,
    TransformerEncoderInput,
};
use burn::nn::{
    BatchNormConfig, BiLstmConfig, GroupNormConfig, LstmConfig, PReluConfig, PaddingConfig2d,
    RnnConfig,
};
use burn::prelude::*;
use burn_dino::model::dino::DinoVisionTransformerConfig;
use burn_offload_support::testing::{Weights, jittered};
use maolan_llama::llama::{Llama, LlamaConfig};
use maolan_llama::tokenizer::Tokenizer;

use super::rig::{Rig, on_the_cpu};
use super::{budget, wave};
use crate::{Grouping, MemorySize, ModelOptions, OffloadBackend};

const STEPS: usize = 3;

/// A fresh model, and a way to run it on each step's input.
struct Subject<M> {
    model: M,
    run: fn(&M, usize) -> Vec<TensorData>,
    /// A pattern for some of its modules.
    parts: &'static str,
}

/// Returns whether the outputs depend on the input at all.
#[must_use]
fn check<B, Plain, Offloaded>(
    rig: &Rig<B>,
    plain: fn() -> Subject<Plain>,
    offloaded: fn() -> Subject<Offloaded>,
) -> bool
where
    B: Backend,
    Plain: Module<B>,
    Offloaded: Module<OffloadBackend<B>>,
{
    let weights = Weights::of(&jittered(plain().model));
    let reference = weights.fill(plain().model);
    let expected: Vec<_> = (0..STEPS).map(|step| (plain().run)(&reference, step)).collect();

    let Subject { run, parts, .. } = offloaded();
    let matching = Grouping::Matching { pattern: parts.to_owned(), per_group: 2 };
    for grouping in
        [Grouping::Auto, Grouping::Leaf, Grouping::Blocks(1), Grouping::Blocks(2), matching]
    {
        for is_loaded in [true, false] {
            let case = format!("{parts}, {grouping:?}");
            let offload = (rig.open)(budget(1 << 30));
            let loader = offload.with_options(ModelOptions::new().with_grouping(grouping.clone()));
            let bytes = loader.dry_run(&offloaded().model).unwrap().smallest_budget_bytes * 3 / 2;
            offload.set_weight_budget(MemorySize::bytes(bytes)).unwrap();
            let model = match is_loaded {
                true => loader.load(offloaded().model, &mut weights.store()).unwrap(),
                false => loader.apply(weights.fill(offloaded().model)).unwrap(),
            };
            for (step, expected) in expected.iter().enumerate() {
                rig.tolerance.check(&run(&model, step), expected, &case);
            }
            let report = offload.report();
            assert!(report.peak_weight_bytes <= bytes, "{case}: {report}");
            assert!(report.streamed_bytes > 2 * report.model_bytes, "{case}: {report}");
        }
    }
    expected[0] != expected[1]
}

macro_rules! subjects {
    ($($subject:ident),*) => {
        $(mod $subject {
            #[test]
            fn gives_the_resident_numbers_in_every_grouping() {
                super::on_the_cpu(|rig| assert!(super::check(rig, super::$subject, super::$subject)));
            }
        })*

        #[cfg(any(feature = "cuda", feature = "wgpu"))]
        pub(super) fn check_all<B: Backend>(rig: &Rig<B>) {
            let vary = [$(check(rig, $subject::<B>, $subject::<OffloadBackend<B>>)),*];
            assert!(!vary.contains(&false), "{vary:?}");
        }
    };
}

subjects!(dino, llama, transformer, recurrent, convolutional);

/// With register tokens, a mask, and a position table that is both used as it is and resized.
fn dino<B: Backend>() -> Subject<impl Module<B>> {
    const WIDTH: usize = 24;
    let mut config = DinoVisionTransformerConfig::vits(Some(16), Some(4)).with_register_tokens(2);
    (config.embedding_dimension, config.depth) = (WIDTH, 6);
    (config.qk_norm_block_start, config.rope_block_start) = (Some(2), Some(3));
    let block = &mut config.block_config;
    (block.attn.dim, block.attn.num_heads) = (WIDTH, 3);
    block.layer_scale.as_mut().unwrap().dim = WIDTH;
    Subject {
        model: config.init::<B>(&Default::default()),
        parts: r"\.(attn|mlp)$",
        run: |model, step| {
            let (image, wider) = (wave([2, 3, 16, 16], step), wave([1, 3, 24, 24], step));
            let mask = wave::<B, 3>([2, 16, WIDTH], step).greater_elem(0.5);
            let masked = model.prepare_tokens_with_masks(image.clone(), Some(mask));
            let (resized, _) = model.forward_with_intermediate_tokens(wider, &[]);
            [model.forward(image, None).x_prenorm, masked, resized.x_norm_patchtokens]
                .map(Tensor::into_data)
                .into()
        },
    }
}

/// The crate cannot make a model without a tokenizer.
struct Bytes;

impl Tokenizer for Bytes {
    fn new(_: &str) -> Result<Self, String> {
        Ok(Self)
    }

    fn encode(&self, text: &str, _: bool, _: bool) -> Vec<u32> {
        text.bytes().map(u32::from).collect()
    }

    fn decode(&self, tokens: Vec<u32>) -> String {
        tokens.into_iter().filter_map(char::from_u32).collect()
    }

    fn bos_id(&self) -> u32 {
        2
    }

    fn eos_id(&self) -> u32 {
        3
    }

    fn stop_ids(&self) -> Vec<u32> {
        vec![self.eos_id()]
    }
}

/// A prompt and then two single tokens, through its cache.
fn llama<B: Backend>() -> Subject<impl Module<B>> {
    fn fresh<B: Backend>() -> Llama<B, Bytes> {
        let config =
            LlamaConfig::new(44, 128, String::new()).with_d_model(32).with_num_hidden_layers(6);
        let config = config.with_num_attention_heads(4).with_num_key_value_heads(Some(2));
        config.with_max_seq_len(16).init(&Default::default()).unwrap()
    }
    Subject {
        model: fresh::<B>().model,
        parts: r"\.(attention|feed_forward)$",
        run: |model, step| {
            let Llama { tokenizer, mut cache, rope, device, .. } = fresh::<B>();
            let mut logits = |text: &str| {
                let tokens = tokenizer.encode(text, false, false);
                let tokens = Tensor::<B, 1, Int>::from_data(&tokens[..], &device).unsqueeze();
                model.forward(tokens, &mut cache, &rope).into_data()
            };
            vec![logits(&format!("step {step}")), logits("o"), logits("k")]
        },
    }
}

fn transformer<B: Backend>() -> Subject<impl Module<B>> {
    let device = Default::default();
    let encoder =
        TransformerEncoderConfig::new(24, 44, 3, 4).with_norm_first(true).init::<B>(&device);
    let decoder = TransformerDecoderConfig::new(24, 44, 3, 4).init::<B>(&device);
    Subject {
        model: (encoder, decoder),
        parts: r"\.(mha|pwff|self_attn|cross_attn)$",
        run: |(encoder, decoder), step| {
            let memory = encoder.forward(TransformerEncoderInput::new(wave([2, 7, 24], step)));
            let input = TransformerDecoderInput::new(wave([2, 5, 24], step), memory);
            vec![decoder.forward(input).into_data()]
        },
    }
}

/// Each uses its weights again for every element of the sequence.
fn recurrent<B: Backend>() -> Subject<impl Module<B>> {
    let device = Default::default();
    let lstm = |_| LstmConfig::new(12, 12, true).init::<B>(&device);
    let others = (
        GruConfig::new(12, 12, true).init::<B>(&device),
        RnnConfig::new(12, 12, true).init::<B>(&device),
        BiLstmConfig::new(12, 12, true).init::<B>(&device),
    );
    Subject {
        model: (Vec::from_iter((0..4).map(lstm)), others),
        parts: r"_gate$",
        run: |(lstms, (gru, rnn, both_ways)), step| {
            let x = lstms.iter().fold(wave([2, 3, 12], step), |x, it| it.forward(x, None).0);
            let (x, _) = rnn.forward(gru.forward(x, None), None);
            vec![both_ways.forward(x, None).0.into_data()]
        },
    }
}

fn convolutional<B: Backend>() -> Subject<impl Module<B>> {
    let device = Default::default();
    let stage = |index: usize| {
        let conv = Conv2dConfig::new([8, 8], [3, 3]).with_groups(1 + index % 2);
        (
            conv.with_padding(PaddingConfig2d::Same).init::<B>(&device),
            BatchNormConfig::new(8).init::<B>(&device),
            PReluConfig::new().with_num_parameters(8).init::<B>(&device),
        )
    };
    let planar = (
        DeformConv2dConfig::new([8, 8], [3, 3]).init::<B>(&device),
        GroupNormConfig::new(2, 8).init::<B>(&device),
        ConvTranspose2dConfig::new([8, 8], [3, 3]).init::<B>(&device),
    );
    let linear = (
        Conv1dConfig::new(8, 8, 3).init::<B>(&device),
        ConvTranspose1dConfig::new([8, 8], 3).init::<B>(&device),
    );
    let cubic = (
        Conv3dConfig::new([8, 4], [2; 3]).init::<B>(&device),
        ConvTranspose3dConfig::new([4, 8], [2; 3]).init::<B>(&device),
    );
    Subject {
        model: (Vec::from_iter((0..8).map(stage)), planar, linear, cubic),
        parts: r"^\d\.\d$",
        run: |(stages, (deform, norm, widen), linear, cubic), step| {
            let x = stages.iter().fold(wave([2, 8, 6, 6], step), |x, (conv, norm, activation)| {
                x.clone() + activation.forward(norm.forward(conv.forward(x))) * 0.2
            });
            let x = widen.forward(norm.forward(deform.forward(x, wave([2, 18, 4, 4], 0), None)));
            let x = linear.1.forward(linear.0.forward(x.reshape([2, 8, 36])));
            vec![cubic.1.forward(cubic.0.forward(x.reshape([2, 8, 3, 3, 4]))).into_data()]
        },
    }
}
