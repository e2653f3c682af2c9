//! The keys and values of a sequence, which may branch into a tree, and attention over them.

mod attention;
mod heads;
mod layer;
mod tree;
mod visibility;

use std::collections::BTreeMap;

use burn::prelude::*;

pub use heads::Heads;

use attention::Pass;
use layer::Layer;
use tree::{Sight, Tree};
use visibility::Visibility;

const DEFAULT_SCORE_BYTES: usize = 512 << 20;

/// The KV cache of one sequence, for every layer of a decoder.
///
/// A pass begins with [`append`](Self::append), and then [attends](Self::attend) once in each layer.
/// Each cached token has a *slot*, which counts the tokens that were appended before it.
#[derive(Debug)]
pub struct KvCache<B: Backend> {
    tree: Tree,
    layers: Vec<Layer<B>>,
    score_bytes: usize,
    /// The first slot of the present pass, and what its tokens see under each window.
    start: usize,
    visibilities: BTreeMap<(Option<usize>, [usize; 2]), Visibility<B>>,
}

impl<B: Backend> KvCache<B> {
    /// Takes each layer's sliding window: how many tokens a token sees, with itself. A layer with a
    /// window holds a bounded number of tokens.
    ///
    /// # Panics
    ///
    /// If a window is zero.
    pub fn new(windows: impl IntoIterator<Item = Option<usize>>) -> Self {
        let layers = Vec::from_iter(windows.into_iter().map(Layer::new));
        assert!(layers.iter().all(|it| it.window != Some(0)), "a window must have a token");
        let (tree, visibilities) = Default::default();
        Self { tree, layers, score_bytes: DEFAULT_SCORE_BYTES, start: 0, visibilities }
    }

    /// Bounds the memory for the scores where attention writes them out. The default is 512 MiB.
    #[must_use]
    pub fn with_score_bytes(self, score_bytes: usize) -> Self {
        Self { score_bytes, ..self }
    }

    /// The number of slots.
    pub fn len(&self) -> usize {
        self.tree.len()
    }

    /// Whether no token has been appended.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Begins a pass over `count` tokens that follow the last slot, and returns their positions.
    pub fn append(&mut self, count: usize) -> &[usize] {
        let slots = self.len()..self.len() + count;
        self.append_tree(slots.map(|slot| slot.checked_sub(1)))
    }

    /// The same for tokens that each name the slot that they follow, as a draft's guesses do.
    pub fn append_tree(&mut self, parents: impl IntoIterator<Item = Option<usize>>) -> &[usize] {
        self.start = self.len();
        self.visibilities.clear();
        self.layers.iter_mut().for_each(|layer| layer.has_attended = false);
        parents.into_iter().for_each(|parent| self.tree.push(parent));
        &self.tree.positions[self.start..]
    }

    /// Stores the pass's keys and values in `layer`, and lets each token attend to itself and its
    /// ancestors. Queries, keys, values and the result are `[tokens, heads × head_size]`. Keys and
    /// values may have fewer heads, each of which then serves adjacent query heads.
    ///
    /// # Panics
    ///
    /// If the shapes do not fit the pass, the heads or what the layer holds.
    pub fn attend(
        &mut self,
        layer: usize,
        operands: [Tensor<B, 2>; 3],
        heads: Heads<B>,
    ) -> Tensor<B, 2> {
        let slots = self.start..self.tree.len();
        let counts @ [_, kv_heads] = heads.count_in(operands.each_ref(), slots.len());
        let first_position = self.tree.positions[slots.clone()].iter().copied().min().unwrap_or(0);
        let (form, device) = (([kv_heads, heads.size], operands[0].dtype()), operands[0].device());
        let stored = self.layers[layer].take_with_room(slots, first_position, form, &device);
        self.run(layer, (operands, stored), (heads, counts), Some(self.start))
    }

    /// The same with other queries, over the keys and values that `layer` has stored in this pass.
    /// Only the queries get the norm and the rotation of `heads`.
    ///
    /// # Panics
    ///
    /// If the layer has not attended in this pass, or the shapes do not fit.
    pub fn attend_again(
        &mut self,
        layer: usize,
        queries: Tensor<B, 2>,
        heads: Heads<B>,
    ) -> Tensor<B, 2> {
        assert!(self.layers[layer].has_attended, "the layer has not attended in this pass");
        let stored = self.layers[layer].stored.take().expect("it has attended");
        let [count, _] = heads.count_in([&queries; 3], self.tree.len() - self.start);
        let [kv_heads, _, size] = stored[0].dims();
        assert!(
            count.is_multiple_of(kv_heads)
                && (size, stored[0].dtype()) == (heads.size, queries.dtype()),
            "the queries do not fit the layer's keys"
        );
        let operands = [queries.clone(), queries.clone(), queries];
        self.run(layer, (operands, stored), (heads, [count, kv_heads]), None)
    }

    fn run(
        &mut self,
        layer: usize,
        (operands, stored): ([Tensor<B, 2>; 3], [Tensor<B, 3>; 2]),
        (heads, counts): (Heads<B>, [usize; 2]),
        start: Option<usize>,
    ) -> Tensor<B, 2> {
        let (slots, layer) = (self.start..self.tree.len(), &mut self.layers[layer]);
        let visibility = self.visibilities.entry((layer.window, counts)).or_insert_with(|| {
            let sights = slots.map(|slot| self.tree.sight(Some(slot), layer.window));
            Visibility::new(sights.collect(), layer.window)
        });
        let (first, score_bytes, device) = (layer.first, self.score_bytes, operands[0].device());
        let pass = Pass { heads, counts, visibility, start, first, score_bytes, device };
        let (mixed, stored) = pass.run(operands, stored);
        (layer.stored, layer.has_attended) = (Some(stored), true);
        mixed
    }

    /// The shortest length, other than zero, that [`keep`](Self::keep) can cut the sequence back to.
    /// It is above zero once a layer with a window has dropped its oldest tokens.
    pub fn min_length(&self) -> usize {
        self.layers.iter().map(Layer::min_length).max().unwrap_or(0)
    }

    /// Forgets all but the slot `last` and its ancestors, which move to the slots of their positions.
    ///
    /// # Panics
    ///
    /// If that leaves some tokens, but fewer than [`min_length`](Self::min_length).
    pub fn keep(&mut self, last: Option<usize>) {
        let Sight { trunk, branch } = self.tree.sight(last, None);
        let length = trunk.end + branch.len();
        if length == 0 {
            self.layers.iter_mut().for_each(|layer| *layer = Layer::new(layer.window));
        }
        assert!(length >= self.min_length(), "the window's keys for {length} tokens are gone");
        let stored = self.layers.iter().find_map(|layer| layer.stored.as_ref());
        if let Some([keys, _]) = stored.filter(|_| !branch.is_empty()) {
            let from = Vec::from_iter(branch.iter().rev().map(|&slot| slot as i32));
            let from = Tensor::from_data(&from[..], &keys.device());
            self.layers.iter_mut().for_each(|layer| layer.compact(&from, trunk.end));
        }
        self.tree.straighten(trunk.end, length);
        self.start = length;
    }
}
