//! Reads a `config.json` as transformers does for each family of models.

use burn_offload_hub::{Files, read_json};
use serde_json::{Map, Value, json};

use super::generation;
use crate::config::{DecoderConfig, ExpertLayout};

type Object = Map<String, Value>;

const FAMILIES: &str = "llama, mistral, mixtral, qwen2, qwen3, qwen3_moe, granite and granitemoe";
/// Every family reads these.
const COMMON: &str = "vocab_size hidden_size intermediate_size num_hidden_layers \
    num_attention_heads num_key_value_heads head_dim max_position_embeddings rms_norm_eps \
    tie_word_embeddings rope_parameters";
/// For training, for other programs, or read with the tokenizer or the weights.
const HARMLESS: &str = "architectures bos_token_id eos_token_id pad_token_id dtype torch_dtype \
    transformers_version use_cache initializer_range attention_dropout pretraining_tp \
    output_router_logits router_aux_loss_coef router_jitter_noise max_window_layers \
    quantization_config transformers.js_config is_llama_config unsloth_fixed unsloth_version";

/// The fields of `RopeConfig`.
const ROPE_KEYS: &str = "rope_type rope_theta factor original_max_position_embeddings \
    partial_rotary_factor low_freq_factor high_freq_factor attention_factor mscale mscale_all_dim \
    beta_fast beta_slow truncate";

impl DecoderConfig {
    pub fn read(files: &Files) -> anyhow::Result<Self> {
        let path = files.path("config.json")?;
        let (config, unread) = Self::from_json(read_json(&path)?)
            .map_err(|cause| anyhow::anyhow!("{}: {cause}", path.display()))?;
        if !unread.is_empty() {
            tracing::warn!(
                "{} sets `{}`, which its `model_type` does not have, so that has no effect",
                path.display(),
                unread.join("`, `")
            );
        }
        Ok(config)
    }

    /// Also returns the keys that are set, but that this family does not read.
    fn from_json(mut given: Object) -> Result<(Self, Vec<String>), String> {
        let model_type = given.remove("model_type").unwrap_or("llama".into());
        let model_type = model_type.as_str().map_or(model_type.to_string(), str::to_owned);
        let [mut settings, fixed] = family(&model_type).ok_or_else(|| {
            format!("`model_type` is `{model_type}`, and only {FAMILIES} are supported")
        })?;
        take_unimplemented(&mut given)?;
        let mut unread = gather_rope(&mut given, settings.remove("rope_theta"))?;
        if settings.contains_key("num_local_experts")
            && let Some(count) = given.remove("num_experts")
        {
            given.insert("num_local_experts".to_owned(), count);
        }

        for (key, value) in given {
            let is_in = |list: &str| list.split_whitespace().any(|it| it == key);
            if is_in(COMMON) || settings.contains_key(&key) {
                // One at a time, so that an error can name its key.
                serde_json::from_value::<Self>(json!({ &key: value }))
                    .map_err(|error| format!("`{key}` cannot be used: {error}"))?;
                settings.insert(key, value);
            } else if !(is_in(HARMLESS)
                || is_in(generation::KEYS)
                || key.starts_with('_')
                || value.is_null()
                || value == false)
            {
                unread.push(key);
            }
        }
        settings.extend(fixed);
        let mut config: Self =
            serde_json::from_value(settings.into()).map_err(|it| it.to_string())?;
        if model_type == "granitemoe" {
            config.expert_layout = ExpertLayout::Fused;
        }
        config.check()?;
        Ok((config, unread))
    }
}

