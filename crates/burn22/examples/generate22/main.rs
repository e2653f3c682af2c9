//! Generates text with a Llama whose weights stream through a small budget, on Burn 0.22.

mod llama;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use burn::tensor::{Device, FloatDType};
use burn_offload_22::{Checkpoint, Mapping, MemorySize, ModelOptions, Offload, OffloadConfig};
use burn_offload_text::config::DecoderConfig;
use burn_offload_text::decoding::{Generator, Sampling};
use burn_offload_text::note;
use burn_offload_text::{
    Files, Replier, Vocabulary, chat, check_prompt, default_budget, exit_with, progress_bar,
};
use clap::{Parser, ValueEnum};

use llama::{Llama, Sequence};

/// Generates text, greedily, with a model whose weights stream through a small memory budget.
#[derive(Parser)]
struct Args {
    /// A model of Llama's architecture: its id on the Hugging Face hub, or a folder
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// What to ask
    #[arg(long, default_value = "Why is the sky blue?", allow_hyphen_values = true)]
    prompt: String,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// Stop after this many tokens
    #[arg(long, default_value_t = 64)]
    max_tokens: usize,
    /// Device memory for weights, such as 200MiB or 4g [default: a third of the model]
    #[arg(long, value_name = "SIZE")]
    budget: Option<MemorySize>,
    /// Where to compute. `cuda` needs the feature of that name
    #[arg(long, value_enum, default_value_t = Processor::Auto)]
    backend: Processor,
    /// The type of weights and activations
    #[arg(long, value_enum, default_value_t = Precision::F32)]
    dtype: Precision,
    /// Print one JSON object with the tokens, the text and the report
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Processor {
    Auto,
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, ValueEnum)]
enum Precision {
    F32,
    Bf16,
    F16,
}

fn main() -> ExitCode {
    exit_with(|| {
        let args = Args::parse();
        let mut device = choose_device(args.backend)?;
        device.configure(match args.dtype {
            Precision::F32 => FloatDType::F32,
            Precision::Bf16 => FloatDType::BF16,
            Precision::F16 => FloatDType::F16,
        })?;
        let files = Files::open(&args.model)?;
        files.consistently(|| run(&args, &files, &device))
    })
}

fn choose_device(processor: Processor) -> Result<Device> {
    if processor == Processor::Cpu {
        return Ok(Device::flex());
    }
    open_gpu().or_else(|cause| {
        ensure!(processor == Processor::Auto, "no usable GPU: {cause}. Pass `--backend cpu`");
        note!("No usable GPU ({cause}), so this runs on the CPU.");
        Ok(Device::flex())
    })
}

#[cfg(feature = "cuda")]
fn open_gpu() -> Result<Device> {
    // Without a driver or a card this is an error, where the device itself would panic.
    Offload::new(&Device::cuda(0), OffloadConfig::new())?;
    Ok(Device::cuda(0))
}

#[cfg(not(feature = "cuda"))]
fn open_gpu() -> Result<Device> {
    anyhow::bail!("built without the `cuda` feature")
}

fn run(args: &Args, files: &Files, device: &Device) -> Result<()> {
    let (mut config, vocabulary) = (DecoderConfig::read(files)?, Vocabulary::open(files)?);
    llama::check(&config)?;
    let prompt = match args.raw {
        true => vocabulary.encode_raw(&args.prompt)?,
        false => {
            vocabulary.encode_prompt(chat::template(files, &vocabulary.settings)?, &args.prompt)?
        }
    };
    check_prompt(&prompt.tokens, &config)?;

    let checkpoint = Checkpoint::open(files.checkpoint("model")?)?;
    let checkpoint =
        checkpoint.with_mapping(&Mapping::new().rename("model", ""))?.with_pytorch_layout();
    // As in transformers, a head that the checkpoint holds is used even if the config ties it.
    config.tie_word_embeddings &= checkpoint.shape("lm_head.weight").is_none();
    let (offload, model) =
        (Offload::new(device, OffloadConfig::new())?, Llama::new(&config, device));
    offload.set_weight_budget(
        args.budget.unwrap_or(default_budget(&offload.dry_run(&model)?, None)),
    )?;
    let bar = progress_bar("Loading")?;
    let loader = offload.with_options(ModelOptions::new().with_name(&args.model));
    let loader = loader.on_progress(move |progress| {
        bar.set_length(progress.total);
        bar.set_position(progress.done);
    });
    let model = loader.load(model, checkpoint)?;
    drop(loader);

    let generator = Generator::new(Sequence::new(&model, &config, device)?, Sampling::default());
    // On Burn 0.22 a read fails by itself if the device has.
    let (is_quiet, check_device) = (args.json, &|| Ok(()));
    let (config, vocabulary, max_tokens) = (&config, &vocabulary, args.max_tokens);
    let mut result = Replier { generator, config, vocabulary, max_tokens, is_quiet, check_device }
        .reply(&prompt)?;
    if !args.json {
        return Ok(writeln!(io::stdout(), "\n{}", offload.report())?);
    }
    result["report"] = serde_json::to_value(offload.report())?;
    Ok(writeln!(io::stdout(), "{result}")?)
}
