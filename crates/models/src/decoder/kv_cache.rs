//! The KV cache of one sequence, with what the decoder's config says of its attention.

use burn::prelude::*;
use burn_offload_ops::{self as ops, Heads, Rotation};
use burn_offload_text::config::{DecoderConfig, Rotary};
use burn_offload_text::decoding::Node;

/// A pass this long already takes a fast card about as long as the link takes over the weights.
const MAX_CHUNK: usize = 4096;
/// Tensors of the model's width, and of the feed-forward's, that are alive at once.
const LIVE_TENSORS: [usize; 2] = [8, 3];
/// Masks cover at least this many keys.
const MIN_KEYS: usize = 128;

pub struct KvCache<B: Backend> {
    config: DecoderConfig,
    rotary: Rotary,
    pub(super) layers: ops::KvCache<B>,
}

impl<B: Backend> KvCache<B> {
    pub fn new(config: &DecoderConfig) -> Self {
        let windows = (0..config.num_hidden_layers).map(|layer| config.window_of(layer));
        Self {
            config: config.clone(),
            rotary: Rotary::new(config).expect("the config has been checked"),
            layers: ops::KvCache::new(windows).with_score_bytes(config.activation_bytes),
        }
    }

    /// The tokens as a chain after the last slot.
    pub(super) fn continued_by(&self, tokens: &[u32]) -> Vec<Node> {
        Node::chain(self.layers.len(), tokens)
    }

    /// How many tokens a pass may take on the way to a sequence of `length`.
    pub(super) fn chunk_tokens(&self, length: usize, element_bytes: usize) -> usize {
        let config = &self.config;
        let routed = config.num_experts_per_tok * (config.expert_size() + config.hidden_size);
        let hidden = LIVE_TENSORS[1] * config.intermediate_size.max(config.expert_size());
        let elements = LIVE_TENSORS[0] * config.hidden_size
            + hidden.max(if config.has_experts() { routed } else { 0 });
        let seen = (0..config.num_hidden_layers).map(|it| config.window_of(it).unwrap_or(length));
        let keys = seen.max().unwrap_or(0).min(length).next_power_of_two().max(MIN_KEYS);
        let mask_bytes = config.num_attention_heads / config.kv_heads() * keys;
        let tokens = config.activation_bytes / (elements * element_bytes + mask_bytes);
        1 << tokens.clamp(1, MAX_CHUNK).ilog2()
    }

    /// Begins a pass.
    pub(super) fn append(&mut self, nodes: &[Node]) -> Rotation<B> {
        let positions = self.layers.append_tree(nodes.iter().map(|node| node.parent));
        Rotation::new(&self.rotary.frequencies, self.rotary.amplitude, positions)
    }

    pub(super) fn heads<'a>(&self, rotation: &'a Rotation<B>) -> Heads<'a, B> {
        let heads = Heads::new(self.config.head_size()).with_rotation(rotation);
        self.config.attention_multiplier.into_iter().fold(heads, Heads::with_scale)
    }
}
