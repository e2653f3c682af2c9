//! Streams a model from a safetensors file, without ever holding all of it in memory.

use anyhow::Result;
use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderInput};
use burn::tensor::Tensor;
use burn_flex::Flex;
use burn_offload::{Checkpoint, Offload, OffloadBackend, OffloadConfig};
use burn_store::{ModuleSnapshot, SafetensorsStore};

fn main() -> Result<()> {
    let (config, device) = (TransformerEncoderConfig::new(256, 1024, 4, 6), Default::default());

    // A file of random weights stands in for a trained one.
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("model.safetensors");
    let original = config.init::<Flex>(&device);
    original.save_into(&mut SafetensorsStore::from_file(&path))?;

    // What fits neither the device's budget nor the host's is read from the file at each step.
    let budgets =
        OffloadConfig::new().with_weight_budget("4MiB".parse()?).with_host_budget("8MiB".parse()?);
    let offload = Offload::new(&device, budgets)?;
    let model = config.init::<OffloadBackend<Flex>>(&device);
    println!("{}\n", offload.dry_run(&model)?);
    // For a file from PyTorch, add `.with_pytorch_layout()`.
    let model = offload.load(model, Checkpoint::open(&path)?)?;

    let streamed = model.forward(TransformerEncoderInput::new(Tensor::ones([1, 4, 256], &device)));
    let resident =
        original.forward(TransformerEncoderInput::new(Tensor::ones([1, 4, 256], &device)));
    println!("The outputs are identical: {}", streamed.into_data() == resident.into_data());
    println!("\n{}", offload.report());
    Ok(())
}
