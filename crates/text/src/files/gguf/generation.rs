//! How a GGUF file asks to be run.

use anyhow::Result;
use burn_offload_core::storage::Checkpoint;

use super::vocabulary;
use crate::decoding::{Rules, Sampling};
use crate::files::generation::{GenerationConfig, warn_of_unapplied};

/// What llama.cpp takes where a file is silent.
const DEFAULT_TEMPERATURE: f32 = 0.8;
const DEFAULT_PENALTY_WINDOW: i64 = 64;
/// Each does nothing at zero.
const UNIMPLEMENTED: [&str; 2] = ["general.sampling.mirostat", "general.sampling.xtc_probability"];

pub fn config(file: &Checkpoint) -> Result<GenerationConfig> {
    let number = |name: &str| file.metadata::<f32>(&format!("general.sampling.{name}"));
    let count = |name: &str| file.metadata::<i64>(&format!("general.sampling.{name}"));
    let (temperature, top_k) = (number("temp")?, count("top_k")?);
    let (top_p, min_p) = (number("top_p")?, number("min_p")?);
    let sampling = Sampling {
        temperature: temperature.unwrap_or(DEFAULT_TEMPERATURE).max(0.0),
        top_k: top_k.and_then(|it| it.try_into().ok()),
        top_p,
        min_p,
        seed: 0,
    };
    let suppressed = file.metadata::<Vec<i64>>(&vocabulary::key("suppress_tokens"))?;
    let rules = Rules {
        repetition_penalty: number("penalty_repeat")?,
        // A negative one stands for the whole text.
        penalty_window: count("penalty_last_n")?.unwrap_or(DEFAULT_PENALTY_WINDOW).try_into().ok(),
        suppress_tokens: suppressed
            .into_iter()
            .flatten()
            .filter_map(|it| it.try_into().ok())
            .collect(),
        ..Rules::default()
    };
    let is_on = |key: &&str| !file.metadata::<f64>(key).is_ok_and(|it| it.unwrap_or(0.0) == 0.0);
    warn_of_unapplied(UNIMPLEMENTED.into_iter().filter(is_on));
    let samples = temperature.or(top_p).or(min_p).is_some() || top_k.is_some();
    let sampling = samples.then_some(sampling);
    GenerationConfig { sampling, rules, ..GenerationConfig::default() }.checked()
}
