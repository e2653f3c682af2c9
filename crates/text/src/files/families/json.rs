//! The keys of a `config.json`, which a family takes one by one. What is left over is reported.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::config::{DecoderConfig, RopeConfig};
use crate::files::generation;

pub(super) type Object = Map<String, Value>;

/// Every family reads these.
const COMMON: &str = "vocab_size hidden_size intermediate_size num_hidden_layers \
    num_attention_heads num_key_value_heads head_dim max_position_embeddings rms_norm_eps \
    tie_word_embeddings";
/// For training, for other programs, or read with the tokenizer or the weights.
const HARMLESS: &str = "architectures bos_token_id eos_token_id pad_token_id dtype torch_dtype \
    transformers_version use_cache initializer_range attention_dropout pretraining_tp \
    output_router_logits router_aux_loss_coef router_jitter_noise max_window_layers \
    quantization_config transformers.js_config is_llama_config unsloth_fixed unsloth_version \
    cache_implementation";
/// Beside `text_config`, keys with one of these in their names are for pictures, video or sound.
const OTHER_MEDIA: &str = "vision image video audio boi_ eoi_ boa_ eoa_";

/// They bear on the numbers, so a family that does not take them refuses them.
const UNIMPLEMENTED: [&str; 4] = [
    "attention_chunk_size",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "per_layer_config",
];
/// The fields of `RopeConfig`.
const ROPE_KEYS: &str = "rope_type rope_theta factor original_max_position_embeddings \
    partial_rotary_factor low_freq_factor high_freq_factor attention_factor mscale mscale_all_dim \
    beta_fast beta_slow truncate";

pub(super) struct Json {
    pub model_type: String,
    given: Object,
    unread: Vec<String>,
}

impl Json {
    /// Of a multimodal model it takes the text model's settings.
    pub fn new(mut given: Object) -> Self {
        let model_type = given.remove("model_type").unwrap_or("llama".into());
        let model_type = model_type.as_str().map_or(model_type.to_string(), str::to_owned);
        given.retain(|key, _| !OTHER_MEDIA.split(' ').any(|it| key.contains(it)));
        let mut unread = Vec::new();
        if let Some(Value::Object(mut text)) = given.remove("text_config") {
            text.remove("model_type");
            if given.remove("tie_word_embeddings") == Some(true.into()) {
                text.insert("tie_word_embeddings".to_owned(), true.into());
            }
            let outer = std::mem::replace(&mut given, text);
            unread.extend(unread_of(outer).filter(|key| !given.contains_key(key)));
        }
        Self { model_type, given, unread }
    }

    /// A null counts as absent.
    pub fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>, String> {
        serde_json::from_value(self.given.remove(key).unwrap_or_default())
            .map_err(|error| format!("`{key}` cannot be used: {error}"))
    }

    pub fn take_or<T: DeserializeOwned>(&mut self, key: &str, default: T) -> Result<T, String> {
        Ok(self.take(key)?.unwrap_or(default))
    }

    /// These keys change nothing in a model that only generates text.
    pub fn skip(&mut self, keys: &str) {
        keys.split_whitespace().for_each(|key| drop(self.given.remove(key)));
    }

    /// `key` bears on the numbers, and only these values of it are implemented.
    pub fn only(&mut self, key: &str, implemented: &[Value]) -> Result<(), String> {
        match self.take::<Value>(key)?.filter(|it| !implemented.contains(it)) {
            Some(value) => {
                let only = implemented.first().unwrap_or(&Value::Null);
                Err(format!("`{key}` is {value}, and only {only} is supported"))
            }
            None => Ok(()),
        }
    }

    /// Takes the keys that every family reads, and those of `defaults`. These also have the values
    /// that differ from a Llama's.
    pub fn common(&mut self, defaults: &[Value]) -> Result<DecoderConfig, String> {
        let defaults = defaults.iter().filter_map(Value::as_object).flatten();
        let mut settings: Object = defaults.map(|(key, it)| (key.clone(), it.clone())).collect();
        let rope = self.rope(&mut settings)?;
        if settings.contains_key("num_local_experts")
            && let Some(count) = self.given.remove("num_experts")
        {
            self.given.insert("num_local_experts".to_owned(), count);
        }
        let is_read = |key: &&String| is_in(COMMON, key) || settings.contains_key(*key);
        for key in Vec::from_iter(self.given.keys().filter(is_read).cloned()) {
            let value = self.given.remove(&key).unwrap_or_default();
            // One at a time, so that an error can name its key.
            serde_json::from_value::<DecoderConfig>(json!({ &key: value }))
                .map_err(|error| format!("`{key}` cannot be used: {error}"))?;
            settings.insert(key, value);
        }
        let config = serde_json::from_value(settings.into()).map_err(|it| it.to_string())?;
        Ok(DecoderConfig { rope_parameters: rope, ..config })
    }

