//! The LoRA files of a run, each divided among the pipeline's models.

use anyhow::{Context, Result};
use burn::prelude::*;
use burn_offload::{Adapter, Offload, OffloadBackend};
use burn_offload_models::flux::flux_mapping;

use super::models::Models;
use crate::Lora;

pub(super) struct Adapters(Vec<(Adapter, f64)>);

impl Adapters {
    pub fn open(loras: &[Lora]) -> Result<Self> {
        // Kohya's scripts count FLUX's T5 as the third encoder, as it is in Stable Diffusion 3.
        let mapping = flux_mapping()
            .rename("text_encoder.text_model", "text_encoder")
            .rename("text_encoder_3", "text_encoder_2");
        let open = |Lora { path, strength }: &Lora| {
            let mut adapter = Adapter::open(path)?.with_mapping(&mapping)?;
            // FLUX takes CLIP's output from before this projection.
            drop(adapter.take("text_encoder.text_projection"));
            Ok((adapter, *strength))
        };
        loras.iter().map(open).collect::<Result<_>>().map(Self)
    }

    pub fn add_to<B: Backend>(
        &self,
        models: &mut Models<OffloadBackend<B>>,
        offload: &Offload<B>,
    ) -> Result<()> {
        for (mut adapter, strength) in self.0.iter().cloned() {
            if let Some((clip, t5)) = &mut models.text {
                offload.add_adapter(clip, &adapter.take("text_encoder"), strength)?;
                offload.add_adapter(t5, &adapter.take("text_encoder_2"), strength)?;
            }
            offload.add_adapter(&mut models.flux, &adapter, strength).context(match models.text {
                Some(_) => "`RunOptions::loras` does not fit the pipeline",
                None => "`RunOptions::loras` does not fit the transformer, and without `ImageOptions::encoders` no text encoder runs",
            })?;
        }
        Ok(())
    }
}
