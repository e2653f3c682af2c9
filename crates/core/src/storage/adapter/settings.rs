//! The settings that decide an adapter's scales: in PEFT's config beside it, in the same config
//! that diffusers puts in its metadata, or in GGUF's metadata.

use std::collections::BTreeMap;

use regex::bytes::{RegexSet, RegexSetBuilder};
use serde::Deserialize;
use serde_json::Value;

use super::keys::{Key, PEFT_PREFIX};
use crate::storage::Checkpoint;
use crate::storage::checkpoint::entries::Entries;
use crate::storage::checkpoint::header::read_text;

pub(super) const PEFT_FILE: &str = "adapter_model.safetensors";
const PEFT_CONFIG: &str = "adapter_config.json";
const DIFFUSERS_METADATA: &str = "lora_adapter_metadata";
/// These concern training, or only say which tensors the file has.
const IRRELEVANT: &str = "task_type auto_mapping peft_version base_model_name_or_path revision \
    inference_mode target_modules exclude_modules lora_dropout bias modules_to_save \
    layers_to_transform layers_pattern megatron_core qalora_group_size eva_config runtime_config";
/// The other ways to initialise an adapter also change the base model's weights.
const PLAIN_INITIALISERS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

/// For all the patterns of one setting together, as text and compiled. That is room for some ten
/// thousand modules' names.
const MAX_PATTERN_BYTES: usize = 1 << 20;
const MAX_COMPILED_BYTES: usize = 64 << 20;

#[derive(Default)]
pub(super) struct Settings {
    /// By the prefix of the keys that each is for.
    configs: BTreeMap<String, Config>,
    gguf_alpha: Option<f64>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Setting {
    /// The first pattern that matches counts, so their order must be kept.
    Patterns(Entries<f64>),
    Other(Value),
}

struct Config {
    rank: PerModule,
    alpha: PerModule,
    is_rank_stabilised: bool,
    has_inputs_as_rows: bool,
}

struct PerModule {
    default: f64,
    exceptions: Exceptions,
}

/// Patterns for modules, and the value of each.
#[derive(Default)]
struct Exceptions(RegexSet, Vec<f64>);

impl Settings {
    pub fn of(adapter: &Checkpoint) -> Result<Self, Vec<String>> {
        let (mut configs, mut problems) = (BTreeMap::<_, Config>::new(), Vec::new());
        for (prefix, name, setting) in entries(adapter).map_err(|problem| vec![problem])? {
            problems.extend(configs.entry(prefix).or_default().set(&name, setting).err());
        }
        let gguf_alpha = gguf_alpha(adapter).map_err(|problem| vec![problem])?;
        problems.is_empty().then_some(Self { configs, gguf_alpha }).ok_or(problems)
    }

    /// `alpha` is the layer's own tensor. The error is the rest of a sentence that begins with the
    /// layer's name.
    pub fn scale(&self, key: &Key, rank: usize, alpha: Option<f64>) -> Result<f64, String> {
        let rank = rank as f64;
        let Some(config) = self.config(key) else {
            return Ok(alpha.or(self.gguf_alpha).map_or(1.0, |alpha| alpha / rank));
        };
        let [said_rank, said_alpha] = [&config.rank, &config.alpha].map(|it| it.of(&key.module));
        if said_rank != rank || alpha.is_some_and(|alpha| alpha != said_alpha) {
            return Err(format!(
                "does not have the rank {said_rank} and alpha {said_alpha} that its config says"
            ));
        }
        Ok(said_alpha / if config.is_rank_stabilised { rank.sqrt() } else { rank })
    }

    pub fn has_inputs_as_rows(&self, key: &Key) -> bool {
        self.config(key).is_some_and(|config| config.has_inputs_as_rows)
    }

