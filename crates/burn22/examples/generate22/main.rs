//! Generates text with a Llama whose weights stream through a small budget, on Burn 0.22.

mod llama;

use std::io::{self, Write};
use std::ops::ControlFlow;
use std::path::Path;

use anyhow::{Result, ensure};
use burn::tensor::{Device, FloatDType};
use burn_offload_22::{
    Checkpoint, DryRun, Mapping, MemorySize, ModelOptions, Offload, OffloadConfig,
};
use burn_offload_hub::{Fetch, Location, consistently};
use burn_offload_text::architecture::Architecture;
use burn_offload_text::decoding::{Generator, Sampling};
use burn_offload_text::{
    Message, Progress, ReplySettings, Vocabulary, chat, check_prompt, gguf, reply,
};
use clap::{Parser, ValueEnum};
use regex::Regex;

use llama::{Llama, Sequence};

/// Generates text, greedily, with a model whose weights stream through a small memory budget.
#[derive(Parser)]
struct Args {
    /// A model of Llama's architecture: its id on the Hugging Face hub, a folder, or a GGUF file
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
    consistently(|| run(&args, &device))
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

/// A model's parts, wherever they come from.
struct Source {
    config: Architecture,
    vocabulary: Vocabulary,
    template: Option<String>,
    /// Under the model's names.
    checkpoint: Checkpoint,
}

impl Source {
    fn open(model: &str, device: &Device) -> Result<Self> {
        Ok(match Location::of(Path::new(model), &Default::default())?.or_default_gguf()? {
            Location::Folder(files) => {
                let (config, vocabulary) = (Architecture::read(&files)?, Vocabulary::open(&files)?);
                // Another family is refused before its weights are fetched.
                Llama::new(&config, device)?;
                let checkpoint = Checkpoint::open(files.checkpoint("model", Fetch::Whole)?)?;
                Self {
                    template: chat::template(&files, &vocabulary.settings)?,
                    checkpoint: checkpoint.with_mapping(&Mapping::new().rename("model", ""))?,
                    config,
                    vocabulary,
                }
            }
            Location::File(file) => {
                let file = Checkpoint::open(file.fetch(Fetch::Whole)?)?;
                let (config, vocabulary) =
                    (Architecture::of_gguf(&file, true)?, gguf::vocabulary(&file)?);
                let mapping = gguf::mapping(&file, &config);
                Self {
                    template: vocabulary.settings["chat_template"].as_str().map(str::to_owned),
                    checkpoint: file.with_mapping(&mapping)?,
                    config,
                    vocabulary,
                }
            }
        })
    }
}

fn run(args: &Args, device: &Device) -> Result<()> {
    let Source { mut config, vocabulary, template, checkpoint } =
        Source::open(&args.model, device)?;
    let prompt = match args.raw {
        true => vocabulary.encode_raw(&args.prompt)?,
        false => {
            vocabulary.encode_messages(template.as_deref(), &[Message::user(&args.prompt)], None)?
        }
    };
    check_prompt(&prompt.tokens, &config)?;

    // As in transformers, a head that the checkpoint holds is used even if the config ties it.
    config.is_tied &= checkpoint.shape("lm_head.weight").is_none();
    let (offload, model) =
        (Offload::new(device, OffloadConfig::new())?, Llama::new(&config, device)?);
    let is_there = |pattern: &&String| {
        Regex::new(pattern).is_ok_and(|it| checkpoint.keys().any(|key| it.is_match(key)))
    };
    let spares = config.spare_tensors.iter().filter(is_there);
    let options =
        spares.fold(ModelOptions::new().with_name(&args.model), ModelOptions::allow_unused);
    let (loader, checkpoint) = (offload.with_options(options), checkpoint.with_pytorch_layout());
    let sizes = loader.dry_run_from(Llama::new(&config, device)?, &checkpoint)?;
    offload.set_weight_budget(args.budget.unwrap_or(default_budget(&sizes)))?;
    let model = loader.load(model, checkpoint)?;

    let (sampling, rules) = (Sampling::default(), vocabulary.generation.rules.clone());
    let mut generator = Generator::new(Sequence::new(&model, &config, device)?, sampling);
    let (max_tokens, context_length) = (args.max_tokens, config.context_length);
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

/// A third of the model as it is stored, in whole MiB.
fn default_budget(sizes: &DryRun) -> MemorySize {
    MemorySize::bytes((sizes.stored_bytes / 3).next_multiple_of(1 << 20))
}
