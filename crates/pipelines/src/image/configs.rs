//! Reads a component's config, and reports the settings in it that nothing here knows.

use anyhow::{Context, Result, anyhow};
use burn_offload_hub::{Files, read_json};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Settings that `FluxPipeline`'s picture does not depend on. So are those that begin with `_`.
const IRRELEVANT: [&str; 3] = [
    // Any of transformers' models.
    "architectures transformers_version dtype torch_dtype bos_token_id eos_token_id pad_token_id \
     initializer_factor initializer_range use_cache tie_word_embeddings",
    // Training, T5's decoder, CLIP's projection, and what other settings imply.
    "dropout attention_dropout dropout_rate classifier_dropout is_encoder_decoder is_decoder \
     num_decoder_layers decoder_start_token_id scale_decoder_outputs output_past n_positions \
     task_specific_params projection_dim is_gated_act",
    // The autoencoder's encoder, and what only other pipelines read.
    "in_channels down_block_types use_quant_conv sample_size force_upcast latents_mean latents_std",
];

/// `check` says what about the config is not supported.
pub(super) fn read<T: DeserializeOwned>(
    files: &Files,
    name: &str,
    check: impl FnOnce(&T) -> Result<(), &'static str>,
) -> Result<T> {
    let path = files.path(name)?;
    let mut unknown = Vec::new();
    let config = serde_ignored::deserialize(read_json::<Value>(&path)?, |key| {
        unknown.push(key.to_string());
    });
    let config = config.with_context(|| format!("could not read {}", path.display()))?;
    check(&config).map_err(|cause| anyhow!("{}: {cause}", path.display()))?;
    let irrelevant = Vec::from_iter(IRRELEVANT.iter().flat_map(|it| it.split_whitespace()));
    unknown.retain(|key| !key.starts_with('_') && !irrelevant.contains(&key.as_str()));
    if !unknown.is_empty() {
        tracing::warn!(
            "{} has settings that are not known here, and so have no effect: `{}`",
            path.display(),
            unknown.join("`, `")
        );
    }
    Ok(config)
}
