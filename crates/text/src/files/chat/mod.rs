//! Chooses and renders a model's chat template, by the rules of transformers.

mod json;
mod limits;

use std::fmt::Write;

use anyhow::{Context, Result, bail, ensure};
use burn_offload_hub::{Files, read_json};
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, context};
use regex::Regex;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// Each takes priority over the next, and both over the tokenizer's settings.
const TEMPLATE_FILES: [&str; 2] =
    ["additional_chat_templates/default.jinja", "chat_template.jinja"];
/// Where processors used to save it.
const OLD_TEMPLATE_FILE: &str = "chat_template.json";

/// The variable by which templates turn reasoning on and off.
pub const THINKING_SWITCH: &str = "enable_thinking";

/// Who has written a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// The instructions for the whole conversation.
    System,
    /// The one who asks.
    User,
    /// The model.
    Assistant,
}

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// Who has written it.
    pub role: Role,
    /// Its text.
    pub content: String,
}

impl Message {
    /// Instructions for the whole conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self { role: Role::System, content: content.into() }
    }

    /// What the user says.
    pub fn user(content: impl Into<String>) -> Self {
        Self { role: Role::User, content: content.into() }
    }

    /// What the model has said.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self { role: Role::Assistant, content: content.into() }
    }
}

pub fn template(files: &Files, settings: &Value) -> Result<Option<String>> {
    for name in TEMPLATE_FILES {
        if let Some(path) = files.optional(name)? {
            let text = std::fs::read_to_string(&path);
            let text = text.with_context(|| format!("could not read {}", path.display()))?;
            return Ok(Some(text.trim_start_matches('\u{feff}').to_owned()));
        }
    }
    let saved = match &settings["chat_template"] {
        Value::Null => match files.optional(OLD_TEMPLATE_FILE)? {
            Some(path) => read_json::<Value>(&path)?["chat_template"].clone(),
            None => Value::Null,
        },
        saved => saved.clone(),
    };
    let is_default = |entry: &&Value| entry["name"] == "default";
    let default = match &saved {
        Value::Null => return Ok(None),
        Value::Array(named) => named.iter().find(is_default).map(|entry| &entry["template"]),
        Value::Object(named) => named.get("default"),
        template => Some(template),
    };
    match default.and_then(Value::as_str) {
        Some(template) => Ok(Some(template.to_owned())),
        None => bail!("no `chat_template` is named `default`; write the turn out as a raw prompt"),
    }
}

/// The text of the messages, up to where the assistant's reply begins.
pub fn render(
    template: &str,
    messages: &[Message],
    special_tokens: &Map<String, Value>,
) -> Result<String> {
    let text = run(template, messages, special_tokens, true)?;
    if let Some(index) = messages.iter().position(|it| it.role == Role::System) {
        let mut altered = messages.to_vec();
        altered[index].content.push('!');
        ensure!(
            run(template, &altered, special_tokens, true)? != text,
            "it leaves the system message out, so put that text in the user's message"
        );
    }
    Ok(text)
}

/// The end of the rendered `text` that opens the assistant's reply.
pub(super) fn opening<'a>(
    text: &'a str,
    (template, messages): (&str, &[Message]),
    special_tokens: &Map<String, Value>,
) -> &'a str {
    let history = run(template, messages, special_tokens, false);
    history.ok().and_then(|it| text.strip_prefix(&it)).unwrap_or_default()
}

fn run(
    template: &str,
    messages: &[Message],
    special_tokens: &Map<String, Value>,
    add_generation_prompt: bool,
) -> Result<String> {
    // This tag of transformers' only marks the assistant's text for training.
    let generation = Regex::new(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")?;
    let template = generation.replace_all(template, "${1}${2}with${3}");
    // Jinja reads every line ending of a template as `\n`.
    let template = template.replace("\r\n", "\n").replace('\r', "\n");

    let mut jinja = Environment::new();
    jinja.set_trim_blocks(true);
    jinja.set_lstrip_blocks(true);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_filter("tojson", json::to_json);
    // In minijinja none is iterable, and only a list is a sequence.
    jinja.add_test("iterable", |it: &minijinja::Value| !it.is_none() && it.try_iter().is_ok());
    jinja.add_test("sequence", |it: &minijinja::Value| {
        use ValueKind::{Iterable, Map, Seq, String, Undefined};
        matches!(it.kind(), Seq | String | Map | Undefined)
            || (it.kind() == Iterable && it.len().is_some())
    });
    jinja.add_function("raise_exception", |message: String| Err::<(), _>(failure(message)));
    jinja.add_function("strftime_now", |format: &str| {
        let mut text = String::new();
        write!(text, "{}", chrono::Local::now().format(format))?;
        Ok::<_, Error>(text)
    });
    let turn = context! {
        messages => Vec::from_iter(messages.iter().map(|Message { role, content }| context! { role, content })),
        add_generation_prompt,
        tools => (),
        documents => (),
        ..minijinja::Value::from_serialize(special_tokens)
    };
    limits::render(jinja, &template, turn, messages.len())
}

fn failure(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}
