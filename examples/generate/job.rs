//! Loads the model on a backend and decodes.

use std::io::{self, Write};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use burn::tensor::{DType, IntDType, set_default_dtypes};
use burn_offload::{
    Adapter, DryRun, MemorySize, Offload, OffloadBackend, OffloadConfig, WeightPlan,
};
use burn_offload_models::{KvCache, Llama, LlamaConfig};
use serde_json::{Value, json};

use crate::Args;
use crate::gguf;
use crate::perplexity::perplexity;
use crate::shared::{self, Task};
use crate::source::Source;
use crate::text::Vocabulary;

pub struct Job {
    args: Args,
    source: Source,
}

impl Job {
    pub fn open(args: Args) -> Result<Self> {
        Ok(Self { source: Source::open(&args.model)?, args })
    }
}

impl Task for Job {
    fn run<B: Backend>(&self, device: &B::Device) -> Result<()> {
        let Self { args, source } = self;
        set_default_dtypes::<B>(device, DType::from(args.compute.dtype), IntDType::I32)?;
        OffloadBackend::<B>::set_kernels(device, args.compute.kernels.into());
        source.consistently(|| {
            let run = Run { args, source, config: source.config()? };
            if args.no_offload { run.resident::<B>(device) } else { run.offloaded::<B>(device) }
        })
    }
}

struct Run<'a> {
    args: &'a Args,
    source: &'a Source,
    config: LlamaConfig,
}

