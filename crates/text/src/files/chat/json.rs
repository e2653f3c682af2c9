//! The `tojson` filter of transformers.

use minijinja::Error;
use minijinja::value::{Kwargs, ValueKind};
use serde_json::Value;

use super::{failure, limits};

/// Wider indents would only make a text huge.
const MAX_INDENT: usize = 64;

/// Python's `json.dumps`. Jinja's own filter escapes HTML, and minijinja's has no spaces.
pub(super) fn to_json(value: minijinja::Value, options: Kwargs) -> Result<String, Error> {
    limits::check_size(&value)?;
    let indent = options.get::<Option<usize>>("indent")?.map(|it| it.min(MAX_INDENT));
    let default = [if indent.is_some() { "," } else { ", " }, ": "].map(str::to_owned);
    let separators = options.get::<Option<Vec<String>>>("separators")?;
    let separators = separators.map_or(Ok(default), TryInto::try_into);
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
