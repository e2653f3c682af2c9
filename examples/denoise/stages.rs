//! Announces and times each model's turn.

use std::time::Instant;

use anyhow::Result;
use burn::prelude::Backend;
use burn_offload::ModelReport;
use burn_offload_text::note;
use indicatif::HumanBytes;
use serde::Serialize;

#[derive(Serialize)]
pub struct Stage {
    /// Its name in the report.
    model: &'static str,
    pub seconds: f64,
}

pub struct Stages<'a, B: Backend> {
    device: &'a B::Device,
    done: Vec<Stage>,
}

impl<'a, B: Backend> Stages<'a, B> {
    pub fn new(device: &'a B::Device) -> Self {
        Self { device, done: Vec::new() }
    }

    pub fn run<T>(
        &mut self,
        model: &'static str,
        announcement: &str,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        note!("{announcement}");
        let (start, outcome) = (Instant::now(), work()?);
        // The next model's activations have other sizes, and could not reuse this one's memory.
        B::sync(self.device)?;
        B::memory_cleanup(self.device);
        B::sync(self.device)?;
        self.done.push(Stage { model, seconds: start.elapsed().as_secs_f64() });
        Ok(outcome)
    }

    pub fn finish(self) -> Vec<Stage> {
        self.done
    }
}

/// A line on the time and bytes of all of a model's turns.
pub fn summary(model: &ModelReport, stages: &[Stage]) -> String {
    let seconds: f64 = stages.iter().filter(|it| it.model == model.name).map(|it| it.seconds).sum();
    let [size, streamed] = [model.model_bytes, model.streamed_bytes].map(HumanBytes);
    format!("{:<12} {seconds:.2} s; {size} of weights, {streamed} streamed", model.name)
}
