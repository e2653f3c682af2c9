//! The flags that say how a token is chosen.

use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroUsize;

use burn_offload_text::decoding::Sampling;

#[derive(clap::Args)]
pub struct SamplingFlags {
    /// Sample at this temperature [default: 0, which is greedy, or 1 with --top-k or --top-p]
    #[arg(long, value_name = "T", value_parser = temperature, allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Sample among this many of the likeliest tokens
    #[arg(long, value_name = "K")]
    top_k: Option<NonZeroUsize>,
    /// Sample among the fewest tokens that have this share of the probability
    #[arg(long, value_name = "P", value_parser = share, allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// For sampling [default: a random one, which is printed]
    #[arg(long)]
    seed: Option<u64>,
}

impl SamplingFlags {
    pub fn resolve(&self) -> Sampling {
        let is_cut = self.top_k.is_some() || self.top_p.is_some();
        let temperature = self.temperature.unwrap_or(if is_cut { 1.0 } else { 0.0 });
        let seed = self.seed.unwrap_or_else(|| RandomState::new().hash_one(()));
        if temperature > 0.0 && self.seed.is_none() {
            eprintln!("Sampling with --seed {seed}.");
        }
        Sampling { temperature, top_k: self.top_k.map(usize::from), top_p: self.top_p, seed }
    }
}

fn temperature(text: &str) -> Result<f32, &'static str> {
    text.parse()
        .ok()
        .filter(|it| (0.0..=1e6).contains(it))
        .ok_or("give a number from 0 to a million")
}

fn share(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|&it| it > 0.0 && it <= 1.0).ok_or("give a number above 0 and up to 1")
}
