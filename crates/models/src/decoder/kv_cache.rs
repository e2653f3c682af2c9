//! The keys and values of a sequence, which may branch into a tree, and attention over them.

use std::collections::BTreeMap;
use std::ops::Range;

use burn::prelude::*;
use burn::tensor::module::attention;
use burn_offload_text::config::{DecoderConfig, Rotary};
use burn_offload_text::decoding::Node;

use super::rotation::Rotation;
use crate::attention::options;

/// The cache grows by doubling and its unused end is masked. A GPU backend tunes its kernels
/// anew for each shape, so shapes must seldom change.
const FIRST_CAPACITY: usize = 128;
/// A pass this long already takes a fast card about as long as the link takes over the weights.
const MAX_CHUNK: usize = 4096;
/// Tensors of the model's width, and of the feed-forward's, that are alive at once.
const LIVE_TENSORS: [usize; 2] = [8, 3];

pub struct KvCache<B: Backend> {
    config: DecoderConfig,
    device: B::Device,
    rotary: Rotary,
    slots: Vec<Slot>,
    capacity: usize,
    /// For each layer, keys and values as `[kv_heads, capacity, head_size]`.
    layers: Vec<Option<[Tensor<B, 3>; 2]>>,
}

/// A token's place in the tree. If its position is its index, all earlier slots are its ancestors.
#[derive(Clone, Copy)]
struct Slot {
    parent: Option<usize>,
    position: usize,
}

/// Where the tokens of one pass stand.
pub(super) struct Span<B: Backend> {
    start: usize,
    rotation: Rotation<B>,
    /// For each sliding window that a layer has, and for none.
    blocks: BTreeMap<Option<usize>, Vec<Block<B>>>,
}

/// Some of a pass's tokens, which attend together.
struct Block<B: Backend> {
    tokens: Range<usize>,
    /// `[1, kv_heads, group × tokens, capacity]`, for the query heads that share a key head.
    is_hidden: Tensor<B, 4, Bool>,
}

impl<B: Backend> KvCache<B> {
    pub fn new(config: &DecoderConfig, device: &B::Device) -> Self {
        Self {
            config: config.clone(),
            device: device.clone(),
            rotary: Rotary::new(config).expect("the config has been checked"),
            slots: Vec::new(),
            capacity: FIRST_CAPACITY,
            layers: vec![None; config.num_hidden_layers],
        }
    }

    /// The tokens as a chain after the last slot.
    pub(super) fn continued_by(&self, tokens: &[u32]) -> Vec<Node> {
        Node::chain(self.slots.len(), tokens)
    }

    /// How many tokens a pass may take on the way to a sequence of `length`.
    pub(super) fn chunk_tokens(&self, length: usize, element_bytes: usize) -> usize {
        let config = &self.config;
        let widths = [config.hidden_size, config.intermediate_size.max(config.expert_size())];
        let elements: usize = widths.iter().zip(LIVE_TENSORS).map(|(width, n)| width * n).sum();
        let mask_bytes = self.group() * self.capacity_for(length);
        let tokens = config.activation_bytes / (elements * element_bytes + mask_bytes);
        1 << tokens.clamp(1, MAX_CHUNK).ilog2()
    }

    /// Forgets all but `last` and its ancestors, which move to the slots of their positions.
    pub(super) fn keep(&mut self, last: Option<usize>) {
        let (branch, trunk) = self.ancestry(last);
        let length = trunk + branch.len();
        if !branch.is_empty() {
            let sources = Vec::from_iter(branch.iter().rev().map(|&slot| slot as i32));
            let sources = Tensor::<B, 1, Int>::from_data(&sources[..], &self.device);
            let compact = |stored: Tensor<B, 3>| {
                let moved = stored.clone().select(1, sources.clone());
                stored.slice_assign([0..self.config.kv_heads(), trunk..length], moved)
            };
            for layer in &mut self.layers {
                *layer = layer.take().map(|stored| stored.map(compact));
            }
        }
        self.slots.truncate(trunk);
        let in_place = |position: usize| Slot { parent: position.checked_sub(1), position };
        self.slots.extend((trunk..length).map(in_place));
    }

    pub(super) fn advance(&mut self, nodes: &[Node], element_bytes: usize) -> Span<B> {
        let start = self.slots.len();
        for &Node { parent, .. } in nodes {
            let position = parent.map_or(0, |parent| self.slots[parent].position + 1);
            self.slots.push(Slot { parent, position });
        }
        self.capacity = self.capacity_for(self.slots.len());

        // Attention in f32 writes its scores out, and in half precision it seldom does.
        let score_bytes = if element_bytes > 2 { 2 * element_bytes } else { element_bytes };
        let token_bytes = self.config.num_attention_heads * self.capacity * score_bytes;
        let size = 1 << (self.config.activation_bytes / token_bytes).max(1).ilog2();
        let mut blocks = BTreeMap::new();
        for window in (0..self.layers.len()).map(|layer| self.config.window_of(layer)) {
            let block = |first| self.block(start, first..nodes.len().min(first + size), window);
            let all = || (0..nodes.len()).step_by(size).map(block).collect();
            blocks.entry(window).or_insert_with(all);
        }
        let positions = Vec::from_iter(self.slots[start..].iter().map(|slot| slot.position));
        Span { start, rotation: Rotation::new(&self.rotary, &positions, &self.device), blocks }
    }

