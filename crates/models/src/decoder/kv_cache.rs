//! What the layers remember of one sequence: keys and values, and the states of recurrent layers.

use burn::prelude::*;
use burn_offload_ops::{self as ops, DeltaState, Rotation};
use burn_offload_text::architecture::{Architecture, Layer, Mixer};
use burn_offload_text::config::Rotary;
use burn_offload_text::decoding::Node;

/// A pass this long already takes a fast card about as long as the link takes over the weights.
const MAX_CHUNK: usize = 4096;
/// Tensors of the model's width, and of a part's own, that are alive at once.
const LIVE_TENSORS: [usize; 2] = [8, 3];
/// Masks cover at least this many keys.
const MIN_KEYS: usize = 128;

pub struct KvCache<B: Backend> {
    model: Architecture,
    keys: ops::KvCache<B>,
    /// One for each layer, of which only the recurrent ones use theirs.
    states: Vec<DeltaState<B>>,
    /// The same at an earlier length.
    saved: Option<(usize, Vec<DeltaState<B>>)>,
}

/// What the layers share in one pass.
pub(super) struct Pass<'a, B: Backend> {
    pub keys: &'a mut ops::KvCache<B>,
    pub states: &'a mut [DeltaState<B>],
    /// One for each of the architecture's rotaries.
    pub rotations: Vec<Rotation<B>>,
}

impl<B: Backend> KvCache<B> {
    pub fn new(model: &Architecture) -> Self {
        let windows = model.layers.iter().map(|it| it.mixer.attention()?.window);
        Self {
            model: model.clone(),
            keys: ops::KvCache::new(windows).with_score_bytes(model.activation_bytes),
            states: vec![DeltaState::default(); model.layers.len()],
            saved: None,
        }
    }

    /// The tokens as a chain after the last slot.
    pub(super) fn continued_by(&self, tokens: &[u32]) -> Vec<Node> {
        Node::chain(self.keys.len(), tokens)
    }

    /// How many tokens a pass may take on the way to a sequence of `length`.
    pub(super) fn chunk_tokens(&self, length: usize, element_bytes: usize) -> usize {
        let model = &self.model;
        let token_bytes = |&Layer { mixer, feed_forward, .. }: &Layer| {
            let dense = feed_forward.mlp().map_or(0, |it| LIVE_TENSORS[1] * it.hidden);
            let routed = feed_forward.experts().map_or(0, |it| {
                (it.per_token * (it.each.hidden + model.width))
                    .max(LIVE_TENSORS[1] * it.each.hidden)
            });
            let (own, mask_bytes) = match mixer {
                Mixer::Attention(it) => {
                    let keys = it.window.unwrap_or(length).min(length).next_power_of_two();
                    (0, it.heads / it.kv_heads * keys.max(MIN_KEYS))
                }
                Mixer::Delta(it) => (LIVE_TENSORS[1] * it.channels(), 0),
            };
            (LIVE_TENSORS[0] * model.width + dense.max(routed).max(own)) * element_bytes
                + mask_bytes
        };
        let inputs = model.per_layer_width.unwrap_or(0) * model.layers.len() * element_bytes;
        let most = model.layers.iter().map(token_bytes).max().unwrap_or(1) + inputs;
        1 << (model.activation_bytes / most).clamp(1, MAX_CHUNK).ilog2()
    }

    /// Begins a pass.
    pub(super) fn append(&mut self, nodes: &[Node]) -> Pass<'_, B> {
        let is_chain =
            (self.keys.len()..).zip(nodes).all(|(slot, it)| it.parent == slot.checked_sub(1));
        assert!(is_chain || !self.is_recurrent(), "a recurrent layer cannot read a tree of tokens");
        let positions = self.keys.append_tree(nodes.iter().map(|node| node.parent));
        let rotation = |it: &Rotary| Rotation::new(&it.frequencies, it.amplitude, positions);
        let rotations = self.model.rotaries.iter().map(rotation).collect();
        Pass { keys: &mut self.keys, states: &mut self.states, rotations }
    }

    pub(super) fn is_recurrent(&self) -> bool {
        self.model.delta().is_some()
    }

    pub(super) fn save(&mut self) {
        self.saved = Some((self.keys.len(), self.states.clone()));
    }

    /// The most of the first `length` tokens that [`keep`](Self::keep) can leave.
    pub(super) fn can_keep(&self, length: usize) -> usize {
        let saved = self.saved.as_ref().map(|(length, _)| *length).filter(|&it| it <= length);
        let is_reachable = !self.is_recurrent() || length == self.keys.len();
        let kept = if is_reachable { length } else { saved.unwrap_or(0) };
        if kept < self.keys.min_length() { 0 } else { kept }
    }

    /// Forgets all but `last` and its ancestors.
    pub(super) fn keep(&mut self, last: Option<usize>) {
        let before = self.keys.len();
        self.keys.keep(last);
        let length = self.keys.len();
        self.saved.take_if(|(saved, _)| *saved > length);
        if length == 0 {
            self.states.fill(DeltaState::default());
        } else if length < before && self.is_recurrent() {
            let saved = self.saved.as_ref().filter(|(saved, _)| *saved == length);
            self.states.clone_from(&saved.expect("the state was saved at this length").1);
        }
    }
}
