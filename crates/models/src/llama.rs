//! A Llama-architecture decoder, or Granite's with experts. Its fields are named as in a Hugging
//! Face checkpoint.

use burn::nn::{
    Embedding, EmbeddingConfig, Linear, LinearConfig, LinearLayout, RmsNorm, RmsNormConfig,
};
use burn::prelude::*;
use burn::tensor::activation::silu;

use crate::granite_moe::GraniteMoe;
use crate::product::{product, project};
use crate::{KvCache, LlamaConfig};

#[derive(Module, Debug)]
pub struct Llama<B: Backend> {
    embed_tokens: Embedding<B>,
    layers: Vec<Layer<B>>,
    norm: RmsNorm<B>,
    /// Absent when the embedding table serves as the head.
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
    block_sparse_moe: Option<GraniteMoe<B>>,
}

#[derive(Module, Debug)]
struct Attention<B: Backend> {
    q_proj: Linear<B>,
    k_proj: Linear<B>,
    v_proj: Linear<B>,
    o_proj: Linear<B>,
}

#[derive(Module, Debug)]
struct Mlp<B: Backend> {
    gate_proj: Linear<B>,
    up_proj: Linear<B>,
    down_proj: Linear<B>,
}

impl LlamaConfig {
    pub fn init<B: Backend>(&self, device: &B::Device) -> Llama<B> {
        let (width, hidden) = (self.hidden_size, self.intermediate_size);
        let query_width = self.num_attention_heads * self.head_size();
        let key_width = self.kv_heads() * self.head_size();
        let norm = || RmsNormConfig::new(width).with_epsilon(self.rms_norm_eps).init(device);
        // PyTorch stores `[out, in]`, so with this layout nothing is transposed at load.
        let linear = |from, to, bias| {
            LinearConfig::new(from, to).with_bias(bias).with_layout(LinearLayout::Col).init(device)
        };
        let layer = |_| Layer {
            input_layernorm: norm(),
            self_attn: Attention {
                q_proj: linear(width, query_width, self.attention_bias),
                k_proj: linear(width, key_width, self.attention_bias),
                v_proj: linear(width, key_width, self.attention_bias),
                o_proj: linear(query_width, width, self.attention_bias),
            },
            post_attention_layernorm: norm(),
            mlp: (!self.is_granite()).then(|| Mlp {
                gate_proj: linear(width, hidden, self.mlp_bias),
                up_proj: linear(width, hidden, self.mlp_bias),
                down_proj: linear(hidden, width, self.mlp_bias),
            }),
            block_sparse_moe: self.is_granite().then(|| GraniteMoe::new(self, device)),
        };
        let factor = |granites| if self.is_granite() { granites } else { 1.0 };
        Llama {
            embed_tokens: EmbeddingConfig::new(self.vocab_size, width).init(device),
            layers: (0..self.num_hidden_layers).map(layer).collect(),
            norm: norm(),
            lm_head: (!self.tie_word_embeddings).then(|| linear(width, self.vocab_size, false)),
            embedding_factor: factor(self.embedding_multiplier),
            residual_factor: factor(self.residual_multiplier),
            logits_factor: factor(self.logits_scaling.recip()),
        }
    }

    /// The head is a `Linear` with the table's id, so a checkpoint may hold either of them or both.
    pub fn init_with_tied_head<B: Backend>(&self, device: &B::Device) -> Llama<B> {
        let mut model = Self { tie_word_embeddings: false, ..self.clone() }.init::<B>(device);
        if let Some(head) = &mut model.lm_head {
            head.weight.id = model.embed_tokens.weight.id;
        }
        model
    }
}

impl<B: Backend> Llama<B> {
    /// Appends `tokens` to the sequence in `cache`, and gives the logits of the next token.
    pub fn forward(&self, tokens: &[u32], cache: &mut KvCache<B>) -> Tensor<B, 1> {
        self.logits(self.run_layers(tokens, cache).narrow(0, tokens.len() - 1, 1)).squeeze_dim(0)
    }

    /// The same, with a row of logits for the token after each.
    pub fn forward_each(&self, tokens: &[u32], cache: &mut KvCache<B>) -> Tensor<B, 2> {
        self.logits(self.run_layers(tokens, cache))
    }

    fn run_layers(&self, tokens: &[u32], cache: &mut KvCache<B>) -> Tensor<B, 2> {
        let ids = TensorData::new(tokens.to_vec(), [1, tokens.len()]);
        let ids = Tensor::from_data(ids, &self.embed_tokens.weight.device());
        let mut x = scaled(self.embed_tokens.forward(ids).squeeze_dim(0), self.embedding_factor);
        let span = cache.advance(tokens.len());

        for (index, layer) in self.layers.iter().enumerate() {
            let Attention { q_proj, k_proj, v_proj, o_proj } = &layer.self_attn;
            let normed = layer.input_layernorm.forward(x.clone());
            let projections = [q_proj, k_proj, v_proj].map(|it| project(it, normed.clone()));
            x = x + scaled(
                project(o_proj, cache.attend(index, &span, projections)),
                self.residual_factor,
            );

            let normed = layer.post_attention_layernorm.forward(x.clone());
            x = x + scaled(layer.feed_forward(normed), self.residual_factor);
        }
        x
    }

    fn logits(&self, x: Tensor<B, 2>) -> Tensor<B, 2> {
        let x = self.norm.forward(x);
        let logits = match &self.lm_head {
            Some(head) => project(head, x),
            None => product(x, self.embed_tokens.weight.val().transpose()),
        };
        scaled(logits, self.logits_factor)
    }

    /// The likeliest token after `tokens`.
    pub fn next_token(&self, tokens: &[u32], cache: &mut KvCache<B>) -> u32 {
        self.forward(tokens, cache).argmax(0).into_scalar().elem()
    }
}

impl<B: Backend> Layer<B> {
    fn feed_forward(&self, x: Tensor<B, 2>) -> Tensor<B, 2> {
        let Some(Mlp { gate_proj, up_proj, down_proj }) = &self.mlp else {
            return self.block_sparse_moe.as_ref().expect("a layer has one of the two").forward(x);
        };
        project(down_proj, silu(project(gate_proj, x.clone())) * project(up_proj, x))
    }
}

fn scaled<B: Backend>(x: Tensor<B, 2>, factor: f64) -> Tensor<B, 2> {
    if factor == 1.0 { x } else { x * factor }
}
