//! How a model asks to be run, from `generation_config.json`.

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::decoding::{Rules, Sampling};

/// Older models have these in `config.json`.
pub(super) const KEYS: &str = "do_sample temperature top_k top_p min_p repetition_penalty \
    no_repeat_ngram_size bad_words_ids sequence_bias suppress_tokens begin_suppress_tokens \
    min_length min_new_tokens max_length max_new_tokens forced_bos_token_id forced_eos_token_id \
    stop_strings";
/// What transformers takes where a model samples and names no `top_k`.
const DEFAULT_TOP_K: usize = 50;

#[derive(Clone, Debug, Default)]
pub struct GenerationConfig {
    /// `None` if the model asks for greedy decoding, or for nothing.
    pub sampling: Option<Sampling>,
    pub rules: Rules,
    pub stop_strings: Vec<String>,
    pub max_new_tokens: Option<usize>,
}

impl GenerationConfig {
    /// A setting that would change the text and is not implemented is named in a warning.
    pub fn from_json(given: &Value, end_tokens: &[u32]) -> Result<Self> {
        let settings = Settings(given.as_object().cloned().unwrap_or_default());
        let sampling = Sampling {
            temperature: settings.get("temperature")?.unwrap_or(1.0),
            top_k: Some(
                settings.get::<i64>("top_k")?.map_or(DEFAULT_TOP_K, |it| it.max(0) as usize),
            ),
            top_p: settings.get("top_p")?,
            min_p: settings.get("min_p")?,
            seed: 0,
        };
        let config = Self {
            sampling: settings.get("do_sample")?.unwrap_or(false).then_some(sampling),
            rules: Rules {
                sequence_bias: settings.get("sequence_bias")?.unwrap_or_default(),
                repetition_penalty: settings.get("repetition_penalty")?,
                no_repeat_ngram_size: settings.get("no_repeat_ngram_size")?.unwrap_or(0),
                bad_words_ids: settings.list("bad_words_ids")?,
                min_length: settings.get("min_length")?.unwrap_or(0),
                min_new_tokens: settings.get("min_new_tokens")?.unwrap_or(0),
                end_tokens: end_tokens.to_vec(),
                forced_bos_token_id: settings.list("forced_bos_token_id")?,
                forced_eos_token_id: settings.list("forced_eos_token_id")?,
                suppress_tokens: settings.list("suppress_tokens")?,
                begin_suppress_tokens: settings.list("begin_suppress_tokens")?,
                ..Rules::default()
            },
            stop_strings: settings.list("stop_strings")?,
            max_new_tokens: settings.get("max_new_tokens")?,
        };
        warn_of_unapplied(settings.unimplemented(config.sampling.is_some()));
        config.checked()
    }

    /// Refuses values that make no sense, and drops those that stand for no limit.
    pub fn checked(mut self) -> Result<Self> {
        let penalty = self.rules.repetition_penalty;
        ensure!(penalty.is_none_or(|it| it > 0.0), "the repetition penalty must be above zero");
        if let Some(Sampling { temperature, top_k, top_p, .. }) = &mut self.sampling {
            ensure!(
                (0.0..=1e6).contains(temperature),
                "the temperature must be from 0 to a million"
            );
            top_k.take_if(|it| *it == 0);
            // The likeliest token always stays.
            *top_p = top_p.map(|it| it.max(f32::MIN_POSITIVE));
        }
        Ok(self)
    }
}

pub(super) fn warn_of_unapplied<'a>(keys: impl IntoIterator<Item = &'a str>) {
    let keys = Vec::from_iter(keys).join("`, `");
    if !keys.is_empty() {
        tracing::warn!("the model's settings `{keys}` are not supported, so its text may differ");
    }
}

struct Settings(Map<String, Value>);

impl Settings {
    fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.0.get(key).cloned().unwrap_or_default();
        serde_json::from_value(value).with_context(|| format!("`{key}` cannot be used"))
    }

    /// One item may stand without its list.
    fn list<T: DeserializeOwned>(&self, key: &str) -> Result<Vec<T>> {
        match self.0.get(key) {
            Some(Value::Array(_)) => Ok(self.get(key)?.unwrap_or_default()),
            _ => Ok(Vec::from_iter(self.get(key)?)),
        }
    }

    fn unimplemented(&self, samples: bool) -> Vec<&'static str> {
        // Each with the value at which it does nothing.
        let always = [
            ("num_beams", 1.0),
            ("guidance_scale", 1.0),
            ("penalty_alpha", 0.0),
            ("encoder_repetition_penalty", 1.0),
            ("encoder_no_repeat_ngram_size", 0.0),
            ("exponential_decay_length_penalty", 0.0),
            ("dola_layers", 0.0),
            ("force_words_ids", 0.0),
            ("token_healing", 0.0),
            ("watermarking_config", 0.0),
        ];
        let in_sampling =
            [("typical_p", 1.0), ("epsilon_cutoff", 0.0), ("eta_cutoff", 0.0), ("top_h", 1.0)];
        let is_on = |&(key, off): &(&str, f64)| {
            let is_set = |it: &Value| ![Value::Null, json!(false)].contains(it);
            self.0.get(key).is_some_and(|it| is_set(it) && it.as_f64() != Some(off))
        };
        let all = always.into_iter().chain(in_sampling.into_iter().filter(|_| samples));
        all.filter(is_on).map(|(key, _)| key).collect()
    }
}
