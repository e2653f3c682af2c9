//! A Llama-architecture decoder. Its fields are named as in a Hugging Face checkpoint.

use std::ops::Range;

use anyhow::{Result, bail};
use burn::nn::{
    Embedding, EmbeddingConfig, Linear, LinearConfig, LinearLayout, RmsNorm, RmsNormConfig,
};
use burn::prelude::*;
use burn_offload_22::ops::{self, Heads, KvCache, Matrix, Rotation};
use burn_offload_text::architecture::{
    self as parts, Activation, Architecture, FeedForward, Keys, Mixer,
};
use burn_offload_text::config::Rotary;
use burn_offload_text::decoding::{LanguageModel, Node};

const CHUNK_TOKENS: usize = 1024;

#[derive(Module, Debug)]
pub struct Llama {
    embed_tokens: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    /// `None` when the embedding table serves as the head.
    lm_head: Option<Linear>,
}

#[derive(Module, Debug)]
struct Layer {
    input_layernorm: RmsNorm,
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    mlp: Mlp,
}

#[derive(Module, Debug)]
struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
}

#[derive(Module, Debug)]
struct Mlp {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
}

/// Returns the sizes of a layer, and refuses what other families add to it.
fn plain(layer: &parts::Layer) -> Result<(parts::Attention, parts::Mlp)> {
    let addition = match (layer.mixer, layer.feed_forward) {
        (Mixer::Delta(_), _) => "recurrent layers",
        (Mixer::Attention(it), FeedForward::Dense(mlp)) => match () {
            () if it.window.is_some() => "a sliding window",
            () if it.has_norms || it.has_value_norm || layer.has_output_norms => "more norms",
            () if it.scale.is_some() || layer.has_scalar => "multipliers",
            () if it.has_gate || it.has_sinks || it.keys != Keys::Own => "another attention",
            () if !matches!(mlp.activation, Activation::Silu) => "another activation",
            () => return Ok((it, mlp)),
        },
        _ => "experts",
    };
    bail!("the model has {addition}, which only `burn-offload generate` runs")
}

fn project(linear: &Linear, x: Tensor<2>) -> Tensor<2> {
    ops::linear(x, &linear.weight, linear.bias.as_ref())
}

fn normed(norm: &RmsNorm, x: Tensor<2>) -> Tensor<2> {
    ops::rms_norm(x, norm.gamma.val(), norm.epsilon)
}

impl Llama {
    pub fn new(config: &Architecture, device: &Device) -> Result<Self> {
        let factors = [config.embedding_factor, config.residual_factor, config.logits_factor];
        if factors != [1.0; 3] || config.logits_cap.is_some() || config.norms.adds_one {
            bail!("the model has multipliers, which only `burn-offload generate` runs");
        }
        let width = config.width;
        let norm = || RmsNormConfig::new(width).with_epsilon(config.norms.epsilon).init(device);
        // PyTorch stores `[out, in]`, so with this layout nothing is transposed at load.
        let linear = |from, to, bias| {
            LinearConfig::new(from, to).with_bias(bias).with_layout(LinearLayout::Col).init(device)
        };
        let layer = |layer| {
            let (attention, parts::Mlp { hidden, has_biases, .. }) = plain(layer)?;
            let [queries, keys] =
                [attention.heads, attention.kv_heads].map(|it| it * attention.head_size);
            let [on_inputs, on_output] = attention.has_biases;
            Ok(Layer {
                input_layernorm: norm(),
                self_attn: Attention {
                    q_proj: linear(width, queries, on_inputs),
                    k_proj: linear(width, keys, on_inputs),
                    v_proj: linear(width, keys, on_inputs),
                    o_proj: linear(queries, width, on_output),
                },
                post_attention_layernorm: norm(),
                mlp: Mlp {
                    gate_proj: linear(width, hidden, has_biases),
                    up_proj: linear(width, hidden, has_biases),
                    down_proj: linear(hidden, width, has_biases),
                },
            })
        };
        Ok(Self {
            embed_tokens: EmbeddingConfig::new(config.vocab_size, width).init(device),
            layers: config.layers.iter().map(layer).collect::<Result<_>>()?,
            norm: norm(),
            lm_head: (!config.is_tied).then(|| linear(width, config.vocab_size, false)),
        })
    }

    fn logits(&self, x: Tensor<2>) -> Tensor<2> {
        let head = match &self.lm_head {
            Some(head) => Matrix::from(&head.weight),
            None => Matrix::from(&self.embed_tokens.weight).transpose(),
        };
        ops::linear(normed(&self.norm, x), head, None)
    }
}

/// A model with the cache of one text.
pub struct Sequence<'a> {
    model: &'a Llama,
    vocab_size: usize,
    head_size: usize,
    device: &'a Device,
    rotary: Rotary,
    cache: KvCache,
    logits: Option<Tensor<2>>,
}

impl<'a> Sequence<'a> {
    pub fn new(model: &'a Llama, config: &Architecture, device: &'a Device) -> Result<Self> {
        let (parts::Attention { head_size, rotary, .. }, _) = plain(&config.layers[0])?;
        let (rotary, vocab_size) = (config.rotaries[rotary].clone(), config.vocab_size);
        let cache = KvCache::new(vec![None; model.layers.len()]);
        Ok(Self { model, vocab_size, head_size, device, rotary, cache, logits: None })
    }
}

impl LanguageModel for Sequence<'_> {
    fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    fn chunk_tokens(&self, _: usize) -> usize {
        CHUNK_TOKENS
    }

    fn read(&mut self, nodes: &[Node], scored: usize) {
        let (model, count) = (self.model, nodes.len());
        let tokens = TensorData::new(nodes.iter().map(|node| node.token).collect(), [1, count]);
        let Rotary { frequencies, amplitude } = &self.rotary;
        let positions = self.cache.append_tree(nodes.iter().map(|node| node.parent));
        let rotation = Rotation::new(frequencies, *amplitude, positions);
        let mut x =
            ops::embedding(&model.embed_tokens.weight, Tensor::from_data(tokens, self.device))
                .squeeze_dim::<2>(0);
        for (index, layer) in model.layers.iter().enumerate() {
            let Attention { q_proj, k_proj, v_proj, o_proj } = &layer.self_attn;
            let input = normed(&layer.input_layernorm, x.clone());
            let operands = [q_proj, k_proj, v_proj].map(|it| project(it, input.clone()));
            let heads = Heads::new(self.head_size).with_rotation(&rotation);
            x = x + project(o_proj, self.cache.attend(index, operands, heads));

            let Mlp { gate_proj, up_proj, down_proj } = &layer.mlp;
            let input = normed(&layer.post_attention_layernorm, x.clone());
            let [gate, up] = [gate_proj, up_proj].map(|it| project(it, input.clone()));
            x = x + project(down_proj, ops::swiglu(gate, up));
        }
        self.logits = (scored > 0).then(|| model.logits(x.narrow(0, count - scored, scored)));
    }

    fn logits(&self, rows: Range<usize>) -> Vec<f32> {
        let logits = self.logits.clone().expect("the last pass scored some tokens");
        logits.narrow(0, rows.start, rows.len()).into_data().iter().collect()
    }

    fn keep(&mut self, last: Option<usize>) {
        self.cache.keep(last);
    }
}
