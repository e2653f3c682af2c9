//! The times of a run's stages and steps, and what is printed of them.

use std::path::PathBuf;

use anyhow::Result;
use burn_offload_core::size::Rounded;
use burn_offload_pipelines::{Event, ImagePipeline};
use serde_json::json;

use crate::flags::RunFlags;
use crate::terminal::{note, print, show_progress};

#[derive(Default)]
pub struct Summary {
    /// Each with its model's name and its seconds.
    stages: Vec<(&'static str, f64)>,
    step_seconds: Vec<f64>,
    pub outputs: Vec<PathBuf>,
}

impl Summary {
    pub fn record(&mut self, event: Event) {
        match event {
            Event::StageEnded { model, time } => self.stages.push((model, time.as_secs_f64())),
            Event::Step { time, .. } => self.step_seconds.push(time.as_secs_f64()),
            _ => {}
        }
        show_progress(event);
    }

    pub fn print(&self, pipeline: &ImagePipeline, flags: &RunFlags) -> Result<()> {
        let Self { stages, step_seconds, outputs } = self;
        if flags.json {
            let stages =
                stages.iter().map(|(model, seconds)| json!({ "model": model, "seconds": seconds }));
            let all = json!({
                "step_seconds": step_seconds,
                "stages": Vec::from_iter(stages),
                "outputs": Vec::from_iter(outputs.iter().map(|path| path.to_string_lossy())),
                "report": pipeline.report(),
            });
            print(format!("{all}\n"))?;
        }
        let (seconds, steps) = (stages.iter().map(|it| it.1).sum::<f64>(), step_seconds.len());
        let each = step_seconds.iter().sum::<f64>() / steps as f64;
        note(format!("Done in {seconds:.1} s. Steps: {steps}, {each:.3} s each."));
        if flags.report {
            let report = pipeline.report();
            for model in
                report.models.iter().filter(|it| stages.iter().any(|stage| stage.0 == it.name))
            {
                let seconds: f64 =
                    stages.iter().filter(|it| it.0 == model.name).map(|it| it.1).sum();
                let [size, streamed] = [model.model_bytes, model.streamed_bytes].map(Rounded);
                note(format!(
                    "{:<12} {seconds:.2} s; {size} of weights, {streamed} streamed",
                    model.name
                ));
            }
            note(report);
        }
        Ok(())
    }
}
