//! From a prompt to tokens, and from tokens to text.

use std::collections::HashSet;

use anyhow::{Context, Result, anyhow, bail};
use burn_offload_hub::{Files, read_json};
use serde_json::{Map, Value};
use tokenizers::Tokenizer;

use super::prompt::check_size;
use super::{GenerationConfig, Message, Prompt, Role, SentencePiece, chat};

/// Settings for training that a saved tokenizer may still have, and that would change a prompt.
const FOR_TRAINING: [&str; 3] = ["/truncation", "/padding", "/model/dropout"];
const END_TOKENS: [&str; 2] = ["eos_token", "eot_token"];
/// What transformers' `LlamaTokenizer` has where its settings are silent.
const LLAMA_TOKENS: [(&str, &str); 3] =
    [("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")];

pub struct Vocabulary {
    pub tokenizer: Tokenizer,
    /// If present, this encodes in the tokenizer's place.
    pub pieces: Option<SentencePiece>,
    /// The tokens that go before and after a raw prompt, beyond what the tokenizer adds. As in
    /// llama.cpp, a conversation starts with the first too, whether or not its template writes it.
    pub frame: [Option<u32>; 2],
    /// `tokenizer_config.json`.
    pub settings: Value,
    /// Such as `bos_token`, each with its text.
    pub special_tokens: Map<String, Value>,
    pub stop_tokens: Vec<u32>,
    /// Beyond the special tokens, these have no text either.
    pub textless_tokens: HashSet<u32>,
    pub generation: GenerationConfig,
}

impl Vocabulary {
    pub fn open(files: &Files) -> Result<Self> {
        let path = files.path("tokenizer.json")?;
        let mut definition: Value = read_json(&path)?;
        for place in FOR_TRAINING {
            definition.pointer_mut(place).map(Value::take);
        }
        let tokenizer: Tokenizer = (definition.to_string().parse())
            .map_err(|error| anyhow!("could not read {}: {error}", path.display()))?;

        let json = |name| files.optional(name)?.map_or(Ok(Value::Null), |path| read_json(&path));
        let (settings, map) = (json("tokenizer_config.json")?, json("special_tokens_map.json")?);
        let (own, mapped) = (special_tokens(&settings), special_tokens(&map));

        let mut stop_tokens = Vec::new();
        let (model, generation) = (json("config.json")?, json("generation_config.json")?);
        for config in [&model, &model["text_config"], &generation, &settings] {
            stop_tokens.extend(end_ids(config)?);
        }
        let names = [&own, &mapped].into_iter().flat_map(|it| END_TOKENS.map(|key| it.get(key)));
        for name in names.flatten().filter_map(Value::as_str) {
            match tokenizer.token_to_id(name) {
                Some(id) => stop_tokens.push(id),
                None => tracing::warn!("the end token `{name}` is not in {}", path.display()),
            }
        }

        let mut special_tokens = Map::new();
        if settings["tokenizer_class"].as_str().is_some_and(|it| it.starts_with("LlamaTokenizer")) {
            let unset = LLAMA_TOKENS.iter().filter(|(key, _)| settings.get(key).is_none());
            special_tokens.extend(unset.map(|&(key, text)| (key.to_owned(), text.into())));
        }
        special_tokens.extend(own);
        // transformers reads the map only for settings that are older than this key.
        if settings.get("added_tokens_decoder").is_none() {
            special_tokens.extend(mapped);
        }
        let generation = if generation.is_null() { model } else { generation };
        let generation = GenerationConfig::from_json(&generation, &stop_tokens)
            .context("the model's generation config is damaged")?;
        Ok(Self {
            generation,
            textless_tokens: HashSet::new(),
            tokenizer,
            pieces: None,
            frame: [None; 2],
            settings,
            special_tokens,
            stop_tokens,
        })
    }

