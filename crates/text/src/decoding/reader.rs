//! Keeps a model's cache in step with a text.

use std::ops::Range;

use super::{LanguageModel, Node};

pub(super) struct Reader<'a> {
    model: Box<dyn LanguageModel + 'a>,
    /// What the cache holds, by slot.
    nodes: Vec<Node>,
    passes: usize,
    /// A recurrent model ends a pass after so many tokens, and saves its state there.
    pub return_point: usize,
}

impl<'a> Reader<'a> {
    pub fn new(model: impl LanguageModel + 'a) -> Self {
        Self { model: Box::new(model), nodes: Vec::new(), passes: 0, return_point: 0 }
    }

    pub fn vocab_size(&self) -> usize {
        self.model.vocab_size()
    }

    pub fn passes(&self) -> usize {
        self.passes
    }

    pub fn next_slot(&self) -> usize {
        self.nodes.len()
    }

    /// The last slot of the longest start of `text` that is cached, and its length. The text's last
    /// token never counts, as its logits are needed.
    pub fn cached(&self, text: &[u32]) -> (Option<usize>, usize) {
        let (mut last, mut length) = (None, 0);
        for (slot, &node) in self.nodes.iter().enumerate() {
            if length + 1 < text.len() && node == (Node { token: text[length], parent: last }) {
                (last, length) = (Some(slot), length + 1);
            }
        }
        let kept = self.model.can_keep(length);
        let mut ancestors = std::iter::successors(last, |&slot| self.nodes[slot].parent);
        (ancestors.nth(length - kept), kept)
    }

    /// Reads the next chunk of `text` unless it is the last, and returns how many tokens are then
    /// cached.
    pub fn read_chunk(&mut self, text: &[u32]) -> Option<usize> {
        let (length, size) = (self.rewind(text), self.model.chunk_tokens(text.len()));
        let saves = self.model.is_recurrent()
            && (length + 1..=length + size).contains(&self.return_point)
            && self.return_point < text.len();
        let end = if saves { self.return_point } else { length + size };
        (end < text.len()).then(|| {
            self.read(&Node::chain(length, &text[length..end]), 0);
            if saves {
                self.model.save();
            }
            end
        })
    }

    /// Reads `text` up to its last chunk, and returns that for the caller to read.
    pub fn catch_up(&mut self, text: &[u32]) -> Vec<Node> {
        while self.read_chunk(text).is_some() {}
        Node::chain(self.nodes.len(), &text[self.nodes.len()..])
    }

    /// Leaves only the start of `text` in the cache, and returns its length.
    fn rewind(&mut self, text: &[u32]) -> usize {
        let (last, length) = self.cached(text);
        self.model.keep(last);
        self.nodes = Node::chain(0, &text[..length]);
        length
    }

    pub fn read(&mut self, nodes: &[Node], scored: usize) {
        self.model.read(nodes, scored);
        self.nodes.extend(nodes);
        self.passes += 1;
    }

    pub fn logits(&self, rows: Range<usize>) -> Vec<f32> {
        self.model.logits(rows)
    }
}
