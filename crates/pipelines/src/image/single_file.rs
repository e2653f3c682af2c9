//! FLUX's transformer as Black Forest Labs and ComfyUI store it: in one file, under their names.

use anyhow::{Context, Result, anyhow};
use burn_offload::Checkpoint;
use burn_offload_models::flux::FluxConfig;
use burn_offload_models::flux::flux_mapping;

/// Whether a file's names are those of FLUX's transformer, in either spelling.
pub(crate) fn is_transformer(file: &Checkpoint) -> bool {
    file.keys()
        .any(|key| key.contains("single_blocks.") || key.contains("single_transformer_blocks."))
}

pub(super) fn warn_of_other_parts(file: &Checkpoint) {
    let has = |part: &&str| {
        file.keys().any(|key| key.strip_prefix(part).is_some_and(|it| it.starts_with('.')))
    };
    let others = Vec::from_iter(["text_encoders", "vae"].into_iter().filter(has));
    if !others.is_empty() {
        tracing::warn!(
            "`ImageOptions::transformer` also has `{}`, which is not used. The text encoders and the decoder \
             are those of `ImageOptions::model`",
            others.join("` and `")
        );
    }
}

/// Gives the file diffusers' names.
pub(super) fn mapped(file: Checkpoint) -> Result<Checkpoint> {
    Ok(file.with_mapping(&flux_mapping())?.with_pytorch_layout())
}

/// Such a file has no config, so all that its shapes show is taken from them.
pub(super) fn config(file: &Checkpoint, rest: FluxConfig) -> Result<FluxConfig> {
    let length = |module: &str, axis: usize| {
        let len =
            file.shape(&format!("{module}.weight")).and_then(|shape| shape.get(axis).copied());
        len.filter(|&len| len > 0).with_context(|| {
            format!(
                "`ImageOptions::transformer` has nothing for `{module}`; name the whole transformer of FLUX.1"
            )
        })
    };
    let blocks = |list: &str| {
        (0..).take_while(|index| length(&format!("{list}.{index}.attn.to_q"), 0).is_ok()).count()
    };
    let (width, head) = (length("x_embedder", 0)?, length("transformer_blocks.0.attn.norm_q", 0)?);
    let config = FluxConfig {
        in_channels: length("x_embedder", 1)?,
        out_channels: Some(length("proj_out", 0)?),
        num_layers: blocks("transformer_blocks"),
        num_single_layers: blocks("single_transformer_blocks"),
        attention_head_dim: head,
        num_attention_heads: width / head,
        joint_attention_dim: length("context_embedder", 1)?,
        pooled_projection_dim: length("time_text_embed.text_embedder.linear_1", 1)?,
        guidance_embeds: length("time_text_embed.guidance_embedder.linear_1", 0).is_ok(),
        ..rest
    };
    config
        .check()
        .map_err(|cause| anyhow!("`ImageOptions::transformer` cannot be run: {cause}"))?;
    Ok(config)
}