    /// Without a template, a user's message that stands alone is taken as a raw prompt.
    /// `thinks` sets the template's switch for reasoning.
    pub fn encode_messages(
        &self,
        template: Option<&str>,
        messages: &[Message],
        thinks: Option<bool>,
    ) -> Result<Prompt> {
        let template = match (template, messages) {
            (_, []) => bail!("there is no message to reply to"),
            (Some(template), _) => template,
            (None, [Message { role: Role::User, content }]) => return self.encode_raw(content),
            (None, _) => bail!(
                "the model has no chat template, so it takes neither a system message nor a \
                 conversation; choose an instruct model"
            ),
        };
        messages.iter().try_for_each(|it| check_size(it.content.len()))?;
        let mut variables = self.special_tokens.clone();
        variables.extend(thinks.map(|it| (chat::THINKING_SWITCH.to_owned(), it.into())));
        let text = chat::render(template, messages, &variables)
            .context("the model's chat template failed")?;
        // A template writes the special tokens itself.
        let mut tokens = self.encode(&text, false)?;
        if let Some(first) = self.frame[0].filter(|first| tokens.first() != Some(first)) {
            tokens.insert(0, first);
        }
        let opening = self.encode(chat::opening(&text, (template, messages), &variables), false)?;
        Ok(Prompt { history: tokens.len().saturating_sub(opening.len()), tokens, is_raw: false })
    }

    pub fn encode_raw(&self, text: &str) -> Result<Prompt> {
        check_size(text.len())?;
        let [first, last] = self.frame;
        let tokens = first.into_iter().chain(self.encode(text, true)?).chain(last).collect();
        Ok(Prompt { tokens, is_raw: true, history: 0 })
    }

    /// Refuses a draft's vocabulary if it differs. Each comes with the rows of its model's table.
    pub fn check_draft(&self, rows: usize, draft: &Self, draft_rows: usize) -> Result<()> {
        let text = |vocabulary: &Self, rows, id| {
            let text = vocabulary.tokenizer.id_to_token(id).filter(|_| (id as usize) < rows);
            // llama.cpp gives these names to the rows that pad a table.
            text.filter(|text| *text != format!("[PAD{id}]"))
        };
        let differs = |&id: &u32| text(self, rows, id) != text(draft, draft_rows, id);
        let Some(id) = (0..rows.max(draft_rows) as u32).find(differs) else { return Ok(()) };
        let [own, drafts] = [text(self, rows, id), text(draft, draft_rows, id)]
            .map(|text| text.map_or("absent".to_owned(), |text| format!("`{text}`")));
        bail!(
            "the draft has another vocabulary: token {id} is {drafts} there and {own} in the model. \
             Choose a smaller model of the same family"
        )
    }

    fn encode(&self, text: &str, is_raw: bool) -> Result<Vec<u32>> {
        if let Some(pieces) = &self.pieces {
            return pieces.encode(&self.tokenizer, text);
        }
        let encoded =
            self.tokenizer.encode_fast(text, is_raw).map_err(anyhow::Error::from_boxed)?;
        Ok(encoded.get_ids().to_vec())
    }

    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        let shown = tokens.iter().copied().filter(|it| !self.textless_tokens.contains(it));
        self.tokenizer.decode(&Vec::from_iter(shown), true).map_err(anyhow::Error::from_boxed)
    }

    pub fn ends_text(&self, token: u32) -> bool {
        self.stop_tokens.contains(&token)
    }
}

/// Each is saved as its text, or as an object with that as its `content`.
fn special_tokens(settings: &Value) -> Map<String, Value> {
    let entries = |object: &Value| object.as_object().cloned().unwrap_or_default().into_iter();
    let named = entries(settings).filter(|(key, _)| key.ends_with("_token"));
    let with_text = |(key, token): (String, Value)| {
        Some((key, token.as_str().or(token["content"].as_str())?.into()))
    };
    named.chain(entries(&settings["extra_special_tokens"])).filter_map(with_text).collect()
}

fn end_ids(config: &Value) -> Result<Vec<u32>> {
    let ids = match &config["eos_token_id"] {
        Value::Null => &[],
        Value::Array(ids) => &ids[..],
        id => std::slice::from_ref(id),
    };
    let number = |id: &Value| {
        id.as_i64().with_context(|| format!("`eos_token_id` is {id}, which is no number"))
    };
    // Some configs have -1 for none.
    let ids = ids.iter().map(number).collect::<Result<Vec<_>>>()?;
    Ok(ids.into_iter().filter_map(|id| id.try_into().ok()).collect())
}
