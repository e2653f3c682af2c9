//! A Llama-architecture decoder. Its fields are named as in a Hugging Face checkpoint.

use std::ops::Range;

use anyhow::{Result, bail};
use burn::nn::{
    Embedding, EmbeddingConfig, Linear, LinearConfig, LinearLayout, RmsNorm, RmsNormConfig,
};
use burn::prelude::*;
use burn::tensor::activation::silu;
use burn::tensor::module::attention;
use burn::tensor::ops::AttentionModuleOptions;
use burn_offload_22::ops::{self, Matrix};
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
        ops::linear(self.norm.forward(x), head, None)
    }
}

/// A model with the cache of one text, which cannot branch.
pub struct Sequence<'a> {
    model: &'a Llama,
    vocab_size: usize,
    /// Every layer has these sizes.
    attention: parts::Attention,
    device: &'a Device,
    rotary: Rotary,
    length: usize,
    /// For each layer, keys and values as `[1, kv_heads, tokens, head_size]`.
    cache: Vec<Option<[Tensor<4>; 2]>>,
    logits: Option<Tensor<2>>,
}

impl<'a> Sequence<'a> {
    pub fn new(model: &'a Llama, config: &Architecture, device: &'a Device) -> Result<Self> {
        let (attention, _) = plain(&config.layers[0])?;
        let (rotary, vocab_size) = (config.rotaries[attention.rotary].clone(), config.vocab_size);
        let cache = vec![None; model.layers.len()];
        Ok(Self { model, vocab_size, attention, device, rotary, length: 0, cache, logits: None })
    }

    /// Takes and gives `[tokens, width]`. `waves` are the rotary cosines and sines.
    fn attend(
        &mut self,
        layer: usize,
        x: Tensor<2>,
        [cosines, sines]: &[Tensor<4>; 2],
    ) -> Tensor<2> {
        let Attention { q_proj, k_proj, v_proj, o_proj } = &self.model.layers[layer].self_attn;
        let (tokens, size) = (x.dims()[0], self.attention.head_size);
        let heads = |linear: &Linear| {
            project(linear, x.clone()).reshape([1, tokens as i32, -1, size as i32]).swap_dims(1, 2)
        };
        let rotate = |x: Tensor<4>| {
            let [first, second] = [0, size / 2].map(|start| x.clone().narrow(3, start, size / 2));
            x * cosines.clone() + Tensor::cat(vec![-second, first], 3) * sines.clone()
        };
        let (queries, mut stored) = (rotate(heads(q_proj)), [rotate(heads(k_proj)), heads(v_proj)]);
        if let Some(earlier) = self.cache[layer].take() {
            stored = [0, 1].map(|it| {
                Tensor::cat(
                    vec![earlier[it].clone().narrow(2, 0, self.length), stored[it].clone()],
                    2,
                )
            });
        }
        let [keys, values] = self.cache[layer].insert(stored).clone();

        // The query heads that share a key head count as one with more queries.
        let (all, shared) = (self.attention.heads, self.attention.kv_heads);
        let shape = [tokens, self.length + tokens];
        let is_future = Tensor::<2, Bool>::tril_mask(shape, self.length as i64, self.device);
        let is_future =
            is_future.repeat_dim(0, all / shared).unsqueeze::<4>().repeat_dim(1, shared);
        let queries = queries.reshape([1, shared, all / shared * tokens, size]);
        let mixed = attention(
            queries,
            keys,
            values,
            Some(is_future),
            None,
            AttentionModuleOptions::default(),
        );
        project(
            o_proj,
            mixed.reshape([all, tokens, size]).swap_dims(0, 1).reshape([tokens, all * size]),
        )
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
        let angles = (self.length..self.length + count).flat_map(|position| {
            frequencies.iter().chain(frequencies).map(move |frequency| position as f32 * frequency)
        });
        let waves = [f32::cos, f32::sin].map(|wave| {
            let values = angles.clone().map(|angle| amplitude * wave(angle)).collect();
            let shape = [1, 1, count, self.attention.head_size];
            Tensor::from_data(TensorData::new::<f32, _>(values, shape), self.device)
        });
        let mut x =
            ops::embedding(&model.embed_tokens.weight, Tensor::from_data(tokens, self.device))
                .squeeze_dim::<2>(0);
        for (index, layer) in model.layers.iter().enumerate() {
            x = x.clone() + self.attend(index, layer.input_layernorm.forward(x), &waves);
            let (normed, Mlp { gate_proj, up_proj, down_proj }) =
                (layer.post_attention_layernorm.forward(x.clone()), &layer.mlp);
            let hidden = silu(project(gate_proj, normed.clone())) * project(up_proj, normed);
            x = x + project(down_proj, hidden);
        }
        self.length += count;
        self.logits = (scored > 0).then(|| model.logits(x.narrow(0, count - scored, scored)));
    }

    fn logits(&self, rows: Range<usize>) -> Vec<f32> {
        let logits = self.logits.clone().expect("the last pass scored some tokens");
        logits.narrow(0, rows.start, rows.len()).into_data().iter().collect()
    }

    fn keep(&mut self, last: Option<usize>) {
        self.length = last.map_or(0, |slot| slot + 1);
    }
}
