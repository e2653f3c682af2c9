//! The encoder of T5 1.1, FLAN-T5 and UMT5, for one prompt at a time.
#![allow(non_snake_case, reason = "fields are named as in transformers' `T5EncoderModel`")]

use burn::nn::{
    Embedding, EmbeddingConfig, Linear, LinearConfig, LinearLayout, RmsNorm, RmsNormConfig,
};
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::ops::AttentionModuleOptions;
use serde::Deserialize;

use crate::attention::attend_with;
use crate::layers::{embed, gelu, wide};
use crate::limits::{check_layers, check_sizes, check_vocabulary};
use crate::matmul::{matmul, project};

/// The default is what transformers takes for a field that is left out.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct T5Config {
    pub model_type: String,
    pub vocab_size: usize,
    pub d_model: usize,
    pub d_kv: usize,
    pub d_ff: usize,
    pub num_layers: usize,
    pub num_heads: usize,
    pub relative_attention_num_buckets: usize,
    pub relative_attention_max_distance: usize,
    pub layer_norm_epsilon: f64,
    pub feed_forward_proj: String,
    pub dense_act_fn: Option<String>,
}

impl Default for T5Config {
    fn default() -> Self {
        Self {
            model_type: "t5".to_owned(),
            vocab_size: 32_128,
            d_model: 512,
            d_kv: 64,
            d_ff: 2048,
            num_layers: 6,
            num_heads: 8,
            relative_attention_num_buckets: 32,
            relative_attention_max_distance: 128,
            layer_norm_epsilon: 1e-6,
            feed_forward_proj: "relu".to_owned(),
            dense_act_fn: None,
        }
    }
}

impl T5Config {
    pub fn check(&self) -> Result<(), &'static str> {
        let exact_buckets = self.relative_attention_num_buckets / 4;
        let sizes = [self.d_model, self.d_kv, self.d_ff, self.num_layers, self.num_heads];
        check_layers(&[self.num_layers])?;
        check_sizes(&[&sizes[..], &[self.relative_attention_num_buckets]].concat())?;
        check_vocabulary(self.vocab_size)?;
        if !["t5", "umt5"].contains(&&*self.model_type) {
            Err("`model_type` must be `t5` or `umt5`")
        } else if sizes.contains(&0) {
            Err("a size is zero")
        } else if !(1..self.relative_attention_max_distance).contains(&exact_buckets) {
            Err("`relative_attention_num_buckets` must be from 4 to 4 times the largest distance")
        } else if self.feed_forward_proj != "gated-gelu"
            || self.dense_act_fn.as_ref().is_some_and(|it| it != "gelu_new")
        {
            Err("`feed_forward_proj` must be `gated-gelu`, and any `dense_act_fn` `gelu_new`")
        } else {
            Ok(())
        }
    }

    pub fn init<B: Backend>(&self, device: &B::Device) -> T5Encoder<B> {
        let (width, inner) = (self.d_model, self.num_heads * self.d_kv);
        let norm = || RmsNormConfig::new(width).with_epsilon(self.layer_norm_epsilon).init(device);
        let linear = |from, to| {
            LinearConfig::new(from, to).with_bias(false).with_layout(LinearLayout::Col).init(device)
        };
        let biases = EmbeddingConfig::new(self.relative_attention_num_buckets, self.num_heads);
        let block = |index| {
            let attention = Attention {
                relative_attention_bias: (index == 0 || self.model_type == "umt5")
                    .then(|| biases.init(device)),
                q: linear(width, inner),
                k: linear(width, inner),
                v: linear(width, inner),
                o: linear(inner, width),
            };
            let feed_forward = FeedForward {
                wi_0: linear(width, self.d_ff),
                wi_1: linear(width, self.d_ff),
                wo: linear(self.d_ff, width),
            };
            Block {
                layer: (
                    AttentionLayer { layer_norm: norm(), SelfAttention: attention },
                    FeedForwardLayer { layer_norm: norm(), DenseReluDense: feed_forward },
                ),
            }
        };
        let block = (0..self.num_layers).map(block).collect();
        T5Encoder {
            shared: EmbeddingConfig::new(self.vocab_size, width).init(device),
            encoder: Stack { block, final_layer_norm: norm() },
            max_distance: self.relative_attention_max_distance,
        }
    }
}

#[derive(Module, Debug)]
pub struct T5Encoder<B: Backend> {
    shared: Embedding<B>,
    encoder: Stack<B>,
    max_distance: usize,
}

