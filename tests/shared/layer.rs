//! Loads one `Linear` from a folder of files in PyTorch's layout.

use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use burn::nn::{self, LinearConfig};
use burn::tensor::TensorData;
use burn_offload::{Checkpoint, Error, ModelOptions, Report};

pub use crate::front::Layer;
use crate::front::device;
use crate::offload;

/// `[out, in]`.
pub const SHAPE: [usize; 2] = [40, 48];

impl Layer {
    pub fn new(has_bias: bool) -> Self {
        Self { fc: LinearConfig::new(SHAPE[1], SHAPE[0]).with_bias(has_bias).init(&device()) }
    }
}

#[derive(Debug)]
pub struct Loaded {
    /// As `[out, in]`.
    pub weight: TensorData,
    pub bias: Option<TensorData>,
    pub report: Report,
    pub warnings: String,
}

pub type Files<'a> = [(&'a str, Vec<u8>)];

pub fn folder_of(files: &Files) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, bytes)| std::fs::write(folder.path().join(name), bytes).unwrap());
    folder
}

pub fn load(files: &Files, has_bias: bool, options: ModelOptions) -> Result<Loaded, Error> {
    let (folder, offload) = (folder_of(files), offload(1 << 20));
    let checkpoint = Checkpoint::open(&folder)?.with_pytorch_layout();
    let (model, warnings) =
        warnings_of(|| offload.with_options(options).load(Layer::new(has_bias), checkpoint));
    let nn::Linear { weight, bias } = &model?.fc;
    Ok(Loaded {
        weight: (weight.val().transpose() * 1.0).into_data(),
        bias: bias.as_ref().map(|bias| bias.val().into_data()),
        report: offload.report(),
        warnings,
    })
}

pub fn warnings_of<T>(work: impl FnOnce() -> T) -> (T, String) {
    #[derive(Clone, Default)]
    struct Log(Arc<Mutex<Vec<u8>>>);

    impl Write for Log {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0.lock().unwrap().write(bytes)
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    // With one subscriber alone, tracing caches what any other thread finds: that none listens.
    let _second = tracing::Dispatch::new(tracing_subscriber::fmt().with_writer(io::sink).finish());
    let (log, subscriber) = (Log::default(), tracing_subscriber::fmt());
    let writer = log.clone();
    let subscriber =
        subscriber.with_max_level(tracing::Level::WARN).with_writer(move || writer.clone());
    let result = tracing::subscriber::with_default(subscriber.finish(), work);
    let text = String::from_utf8(log.0.lock().unwrap().clone()).unwrap();
    (result, text)
}

#[track_caller]
pub fn assert_names(message: &str, words: &[&str]) {
    for word in words {
        assert!(message.contains(word), "no `{word}` in: {message}");
    }
}
