//! Reads the components' configs, and reports the settings in them that nothing here knows.

use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use burn_offload::Checkpoint;
use burn_offload_hub::{Files, read_json};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::DiffusionOptions;
use super::source::{Source, TRANSFORMERS};

pub(super) const SCHEDULE: &str = "scheduler/scheduler_config.json";
pub(super) const VAE: &str = "vae/config.json";

/// Settings that the result does not depend on. So are those that begin with `_`.
const IRRELEVANT: [&str; 5] = [
    // Any of transformers' models.
    "architectures transformers_version dtype torch_dtype bos_token_id eos_token_id pad_token_id \
     initializer_factor initializer_range use_cache tie_word_embeddings",
    // Training, T5's decoder, CLIP's projection, and what other settings imply.
    "dropout attention_dropout dropout_rate classifier_dropout is_encoder_decoder is_decoder \
     num_decoder_layers decoder_start_token_id scale_decoder_outputs output_past n_positions \
     task_specific_params projection_dim is_gated_act scalable_attention tokenizer_class",
    // The autoencoder's encoder, and what only other pipelines read.
    "in_channels down_block_types use_quant_conv sample_size force_upcast latents_mean latents_std \
     attn_scales clip_output",
    // What diffusers' transformers ignore, or only size their tables by.
    "qk_norm n_kv_heads axes_lens rope_max_seq_len pos_embed_seq_len",
    // What a scheduler reads only for other models than those of flow matching.
    "beta_start beta_end beta_schedule trained_betas timestep_spacing steps_offset solver_p \
     rescale_betas_zero_snr dynamic_thresholding_ratio sample_max_value time_shift_type sigma_min \
     sigma_max",
];

pub(super) type Check<T> = fn(&T) -> Result<(), &'static str>;

/// All that a family's configs may come from.
pub(super) struct Reader<'a> {
    pub options: &'a DiffusionOptions,
    pub source: Option<&'a Source>,
    /// The files that stand in for the pipeline's transformers, under the model's names.
    pub singles: &'a [Option<Checkpoint>; 2],
    pub is_gpu: bool,
}

impl Reader<'_> {
    pub fn files(&self) -> Result<&Files> {
        Ok(&self
            .source
            .context("this needs a pipeline; name one with `DiffusionOptions::model`")?
            .files)
    }

    /// The files, unless the run goes from embeddings to latents and they lack `name`. The
    /// transformer alone will do for that.
    pub fn files_with(&self, name: &str) -> Result<Option<&Files>> {
        let Some(Source { files, .. }) = self.source else { return Ok(None) };
        let is_whole = self.options.encoders || self.options.decoder;
        Ok((is_whole || files.optional(name)?.is_some()).then_some(files))
    }

    /// The same for a config.
    pub fn optional<T: DeserializeOwned>(&self, name: &str, check: Check<T>) -> Result<Option<T>> {
        self.files_with(name)?.map(|files| read(files, name, check)).transpose()
    }

    /// Only a run that decodes needs a VAE that is supported.
    pub fn vae<T: DeserializeOwned + Default>(&self, check: Check<T>) -> Result<T> {
        let check = if self.options.decoder { check } else { |_: &T| Ok(()) };
        Ok(self.optional(VAE, check)?.unwrap_or_default())
    }

    /// The config of the first or the second transformer, if there is a pipeline or a file. A single
    /// file has none, so its shapes tell all that they can.
    pub fn transformer<T: TransformerConfig>(&self, index: usize) -> Result<Option<T>> {
        let (single, mut own) = (self.singles[index].as_ref(), None);
        if let Some((files, name)) = self.source.map(|it| it.transformer_config(index))
            && (single.is_none() || files.optional(&name)?.is_some())
        {
            own = Some(read(files, &name, T::CHECK)?);
        }
        let Some(file) = single else { return Ok(own) };
        let option = TRANSFORMERS[index].option;
        let config = own.clone().unwrap_or_default().fitted_to(Shapes { file, option })?;
        T::CHECK(&config).map_err(|cause| anyhow!("{option} cannot be run: {cause}"))?;
        let Some(own) = own else { return Ok(Some(config)) };
        // A file that was cut down, or cut short, has other blocks than its pipeline.
        let [found, usual] = [&config, &own].map(T::blocks);
        if found != usual {
            tracing::warn!(
                "{option} has {found} blocks, where the config of `DiffusionOptions::model` has \
                 {usual}. It runs with those that it has, which is right only if it was made so"
            );
        }
        config.warn_of_other_settings(&own);
        Ok(Some(config))
    }

    /// The same for a family that only a pipeline or a file can have chosen.
    pub fn required_transformer<T: TransformerConfig>(&self, index: usize) -> Result<T> {
        self.transformer(index)?.context("name a pipeline with `DiffusionOptions::model`")
    }
}

/// What [`Reader::transformer`] needs of a family's config.
pub(super) trait TransformerConfig: DeserializeOwned + Default + Clone {
    const CHECK: Check<Self>;

    /// With the sizes that a single file shows.
    fn fitted_to(self, file: Shapes) -> Result<Self>;

    /// How many it has, in words.
    fn blocks(&self) -> String;

    fn warn_of_other_settings(&self, _of_pipeline: &Self) {}
}

/// The shapes in a single file.
#[derive(Clone, Copy)]
pub(super) struct Shapes<'a> {
    file: &'a Checkpoint,
    option: &'static str,
}

impl Shapes<'_> {
    /// The length of an axis of a module's weight.
    pub fn length(self, module: &str, axis: usize) -> Result<usize> {
        let shape = self.file.shape(&format!("{module}.weight"));
        shape.and_then(|it| it.get(axis).copied()).filter(|&len| len > 0).with_context(|| {
            format!("{} has nothing for `{module}`; name a whole transformer", self.option)
        })
    }

    /// How many blocks of `list` have this module.
    pub fn blocks(self, list: &str, module: &str) -> usize {
        (0..)
            .take_while(|index| self.length(&format!("{list}.{index}.{module}"), 0).is_ok())
            .count()
    }
}

/// A pipeline's text encoder, or its config, which it has only if it was opened with one.
pub(super) fn encoder<T>(encoder: Option<T>) -> Result<T> {
    encoder.context("a prompt of text needs `DiffusionOptions::encoders`")
}

pub(super) fn must_match(
    component: &str,
    setting: &str,
    found: usize,
    wanted: usize,
) -> Result<()> {
    ensure!(
        found == wanted,
        "`{setting}` of `{component}` is {found}, and the transformer needs {wanted}; take both \
         from one pipeline"
    );
    Ok(())
}

/// `check` says what about the config is not supported.
pub(super) fn read<T: DeserializeOwned>(files: &Files, name: &str, check: Check<T>) -> Result<T> {
    let path = files.path(name)?;
    parse(&path, read_json(&path)?, check)
}

/// The same for the contents of `path`.
pub(super) fn parse<T: DeserializeOwned>(path: &Path, json: Value, check: Check<T>) -> Result<T> {
    let mut unknown = Vec::new();
    let config = serde_ignored::deserialize(json, |key| {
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