/// Returns two sets of settings. The first has the keys that the family reads beyond the common
/// ones, and the defaults that differ from a Llama's. The second has those that no config can
/// change.
fn family(model_type: &str) -> Option<[Object; 2]> {
    let biases = json!({ "attention_bias": false, "mlp_bias": false });
    let experts = json!({ "num_local_experts": 8, "num_experts_per_tok": 2 });
    let mistral = json!({
        "intermediate_size": 14_336, "num_key_value_heads": 8, "max_position_embeddings": 131_072,
    });
    let qwen = json!({
        "vocab_size": 151_936, "max_position_embeddings": 32_768,
        "use_sliding_window": false, "sliding_window": 4096,
    });
    let dense_qwen = json!({
        "intermediate_size": 22_016, "num_key_value_heads": 32,
        "max_window_layers": 28, "layer_types": null,
    });
    let granite = json!({
        "attention_bias": false, "embedding_multiplier": 1, "attention_multiplier": 1,
        "residual_multiplier": 1, "logits_scaling": 1,
    });
    let own = match model_type {
        "llama" => vec![biases],
        "mistral" => vec![mistral, json!({ "sliding_window": 4096, "layer_types": null })],
        "mixtral" => {
            let own = json!({ "sliding_window": null, "rms_norm_eps": 1e-5, "rope_theta": 1e6 });
            vec![mistral, experts, own]
        }
        "qwen2" => vec![qwen, dense_qwen],
        "qwen3" => vec![qwen, dense_qwen, json!({ "head_dim": 128, "attention_bias": false })],
        "qwen3_moe" => {
            let own = json!({
                "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
                "num_key_value_heads": 4, "attention_bias": false,
                "num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
                "norm_topk_prob": false, "decoder_sparse_step": 1, "mlp_only_layers": null,
            });
            vec![qwen, own]
        }
        "granite" => vec![granite, biases],
        "granitemoe" => vec![granite, experts],
        _ => return None,
    };
    let fixed =
        json!({ "qkv_bias": model_type == "qwen2", "qk_norm": model_type.starts_with("qwen3") });
    let join = |parts: Vec<Value>| {
        parts.iter().filter_map(Value::as_object).flatten().map(owned).collect()
    };
    Some([own, vec![fixed]].map(join))
}

fn owned((key, value): (&String, &Value)) -> (String, Value) {
    (key.clone(), value.clone())
}

/// These bear on the numbers, and only one value of each is implemented.
fn take_unimplemented(given: &mut Object) -> Result<(), String> {
    if given.get("hidden_act").is_some_and(|it| it == "swish") {
        given.remove("hidden_act");
    }
    let implemented = [
        ("hidden_act", json!("silu")),
        ("position_embedding_type", json!("rope")),
        ("is_causal", json!(true)),
        ("attention_chunk_size", Value::Null),
        ("attn_logit_softcapping", Value::Null),
        ("final_logit_softcapping", Value::Null),
        ("per_layer_config", Value::Null),
    ];
    for (key, only) in implemented {
        if let Some(value) = given.remove(key).filter(|it| !it.is_null() && *it != only) {
            return Err(format!("`{key}` is {value}, and only {only} is supported"));
        }
    }
    Ok(())
}

/// Moves the rotary settings from where transformers 4 has them to where version 5 does. Returns
/// those that transformers does not read.
fn gather_rope(given: &mut Object, default_base: Option<Value>) -> Result<Vec<String>, String> {
    let mut take = |key| given.remove(key).filter(|it| !it.is_null() && *it != json!({}));
    let mut rope = match take("rope_scaling").or(take("rope_parameters")) {
        Some(Value::Object(rope)) => rope,
        Some(other) => return Err(format!("the rotary settings are {other}, which is no object")),
        None => Object::new(),
    };
    let outside = [
        ("rope_type", rope.remove("type")),
        ("rope_theta", take("rope_theta").or(default_base)),
        ("partial_rotary_factor", take("partial_rotary_factor")),
    ];
    for (key, value) in outside.into_iter().filter_map(|(key, value)| Some((key, value?))) {
        rope.entry(key).or_insert(value);
    }
    let original = "original_max_position_embeddings";
    rope.extend(take(original).map(|length| (original.to_owned(), length)));
    rope.retain(|_, value| !value.is_null());
    if let Some((key, _)) = rope.iter().find(|(_, value)| value.is_object()) {
        return Err(format!(
            "rotary settings for some layers, as under `{key}`, are not supported"
        ));
    }
    let is_unread = |key: &&String| !ROPE_KEYS.split_whitespace().any(|it| it == *key);
    let unread = rope.keys().filter(is_unread).cloned().collect();
    given.insert("rope_parameters".to_owned(), rope.into());
    Ok(unread)
}