impl Run<'_> {
    fn offloaded<B: Backend>(&self, device: &B::Device) -> Result<()> {
        let mut settings = OffloadConfig::new().with_trace(self.args.trace.is_some());
        if let Some(budget) = self.args.host_budget {
            settings = settings.with_host_budget(budget);
        }
        let offload = Offload::<B>::new(device, settings)?;
        let model = self.config.init::<OffloadBackend<B>>(device);
        let options = self.args.allow_unused.options().with_name(&self.args.model);
        let mut options = options.with_storage(self.args.compute.storage.into());
        if !self.config.rope_divisors.is_empty() {
            options = options.allow_unused(gguf::ROPE_DIVISORS);
        }
        let loader = offload.with_options(options);
        let sizes = loader.dry_run(&model)?;
        offload.set_weight_budget(self.args.budget.unwrap_or(default_budget(&sizes)))?;
        if self.args.dry_run {
            let plan = loader.dry_run(&model)?;
            let text =
                if self.args.json { serde_json::to_string(&plan)? } else { plan.to_string() };
            return Ok(writeln!(io::stdout(), "{text}")?);
        }
        if let Some(path) = &self.args.trace {
            // Better to hear of a bad path now than after the run.
            offload.write_trace(path)?;
        }

        let (vocabulary, prompt) = self.prompt()?;
        let adapters = self.adapters()?;
        let weights = self.source.weights(&self.config)?;
        let model = weights.model(&self.config, !adapters.is_empty(), device)?;
        let mut model = shared::with_progress_bar(loader)?.load(model, weights.in_place())?;
        for (adapter, strength) in &adapters {
            offload.add_adapter(&mut model, adapter, *strength)?;
        }
        let result = self.work(&model, &vocabulary, prompt, device)?;

        let report = offload.report();
        if let Some(path) = &self.args.trace {
            offload.write_trace(path)?;
        }
        if self.args.json {
            return print_json(result, serde_json::to_value(report)?);
        }
        Ok(writeln!(io::stdout(), "\n{report}")?)
    }

    fn resident<B: Backend>(&self, device: &B::Device) -> Result<()> {
        let dtype = DType::from(self.args.compute.dtype);
        let (vocabulary, prompt) = self.prompt()?;
        let weights = self.source.weights(&self.config)?;
        let model = weights.model::<B>(&self.config, false, device)?;
        let model = weights.fill(
            model,
            dtype,
            self.config.tie_word_embeddings,
            &self.args.allow_unused.patterns,
        )?;
        let result = self.work(&model, &vocabulary, prompt, device)?;
        if !self.args.json {
            return Ok(());
        }
        let bytes = model.num_params() * dtype.size();
        let report = json!({
            "transport": "none",
            "model_bytes": bytes,
            "stored_bytes": bytes,
            "budget_bytes": null,
            "peak_weight_bytes": bytes,
            "streamed_bytes": 0,
        });
        print_json(result, report)
    }

    /// They may have transformers' names or llama.cpp's, whatever the model's files have.
    fn adapters(&self) -> Result<Vec<(Adapter, f64)>> {
        let mapping = gguf::mapping(&self.config).rename("model", "");
        let loras = self.args.adapters.loras.iter();
        loras
            .map(|(path, strength)| Ok((Adapter::open(path)?.with_mapping(&mapping)?, *strength)))
            .collect()
    }

    fn prompt(&self) -> Result<(Vocabulary, Vec<u32>)> {
        let vocabulary = self.source.vocabulary()?;
        let prompt = match &self.args.perplexity {
            Some(path) => {
                let text = std::fs::read_to_string(path)
                    .with_context(|| format!("cannot read {}", path.display()))?;
                vocabulary.encode(&text, None)?
            }
            None if self.args.raw => vocabulary.encode(&self.args.prompt, None)?,
            None => {
                let template = self.source.chat_template(&vocabulary)?;
                if template.is_none() {
                    eprintln!(
                        "The model has no chat template, so it continues the prompt as it is."
                    );
                }
                vocabulary.encode(&self.args.prompt, template)?
            }
        };
        let highest = *prompt.iter().max().context("the prompt is empty")?;
        let LlamaConfig { vocab_size, max_position_embeddings: longest, .. } = self.config;
        ensure!(
            (highest as usize) < vocab_size,
            "the prompt has token {highest}, but the model knows only {vocab_size}"
        );
        ensure!(
            prompt.len() < longest,
            "the prompt has {} tokens and the model takes {longest} in all; shorten it",
            prompt.len()
        );
        Ok((vocabulary, prompt))
    }

    /// Prints what is for people, and returns the same as JSON.
    fn work<B: Backend>(
        &self,
        model: &Llama<B>,
        vocabulary: &Vocabulary,
        prompt: Vec<u32>,
        device: &B::Device,
    ) -> Result<Value> {
        if self.args.perplexity.is_none() {
            let tokens = self.decode(model, vocabulary, prompt.clone(), device)?;
            let text = vocabulary.decode(&tokens)?;
            return Ok(json!({ "prompt_tokens": prompt, "tokens": tokens, "text": text }));
        }
        let perplexity = perplexity(model, &prompt, KvCache::new(&self.config, device))?;
        let scored = prompt.len() - 1;
        if !self.args.json {
            writeln!(io::stdout(), "The perplexity of {scored} tokens is {perplexity:.4}.")?;
        }
        Ok(json!({ "perplexity": perplexity, "scored_tokens": scored }))
    }

    fn decode<B: Backend>(
        &self,
        model: &Llama<B>,
        vocabulary: &Vocabulary,
        mut unread: Vec<u32>,
        device: &B::Device,
    ) -> Result<Vec<u32>> {
        let most = self.args.max_tokens.min(self.config.max_position_embeddings - unread.len());
        let mut cache = KvCache::new(&self.config, device);
        let mut pieces = vocabulary.tokenizer.decode_stream(true);
        let (mut tokens, mut stdout, start) = (Vec::new(), io::stdout(), Instant::now());
        while tokens.len() < most && !tokens.last().is_some_and(|&it| vocabulary.ends_text(it)) {
            let token = model.next_token(&unread, &mut cache);
            tokens.push(token);
            unread = vec![token];
            if !self.args.json {
                let piece = pieces.step(token).map_err(anyhow::Error::from_boxed)?;
                write!(stdout, "{}", piece.unwrap_or_default())?;
                stdout.flush()?;
            }
        }
        if !self.args.json {
            writeln!(stdout)?;
        }
        eprintln!("{} tokens in {:.1?}", tokens.len(), start.elapsed());
        Ok(tokens)
    }
}

/// A third of the model, in whole MiB, unless its largest weight asks for more.
fn default_budget(sizes: &DryRun) -> MemorySize {
    let largest = sizes.weights.iter().map(|it| room_for(it) + it.bytes / 4).max().unwrap_or(0);
    let bytes = (sizes.model_bytes / 3).max(largest).max(sizes.smallest_budget_bytes);
    MemorySize::bytes(bytes.next_multiple_of(1 << 20))
}

/// A packed weight is on the device beside its expansion.
fn room_for(weight: &WeightPlan) -> u64 {
    weight.bytes + if weight.stored_bytes < weight.bytes { weight.stored_bytes } else { 0 }
}

fn print_json(mut result: Value, report: Value) -> Result<()> {
    result["report"] = report;
    Ok(writeln!(io::stdout(), "{result}")?)
}
