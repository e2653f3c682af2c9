//! A decoder with the cache of one sequence, as decoding drives it.

use std::ops::Range;

use burn::prelude::*;
use burn_offload_text::decoding::{LanguageModel, Node};

use super::{Architecture, Decoder, KvCache};

pub struct Sequence<B: Backend> {
    model: Decoder<B>,
    cache: KvCache<B>,
    vocab_size: usize,
    max_chunk: usize,
    /// Of the last pass. They stay on the device, as only a few rows are ever read.
    logits: Option<Tensor<B, 2>>,
}

impl<B: Backend> Sequence<B> {
    pub fn new(model: Decoder<B>, architecture: &Architecture) -> Self {
        let cache = KvCache::new(architecture);
        Self {
            model,
            cache,
            vocab_size: architecture.vocab_size,
            max_chunk: usize::MAX,
            logits: None,
        }
    }

    /// A text is read in passes of at most this many tokens.
    #[must_use]
    pub fn with_max_chunk(self, max_chunk: usize) -> Self {
        Self { max_chunk, ..self }
    }
}

impl<B: Backend> LanguageModel for Sequence<B> {
    fn vocab_size(&self) -> usize {
        self.vocab_size
    }

    fn chunk_tokens(&self, length: usize) -> usize {
        self.cache.chunk_tokens(length, self.model.norm.gamma.dtype().size()).min(self.max_chunk)
    }

    fn read(&mut self, nodes: &[Node], scored: usize) {
        self.logits = None;
        let x = self.model.run_layers(nodes, &mut self.cache);
        self.logits = (scored > 0).then(|| self.model.logits(x, scored));
    }

    fn logits(&self, rows: Range<usize>) -> Vec<f32> {
        let mut logits = self.logits.clone().expect("the last pass scored some tokens");
        if rows.len() < logits.dims()[0] {
            logits = logits.narrow(0, rows.start, rows.len());
        }
        logits.into_data().convert::<f32>().into_vec().expect("they were converted")
    }

    fn keep(&mut self, last: Option<usize>) {
        self.cache.keep(last);
    }

    fn can_keep(&self, length: usize) -> usize {
        self.cache.can_keep(length)
    }

    fn is_recurrent(&self) -> bool {
        self.cache.is_recurrent()
    }

    fn save(&mut self) {
        self.cache.save();
    }
}