    /// Takes queries, keys and values as `[tokens, heads, head_size]`, and gives
    /// `[tokens, heads × head_size]`.
    pub(super) fn attend(
        &mut self,
        layer: usize,
        span: &Span<B>,
        operands: [Tensor<B, 3>; 3],
    ) -> Tensor<B, 2> {
        let ([tokens, heads, head_size], kv_heads) = (operands[0].dims(), self.config.kv_heads());
        let [queries, keys, values] = operands.map(|it| it.swap_dims(0, 1));
        let stored = self.store(layer, span.start, [span.rotation.apply(keys), values]);
        let ([keys, values], queries) =
            (stored.map(Tensor::unsqueeze), span.rotation.apply(queries));
        let mut options = options(head_size);
        options.scale = self.config.attention_multiplier.or(options.scale);

        let mix = |Block { tokens: own, is_hidden }: &Block<B>| {
            let mut queries = queries.clone();
            if own.len() < tokens {
                queries = queries.narrow(1, own.start, own.len());
            }
            // The query heads that share a key head count as one with more queries.
            let queries = queries.reshape([1, kv_heads, self.group() * own.len(), head_size]);
            let mask = Some(is_hidden.clone());
            let mixed = attention(queries, keys.clone(), values.clone(), mask, None, options);
            let mixed = mixed.reshape([heads, own.len(), head_size]).swap_dims(0, 1);
            mixed.reshape([own.len(), heads * head_size])
        };
        match &span.blocks[&self.config.window_of(layer)][..] {
            [only] => mix(only),
            blocks => Tensor::cat(blocks.iter().map(mix).collect(), 0),
        }
    }

    fn group(&self) -> usize {
        self.config.num_attention_heads / self.config.kv_heads()
    }

    fn capacity_for(&self, length: usize) -> usize {
        self.capacity.max(length.next_power_of_two())
    }

    /// From `last` up, the slots that are not at their positions. And how many come before those.
    fn ancestry(&self, last: Option<usize>) -> (Vec<usize>, usize) {
        let (mut branch, mut next) = (Vec::new(), last);
        while let Some(slot) = next.filter(|&slot| self.slots[slot].position != slot) {
            branch.push(slot);
            next = self.slots[slot].parent;
        }
        (branch, next.map_or(0, |slot| slot + 1))
    }

    /// Each token sees itself and its ancestors, as far back as the window reaches.
    fn block(&self, start: usize, tokens: Range<usize>, window: Option<usize>) -> Block<B> {
        let mut is_hidden = vec![true; tokens.len() * self.capacity];
        for (slot, row) in (start + tokens.start..).zip(is_hidden.chunks_mut(self.capacity)) {
            let window = window.unwrap_or(usize::MAX);
            let (branch, trunk) = self.ancestry(Some(slot));
            row[trunk.saturating_sub(window.saturating_sub(branch.len()))..trunk].fill(false);
            branch.into_iter().take(window).for_each(|ancestor| row[ancestor] = false);
        }
        let is_hidden = TensorData::new(is_hidden, [tokens.len(), self.capacity]);
        let is_hidden = Tensor::<B, 2, Bool>::from_data(is_hidden, &self.device);
        let shape = [1, self.config.kv_heads(), self.group() * tokens.len(), self.capacity];
        Block {
            is_hidden: is_hidden.repeat_dim(0, self.group()).unsqueeze::<4>().expand(shape),
            tokens,
        }
    }

    fn store(&mut self, layer: usize, start: usize, new: [Tensor<B, 3>; 2]) -> [Tensor<B, 3>; 2] {
        let [kv_heads, tokens, head_size] = new[0].dims();
        let zeros = |length| Tensor::zeros([kv_heads, length, head_size], &self.device);
        let mut old = self.layers[layer].take().into_iter().flatten();
        let stored = new.map(|new| {
            let room = old.next().unwrap_or_else(|| zeros(self.capacity));
            let room = match self.capacity - room.dims()[1] {
                0 => room,
                lacking => Tensor::cat(vec![room, zeros(lacking)], 1),
            };
            room.slice_assign([0..kv_heads, start..start + tokens], new)
        });
        self.layers[layer].insert(stored).clone()
    }
}
