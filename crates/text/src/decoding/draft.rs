//! Grows the tree of the likeliest continuations with a small model.
//!
//! A guess's *chance* is that of the whole path to it being chosen, so the chances of a tree add up
//! to the tokens that it is expected to gain. Each step of the draft extends the best leaves.

use std::time::{Duration, Instant};

use super::reader::Reader;
use super::sizing::Sizing;
use super::{Node, Sampling};

const MAX_CHILDREN: usize = 32;
/// Before a guess is extended, its best children together are expected to have this share of its
/// chance.
const INHERITED: f64 = 0.8;

pub(super) struct Draft<'a> {
    model: Reader<'a>,
    /// Both models know the tokens below this. Tables are often padded beyond the tokenizer.
    shared_tokens: usize,
    sizing: Sizing,
    /// The sum of the last tree's chances, unless the draft rested in that turn.
    expected: Option<f64>,
}

struct Guess {
    token: u32,
    /// Its index among the guesses, of which the first is the text's last token.
    parent: usize,
    depth: usize,
    chance: f64,
    /// In the draft's cache, once it has been extended.
    slot: Option<usize>,
}

impl<'a> Draft<'a> {
    pub fn new(model: Reader<'a>, vocab_size: usize, guesses: Option<usize>) -> Self {
        let shared_tokens = vocab_size.min(model.vocab_size());
        Self { model, shared_tokens, sizing: Sizing::new(guesses), expected: None }
    }

    /// Guesses up to `max_depth` tokens ahead, for the slots after `text`. Parents come first.
    pub fn guess(&mut self, text: &[u32], max_depth: usize, sampling: &Sampling) -> Vec<Node> {
        self.expected = None;
        if !self.sizing.begin_turn() {
            return Vec::new();
        }
        let mut guesses = vec![Guess { token: 0, parent: 0, depth: 0, chance: 1.0, slot: None }];
        // A stable sort, so that no child gets ahead of its parent.
        let mut ranked = vec![0];
        loop {
            ranked.sort_by(|&a: &usize, &b| guesses[b].chance.total_cmp(&guesses[a].chance));
            let chances = Vec::from_iter(ranked[1..].iter().map(|&index| guesses[index].chance));
            let size = self.sizing.tree_size(&chances);

            // The tree has a fixed size, so a new guess gains only its chance less that of the
            // guess that it displaces.
            let bar = chances.get(size).unwrap_or(&0.0);
            let gain = |&index: &usize| INHERITED * guesses[index].chance - bar;
            let is_leaf = |&index: &usize| {
                guesses[index].slot.is_none()
                    && guesses[index].depth < max_depth
                    && gain(&index) > 0.0
            };
            let mut leaves = Vec::from_iter(ranked[..=size].iter().copied().filter(is_leaf));
            leaves.truncate(self.sizing.step_size(&Vec::from_iter(leaves.iter().map(gain))));
            if leaves.is_empty() {
                self.expected = (guesses.len() > 1).then(|| chances[..size].iter().sum());
                return nodes(&guesses, &ranked[..=size], text.len() - 1);
            }
            let known = guesses.len();
            self.extend(&mut guesses, &leaves, text, sampling);
            ranked.extend(known..guesses.len());
        }
    }

    /// Records that the large model checked the last tree's `guesses`. `pass` is the time of that,
    /// and `turn` includes the drafting.
    pub fn note_pass(&mut self, guesses: usize, tokens: usize, pass: Duration, turn: Duration) {
        let seconds = [pass, turn].map(|it| it.as_secs_f64());
        match self.expected {
            Some(expected) => self.sizing.note_pass(guesses, expected, tokens, seconds),
            None => self.sizing.note_rest(seconds[0]),
        }
    }

    fn extend(
        &mut self,
        guesses: &mut Vec<Guess>,
        leaves: &[usize],
        text: &[u32],
        sampling: &Sampling,
    ) {
        let (began, vocab_size) = (Instant::now(), self.model.vocab_size());
        let node = |&leaf: &usize| {
            let Guess { token, parent, .. } = guesses[leaf];
            Node { token, parent: guesses[parent].slot }
        };
        let nodes = match leaves {
            [0] => {
                let known = |&token: &u32| if (token as usize) < vocab_size { token } else { 0 };
                self.model.catch_up(&Vec::from_iter(text.iter().map(known)))
            }
            _ => leaves.iter().map(node).collect(),
        };
        self.model.read(&nodes, leaves.len());

        let (logits, slots) =
            (self.model.logits(0..leaves.len()), self.model.next_slot() - leaves.len()..);
        for ((&parent, row), slot) in leaves.iter().zip(logits.chunks(vocab_size)).zip(slots) {
            guesses[parent].slot = Some(slot);
            let Guess { depth, chance, .. } = guesses[parent];
            let children =
                sampling.guesses(&row[..self.shared_tokens], text.len() + depth, MAX_CHILDREN);
            guesses.extend(children.into_iter().map(|(token, own)| Guess {
                token,
                parent,
                depth: depth + 1,
                chance: chance * own,
                slot: None,
            }));
        }
        if nodes.len() == leaves.len() {
            self.sizing.note_step(leaves.len(), began.elapsed().as_secs_f64());
        }
    }
}

/// The first of `tree` is in the slot `root` already, and the others follow it in their order.
fn nodes(guesses: &[Guess], tree: &[usize], root: usize) -> Vec<Node> {
    let node = |&index: &usize| {
        let place = tree.iter().position(|&other| other == guesses[index].parent);
        Node {
            token: guesses[index].token,
            parent: Some(root + place.expect("a parent ranks higher")),
        }
    };
    tree[1..].iter().map(node).collect()
}
