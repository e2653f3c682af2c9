//! Where a pipeline's files are: in its folder, or on the hub.

use std::path::Path;

use anyhow::{Context, Result, bail};
use burn_offload::Checkpoint;
use burn_offload_hub::{Fetch, Files, HubOptions, Location, read_json};
use serde_json::Value;

use super::Kind;
use crate::model_index::ModelIndex;

/// A transformer's folder in a pipeline, and the option that replaces it.
pub(super) struct Slot {
    pub folder: &'static str,
    pub option: &'static str,
}

pub(super) const TRANSFORMERS: [Slot; 2] = [
    Slot { folder: "transformer", option: "`DiffusionOptions::transformer`" },
    Slot { folder: "transformer_2", option: "`DiffusionOptions::transformer_2`" },
];

pub(super) struct Source {
    pub files: Files,
    /// The transformer's folder, if the model's name is that and not the pipeline's.
    transformer: Option<Files>,
}

impl Source {
    pub fn open(model: &Path, hub: &HubOptions) -> Result<Self> {
        let Location::Folder(files) = Location::of(model, hub)? else {
            bail!(
                "`DiffusionOptions::model` takes a pipeline's folder or its id on the hub, and {} is a \
                 file. Give it as `DiffusionOptions::transformer`, with a `DiffusionOptions::model` that has \
                 the text encoders and the decoder",
                model.display()
            );
        };
        let is_pipeline =
            ["transformer", "model_index.json"].iter().any(|it| model.join(it).exists());
        Ok(match files {
            Files::Folder(_) if !is_pipeline => {
                Self { files: Files::Folder(model.join("..")), transformer: Some(files) }
            }
            _ => Self::of(files),
        })
    }

    pub fn of(files: Files) -> Self {
        Self { files, transformer: None }
    }

    /// Returns `None` if no file tells. Another pipeline, or a language model, is refused by its
    /// name.
    pub fn kind(&self) -> Result<Option<Kind>> {
        if let Some(class) = self.index()?.as_ref().and_then(ModelIndex::class) {
            return Kind::of_class(class).map(Some);
        }
        let setting = |files: &Files, name: &str, key: &str| {
            let config = files.optional(name)?.map(|path| read_json::<Value>(&path)).transpose()?;
            anyhow::Ok(config.and_then(|it| Some(it[key].as_str()?.to_owned())))
        };
        let named = self.transformer.as_ref().unwrap_or(&self.files);
        if let Some(name) = setting(named, "config.json", "model_type")? {
            bail!(
                "this is the transformers model `{name}`, and no pipeline for pictures or videos"
            );
        }
        let (files, name) = self.transformer_config(0);
        setting(files, &name, "_class_name")?.as_deref().map(Kind::of_class).transpose()
    }

    pub fn index(&self) -> Result<Option<ModelIndex>> {
        Ok(ModelIndex::read(&self.files)?.filter(|_| self.transformer.is_none()))
    }

    pub fn transformer_config(&self, index: usize) -> (&Files, String) {
        match &self.transformer {
            Some(folder) => (folder, "config.json".to_owned()),
            None => (&self.files, format!("{}/config.json", TRANSFORMERS[index].folder)),
        }
    }

    /// The weights in one of the pipeline's folders.
    pub fn checkpoint(&self, name: &str, fetch: Fetch) -> Result<Checkpoint> {
        let path = match (&self.files, &self.transformer) {
            (_, Some(Files::Folder(folder))) if name == TRANSFORMERS[0].folder => folder.clone(),
            (files, _) if name.starts_with("text_encoder") => {
                files.checkpoint(&format!("{name}/model"), fetch)?
            }
            // Unlike transformers, diffusers prefers an index to a single file, as a folder's
            // listing does.
            (Files::Folder(folder), _) => folder.join(name),
            (hub, _) => hub.checkpoint(&format!("{name}/diffusion_pytorch_model"), fetch)?,
        };
        Ok(Checkpoint::open(path)?.with_pytorch_layout())
    }
}

/// One of a pipeline's folders as a model of its own, with `required` and any of `others` in it.
pub(super) fn subfolder(
    files: &Files,
    name: &str,
    required: &str,
    others: &[&str],
) -> Result<Files> {
    others.iter().try_for_each(|other| files.optional(&format!("{name}/{other}")).map(drop))?;
    let file = files.path(&format!("{name}/{required}"))?;
    Ok(Files::Folder(file.parent().context("a file lies in a folder")?.to_owned()))
}
