//! How surprised a model is by a text.

use anyhow::{Result, ensure};
use burn::prelude::*;
use burn::tensor::DType;
use burn::tensor::activation::log_softmax;
use burn_offload_models::decoder::{Decoder, KvCache};
use burn_offload_text::decoding::NOT_FINITE;
use serde::Serialize;

/// Bounds the size of the logits.
const MAX_BATCH: usize = 256;

/// How well a model predicts a text. Each token after the first is scored given all before it.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Perplexity {
    /// Lower is better.
    pub perplexity: f64,
    /// The tokens that were scored.
    pub scored_tokens: usize,
}

pub(super) fn perplexity<B: Backend>(
    model: &Decoder<B>,
    tokens: &[u32],
    mut cache: KvCache<B>,
    max_batch: usize,
) -> Result<Perplexity> {
    ensure!(tokens.len() > 1, "a text needs two tokens or more to be scored");
    let (mut surprise, batch) = (0.0, max_batch.min(MAX_BATCH));
    for (read, next) in tokens[..tokens.len() - 1].chunks(batch).zip(tokens[1..].chunks(batch)) {
        let logits = model.forward_each(read, &mut cache).cast(DType::F32);
        let next =
            Tensor::from_data(TensorData::new(next.to_vec(), [next.len(), 1]), &logits.device());
        let scores = log_softmax(logits, 1).gather(1, next).try_into_data()?;
        surprise -= scores.iter::<f64>().sum::<f64>();
        ensure!(surprise.is_finite(), NOT_FINITE);
    }
    let perplexity = (surprise / (tokens.len() - 1) as f64).exp();
    ensure!(perplexity.is_finite(), "the perplexity is too large for a number; check the weights");
    Ok(Perplexity { perplexity, scored_tokens: tokens.len() - 1 })
}
