//! CLIP's text encoder, for one prompt at a time. Its fields are named as in a checkpoint of
//! transformers' `CLIPTextModel`, after any `text_model.` prefix.

use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear};
use burn::prelude::*;
use burn::tensor::activation::{gelu, sigmoid};
use burn::tensor::ops::AttentionModuleOptions;
use serde::Deserialize;

use crate::attention::{attend_with, options};
use crate::layers::{embed, linear, wide};
use crate::limits::{check_layers, check_sizes, check_vocabulary};
use crate::matmul::project;

/// Configs were once written with this end token by mistake, and FLUX.1's still is.
const WRONG_END_TOKEN: u32 = 2;

/// The default is what transformers takes for a field that is left out.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
pub struct ClipConfig {
    pub model_type: String,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub max_position_embeddings: usize,
    pub hidden_act: String,
    pub layer_norm_eps: f64,
    pub eos_token_id: u32,
}

impl Default for ClipConfig {
    fn default() -> Self {
        Self {
            model_type: "clip_text_model".to_owned(),
            vocab_size: 49_408,
            hidden_size: 512,
            intermediate_size: 2048,
            num_hidden_layers: 12,
            num_attention_heads: 8,
            max_position_embeddings: 77,
            hidden_act: "quick_gelu".to_owned(),
            layer_norm_eps: 1e-5,
            eos_token_id: 49_407,
        }
    }
}

impl ClipConfig {
    pub fn check(&self) -> Result<(), &'static str> {
        check_layers(&[self.num_hidden_layers])?;
        check_sizes(&[self.hidden_size, self.intermediate_size, self.max_position_embeddings])?;
        check_vocabulary(self.vocab_size)?;
        if self.model_type != "clip_text_model" {
            Err("`model_type` must be `clip_text_model`")
        } else if [self.hidden_size, self.intermediate_size, self.num_attention_heads].contains(&0)
        {
            Err("a size is zero")
        } else if !self.hidden_size.is_multiple_of(self.num_attention_heads) {
            Err("`hidden_size` must be a multiple of `num_attention_heads`")
        } else if !["quick_gelu", "gelu"].contains(&&*self.hidden_act) {
            Err("`hidden_act` must be `quick_gelu` or `gelu`")
        } else {
            Ok(())
        }
    }

    pub fn init<B: Backend>(&self, device: &B::Device) -> Clip<B> {
        let (width, hidden) = (self.hidden_size, self.intermediate_size);
        let norm = || LayerNormConfig::new(width).with_epsilon(self.layer_norm_eps).init(device);
        let table = |rows| EmbeddingConfig::new(rows, width).init(device);
        let square = || linear(width, width, device);
        let layer = |_| Layer {
            layer_norm1: norm(),
            self_attn: Attention {
                q_proj: square(),
                k_proj: square(),
                v_proj: square(),
                out_proj: square(),
                heads: self.num_attention_heads,
            },
            layer_norm2: norm(),
            mlp: Mlp {
                fc1: linear(width, hidden, device),
                fc2: linear(hidden, width, device),
                is_quick: self.hidden_act == "quick_gelu",
            },
        };
        Clip {
            embeddings: Embeddings {
                token_embedding: table(self.vocab_size),
                position_embedding: table(self.max_position_embeddings),
            },
            encoder: Encoder { layers: (0..self.num_hidden_layers).map(layer).collect() },
            final_layer_norm: norm(),
            end_token: self.eos_token_id,
        }
    }
}

#[derive(Module, Debug)]
pub struct Clip<B: Backend> {
    embeddings: Embeddings<B>,
    encoder: Encoder<B>,
    final_layer_norm: LayerNorm<B>,
    end_token: u32,
}

impl<B: Backend> Clip<B> {
    /// The state at the first end token, as `[1, hidden_size]`.
    pub fn pooled(&self, tokens: &[u32]) -> Tensor<B, 2> {
        let Embeddings { token_embedding, position_embedding } = &self.embeddings;
        let positions = position_embedding.weight.val().narrow(0, 0, tokens.len());
        let x = embed(token_embedding, tokens) + positions;
        let x = self.encoder.layers.iter().fold(x, |x, layer| layer.forward(x));
        // The true end token is the vocabulary's last.
        let end = match self.end_token {
            WRONG_END_TOKEN => tokens.iter().max().copied(),
            end => Some(end),
        };
        let place = tokens.iter().position(|&token| Some(token) == end).unwrap_or(0);
        self.final_layer_norm.forward(x.narrow(0, place, 1))
    }
}

#[derive(Module, Debug)]
struct Embeddings<B: Backend> {
    token_embedding: Embedding<B>,
    position_embedding: Embedding<B>,
}

#[derive(Module, Debug)]
struct Encoder<B: Backend> {
    layers: Vec<Layer<B>>,
}

#[derive(Module, Debug)]
struct Layer<B: Backend> {
    layer_norm1: LayerNorm<B>,
    self_attn: Attention<B>,
    layer_norm2: LayerNorm<B>,
    mlp: Mlp<B>,
}

impl<B: Backend> Layer<B> {
    fn forward(&self, x: Tensor<B, 2>) -> Tensor<B, 2> {
        let x = self.self_attn.forward(self.layer_norm1.forward(x.clone())) + x;
        self.mlp.forward(self.layer_norm2.forward(x.clone())) + x
    }
}

#[derive(Module, Debug)]
struct Attention<B: Backend> {
    q_proj: Linear<B>,
    k_proj: Linear<B>,
    v_proj: Linear<B>,
    out_proj: Linear<B>,
    heads: usize,
}

impl<B: Backend> Attention<B> {
    fn forward(&self, x: Tensor<B, 2>) -> Tensor<B, 2> {
        let [tokens, width] = x.dims();
        let head = width / self.heads;
        let operands = [&self.q_proj, &self.k_proj, &self.v_proj]
            .map(|it| project(it, x.clone()).reshape([tokens, self.heads, head]));
        let causal = AttentionModuleOptions { is_causal: true, ..options(head) };
        project(&self.out_proj, attend_with(operands, None, causal))
    }
}

#[derive(Module, Debug)]
struct Mlp<B: Backend> {
    fc1: Linear<B>,
    fc2: Linear<B>,
    is_quick: bool,
}

impl<B: Backend> Mlp<B> {
    fn forward(&self, x: Tensor<B, 2>) -> Tensor<B, 2> {
        let (dtype, x) = (x.dtype(), wide(project(&self.fc1, x)));
        let activated = if self.is_quick { sigmoid(x.clone() * 1.702) * x } else { gelu(x) };
        project(&self.fc2, activated.cast(dtype))
    }
}
