//! SentencePiece's BPE, which joins the neighbours that make the piece with the best score.
//!
//! The tokenizers crate needs a ranked list of merges, which cannot say that two are tied. Runs of
//! spaces are, and then the leftmost goes first.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, HashMap};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};
use tokenizers::normalizers::NormalizerWrapper;
use tokenizers::{OffsetReferential, OffsetType, Tokenizer};

const SPACE: &str = "▁";

pub struct SentencePiece {
    /// Each piece's id, and how many pieces have a lower score.
    pieces: HashMap<String, (u32, usize)>,
    adds_space: bool,
}

impl SentencePiece {
    pub fn new(tokens: &[String], scores: Vec<f32>, adds_space: bool) -> Result<Self> {
        ensure!(
            scores.len() == tokens.len(),
            "it has {} tokens and {} scores",
            tokens.len(),
            scores.len()
        );
        let mut sorted = scores.clone();
        sorted.sort_by(f32::total_cmp);
        let ranks = scores.iter().map(|score| sorted.partition_point(|lower| lower < score));
        Ok(Self { pieces: tokens.iter().cloned().zip((0..).zip(ranks)).collect(), adds_space })
    }

    /// A tokenizer that only finds special tokens and decodes.
    pub fn definition(&self, vocab: Map<String, Value>) -> Value {
        json!({
            "decoder": decoder(self.adds_space),
            "model": { "type": "BPE", "vocab": vocab, "merges": [] },
        })
    }

    /// A whole tokenizer, for a vocabulary that has its merges in order.
    pub fn with_merges(vocab: Map<String, Value>, merges: &[String]) -> Result<Value> {
        let pairs: Option<Vec<_>> = merges.iter().map(|it| it.split_once(' ')).collect();
        let merges = pairs.context("one of its merges is no pair")?;
        Ok(json!({
            "normalizer": { "type": "Replace", "pattern": { "String": " " }, "content": SPACE },
            "decoder": decoder(false),
            "model": { "type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": true },
        }))
    }

    pub fn encode(&self, tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
        let added = tokenizer.get_added_vocabulary();
        let (parts, mut ids) =
            (added.extract_and_normalize::<NormalizerWrapper>(None, text), Vec::new());
        for (part, _, special) in parts.get_splits(OffsetReferential::Original, OffsetType::Byte) {
            match special {
                Some(tokens) => ids.extend(tokens.iter().map(|token| token.id)),
                None => {
                    let opening = if self.adds_space { SPACE } else { "" };
                    self.encode_plain(&format!("{opening}{}", part.replace(' ', SPACE)), &mut ids)?;
                }
            }
        }
        Ok(ids)
    }

    fn encode_plain(&self, text: &str, ids: &mut Vec<u32>) -> Result<()> {
        let mut cuts: BTreeSet<_> =
            text.char_indices().map(|it| it.0).chain([text.len()]).collect();
        // What taking the cut at `at` away would make.
        let join = |cuts: &BTreeSet<usize>, at: usize| {
            let (&start, &end) = (cuts.range(..at).next_back()?, cuts.range(at + 1..).next()?);
            Some((self.pieces.get(&text[start..end])?.1, Reverse(start), at, end))
        };
        let mut joins: BinaryHeap<_> = cuts.iter().filter_map(|&at| join(&cuts, at)).collect();
        while let Some((_, Reverse(start), at, end)) = joins.pop() {
            if cuts.range(start..=end).eq([start, at, end].iter()) {
                cuts.remove(&at);
                joins.extend([start, end].into_iter().filter_map(|at| join(&cuts, at)));
            }
        }
        for (&start, &end) in cuts.iter().zip(cuts.iter().skip(1)) {
            let piece = &text[start..end];
            let names = match self.pieces.contains_key(piece) {
                true => vec![piece.to_owned()],
                false => piece.bytes().map(|byte| format!("<0x{byte:02X}>")).collect(),
            };
            for name in names {
                let found = self.pieces.get(&name);
                ids.push(
                    found.with_context(|| format!("the vocabulary has no token for `{piece}`"))?.0,
                );
            }
        }
        Ok(())
    }
}

fn decoder(adds_space: bool) -> Value {
    let steps = json!([
        { "type": "Replace", "pattern": { "String": SPACE }, "content": " " },
        { "type": "ByteFallback" },
        { "type": "Fuse" },
        { "type": "Strip", "content": " ", "start": usize::from(adds_space), "stop": 0 },
    ]);
    json!({ "type": "Sequence", "decoders": steps })
}