    fn config(&self, key: &Key) -> Option<&Config> {
        self.configs.get(key.prefix).or(self.configs.get(""))
    }
}

/// Each setting, with the prefix of the keys that it is for and its name.
fn entries(adapter: &Checkpoint) -> Result<Vec<(String, String, Setting)>, String> {
    let parse = |source, text: String| {
        let parsed = serde_json::from_str(&text).map(|Entries::<Setting>(entries)| entries);
        parsed.map_err(|error| format!("`{source}` cannot be read: {error}"))
    };
    if let Some(text) = adapter.metadata(DIFFUSERS_METADATA).map_err(|error| error.to_string())? {
        let by_model = |(key, setting): (String, _)| {
            let (prefix, name) = key.split_at(key.find('.').map_or(0, |dot| dot + 1));
            (prefix.to_owned(), name.to_owned(), setting)
        };
        return Ok(parse(DIFFUSERS_METADATA, text)?.into_iter().map(by_model).collect());
    }
    let file = adapter.files().next().expect("a checkpoint has a file");
    let (path, has_pefts_name) = (file.with_file_name(PEFT_CONFIG), file.ends_with(PEFT_FILE));
    let has_pefts_keys = adapter.keys().any(|key| key.starts_with(PEFT_PREFIX));
    if has_pefts_name || (has_pefts_keys && path.exists()) {
        let text =
            read_text(&path).map_err(|it| format!("`{PEFT_CONFIG}` cannot be read: {it}"))?;
        let for_all = |(name, setting)| (String::new(), name, setting);
        return Ok(parse(PEFT_CONFIG, text)?.into_iter().map(for_all).collect());
    }
    if has_pefts_keys {
        let file = file.display();
        tracing::warn!(
            "{file} has no {PEFT_CONFIG} beside it, so its alpha is taken to be its rank"
        );
    }
    Ok(Vec::new())
}

/// Zero means that the factors are scaled already.
fn gguf_alpha(adapter: &Checkpoint) -> Result<Option<f64>, String> {
    if adapter.metadata_keys().any(|key| key == "adapter.alora.invocation_tokens") {
        return Err("it is an activated LoRA, which is not supported".to_owned());
    }
    match adapter.metadata::<f64>("adapter.lora.alpha").map_err(|error| error.to_string())? {
        Some(alpha) if !alpha.is_finite() => Err(format!("`adapter.lora.alpha` is {alpha}")),
        alpha => Ok(alpha.filter(|&alpha| alpha != 0.0)),
    }
}

/// What PEFT assumes for a setting that is absent.
impl Default for Config {
    fn default() -> Self {
        let [rank, alpha] =
            [(); 2].map(|()| PerModule { default: 8.0, exceptions: Exceptions::default() });
        Self { rank, alpha, is_rank_stabilised: false, has_inputs_as_rows: false }
    }
}

impl Config {
    /// Refuses any setting that is switched on and is not understood.
    fn set(&mut self, name: &str, setting: Setting) -> Result<(), String> {
        use Setting::{Other, Patterns};
        use Value::{Bool, Null, Number};

        let number = |it: serde_json::Number| it.as_f64().expect("JSON has only finite numbers");
        match (name, setting) {
            ("r", Other(Number(it))) => self.rank.default = number(it),
            ("lora_alpha", Other(Number(it))) => self.alpha.default = number(it),
            ("rank_pattern", Patterns(it)) => self.rank.exceptions = patterns(name, it)?,
            ("alpha_pattern", Patterns(it)) => self.alpha.exceptions = patterns(name, it)?,
            ("use_rslora", Other(Bool(it))) => self.is_rank_stabilised = it,
            ("fan_in_fan_out", Other(Bool(it))) => self.has_inputs_as_rows = it,
            ("peft_type", Other(it)) if it == "LORA" => {}
            ("init_lora_weights", Other(it))
                if it.is_boolean() || PLAIN_INITIALISERS.iter().any(|plain| it == *plain) => {}
            ("use_dora", Other(Bool(true))) => {
                return Err("`use_dora` makes it DoRA, which is not supported".to_owned());
            }
            (_, Other(Null | Bool(false))) => {}
            (_, Other(Value::Array(it))) if it.is_empty() => {}
            (_, Patterns(Entries(it))) if it.is_empty() => {}
            _ if IRRELEVANT.split_whitespace().any(|known| known == name) => {}
            (_, Other(value)) => {
                return Err(format!("`{name}` is {value}, which is not supported"));
            }
            (_, Patterns(_)) => return Err(format!("the setting `{name}` is not supported")),
        }
        Ok(())
    }
}

/// Each is a regular expression for the end of a module's path.
fn patterns(name: &str, Entries(entries): Entries<f64>) -> Result<Exceptions, String> {
    let (patterns, values): (Vec<_>, Vec<_>) = entries.into_iter().unzip();
    if patterns.iter().map(String::len).sum::<usize>() > MAX_PATTERN_BYTES {
        return Err(format!("`{name}` has more than {MAX_PATTERN_BYTES} bytes of patterns"));
    }
    let anchored = patterns.iter().map(|pattern| format!(r"^(?:.*\.)?(?:{pattern})$"));
    let set = RegexSetBuilder::new(anchored).unicode(false).size_limit(MAX_COMPILED_BYTES).build();
    let explain = |error| {
        // The set does not say which of its patterns is malformed.
        let is_malformed = |pattern: &&String| {
            let alone = RegexSetBuilder::new([pattern]).unicode(false).size_limit(0).build();
            matches!(alone, Err(regex::Error::Syntax(_)))
        };
        match patterns.iter().find(is_malformed) {
            Some(pattern) => format!("the pattern `{pattern}` cannot be used: {error}"),
            None => format!("the patterns of `{name}` cannot be used: {error}"),
        }
    };
    Ok(Exceptions(set.map_err(explain)?, values))
}

impl PerModule {
    fn of(&self, module: &str) -> f64 {
        let Exceptions(patterns, values) = &self.exceptions;
        patterns
            .matches(module.as_bytes())
            .iter()
            .next()
            .map_or(self.default, |first| values[first])
    }
}