    /// Takes the rotary settings of the sliding layers, and leaves those of the full ones to
    /// [`common`](Self::common).
    pub fn sliding_rope(&mut self, default_base: f64) -> Result<RopeConfig, String> {
        let base = json!(self.take_or("rope_local_base_freq", default_base)?);
        let mut by_type: Object = self.take_or("rope_parameters", Object::new())?;
        let mut take = |key| by_type.remove(key).and_then(|it| it.as_object().cloned());
        let (mut sliding, full) =
            (take("sliding_attention").unwrap_or_default(), take("full_attention"));
        if let Some(mut full) = full {
            full.extend(self.take_or("rope_scaling", Object::new())?);
            self.given.insert("rope_parameters".to_owned(), full.into());
        }
        self.unread.extend(unread_of(by_type));
        sliding.entry("rope_theta").or_insert(base);
        self.parse_rope(sliding)
    }

    /// Refuses what no family implements, and returns the keys that are set and have no effect.
    pub fn finish(mut self) -> Result<Vec<String>, String> {
        self.only("hidden_act", &[json!("silu"), json!("swish")])?;
        self.only("position_embedding_type", &[json!("rope")])?;
        self.only("is_causal", &[json!(true)])?;
        for key in UNIMPLEMENTED {
            self.only(key, &[])?;
        }
        Ok(self.unread.into_iter().chain(unread_of(self.given)).collect())
    }

    /// Gathers the rotary settings from where transformers 4 has them and where version 5 does.
    fn rope(&mut self, defaults: &mut Object) -> Result<RopeConfig, String> {
        let mut take = |key| self.given.remove(key).filter(|it| !it.is_null() && *it != json!({}));
        let given = take("rope_scaling").or(take("rope_parameters"));
        let mut rope = match given.or(defaults.remove("rope_parameters")) {
            Some(Value::Object(rope)) => rope,
            Some(other) => {
                return Err(format!("the rotary settings are {other}, which is no object"));
            }
            None => Object::new(),
        };
        for key in ["rope_theta", "partial_rotary_factor"] {
            if let Some(value) = take(key).or(defaults.remove(key)) {
                rope.entry(key).or_insert(value);
            }
        }
        let original = "original_max_position_embeddings";
        rope.extend(take(original).map(|length| (original.to_owned(), length)));
        self.parse_rope(rope)
    }

    fn parse_rope(&mut self, mut rope: Object) -> Result<RopeConfig, String> {
        if let Some(kind) = rope.remove("type") {
            rope.entry("rope_type").or_insert(kind);
        }
        // The axes of a picture's positions all count alike in a text.
        rope.retain(|key, value| !value.is_null() && !key.starts_with("mrope_"));
        if let Some((key, _)) = rope.iter().find(|(_, value)| value.is_object()) {
            return Err(format!(
                "rotary settings for some layers, as under `{key}`, are not supported"
            ));
        }
        self.unread.extend(rope.keys().filter(|key| !is_in(ROPE_KEYS, key)).cloned());
        serde_json::from_value(rope.into())
            .map_err(|error| format!("`rope_parameters` cannot be used: {error}"))
    }
}

fn is_in(list: &str, key: &str) -> bool {
    list.split_whitespace().any(|it| it == key)
}

fn unread_of(given: Object) -> impl Iterator<Item = String> {
    let is_idle = |key: &str, value: &Value| {
        is_in(HARMLESS, key)
            || is_in(generation::KEYS, key)
            || key.starts_with('_')
            || value.is_null()
            || *value == false
    };
    given.into_iter().filter(move |(key, value)| !is_idle(key, value)).map(|(key, _)| key)
}
