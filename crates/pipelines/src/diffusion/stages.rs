//! Runs each of a pipeline's models in turn, on any backend.

use std::panic::resume_unwind;
use std::sync::{Mutex, PoisonError, mpsc};
use std::thread;
use std::time::Instant;

use anyhow::Result;
use burn::prelude::*;
use burn::tensor::{DType, Distribution};

use super::tensors::{Conditioning, Inputs, read_in_f32};
use super::{DiffusionSettings, Latents, Picture};
use crate::{Cancel, Event};

/// How many of a video's frames may wait to be written.
const FRAMES_AHEAD: usize = 4;

pub(super) type OnPicture<'a> = &'a mut dyn FnMut(Picture) -> Result<()>;

/// A family's loaded models.
pub(super) trait Models<B: Backend>: Send {
    /// The encoders must have been loaded.
    fn encode(&self, tokens: &[Vec<u32>], run: &mut Run<B>) -> Result<Vec<Tensor<B, 2>>>;

    /// The noise is in f32, and has its family's shape.
    fn denoise(
        &self,
        noise: TensorData,
        embeddings: Vec<Tensor<B, 2>>,
        settings: &DiffusionSettings,
        run: &mut Run<B>,
    ) -> Result<Latents>;

    /// The decoder must have been loaded.
    fn decode(&self, latents: &Latents, run: &mut Run<B>, on_picture: OnPicture) -> Result<()>;
}

/// What a caller hears of the work, and how it stops that.
pub(super) struct Watcher<'a> {
    pub cancel: &'a Cancel,
    pub on_event: &'a mut dyn FnMut(Event),
}

pub(super) struct Run<'a, B: Backend> {
    pub watcher: Watcher<'a>,
    pub device: B::Device,
    pub dtype: DType,
}

impl<B: Backend> Run<'_, B> {
    /// One model's work.
    pub fn stage<T>(
        &mut self,
        model: &'static str,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.watcher.cancel.check()?;
        (self.watcher.on_event)(Event::StageStarted { model });
        let (start, outcome) = (Instant::now(), work(self)?);
        free_activations::<B>(&self.device)?;
        (self.watcher.on_event)(Event::StageEnded { model, time: start.elapsed() });
        Ok(outcome)
    }

    /// The step with this index, of `total`.
    pub fn step<T>(
        &mut self,
        index: usize,
        total: usize,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.watcher.cancel.check()?;
        let (start, outcome) = (Instant::now(), work()?);
        B::sync(&self.device)?;
        (self.watcher.on_event)(Event::Step { done: index + 1, total, time: start.elapsed() });
        Ok(outcome)
    }

    /// Hands out `total` frames, which `decoded` makes a few at a time. That runs on a thread of its
    /// own: CubeCL queues only a few ops ahead, so the GPU would otherwise wait while frames are written.
    pub fn frames(
        &mut self,
        total: usize,
        decoded: impl Iterator<Item = Vec<Tensor<B, 3>>> + Send,
        on_picture: OnPicture,
    ) -> Result<()> {
        let (Watcher { cancel, on_event }, device) = (&mut self.watcher, &self.device);
        thread::scope(|scope| {
            let (sender, receiver) = mpsc::sync_channel(FRAMES_AHEAD);
            let decoder = scope.spawn(move || {
                for frame in decoded.flatten() {
                    // It fails once the receiver has met an error, which is the one to report.
                    if sender.send(read_in_f32(frame)?).is_err() {
                        break;
                    }
                }
                free_activations::<B>(device)
            });
            let written = receiver.into_iter().zip(1..).try_for_each(|(frame, done)| {
                cancel.check()?;
                on_picture(Picture::of([frame])?)?;
                on_event(Event::Frame { done, total });
                Ok(())
            });
            written.and(decoder.join().unwrap_or_else(|panic| resume_unwind(panic)))
        })
    }

    /// In the type that the models compute in.
    pub fn upload<const D: usize>(&self, data: TensorData) -> Tensor<B, D> {
        Tensor::from_data(data, (&self.device, self.dtype))
    }
}

/// Empties the calling thread's pool. The next model's activations have other sizes, and could not
/// reuse that memory.
fn free_activations<B: Backend>(device: &B::Device) -> Result<()> {
    B::sync(device)?;
    B::memory_cleanup(device);
    Ok(B::sync(device)?)
}

pub(super) trait AnyStages: Send {
    fn denoise(&mut self, inputs: Inputs, seed: u64, watcher: Watcher) -> Result<Latents>;

    fn decode(&self, latents: &Latents, watcher: Watcher, on_picture: OnPicture) -> Result<()>;
}

pub(super) struct Stages<B: Backend> {
    models: Box<dyn Models<B>>,
    dtype: DType,
    /// The last tokens and their embeddings, so that another seed need not encode them again.
    tokens: Vec<Vec<u32>>,
    embeddings: Vec<Tensor<B, 2>>,
}

impl<B: Backend> Stages<B> {
    pub fn new(models: Box<dyn Models<B>>, dtype: DType) -> Self {
        Self { models, dtype, tokens: Vec::new(), embeddings: Vec::new() }
    }

    fn run<'a>(&self, watcher: Watcher<'a>) -> Run<'a, B> {
        Run { watcher, device: Default::default(), dtype: self.dtype }
    }
}

impl<B: Backend> AnyStages for Stages<B> {
    fn denoise(&mut self, inputs: Inputs, seed: u64, watcher: Watcher) -> Result<Latents> {
        let (Inputs { settings, noise_shape, noise, conditioning }, run) =
            (inputs, &mut self.run(watcher));
        // The noise is drawn even if a file replaces it, so that a random prompt does not depend on
        // that.
        let mut shapes = vec![[noise_shape[0], noise_shape[1..].iter().product()]];
        if let Conditioning::Random(of_prompt) = &conditioning {
            shapes.extend(of_prompt);
        }
        let mut random = seeded_noise::<B>(seed, &shapes, &run.device)?;
        let drawn = read_in_f32(random.remove(0))?;
        let noise = noise.unwrap_or(TensorData { shape: noise_shape.into(), ..drawn });

        let embeddings = match conditioning {
            Conditioning::Tokens(tokens) => {
                if tokens != self.tokens {
                    (self.embeddings, self.tokens) = (self.models.encode(&tokens, run)?, tokens);
                }
                self.embeddings.clone()
            }
            Conditioning::Embeddings(all) => all.into_iter().map(|it| run.upload(it)).collect(),
            Conditioning::Random(_) => random,
        };
        self.models.denoise(noise, embeddings, &settings, run)
    }

    fn decode(&self, latents: &Latents, watcher: Watcher, on_picture: OnPicture) -> Result<()> {
        self.models.decode(latents, &mut self.run(watcher), on_picture)
    }
}

fn seeded_noise<B: Backend>(
    seed: u64,
    shapes: &[[usize; 2]],
    device: &B::Device,
) -> Result<Vec<Tensor<B, 2>>> {
    // Burn has one generator for a process, so pipelines on several threads must take turns.
    static GENERATOR: Mutex<()> = Mutex::new(());
    let _turn = GENERATOR.lock().unwrap_or_else(PoisonError::into_inner);
    B::seed(device, seed);
    let normal = |&shape| Tensor::random(shape, Distribution::Normal(0.0, 1.0), device);
    let noise = shapes.iter().map(normal).collect();
    B::sync(device)?;
    Ok(noise)
}
