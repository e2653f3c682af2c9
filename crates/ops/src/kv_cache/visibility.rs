//! What the tokens of one pass can see under one window, in the forms that attention takes.

use std::cell::OnceCell;
use std::ops::Range;

use burn::prelude::*;
use burn::tensor::DType;

use super::layer::GRANULE;
use super::tree::Sight;

/// Under a short window, this many tokens still attend together, as each block costs some ops.
const MIN_WINDOWED_BLOCK: usize = 256;

#[derive(Debug)]
pub(super) struct Visibility<B: Backend> {
    sights: Vec<Sight>,
    window: Option<usize>,
    /// Each form is uploaded when it is first used.
    table: OnceCell<Tensor<B, 2>>,
    blocks: OnceCell<Vec<Block<B>>>,
}

/// Some of a pass's tokens, which attend together over some slots.
#[derive(Debug)]
pub(super) struct Block<B: Backend> {
    pub tokens: Range<usize>,
    pub slots: Range<usize>,
    /// `[1, kv_heads, group × tokens, slots]`, for the query heads that share a key head.
    pub is_hidden: Tensor<B, 4, Bool>,
}

impl<B: Backend> Visibility<B> {
    pub fn new(sights: Vec<Sight>, window: Option<usize>) -> Self {
        Self { sights, window, table: OnceCell::new(), blocks: OnceCell::new() }
    }

    /// From the first slot that any token sees to the last.
    pub fn slots(&self) -> Range<usize> {
        span(&self.sights)
    }

    /// Whether each token sees just the slots up to its own, as far back as the window reaches.
    pub fn is_causal(&self) -> bool {
        self.sights.iter().all(|it| it.branch.is_empty() && !it.trunk.is_empty())
    }

    pub fn window(&self) -> Option<usize> {
        self.window
    }

    /// The first slot on a branch that any token sees, or else the end of [`slots`](Self::slots).
    pub fn branch_start(&self) -> usize {
        let starts = self.sights.iter().filter_map(|it| it.branch.last().copied());
        starts.min().unwrap_or_else(|| self.slots().end)
    }

    /// As the kernels' `VisibleKeys` describes it.
    pub fn table(&self, device: &B::Device) -> Tensor<B, 2> {
        let upload = || {
            let (slots, branch_start) = (self.slots(), self.branch_start());
            let width = 2 + slots.end - branch_start;
            let mut table = vec![0.0; self.sights.len() * width];
            for (Sight { trunk, branch }, row) in self.sights.iter().zip(table.chunks_mut(width)) {
                [row[0], row[1]] =
                    [trunk.start, trunk.end].map(|it| it.saturating_sub(slots.start) as f32);
                branch.iter().for_each(|slot| row[2 + slot - branch_start] = 1.0);
            }
            let data = TensorData::new::<f32, _>(table, [self.sights.len(), width]);
            Tensor::from_data(data, (device, DType::F32))
        };
        self.table.get_or_init(upload).clone()
    }

    /// Each block has at most `max_tokens`, and about `max_scores` for each head. `group` heads share
    /// a key head.
    pub fn blocks(
        &self,
        max_tokens: usize,
        max_scores: usize,
        [kv_heads, group]: [usize; 2],
        device: &B::Device,
    ) -> &[Block<B>] {
        let block = |tokens: Range<usize>| {
            let (sights, seen) = (&self.sights[tokens.clone()], span(&self.sights[tokens.clone()]));
            let slots = seen.start / GRANULE * GRANULE..seen.end.next_multiple_of(GRANULE);
            let mut is_hidden = vec![true; tokens.len() * slots.len()];
            for (Sight { trunk, branch }, row) in
                sights.iter().zip(is_hidden.chunks_mut(slots.len()))
            {
                let [start, end] =
                    [trunk.start, trunk.end].map(|it| it.saturating_sub(slots.start));
                row[start..end].fill(false);
                branch.iter().for_each(|slot| row[slot - slots.start] = false);
            }
            let is_hidden = TensorData::new(is_hidden, [tokens.len(), slots.len()]);
            let is_hidden = Tensor::<B, 2, Bool>::from_data(is_hidden, device).repeat_dim(0, group);
            let shape = [1, kv_heads, group * tokens.len(), slots.len()];
            Block { is_hidden: is_hidden.unsqueeze::<4>().expand(shape), tokens, slots }
        };
        self.blocks.get_or_init(|| {
            let (count, keys) = (self.sights.len(), self.slots().len().next_multiple_of(GRANULE));
            let most = self.window.map_or(usize::MAX, |it| it.max(MIN_WINDOWED_BLOCK));
            let size = 1 << (max_scores / keys).clamp(1, most.min(max_tokens)).ilog2();
            (0..count).step_by(size).map(|first| block(first..count.min(first + size))).collect()
        })
    }
}

fn span(sights: &[Sight]) -> Range<usize> {
    let (starts, ends) = (sights.iter().map(Sight::start), sights.iter().map(Sight::end));
    starts.min().unwrap_or(0)..ends.max().unwrap_or(0)
}
