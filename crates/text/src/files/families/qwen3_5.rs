//! Qwen3.5 and 3.6: gated delta nets, with gated attention in every fourth layer.

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;

use super::{Family, Json, check_size};
use crate::architecture::{Architecture, Delta, ExpertLayout, FeedForward, Mixer, Mlp};
use crate::config::{DecoderConfig, MAX_HEADS, MAX_WIDTH};
use crate::files::gguf::Metadata;

pub(super) const FAMILY: Family = Family {
    model_types: &["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"],
    architectures: &["qwen35", "qwen35moe"],
    from_json,
    from_gguf,
};

const PERIOD: usize = 4;
const MAX_TAPS: usize = 64;

struct Settings {
    delta: Delta,
    /// For each layer, whether it attends.
    attends: Vec<bool>,
    /// How many of a head's values turn.
    rotary_size: usize,
    shared_expert_size: usize,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    FullAttention,
    LinearAttention,
}

fn describe(config: DecoderConfig, own: Settings) -> Result<Architecture, String> {
    let config = DecoderConfig { qk_norm: true, ..config };
    let mut model = config.architecture()?;
    own.check(&config)?;
    model.rotaries = vec![config.rotary(&config.rope_parameters, own.rotary_size)?];
    model.attentions_mut().for_each(|(_, attention)| attention.has_gate = true);
    for (layer, attends) in model.layers.iter_mut().zip(own.attends) {
        if !attends {
            layer.mixer = Mixer::Delta(own.delta);
        }
        if let FeedForward::Mixture(experts) = layer.feed_forward {
            let shared = Mlp { hidden: own.shared_expert_size, ..experts.each };
            layer.feed_forward = FeedForward::Shared(experts, shared);
        }
    }
    Ok(model)
}

impl Settings {
    fn check(&self, config: &DecoderConfig) -> Result<(), String> {
        let Delta { key_heads, key_size, value_heads, value_size, taps, .. } = self.delta;
        check_size("linear_num_key_heads", key_heads, MAX_HEADS)?;
        check_size("linear_key_head_dim", key_size, MAX_HEADS)?;
        check_size("linear_num_value_heads", value_heads, MAX_HEADS)?;
        check_size("linear_value_head_dim", value_size, MAX_HEADS)?;
        check_size("shared_expert_intermediate_size", self.shared_expert_size, MAX_WIDTH)?;
        let is_turnable = (2..=config.head_size()).contains(&self.rotary_size);
        if !(2..=MAX_TAPS).contains(&taps) {
            Err(format!("`linear_conv_kernel_dim` is {taps}, and must be from 2 to {MAX_TAPS}"))
        } else if !value_heads.is_multiple_of(key_heads) {
            Err("`linear_num_key_heads` must divide `linear_num_value_heads`".to_owned())
        } else if !is_turnable || self.rotary_size % 2 == 1 {
            Err("`partial_rotary_factor` must leave an even part of a head".to_owned())
        } else if self.attends.len() != config.num_hidden_layers {
            Err("`layer_types` must list every layer".to_owned())
        } else {
            Ok(())
        }
    }
}

fn from_json(json: &mut Json) -> Result<Architecture, String> {
    let both = json!({
        "vocab_size": 248_320, "num_attention_heads": 16, "head_dim": 256, "attention_bias": false,
        "max_position_embeddings": 32_768, "partial_rotary_factor": 0.25,
    });
    let sizes = match json.model_type.contains("moe") {
        false => json!({ "intermediate_size": 12_288, "num_key_value_heads": 4 }),
        true => json!({
            "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2,
            "num_local_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512,
        }),
    };
    let mut config = json.common(&[both, sizes])?;
    config.expert_layout = ExpertLayout::Fused;
    json.skip("mtp_num_hidden_layers mtp_use_dedicated_embeddings mamba_ssm_dtype");
    json.only("attn_output_gate", &[json!(true)])?;
    json.only("norm_topk_prob", &[json!(true)])?;
    json.only("output_gate_type", &[json!("swish"), json!("silu")])?;
    json.only("mlp_only_layers", &[json!([])])?;
    let period = json.take_or("full_attention_interval", PERIOD)?;
    let share = std::mem::replace(&mut config.rope_parameters.partial_rotary_factor, 1.0);
    let own = Settings {
        delta: Delta {
            key_heads: json.take_or("linear_num_key_heads", 16)?,
            key_size: json.take_or("linear_key_head_dim", 128)?,
            value_heads: json.take_or("linear_num_value_heads", 32)?,
            value_size: json.take_or("linear_value_head_dim", 128)?,
            taps: json.take_or("linear_conv_kernel_dim", 4)?,
            is_as_in_gguf: false,
        },
        attends: match json.take::<Vec<LayerType>>("layer_types")? {
            Some(types) => types.into_iter().map(|it| it == LayerType::FullAttention).collect(),
            None => config.ends_of_periods(period).collect(),
        },
        rotary_size: (share * config.head_size() as f64) as usize,
        shared_expert_size: json.take_or("shared_expert_intermediate_size", 512)?,
    };
    let mut model = describe(config, own)?;
    model.norms.adds_one = true;
    model.spare_tensors.push(r"^(visual|mtp)\.".to_owned());
    Ok(model)
}

fn from_gguf(metadata: &mut Metadata) -> Result<Architecture> {
    let mut config = metadata.common()?;
    // The last blocks guess at later tokens.
    let (blocks, guessers) = (config.num_hidden_layers, metadata.optional("nextn_predict_layers")?);
    config.num_hidden_layers = blocks.saturating_sub(guessers.unwrap_or(0));
    metadata.optional::<Vec<i64>>("rope.dimension_sections")?;
    let period = metadata.optional("full_attention_interval")?.unwrap_or(PERIOD);
    let value_heads: usize = metadata.required("ssm.time_step_rank")?;
    let own = Settings {
        delta: Delta {
            key_heads: metadata.required("ssm.group_count")?,
            key_size: metadata.required("ssm.state_size")?,
            value_heads,
            value_size: metadata.required::<usize>("ssm.inner_size")? / value_heads.max(1),
            taps: metadata.required("ssm.conv_kernel")?,
            is_as_in_gguf: true,
        },
        attends: match metadata.optional::<Vec<bool>>("attention.recurrent_layers")? {
            Some(all) => all.into_iter().take(config.num_hidden_layers).map(|it| !it).collect(),
            None => config.ends_of_periods(period).collect(),
        },
        rotary_size: metadata.required("rope.dimension_count")?,
        shared_expert_size: metadata.optional("expert_shared_feed_forward_length")?.unwrap_or(512),
    };
    let mut model = describe(config, own).map_err(anyhow::Error::msg)?;
    let spares = (model.layers.len()..blocks).take(model.layers.len());
    model.spare_tensors.extend(spares.map(|block| format!(r"^layers\.{block}\.")));
    Ok(model)
}
