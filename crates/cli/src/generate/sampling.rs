//! The flags that say how a token is chosen.

use std::num::NonZeroUsize;

use burn_offload_pipelines::SamplingOptions;

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling (the defaults are the model's own)")]
pub struct SamplingFlags {
    /// 0 is greedy, and so is a model with no settings of its own, unless one of the next three is given
    #[arg(long, visible_alias = "temp", value_name = "T", value_parser = temperature, allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// Sample among this many of the likeliest tokens
    #[arg(long, value_name = "K")]
    top_k: Option<NonZeroUsize>,
    /// Sample among the fewest tokens that have this share of the probability
    #[arg(long, value_name = "P", value_parser = share, allow_negative_numbers = true)]
    top_p: Option<f32>,
    /// Leave out tokens whose probability is below this share of the likeliest one's
    #[arg(long, value_name = "P", value_parser = share_or_zero, allow_negative_numbers = true)]
    min_p: Option<f32>,
    /// Above 1, makes the tokens of the prompt and the reply less likely to come again
    #[arg(
        long,
        visible_alias = "repetition-penalty",
        value_name = "FACTOR",
        allow_negative_numbers = true
    )]
    repeat_penalty: Option<f32>,
    /// Subtract this from the logit of each token that the reply has already
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,
    /// Subtract this from a token's logit for each time that the reply has it
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,
    /// How many of the last tokens the penalties look at; -1 is all
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i64).range(-1..), allow_negative_numbers = true)]
    repeat_last_n: Option<i64>,
    /// Repeats a sample [default: a random one, which is printed]
    #[arg(long)]
    seed: Option<u64>,
}

impl SamplingFlags {
    pub fn options(&self) -> SamplingOptions {
        let mut options = SamplingOptions::default();
        options.temperature = self.temperature;
        options.top_k = self.top_k.map(usize::from);
        options.top_p = self.top_p;
        options.min_p = self.min_p;
        options.repetition_penalty = self.repeat_penalty;
        options.presence_penalty = self.presence_penalty;
        options.frequency_penalty = self.frequency_penalty;
        options.penalty_window = self.repeat_last_n.map(|it| it.try_into().unwrap_or(usize::MAX));
        options.seed = self.seed;
        options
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

fn share_or_zero(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|it| (0.0..=1.0).contains(it)).ok_or("give a number from 0 to 1")
}
