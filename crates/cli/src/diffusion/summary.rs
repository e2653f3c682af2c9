//! The times of a run's stages and steps, and what is printed of them.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::Result;
use burn_offload_core::size::Rounded;
use burn_offload_pipelines::{DiffusionPipeline, Event};
use serde_json::json;

use crate::flags::RunFlags;
use crate::terminal::{note, print, show_progress, time_left};

#[derive(Default)]
pub struct Summary {
    /// Each with its model's name and its seconds.
    stages: Vec<(&'static str, f64)>,
    step_seconds: Vec<f64>,
    outputs: Vec<PathBuf>,
    /// Whether each step gets a line, as no terminal shows a bar.
    logs_steps: bool,
}

impl Summary {
    pub fn for_a_long_run() -> Self {
        Self { logs_steps: !io::stderr().is_terminal(), ..Self::default() }
    }

    pub fn record(&mut self, event: Event) {
        match event {
            Event::StageEnded { model, time } => self.stages.push((model, time.as_secs_f64())),
            Event::Step { done, total, time } => {
                self.step_seconds.push(time.as_secs_f64());
                if self.logs_steps {
                    note(format!("Step {done} of {total}, {}", time_left(done, total, time)));
                }
            }
            _ => {}
        }
        show_progress(event);
    }

    pub fn add_output(&mut self, path: PathBuf, flags: &RunFlags) -> Result<()> {
        if !flags.json {
            print(format!("{}\n", path.display()))?;
        }
        self.outputs.push(path);
        Ok(())
    }

    /// Also writes the trace.
    pub fn finish(&self, pipeline: &DiffusionPipeline, flags: &RunFlags) -> Result<()> {
        flags.trace.iter().try_for_each(|path| pipeline.write_trace(path))?;
        let Self { stages, step_seconds, outputs, .. } = self;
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
        let each = step_seconds.iter().sum::<f64>() / steps.max(1) as f64;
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
