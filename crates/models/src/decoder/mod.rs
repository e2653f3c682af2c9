//! One decoder for Llama, Mistral, Mixtral, Qwen and Granite. Apart from its experts, its fields
//! are named as in a Hugging Face checkpoint.

mod feed_forward;
mod kv_cache;
mod rotation;
mod sequence;

use burn::nn::{
    Embedding, EmbeddingConfig, Linear, LinearConfig, LinearLayout, RmsNorm, RmsNormConfig,
};
use burn::prelude::*;
use burn_offload_text::decoding::Node;

pub use burn_offload_text::config::{DecoderConfig, ExpertLayout, RopeConfig};
pub use kv_cache::KvCache;
pub use sequence::Sequence;

use crate::layers::embed;
use crate::matmul::{matmul, project};
use feed_forward::{Mlp, Moe};

#[derive(Module, Debug)]
pub struct Decoder<B: Backend> {
    embed_tokens: Embedding<B>,
    layers: Vec<Layer<B>>,
    norm: RmsNorm<B>,
    /// `None` when the embedding table serves as the head.
    lm_head: Option<Linear<B>>,
    embedding_factor: f64,
    residual_factor: f64,
    logits_factor: f64,
}

#[derive(Module, Debug)]
struct Layer<B: Backend> {
    input_layernorm: RmsNorm<B>,
    self_attn: Attention<B>,
    post_attention_layernorm: RmsNorm<B>,
    /// A layer has one of these two.
    mlp: Option<Mlp<B>>,
    moe: Option<Moe<B>>,
}

#[derive(Module, Debug)]
struct Attention<B: Backend> {
    q_proj: Linear<B>,
    q_norm: Option<RmsNorm<B>>,
    k_proj: Linear<B>,
    k_norm: Option<RmsNorm<B>>,
    v_proj: Linear<B>,
    o_proj: Linear<B>,
    head_size: usize,
}

/// PyTorch stores `[out, in]`, so with this layout nothing is transposed at load.
fn linear<B: Backend>(from: usize, to: usize, has_bias: bool, device: &B::Device) -> Linear<B> {
    LinearConfig::new(from, to).with_bias(has_bias).with_layout(LinearLayout::Col).init(device)
}

impl<B: Backend> Decoder<B> {
    pub fn new(config: &DecoderConfig, device: &B::Device) -> Self {
        let (width, head_size) = (config.hidden_size, config.head_size());
        let norm = |size| RmsNormConfig::new(size).with_epsilon(config.rms_norm_eps).init(device);
        let has_bias = config.attention_bias || config.qkv_bias;
        let to_heads = |heads| linear(width, heads * head_size, has_bias, device);
        let layer = |index| Layer {
            input_layernorm: norm(width),
            self_attn: Attention {
                q_proj: to_heads(config.num_attention_heads),
                q_norm: config.qk_norm.then(|| norm(head_size)),
                k_proj: to_heads(config.kv_heads()),
                k_norm: config.qk_norm.then(|| norm(head_size)),
                v_proj: to_heads(config.kv_heads()),
                o_proj: linear(
                    config.num_attention_heads * head_size,
                    width,
                    config.attention_bias,
                    device,
                ),
                head_size,
            },
            post_attention_layernorm: norm(width),
            mlp: (!config.is_sparse(index))
                .then(|| Mlp::new(width, config.intermediate_size, config.mlp_bias, device)),
            moe: config.is_sparse(index).then(|| Moe::new(config, device)),
        };
        Self {
            embed_tokens: EmbeddingConfig::new(config.vocab_size, width).init(device),
            layers: (0..config.num_hidden_layers).map(layer).collect(),
            norm: norm(width),
            lm_head: (!config.tie_word_embeddings)
                .then(|| linear(width, config.vocab_size, false, device)),
            embedding_factor: config.embedding_multiplier,
            residual_factor: config.residual_multiplier,
            logits_factor: config.logits_scaling.recip(),
        }
    }

    /// The head is a `Linear` with the table's id, so a checkpoint may hold either of them or both.
    pub fn with_tied_head(config: &DecoderConfig, device: &B::Device) -> Self {
        let mut model =
            Self::new(&DecoderConfig { tie_word_embeddings: false, ..config.clone() }, device);
        if let Some(head) = &mut model.lm_head {
            head.weight.id = model.embed_tokens.weight.id;
        }
        model
    }

    /// Appends `tokens` to the sequence in `cache`, and gives the logits of the next token.
    pub fn forward(&self, tokens: &[u32], cache: &mut KvCache<B>) -> Tensor<B, 1> {
        let x = self.run_layers(&cache.continued_by(tokens), cache);
        self.logits(x.narrow(0, tokens.len() - 1, 1)).squeeze_dim(0)
    }

    /// The same, with a row of logits for the token after each.
    pub fn forward_each(&self, tokens: &[u32], cache: &mut KvCache<B>) -> Tensor<B, 2> {
        self.logits(self.run_layers(&cache.continued_by(tokens), cache))
    }

    fn run_layers(&self, nodes: &[Node], cache: &mut KvCache<B>) -> Tensor<B, 2> {
        let tokens = Vec::from_iter(nodes.iter().map(|node| node.token));
        let mut x = scaled(embed(&self.embed_tokens, &tokens), self.embedding_factor);
        let span = cache.advance(nodes, x.dtype().size());
        for (index, layer) in self.layers.iter().enumerate() {
            let heads = layer.self_attn.heads(layer.input_layernorm.forward(x.clone()));
            let mixed = project(&layer.self_attn.o_proj, cache.attend(index, &span, heads));
            x = x + scaled(mixed, self.residual_factor);

            let normed = layer.post_attention_layernorm.forward(x.clone());
            x = x + scaled(layer.feed_forward(normed), self.residual_factor);
        }
        x
    }

    fn logits(&self, x: Tensor<B, 2>) -> Tensor<B, 2> {
        let x = self.norm.forward(x);
        let logits = match &self.lm_head {
            Some(head) => project(head, x),
            None => matmul(x, self.embed_tokens.weight.val().transpose()),
        };
        scaled(logits, self.logits_factor)
    }
}

impl<B: Backend> Attention<B> {
    /// Queries, keys and values, as `[tokens, heads, head_size]`.
    fn heads(&self, x: Tensor<B, 2>) -> [Tensor<B, 3>; 3] {
        let parts =
            [(&self.q_proj, &self.q_norm), (&self.k_proj, &self.k_norm), (&self.v_proj, &None)];
        parts.map(|(projection, norm)| {
            let heads = project(projection, x.clone()).reshape([0, -1, self.head_size as i32]);
            norm.iter().fold(heads, |heads, norm| norm.forward(heads))
        })
    }
}

impl<B: Backend> Layer<B> {
    fn feed_forward(&self, x: Tensor<B, 2>) -> Tensor<B, 2> {
        match &self.mlp {
            Some(mlp) => mlp.forward(x),
            None => self.moe.as_ref().expect("a layer has one of the two").forward(x),
        }
    }
}

fn scaled<B: Backend>(x: Tensor<B, 2>, factor: f64) -> Tensor<B, 2> {
    if factor == 1.0 { x } else { x * factor }
}