impl<B: Backend> T5Encoder<B> {
    /// Gives `[tokens, d_model]`. Padding is attended to like any token, as FLUX was trained.
    pub fn forward(&self, tokens: &[u32]) -> Tensor<B, 2> {
        // The sums along the blocks outgrow f16.
        let mut x = wide(embed(&self.shared, tokens));
        let mut bias = None;
        for Block { layer: (first, second) } in &self.encoder.block {
            let table = first.SelfAttention.relative_attention_bias.as_ref();
            bias = table.map(|table| self.position_bias(table, tokens.len())).or(bias);
            let bias = bias.as_ref().expect("the first block has a table");
            x = first.SelfAttention.forward(normed(&first.layer_norm, &x), bias) + x;
            x = second.DenseReluDense.forward(normed(&second.layer_norm, &x)) + x;
        }
        normed(&self.encoder.final_layer_norm, &x)
    }

    /// What a block adds to its scores, as `[1, heads, tokens, tokens]`. In T5 all share the first's.
    fn position_bias(&self, table: &Embedding<B>, tokens: usize) -> Tensor<B, 4> {
        let [buckets, heads] = table.weight.dims();
        let one_way = buckets / 2;
        let by_distance = Vec::from_iter((0..tokens).map(|it| self.bucket(it, one_way)));
        let of_pair = |index: usize| {
            let (query, key) = (index / tokens, index % tokens);
            (by_distance[query.abs_diff(key)] + if key > query { one_way } else { 0 }) as u32
        };
        let pairs = Vec::from_iter((0..tokens * tokens).map(of_pair));
        embed(table, &pairs).reshape([1, tokens, tokens, heads]).permute([0, 3, 1, 2])
    }

    /// Half of the buckets hold one distance each, and the others widen geometrically.
    fn bucket(&self, distance: usize, buckets: usize) -> usize {
        let exact = buckets / 2;
        if distance < exact {
            return distance;
        }
        // In f32, so that a distance on a bucket's edge falls where transformers puts it.
        let span = (self.max_distance as f64 / exact as f64).ln() as f32;
        let along = (distance as f32 / exact as f32).ln() / span;
        (exact + (along * (buckets - exact) as f32) as usize).min(buckets - 1)
    }
}

/// Takes f32, and gives the weights' type.
fn normed<B: Backend>(norm: &RmsNorm<B>, x: &Tensor<B, 2>) -> Tensor<B, 2> {
    let (gain, size) = (norm.gamma.val(), (x.clone().square().mean_dim(1) + norm.epsilon).sqrt());
    (x.clone() / size).cast(gain.dtype()) * gain.unsqueeze()
}

#[derive(Module, Debug)]
struct Stack<B: Backend> {
    block: Vec<Block<B>>,
    final_layer_norm: RmsNorm<B>,
}

#[derive(Module, Debug)]
struct Block<B: Backend> {
    layer: (AttentionLayer<B>, FeedForwardLayer<B>),
}

#[derive(Module, Debug)]
struct AttentionLayer<B: Backend> {
    layer_norm: RmsNorm<B>,
    SelfAttention: Attention<B>,
}

#[derive(Module, Debug)]
struct FeedForwardLayer<B: Backend> {
    layer_norm: RmsNorm<B>,
    DenseReluDense: FeedForward<B>,
}

#[derive(Module, Debug)]
struct Attention<B: Backend> {
    relative_attention_bias: Option<Embedding<B>>,
    q: Linear<B>,
    k: Linear<B>,
    v: Linear<B>,
    o: Linear<B>,
}

impl<B: Backend> Attention<B> {
    /// Gives f32.
    fn forward(&self, x: Tensor<B, 2>, bias: &Tensor<B, 4>) -> Tensor<B, 2> {
        let [_, heads, tokens, _] = bias.dims();
        let operands = [&self.q, &self.k, &self.v]
            .map(|it| project(it, x.clone()).reshape([tokens as i32, heads as i32, -1]));
        let unscaled = AttentionModuleOptions { scale: Some(1.0), ..Default::default() };
        wide(project(&self.o, attend_with(operands, Some(bias.clone()), unscaled)))
    }
}

#[derive(Module, Debug)]
struct FeedForward<B: Backend> {
    wi_0: Linear<B>,
    wi_1: Linear<B>,
    wo: Linear<B>,
}

impl<B: Backend> FeedForward<B> {
    /// Gives f32.
    fn forward(&self, x: Tensor<B, 2>) -> Tensor<B, 2> {
        let (gate, value) = (gelu(project(&self.wi_0, x.clone())), project(&self.wi_1, x));
        match value.dtype() {
            // The large models' values here are beyond f16.
            DType::F16 => matmul(wide(gate) * wide(value), wide(self.wo.weight.val())),
            _ => wide(project(&self.wo, gate * value)),
        }
    }
}
