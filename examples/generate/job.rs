//! Loads the models on a backend, and sets them to the work that the flags ask for.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::Path;

use anyhow::{Context, Result};
use burn::prelude::*;
use burn::tensor::{DType, IntDType, set_default_dtypes};
use burn_offload::{Adapter, Loader, Offload, OffloadBackend, OffloadConfig, StorageFormat};
use burn_offload_models::decoder::{Decoder, DecoderConfig, KvCache, Sequence};
use burn_offload_support::Inputs;
use burn_offload_text::decoding::Generator;
use burn_offload_text::{Prompt, Replier, Vocabulary, check_prompt, default_budget, read_prompt};
use serde_json::{Value, json};

use crate::checkpoint::Weights;
use crate::conversation::converse;
use crate::perplexity::perplexity;
use crate::shared::{self, Task};
use crate::source::Source;
use crate::{Args, gguf};

const USUAL_PROMPT: &str = "Why is the sky blue?";

pub struct Job {
    args: Args,
    source: Source,
    draft: Option<Source>,
}

impl Job {
    pub fn open(mut args: Args) -> Result<Self> {
        let needs_prompt = !(args.chat || args.dry_run) && args.perplexity.is_none();
        if needs_prompt && args.prompt.is_none() && !io::stdin().is_terminal() {
            let piped =
                read_prompt(io::stdin()).context("cannot read the prompt from the input")?;
            // As in a shell's `$(…)`, the last line break is no part of it.
            args.prompt =
                Some(piped.trim_end_matches(['\r', '\n']).to_owned()).filter(|it| !it.is_empty());
        }
        let source = Source::open(&args.model)?;
        Ok(Self { source, draft: args.draft.as_deref().map(Source::open).transpose()?, args })
    }
}

impl Task for Job {
    fn run<B: Backend>(&self, device: &B::Device) -> Result<()> {
        let Self { args, source, draft } = self;
        set_default_dtypes::<B>(device, DType::from(args.compute.dtype), IntDType::I32)?;
        OffloadBackend::<B>::set_kernels(device, args.compute.kernels.into());
        let run = || {
            let model = Named::open(&args.model, source)?;
            let draft = args.draft.as_ref().zip(draft.as_ref());
            let draft = draft.map(|(name, source)| Named::open(name, source)).transpose()?;
            let run = Run { args, model, draft };
            if args.no_offload { run.resident::<B>(device) } else { run.offloaded::<B>(device) }
        };
        source.consistently(|| draft.as_ref().map_or_else(run, |draft| draft.consistently(run)))?;
        if args.prompt.is_some() && !args.chat {
            shared::warn_of_unread_input(
                "--prompt is given. Put the text there, or drop that flag",
            );
        }
        Ok(())
    }
}

struct Named<'a> {
    name: &'a str,
    source: &'a Source,
    config: DecoderConfig,
}

impl<'a> Named<'a> {
    fn open(name: &'a str, source: &'a Source) -> Result<Self> {
        Ok(Self { name, source, config: source.config()? })
    }

    fn weights(&self) -> Result<Weights> {
        self.source.weights(&self.config)
    }
}

enum Work {
    Score(Vec<u32>),
    Reply(Prompt),
    /// With this template.
    Chat(String),
}

struct Run<'a> {
    args: &'a Args,
    model: Named<'a>,
    draft: Option<Named<'a>>,
}

