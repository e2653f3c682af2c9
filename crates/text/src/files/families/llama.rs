//! Llama, Mistral, Mixtral, Qwen up to 3, and Granite, which differ only in their settings.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{Family, Json};
use crate::architecture::{Architecture, ExpertLayout};
use crate::config::DecoderConfig;
use crate::files::gguf::Metadata;

pub(super) const FAMILY: Family = Family {
    model_types: &[
        "llama",
        "mistral",
        "mixtral",
        "qwen2",
        "qwen3",
        "qwen3_moe",
        "granite",
        "granitemoe",
    ],
    // `llama` also stands for Mistral and Mixtral.
    architectures: &["llama", "qwen2", "qwen3", "qwen3moe", "granite", "granitemoe"],
    from_json: |json| settings(json)?.architecture(),
    from_gguf,
};

pub(super) fn settings(json: &mut Json) -> Result<DecoderConfig, String> {
    let mut config = json.common(&defaults(&json.model_type))?;
    config.qkv_bias = json.model_type == "qwen2";
    config.qk_norm = json.model_type.starts_with("qwen3");
    if json.model_type == "granitemoe" {
        config.expert_layout = ExpertLayout::Fused;
    }
    Ok(config)
}

fn defaults(model_type: &str) -> Vec<Value> {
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
    match model_type {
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
        _ => unreachable!("it is of this family"),
    }
}

fn from_gguf(metadata: &mut Metadata) -> Result<Architecture> {
    let (mut config, name) = (metadata.common()?, metadata.architecture.clone());
    config.qk_norm = name.starts_with("qwen3");
    // A Qwen names a window that it does not use.
    config.sliding_window.take_if(|_| name != "llama");
    // For Granite this key is the switch for rotary embeddings.
    let rotates = metadata.optional("rope.scaling.finetuned")?.unwrap_or(true);
    ensure!(
        rotates || name != "granite",
        "`granite.rope.scaling.finetuned` turns rotary embeddings off, which is not supported"
    );
    if name.starts_with("granite") {
        config.embedding_multiplier = metadata.factor("embedding_scale")?.unwrap_or(1.0);
        config.attention_multiplier = metadata.factor("attention.scale")?;
        config.residual_multiplier = metadata.factor("residual_scale")?.unwrap_or(1.0);
        config.logits_scaling = metadata.required("logit_scale")?;
    }
    config.architecture().map_err(anyhow::Error::msg)
}
