//! Chooses and renders a model's chat template, by the rules of transformers.

use std::fmt::Write;

use anyhow::{Context, Result, bail};
use minijinja::value::{Kwargs, ValueKind};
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
    jinja.add_filter("tojson", to_json);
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
    Ok(jinja.render_str(&template, turn)?)
}

fn failure(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// Python's `json.dumps`. Jinja's own filter escapes HTML, and minijinja's has no spaces.
fn to_json(value: minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?;
    let usual = [if indent.is_some() { "," } else { ", " }, ": "].map(str::to_owned);
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    let separators = separators.map_or(Ok(usual), TryInto::try_into);
    let style = JsonStyle {
        indent,
        separators: separators.map_err(|_| failure("`separators` must be a pair"))?,
        sorts_keys: options.get::<Option<bool>>("sort_keys")?.unwrap_or(false),
    };
    let is_ascii = options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    options.assert_all_used()?;
    let text = style.format(&value, 0)?;
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte) if byte.is_ascii() => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    Ok(if is_ascii { text.encode_utf16().map(escape).collect() } else { text })
}

struct JsonStyle {
    indent: Option<usize>,
    /// After an item, and after a key.
    separators: [String; 2],
    sorts_keys: bool,
}

impl JsonStyle {
    fn format(&self, value: &minijinja::Value, depth: usize) -> Result<String, Error> {
        let [comma, colon] = &self.separators;
        let (items, [open, close]): (Result<Vec<_>, Error>, _) = match value.kind() {
            ValueKind::Map => {
                let mut keys: Vec<_> = value.try_iter()?.collect();
                if self.sorts_keys {
                    keys.sort();
                }
                let entry = |key: &minijinja::Value| {
                    let item = self.format(&value.get_item(key)?, depth + 1)?;
                    Ok(format!("{}{colon}{item}", Value::from(key.to_string())))
                };
                (keys.iter().map(entry).collect(), ['{', '}'])
            }
            ValueKind::Seq | ValueKind::Iterable => {
                (value.try_iter()?.map(|it| self.format(&it, depth + 1)).collect(), ['[', ']'])
            }
            _ => return serde_json::to_string(value).map_err(failure),
        };
        let items = items?;
        let line = |depth| match self.indent.filter(|_| !items.is_empty()) {
            Some(indent) => format!("\n{}", " ".repeat(indent * depth)),
            None => String::new(),
        };
        let (inner, outer) = (line(depth + 1), line(depth));
        Ok(format!("{open}{inner}{}{outer}{close}", items.join(&format!("{comma}{inner}"))))
    }
}
