//! From a prompt to tokens, and from tokens to text.

use anyhow::{Context, Result, anyhow};
use minijinja::{Environment, context};
use serde_json::Value;
use tokenizers::Tokenizer;

use crate::files::Files;
use crate::shared::read_json;

pub struct Vocabulary {
    pub tokenizer: Tokenizer,
    stop_tokens: Vec<u32>,
}

impl Vocabulary {
    pub fn open(files: &Files) -> Result<Self> {
        let path = files.path("tokenizer.json")?;
        let tokenizer = Tokenizer::from_file(&path)
            .map_err(|error| anyhow!("could not read {}: {error}", path.display()))?;

        // A network error here matters only if `config.json` names no end either.
        let generation = files.first_of(&["generation_config.json"]).ok().flatten();
        let path = generation.map_or_else(|| files.path("config.json"), |(_, path)| Ok(path))?;
        let ends = match read_json::<Value>(&path)?.get("eos_token_id") {
            Some(Value::Array(ids)) => ids.clone(),
            id => id.into_iter().cloned().collect(),
        };
        let stop_tokens = ends.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect();
        Ok(Self { tokenizer, stop_tokens })
    }

    pub fn encode(&self, files: &Files, prompt: &str, raw: bool) -> Result<Vec<u32>> {
        let chat = if raw { None } else { as_chat(files, prompt)? };
        // A template writes the special tokens itself.
        let encoded = self.tokenizer.encode(chat.as_deref().unwrap_or(prompt), chat.is_none());
        Ok(encoded.map_err(anyhow::Error::from_boxed)?.get_ids().to_vec())
    }

    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer.decode(tokens, true).map_err(anyhow::Error::from_boxed)
    }

    pub fn ends_text(&self, token: u32) -> bool {
        self.stop_tokens.contains(&token)
    }
}

/// The prompt as a user's turn, if the model has a chat template.
fn as_chat(files: &Files, prompt: &str) -> Result<Option<String>> {
    let settings = files.first_of(&["tokenizer_config.json"])?;
    let settings: Value = settings.map_or(Ok(Value::Null), |(_, path)| read_json(&path))?;
    let template = match settings["chat_template"].as_str() {
        Some(template) => template.to_owned(),
        None => match files.first_of(&["chat_template.jinja"])? {
            Some((_, path)) => std::fs::read_to_string(path)?,
            None => {
                eprintln!("The model has no chat template, so it continues the prompt as it is.");
                return Ok(None);
            }
        },
    };

    let token = |key: &str| settings[key].as_str().or(settings[key]["content"].as_str());
    let turn = context! {
        messages => [context! { role => "user", content => prompt }],
        add_generation_prompt => true,
        bos_token => token("bos_token").unwrap_or_default(),
        eos_token => token("eos_token").unwrap_or_default(),
    };
    let mut jinja = Environment::new();
    jinja.set_trim_blocks(true);
    jinja.set_lstrip_blocks(true);
    let chat = jinja.render_str(&template, turn);
    Ok(Some(chat.context("the model's chat template failed; write the turn out and pass --raw")?))
}
