//! Chooses and renders a model's chat template, by the rules of transformers.

mod json;
mod limits;

use std::fmt::Write;

use anyhow::{Context, Result, bail};
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, context};
use regex::Regex;
use serde_json::{Map, Value};

use crate::{Files, read_json};

/// Each takes priority over the next, and both over the tokenizer's settings.
const TEMPLATE_FILES: [&str; 2] =
    ["additional_chat_templates/default.jinja", "chat_template.jinja"];
/// Where processors used to save it.
const OLD_TEMPLATE_FILE: &str = "chat_template.json";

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
        None => bail!("no `chat_template` is named `default`; write the turn out and pass --raw"),
    }
}

/// The user has the first of `turns` and the last, and the assistant every other.
pub fn render(
    template: &str,
    turns: &[String],
    special_tokens: &Map<String, Value>,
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
    let roles = ["user", "assistant"].into_iter().cycle();
    let turn = context! {
        messages => Vec::from_iter(roles.zip(turns).map(|(role, content)| context! { role, content })),
        add_generation_prompt => true,
        tools => (),
        documents => (),
        ..minijinja::Value::from_serialize(special_tokens)
    };
    limits::render(jinja, &template, turn, turns.len())
}

fn failure(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}
