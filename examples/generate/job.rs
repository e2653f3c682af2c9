//! Loads the models on a backend, and sets them to the work that the flags ask for.

use std::io::{self, Write};

use anyhow::{Context, Result};
use burn::prelude::*;
use burn::tensor::{DType, IntDType, set_default_dtypes};
use burn_offload::{Adapter, Loader, Offload, OffloadBackend, OffloadConfig, StorageFormat};
use burn_offload_models::decoder::{Decoder, DecoderConfig, KvCache, Sequence};
use burn_offload_text::decoding::Generator;
use burn_offload_text::{Replier, Vocabulary, check_prompt, default_budget};
use serde_json::{Value, json};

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
    pub fn open(args: Args) -> Result<Self> {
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
        source.consistently(|| draft.as_ref().map_or_else(run, |draft| draft.consistently(run)))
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
}

enum Work {
    Score(Vec<u32>),
    Reply(Vec<u32>),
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
        // A draft is small and runs often, so expanding its weights would cost more than it saves.
        let draft =
            self.draft.as_ref().map(|it| (it, self.loader(&offload, it, StorageFormat::Native)));
        let dry_run = || loader.dry_run(&Decoder::new(&self.model.config, device));
        let draft_sizes =
            draft.as_ref().map(|(it, loader)| loader.dry_run(&Decoder::new(&it.config, device)));
        let budget = default_budget(&dry_run()?, draft_sizes.transpose()?);
        offload.set_weight_budget(self.args.budget.unwrap_or(budget))?;
        if self.args.dry_run {
            let plan = dry_run()?;
            let text =
                if self.args.json { serde_json::to_string(&plan)? } else { plan.to_string() };
            return Ok(writeln!(io::stdout(), "{text}")?);
        }
        let write_trace = || self.args.trace.iter().try_for_each(|path| offload.write_trace(path));
        // Better to hear of a bad path now than after the run.
        write_trace()?;

        let (vocabulary, work) = self.prepare()?;
        let adapters = self.adapters()?;
        let load = |it: &Named, loader, has_adapters| -> Result<_> {
            let weights = it.source.weights(&it.config)?;
            let model = weights.model(has_adapters, device)?;
            Ok(shared::with_progress_bar(loader)?.load(model, weights.in_place())?)
        };
        let mut model = load(&self.model, loader, !adapters.is_empty())?;
        let draft = draft.map(|(it, loader)| load(it, loader, false)).transpose()?;
        for (adapter, strength) in &adapters {
            offload.add_adapter(&mut model, adapter, *strength)?;
        }
        let report = || Ok(serde_json::to_value(offload.report())?);
        self.work(work, (&model, draft.as_ref()), &vocabulary, report, device)?;

        write_trace()?;
        if !self.args.json {
            writeln!(io::stdout(), "\n{}", offload.report())?;
        }
        Ok(())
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
            it.source.weights(&it.config)?.resident::<B>(
                dtype,
                &self.args.allow_unused.patterns,
                device,
            )
        };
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
        self.work(work, (&model, draft.as_ref()), &vocabulary, || Ok(report.clone()), device)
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
            let text = std::fs::read_to_string(path)
                .with_context(|| format!("cannot read {}", path.display()))?;
            Work::Score(vocabulary.encode_raw(&text)?)
        } else if args.raw {
            Work::Reply(vocabulary.encode_raw(prompt)?)
        } else if args.chat {
            let lacking =
                "the model has no chat template; drop --chat, or choose an instruct model";
            Work::Chat(source.chat_template(&vocabulary)?.context(lacking)?)
        } else {
            Work::Reply(vocabulary.encode_prompt(source.chat_template(&vocabulary)?, prompt)?)
        };
        if let Work::Score(tokens) | Work::Reply(tokens) = &work {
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
            let mut generator =
                Generator::new(Sequence::new(model, config, device), args.sampling.resolve());
            if let Some((draft, named)) = draft.zip(self.draft.as_ref()) {
                let draft = Sequence::new(draft, &named.config, device);
                generator = generator.with_draft(draft, args.draft_tokens.map(usize::from));
            }
            let max_tokens = args.max_tokens.unwrap_or(usual_tokens);
            Replier { generator, config, vocabulary, max_tokens, is_quiet: args.json }
        };
        match work {
            Work::Reply(prompt) => emit(replier(64).reply(&prompt)?),
            Work::Chat(template) => {
                converse(&mut replier(1024), &template, args.prompt.clone(), emit)
            }
            Work::Score(text) => {
                let perplexity = perplexity(model, &text, KvCache::new(config, device))?;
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
