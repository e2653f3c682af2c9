//! A Llama-architecture decoder. Its fields are named as in a Hugging Face checkpoint.

use std::ops::Range;

use anyhow::{Result, ensure};
use burn::nn::{
    Embedding, EmbeddingConfig, Linear, LinearConfig, LinearLayout, RmsNorm, RmsNormConfig,
};
use burn::prelude::*;
use burn::tensor::activation::silu;
use burn::tensor::module::attention;
use burn::tensor::ops::AttentionModuleOptions;
use burn_offload_text::config::{DecoderConfig, Rotary};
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

/// Refuses what other families add to the architecture.
pub fn check(config: &DecoderConfig) -> Result<()> {
    let additions = [
        ("experts", config.has_experts()),
        ("normed queries and keys", config.qk_norm),
        (
            "a sliding window",
            (0..config.num_hidden_layers).any(|it| config.window_of(it).is_some()),
        ),
        ("Granite's multipliers", config.attention_multiplier.is_some()),
    ];
    for (name, is_there) in additions {
        ensure!(!is_there, "the model has {name}, which only the `generate` example runs");
    }
    Ok(())
}

impl Llama {
    pub fn new(config: &DecoderConfig, device: &Device) -> Self {
        let (width, hidden) = (config.hidden_size, config.intermediate_size);
        let [queries, keys] =
            [config.num_attention_heads, config.kv_heads()].map(|it| it * config.head_size());
        let norm = || RmsNormConfig::new(width).with_epsilon(config.rms_norm_eps).init(device);
        // PyTorch stores `[out, in]`, so with this layout nothing is transposed at load.
        let linear = |from, to, bias| {
            LinearConfig::new(from, to).with_bias(bias).with_layout(LinearLayout::Col).init(device)
        };
        let [q_proj, k_proj] = [queries, keys]
            .map(|to| move || linear(width, to, config.attention_bias || config.qkv_bias));
        let layer = |_| Layer {
            input_layernorm: norm(),
            self_attn: Attention {
                q_proj: q_proj(),
                k_proj: k_proj(),
                v_proj: k_proj(),
                o_proj: linear(queries, width, config.attention_bias),
            },
            post_attention_layernorm: norm(),
            mlp: Mlp {
                gate_proj: linear(width, hidden, config.mlp_bias),
                up_proj: linear(width, hidden, config.mlp_bias),
                down_proj: linear(hidden, width, config.mlp_bias),
            },
        };
        Self {
            embed_tokens: EmbeddingConfig::new(config.vocab_size, width).init(device),
            layers: (0..config.num_hidden_layers).map(layer).collect(),
            norm: norm(),
            lm_head: (!config.tie_word_embeddings).then(|| linear(width, config.vocab_size, false)),
        }
    }

    fn logits(&self, x: Tensor<2>) -> Tensor<2> {
        let x = self.norm.forward(x);
        match &self.lm_head {
            Some(head) => head.forward(x),
            None => x.matmul(self.embed_tokens.weight.val().transpose()),
        }
    }
}

/// A model with the cache of one text, which cannot branch.
pub struct Sequence<'a> {
    model: &'a Llama,
    config: &'a DecoderConfig,
    device: &'a Device,
    rotary: Rotary,
    length: usize,
    /// For each layer, keys and values as `[1, kv_heads, tokens, head_size]`.
    cache: Vec<Option<[Tensor<4>; 2]>>,
    logits: Option<Tensor<2>>,
}

impl<'a> Sequence<'a> {
    pub fn new(model: &'a Llama, config: &'a DecoderConfig, device: &'a Device) -> Result<Self> {
        let (rotary, cache) = (
            config
                .rotary(&config.rope_parameters, config.head_size())
                .map_err(anyhow::Error::msg)?,
            vec![None; model.layers.len()],
        );
        Ok(Self { model, config, device, rotary, length: 0, cache, logits: None })
    }

    /// Takes and gives `[tokens, width]`. `waves` are the rotary cosines and sines.
    fn attend(
        &mut self,
        layer: usize,
        x: Tensor<2>,
        [cosines, sines]: &[Tensor<4>; 2],
    ) -> Tensor<2> {
        let Attention { q_proj, k_proj, v_proj, o_proj } = &self.model.layers[layer].self_attn;
        let (tokens, size) = (x.dims()[0], self.config.head_size());
        let heads = |linear: &Linear| {
            linear.forward(x.clone()).reshape([1, tokens as i32, -1, size as i32]).swap_dims(1, 2)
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
        let (all, shared) = (self.config.num_attention_heads, self.config.kv_heads());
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
        o_proj.forward(
            mixed.reshape([all, tokens, size]).swap_dims(0, 1).reshape([tokens, all * size]),
        )
    }
}

impl LanguageModel for Sequence<'_> {
    fn vocab_size(&self) -> usize {
        self.config.vocab_size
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
            let shape = [1, 1, count, self.config.head_size()];
            Tensor::from_data(TensorData::new::<f32, _>(values, shape), self.device)
        });
        let mut x =
            model.embed_tokens.forward(Tensor::from_data(tokens, self.device)).squeeze_dim::<2>(0);
        for (index, layer) in model.layers.iter().enumerate() {
            x = x.clone() + self.attend(index, layer.input_layernorm.forward(x), &waves);
            let (normed, Mlp { gate_proj, up_proj, down_proj }) =
                (layer.post_attention_layernorm.forward(x.clone()), &layer.mlp);
            x = x + down_proj
                .forward(silu(gate_proj.forward(normed.clone())) * up_proj.forward(normed));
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
