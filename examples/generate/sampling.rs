//! The flags that say how a token is chosen.

use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroUsize;

use burn_offload_text::decoding::Sampling;
use burn_offload_text::note;

#[derive(clap::Args)]
pub struct SamplingFlags {
    /// Sample at this temperature [default: the model's own, or else 0, which is greedy, or 1 with
    /// --top-k or --top-p]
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
    /// `own` has the model's settings, if it asks to be sampled.
    pub fn resolve(&self, own: Option<Sampling>) -> Sampling {
        let is_cut = self.top_k.is_some() || self.top_p.is_some();
        let own = own.filter(|it| it.temperature > 0.0);
        let own = own.unwrap_or(Sampling { temperature: is_cut.into(), ..Sampling::default() });
        let temperature = self.temperature.unwrap_or(own.temperature);
        let seed = self.seed.unwrap_or_else(|| RandomState::new().hash_one(()));
        if temperature > 0.0 && self.seed.is_none() {
            note!("Sampling with --seed {seed}.");
        }
        let (top_k, top_p) = (self.top_k.map(usize::from).or(own.top_k), self.top_p.or(own.top_p));
        Sampling { temperature, top_k, top_p, seed, ..own }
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
