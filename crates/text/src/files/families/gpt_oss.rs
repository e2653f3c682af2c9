//! gpt-oss: attention with sinks that slides in every other layer, and experts with biases.

use anyhow::Result;
use serde_json::json;

use super::{Family, Json};
use crate::architecture::{Activation, Architecture, ExpertLayout, FeedForward};
use crate::config::DecoderConfig;
use crate::files::gguf::Metadata;

pub(super) const FAMILY: Family =
    Family { model_types: &["gpt_oss"], architectures: &["gpt-oss"], from_json, from_gguf };

const SLOPE: f32 = 1.702;
const LIMIT: f32 = 7.0;

fn describe(mut config: DecoderConfig, activation: Activation) -> Result<Architecture, String> {
    config.slide_all_but_every(2);
    let mut model = config.architecture()?;
    model.attentions_mut().for_each(|(_, attention)| attention.has_sinks = true);
    for layer in &mut model.layers {
        let FeedForward::Mixture(experts) = &mut layer.feed_forward else {
            return Err("`num_local_experts` must be above zero".to_owned());
        };
        (experts.each.has_biases, experts.each.activation) = (true, activation);
    }
    Ok(model)
}

fn from_json(json: &mut Json) -> Result<Architecture, String> {
    let mut config = json.common(&[json!({
        "vocab_size": 201_088, "hidden_size": 2880, "intermediate_size": 2880,
        "num_hidden_layers": 36, "num_attention_heads": 64, "num_key_value_heads": 8,
        "head_dim": 64, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5,
        "attention_bias": true, "sliding_window": 128, "layer_types": null,
        "num_local_experts": 128, "num_experts_per_tok": 4, "rope_theta": 150_000,
        "rope_parameters": {
            "rope_type": "yarn", "factor": 32, "truncate": false,
            "original_max_position_embeddings": 4096,
        },
    })])?;
    config.expert_layout = ExpertLayout::InterleavedColumns;
    // OpenAI's own names for settings that the config has twice.
    json.skip("experts_per_token initial_context_length");
    let (slope, limit) =
        (json.take_or("swiglu_alpha", SLOPE)?, json.take_or("swiglu_limit", LIMIT)?);
    if limit <= 0.0 {
        return Err("`swiglu_limit` must be above zero".to_owned());
    }
    describe(config, Activation::ClampedSilu { slope, limit })
}

fn from_gguf(metadata: &mut Metadata) -> Result<Architecture> {
    let mut config = metadata.common()?;
    config.layer_types = metadata.layer_types(&config)?;
    let rope = &mut config.rope_parameters;
    // Early files do not say what the published models have.
    rope.truncate = metadata.optional("rope.scaling.yarn_truncate")?.unwrap_or(false);
    rope.beta_fast = metadata.factor("rope.scaling.yarn_beta_fast")?.unwrap_or_default();
    rope.beta_slow = metadata.factor("rope.scaling.yarn_beta_slow")?.unwrap_or_default();
    describe(config, Activation::ClampedSilu { slope: SLOPE, limit: LIMIT })
        .map_err(anyhow::Error::msg)
}
