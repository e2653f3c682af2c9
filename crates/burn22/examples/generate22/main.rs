//! Generates text with a Llama whose weights stream through a small budget, on Burn 0.22.

mod llama;

use std::io::{self, Write};
use std::ops::ControlFlow;

use anyhow::{Result, ensure};
use burn::tensor::{Device, FloatDType};
use burn_offload_22::{
    Checkpoint, DryRun, Mapping, MemorySize, ModelOptions, Offload, OffloadConfig,
};
use burn_offload_hub::{Fetch, Files, consistently};
use burn_offload_text::config::DecoderConfig;
use burn_offload_text::decoding::{Generator, Sampling};
use burn_offload_text::{Message, Progress, ReplySettings, Vocabulary, chat, check_prompt, reply};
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

fn main() -> Result<()> {
    let warnings = tracing_subscriber::fmt().with_max_level(tracing::Level::WARN);
    warnings.with_writer(io::stderr).without_time().with_target(false).init();
    let args = Args::parse();
    let mut device = choose_device(args.backend)?;
    device.configure(match args.dtype {
        Precision::F32 => FloatDType::F32,
        Precision::Bf16 => FloatDType::BF16,
        Precision::F16 => FloatDType::F16,
    })?;
    let files = Files::open(&args.model, &Default::default())?;
    consistently(|| run(&args, &files, &device))
}

fn choose_device(processor: Processor) -> Result<Device> {
    if processor == Processor::Cpu {
        return Ok(Device::flex());
    }
    open_gpu().or_else(|cause| {
        ensure!(processor == Processor::Auto, "no usable GPU: {cause}. Pass `--backend cpu`");
        eprintln!("No usable GPU ({cause}), so this runs on the CPU.");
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
    let architecture = config.architecture().map_err(anyhow::Error::msg)?;
    llama::check(&config)?;
    let prompt = match args.raw {
        true => vocabulary.encode_raw(&args.prompt)?,
        false => {
            let template = chat::template(files, &vocabulary.settings)?;
            vocabulary.encode_messages(template.as_deref(), &[Message::user(&args.prompt)], None)?
        }
    };
    check_prompt(&prompt.tokens, &architecture)?;

    let checkpoint = Checkpoint::open(files.checkpoint("model", Fetch::Whole)?)?;
    let checkpoint =
        checkpoint.with_mapping(&Mapping::new().rename("model", ""))?.with_pytorch_layout();
    // As in transformers, a head that the checkpoint holds is used even if the config ties it.
    config.tie_word_embeddings &= checkpoint.shape("lm_head.weight").is_none();
    let (offload, model) =
        (Offload::new(device, OffloadConfig::new())?, Llama::new(&config, device));
    offload.set_weight_budget(args.budget.unwrap_or(default_budget(&offload.dry_run(&model)?)))?;
    let options = ModelOptions::new().with_name(&args.model);
    let model = offload.with_options(options).load(model, checkpoint)?;

    let (sampling, rules) = (Sampling::default(), vocabulary.generation.rules.clone());
    let mut generator = Generator::new(Sequence::new(&model, &config, device)?, sampling);
    let (max_tokens, context_length) = (args.max_tokens, architecture.context_length);
    let settings = ReplySettings { max_tokens, context_length, sampling, rules, stop: &[] };
    let reply = reply(&mut generator, &vocabulary, &prompt, settings, |progress| {
        if let (Progress::Reasoning(text) | Progress::Text(text), false) = (progress, args.json) {
            write!(io::stdout(), "{text}").and_then(|()| io::stdout().flush())?;
        }
        Ok(ControlFlow::Continue(()))
    })?;
    if !args.json {
        return Ok(writeln!(io::stdout(), "\n\n{}", offload.report())?);
    }
    let mut result = serde_json::to_value(reply)?;
    result["report"] = serde_json::to_value(offload.report())?;
    Ok(writeln!(io::stdout(), "{result}")?)
}

/// A third of the model in whole MiB, unless its largest weight needs more.
fn default_budget(sizes: &DryRun) -> MemorySize {
    let largest = sizes.weights.iter().map(|it| it.bytes + it.bytes / 4).max().unwrap_or(0);
    let bytes = (sizes.model_bytes / 3).max(largest).max(sizes.smallest_budget_bytes);
    MemorySize::bytes(bytes.next_multiple_of(1 << 20))
}
