//! One decoder for Llama, Mistral, Mixtral, Qwen and Granite. Apart from its experts, its fields
//! are named as in a Hugging Face checkpoint.

mod feed_forward;
mod kv_cache;
mod sequence;

use burn::nn::{
    Embedding, EmbeddingConfig, Linear, LinearConfig, LinearLayout, RmsNorm, RmsNormConfig,
};
use burn::prelude::*;
use burn_offload_ops::{Heads, add_rms_norm, rms_norm};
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
        self.logits(x, 1).squeeze_dim(0)
    }

    /// The same, with a row of logits for the token after each.
    pub fn forward_each(&self, tokens: &[u32], cache: &mut KvCache<B>) -> Tensor<B, 2> {
        self.logits(self.run_layers(&cache.continued_by(tokens), cache), tokens.len())
    }

    /// Each token's activations after the last layer, without the norm that follows it.
    pub fn hidden_states(&self, tokens: &[u32], cache: &mut KvCache<B>) -> Tensor<B, 2> {
        self.sums_and_norms(&cache.continued_by(tokens), cache).0
    }

    /// Gives each token's last activations, with their norm.
    fn run_layers(&self, nodes: &[Node], cache: &mut KvCache<B>) -> Tensor<B, 2> {
        self.sums_and_norms(nodes, cache).1
    }

    fn sums_and_norms(
        &self,
        nodes: &[Node],
        cache: &mut KvCache<B>,
    ) -> (Tensor<B, 2>, Tensor<B, 2>) {
        let (rotation, factor) = (cache.append(nodes), self.residual_factor);
        // Each sum is made together with the norm that follows it.
        let norms = self.layers.iter().map(|layer| &layer.input_layernorm).chain([&self.norm]);
        let mut norms = norms.map(|norm| (norm.gamma.val(), norm.epsilon));
        let (mut x, (gain, epsilon)) = (self.embed(nodes), norms.next().expect("there is a last"));
        let mut normed = rms_norm(x.clone(), gain, epsilon);
        for ((index, layer), (gain, epsilon)) in self.layers.iter().enumerate().zip(norms) {
            let (attention, norm) = (&layer.self_attn, &layer.post_attention_layernorm);
            let heads = attention.with_norms(cache.heads(&rotation));
            let mixed = cache.layers.attend(index, attention.project(normed), heads);
            let mixed = scaled(project(&attention.o_proj, mixed), factor);
            (x, normed) = add_rms_norm(x, mixed, norm.gamma.val(), norm.epsilon);
            (x, normed) =
                add_rms_norm(x, scaled(layer.feed_forward(normed), factor), gain, epsilon);
        }
        (x, normed)
    }

    fn embed(&self, nodes: &[Node]) -> Tensor<B, 2> {
        match nodes {
            // Indices on the device would have to be read back. The product fetches the row once.
            [node] => {
                let row = self.embed_tokens.weight.val().narrow(0, node.token as usize, 1);
                row * self.embedding_factor
            }
            _ => {
                let tokens = Vec::from_iter(nodes.iter().map(|node| node.token));
                scaled(embed(&self.embed_tokens, &tokens), self.embedding_factor)
            }
        }
    }

    /// Of the last `count` rows.
    fn logits(&self, x: Tensor<B, 2>, count: usize) -> Tensor<B, 2> {
        let first = x.dims()[0] - count;
        let x = if first > 0 { x.narrow(0, first, count) } else { x };
        let logits = match &self.lm_head {
            Some(head) => project(head, x),
            None => matmul(x, self.embed_tokens.weight.val().transpose()),
        };
        scaled(logits, self.logits_factor)
    }
}

impl<B: Backend> Attention<B> {
    /// Queries, keys and values.
    fn project(&self, x: Tensor<B, 2>) -> [Tensor<B, 2>; 3] {
        [
            project(&self.q_proj, x.clone()),
            project(&self.k_proj, x.clone()),
            project(&self.v_proj, x),
        ]
    }

    fn with_norms<'a>(&self, heads: Heads<'a, B>) -> Heads<'a, B> {
        match (&self.q_norm, &self.k_norm) {
            (Some(q), Some(k)) => heads.with_norms([q.gamma.val(), k.gamma.val()], q.epsilon),
            _ => heads,
        }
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
