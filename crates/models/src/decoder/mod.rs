//! One decoder for every family, built from the parts that an [`Architecture`] lists. Most of its
//! fields are named as in a Hugging Face checkpoint.

mod attention;
mod delta;
mod feed_forward;
mod kv_cache;
mod layer;
mod norm;
mod per_layer;
mod sequence;

use burn::nn::{Embedding, EmbeddingConfig, Linear, LinearConfig, LinearLayout};
use burn::prelude::*;
use burn::tensor::DType;
use burn_offload_text::decoding::Node;

pub use burn_offload_text::architecture::{Architecture, ExpertLayout};
pub use burn_offload_text::config::{DecoderConfig, RopeConfig};
pub use kv_cache::KvCache;
pub use sequence::Sequence;

use crate::layers::embed;
use crate::matmul::{matmul, project};
use layer::Layer;
use norm::RmsNorm;
use per_layer::PerLayerTable;

#[derive(Module, Debug)]
pub struct Decoder<B: Backend> {
    embed_tokens: Embedding<B>,
    per_layer: Option<PerLayerTable<B>>,
    layers: Vec<Layer<B>>,
    norm: RmsNorm<B>,
    /// `None` when the embedding table serves as the head.
    lm_head: Option<Linear<B>>,
    embedding_factor: f64,
    logits_factor: f64,
    logits_cap: Option<f64>,
}

/// PyTorch stores `[out, in]`, so with this layout nothing is transposed at load.
fn linear<B: Backend>(from: usize, to: usize, has_bias: bool, device: &B::Device) -> Linear<B> {
    LinearConfig::new(from, to).with_bias(has_bias).with_layout(LinearLayout::Col).init(device)
}

impl<B: Backend> Decoder<B> {
    pub fn new(model: &Architecture, device: &B::Device) -> Self {
        let (width, words) = (model.width, model.vocab_size);
        Self {
            embed_tokens: EmbeddingConfig::new(words, width).init(device),
            per_layer: model.per_layer_width.map(|it| PerLayerTable::new(model, it, device)),
            layers: model.layers.iter().map(|it| Layer::new(model, it, device)).collect(),
            norm: RmsNorm::new(width, model.norms, device),
            lm_head: (!model.is_tied).then(|| linear(width, words, false, device)),
            embedding_factor: model.embedding_factor,
            logits_factor: model.logits_factor,
            logits_cap: model.logits_cap,
        }
    }

    /// The head is a `Linear` with the table's id, so a checkpoint may hold either of them or both.
    pub fn with_tied_head(model: &Architecture, device: &B::Device) -> Self {
        let mut model = Self::new(&Architecture { is_tied: false, ..model.clone() }, device);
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
        let tokens = Vec::from_iter(nodes.iter().map(|node| node.token));
        let (mut pass, x) =
            (cache.append(nodes), rows(&self.embed_tokens, &tokens, self.embedding_factor));
        let inputs = self.per_layer.as_ref().map(|it| it.forward(&tokens, x.clone()));
        // Each sum is made together with the norm that follows it.
        let mut norms = self.layers.iter().map(Layer::first_norm).chain([&self.norm]);
        let mut both = (x.clone(), norms.next().expect("there is a last").forward(x));
        for ((index, layer), next_norm) in self.layers.iter().enumerate().zip(norms) {
            let input = inputs.clone().map(|it| it.narrow(1, index, 1).squeeze_dim(1));
            both = layer.forward(both, input, (index, &mut pass), next_norm);
        }
        both
    }

    /// Of the last `count` rows.
    fn logits(&self, x: Tensor<B, 2>, count: usize) -> Tensor<B, 2> {
        let first = x.dims()[0] - count;
        let x = if first > 0 { x.narrow(0, first, count) } else { x };
        let logits = match &self.lm_head {
            Some(head) => project(head, x),
            None => matmul(x, self.embed_tokens.weight.val().transpose()),
        };
        let capped = |logits: Tensor<B, 2>, cap: f64| (logits.cast(DType::F32) / cap).tanh() * cap;
        self.logits_cap.into_iter().fold(scaled(logits, self.logits_factor), capped)
    }
}

/// The tokens' rows of a table, times `factor`.
fn rows<B: Backend>(table: &Embedding<B>, tokens: &[u32], factor: f64) -> Tensor<B, 2> {
    match tokens {
        // Indices on the device would have to be read back. The product fetches the row once.
        &[token] => table.weight.val().narrow(0, token as usize, 1) * factor,
        _ => scaled(embed(table, tokens), factor),
    }
}

fn scaled<B: Backend>(x: Tensor<B, 2>, factor: f64) -> Tensor<B, 2> {
    if factor == 1.0 { x } else { x * factor }
}