impl Run<'_> {
    fn offloaded<B: Backend>(&self, device: &B::Device) -> Result<()> {
        let mut settings = OffloadConfig::new().with_trace(self.args.trace.is_some());
        if let Some(budget) = self.args.host_budget {
            settings = settings.with_host_budget(budget);
        }
        let offload = Offload::<B>::new(device, settings)?;
        let loader = self.loader(&offload, &self.model, self.args.compute.storage.into());
        if self.args.dry_run {
            return self.dry_run(&offload, &loader, device);
        }
        let (vocabulary, work) = self.prepare()?;
        let adapters = self.adapters()?;
        let (weights, has_adapters) = (self.model.weights()?, !adapters.is_empty());
        let drafts = self.draft.as_ref().map(|it| anyhow::Ok((it, it.weights()?))).transpose()?;
        // A draft is small and runs often, so expanding its weights would cost more than it saves.
        let drafts =
            drafts.map(|(it, weights)| (self.loader(&offload, it, StorageFormat::Native), weights));
        let draft_sizes = drafts.as_ref().map(|(loader, it)| it.dry_run(loader, false, device));
        let budget = default_budget(
            &weights.dry_run(&loader, has_adapters, device)?,
            draft_sizes.transpose()?,
        );
        offload.set_weight_budget(self.args.budget.unwrap_or(budget))?;
        let all_weights = [&weights].into_iter().chain(drafts.as_ref().map(|it| &it.1));
        self.check_trace(all_weights.flat_map(|it| it.in_place().files()))?;

        let load = |loader, weights: Weights, has_adapters| -> Result<_> {
            let model = weights.model(has_adapters, device)?;
            Ok(shared::with_progress_bar(loader)?.load(model, weights.in_place())?)
        };
        let mut model = load(loader, weights, has_adapters)?;
        let draft = drafts.map(|(loader, weights)| load(loader, weights, false)).transpose()?;
        for (adapter, strength) in &adapters {
            offload.add_adapter(&mut model, adapter, *strength)?;
        }
        let report = || Ok(serde_json::to_value(offload.report())?);
        self.work(work, (&model, draft.as_ref()), &vocabulary, report, || Ok(()), device)?;

        self.args.trace.iter().try_for_each(|path| offload.write_trace(path))?;
        if !self.args.json {
            writeln!(io::stdout(), "\n{}", offload.report())?;
        }
        Ok(())
    }

    /// Weights that are not on this machine are not fetched for this, and are taken to be floats.
    fn dry_run<B: Backend>(
        &self,
        offload: &Offload<B>,
        loader: &Loader<B>,
        device: &B::Device,
    ) -> Result<()> {
        let Named { source, config, .. } = &self.model;
        let weights = source.has_local_weights().then(|| self.model.weights()).transpose()?;
        let dry_run = || match &weights {
            Some(weights) => weights.dry_run(loader, !self.args.adapters.loras.is_empty(), device),
            None => Ok(loader.dry_run(&Decoder::new(config, device))?),
        };
        offload.set_weight_budget(self.args.budget.unwrap_or(default_budget(&dry_run()?, None)))?;
        let plan = dry_run()?;
        let text = if self.args.json { serde_json::to_string(&plan)? } else { plan.to_string() };
        Ok(writeln!(io::stdout(), "{text}")?)
    }

    /// Better to hear of a bad path now than after the run.
    fn check_trace<'a>(&self, weights: impl Iterator<Item = &'a Path>) -> Result<()> {
        let Some(trace) = &self.args.trace else { return Ok(()) };
        let mut inputs = Inputs::default();
        weights.for_each(|file| inputs.add_weights("--model", file));
        self.args.adapters.loras.iter().for_each(|(path, _)| inputs.add("--lora", path));
        self.args.perplexity.iter().for_each(|path| inputs.add("--perplexity", path));
        inputs.check_output("--trace", trace)
    }

    fn loader<B: Backend>(
        &self,
        offload: &Offload<B>,
        it: &Named,
        storage: StorageFormat,
    ) -> Loader<B> {
        let mut options = self.args.allow_unused.options().with_name(it.name).with_storage(storage);
        if !it.config.rope_parameters.divisors.is_empty() {
            options = options.allow_unused(gguf::ROPE_DIVISORS);
        }
        offload.with_options(options)
    }

    fn resident<B: Backend>(&self, device: &B::Device) -> Result<()> {
        let dtype = DType::from(self.args.compute.dtype);
        let (vocabulary, work) = self.prepare()?;
        let load = |it: &Named| {
            it.weights()?.resident::<B>(dtype, &self.args.allow_unused.patterns, device)
        };
        // The plain backend hands out the numbers of a GPU that has failed. This sync tells.
        let check_device = || Ok(OffloadBackend::<B>::sync(device)?);
        check_device()?;
        let (model, draft) = (load(&self.model)?, self.draft.as_ref().map(load).transpose()?);
        let bytes = (model.num_params() + draft.num_params()) * dtype.size();
        let report = json!({
            "transport": "none",
            "model_bytes": bytes,
            "stored_bytes": bytes,
            "budget_bytes": null,
            "peak_weight_bytes": bytes,
            "streamed_bytes": 0,
        });
        let report = || Ok(report.clone());
        self.work(work, (&model, draft.as_ref()), &vocabulary, report, check_device, device)
    }

    fn adapters(&self) -> Result<Vec<(Adapter, f64)>> {
        let mapping = self.model.source.adapter_mapping(&self.model.config);
        let loras = self.args.adapters.loras.iter();
        loras
            .map(|(path, strength)| Ok((Adapter::open(path)?.with_mapping(&mapping)?, *strength)))
            .collect()
    }

    /// All that can be refused before any weight is fetched.
    fn prepare(&self) -> Result<(Vocabulary, Work)> {
        let (Named { source, config, .. }, args) = (&self.model, self.args);
        let vocabulary = source.vocabulary()?;
        if let Some(draft) = &self.draft {
            let drafts = draft.source.vocabulary()?;
            vocabulary.check_draft(config.vocab_size, &drafts, draft.config.vocab_size)?;
        }
        let prompt = args.prompt.as_deref().unwrap_or(USUAL_PROMPT);
        let work = if let Some(path) = &args.perplexity {
            let text = File::open(path).map_err(Into::into).and_then(read_prompt);
            let text = text.with_context(|| format!("cannot read {}", path.display()))?;
            Work::Score(vocabulary.encode_raw(&text)?.tokens)
        } else if args.raw {
            Work::Reply(vocabulary.encode_raw(prompt)?)
        } else if args.chat {
            let lacking =
                "the model has no chat template; drop --chat, or choose an instruct model";
            Work::Chat(source.chat_template(&vocabulary)?.context(lacking)?)
        } else {
            Work::Reply(vocabulary.encode_prompt(source.chat_template(&vocabulary)?, prompt)?)
        };
        if let Work::Score(tokens) | Work::Reply(Prompt { tokens, .. }) = &work {
            check_prompt(tokens, config)?;
        }
        Ok((vocabulary, work))
    }

    fn work<B: Backend>(
        &self,
        work: Work,
        (model, draft): (&Decoder<B>, Option<&Decoder<B>>),
        vocabulary: &Vocabulary,
        report: impl Fn() -> Result<Value>,
        check_device: impl Fn() -> Result<()>,
        device: &B::Device,
    ) -> Result<()> {
        let (args, config) = (self.args, &self.model.config);
        let emit = |mut result: Value| {
            if args.json {
                result["report"] = report()?;
                writeln!(io::stdout(), "{result}")?;
            }
            Ok(())
        };
        let replier = |usual_tokens| {
            let own = &vocabulary.generation;
            let sampling = args.sampling.resolve(own.sampling);
            let mut generator = Generator::new(Sequence::new(model, config, device), sampling);
            if let Some((draft, named)) = draft.zip(self.draft.as_ref()) {
                let draft = Sequence::new(draft, &named.config, device);
                generator = generator.with_draft(draft, args.draft_tokens.map(usize::from));
            }
            let usual_tokens = own.max_new_tokens.unwrap_or(usize::MAX).min(usual_tokens);
            let (max_tokens, check_device) =
                (args.max_tokens.unwrap_or(usual_tokens), &check_device);
            Replier { generator, config, vocabulary, max_tokens, is_quiet: args.json, check_device }
        };
        match work {
            Work::Reply(prompt) => emit(replier(64).reply(&prompt)?),
            Work::Chat(template) => {
                converse(&mut replier(1024), &template, args.prompt.clone(), emit)
            }
            Work::Score(text) => {
                let perplexity = perplexity(model, &text, KvCache::new(config, device));
                let perplexity = check_device().and(perplexity)?;
                let scored = text.len() - 1;
                if !args.json {
                    writeln!(
                        io::stdout(),
                        "The perplexity of {scored} tokens is {perplexity:.4}."
                    )?;
                }
                emit(json!({ "perplexity": perplexity, "scored_tokens": scored }))
            }
        }
    }
}
