//! Bounds the time and the memory of a chat template, which is a program that comes with a model.

use std::io::{self, Write};

use anyhow::{Result, bail};
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, Value};
use regex::Regex;

use super::failure;
use crate::files::prompt::MAX_PROMPT_BYTES;

/// minijinja's instructions. Published templates take a few hundred for a turn, and some go over
/// all the turns for each.
const FUEL: u64 = 1_000_000;
const FUEL_PER_PAIR_OF_TURNS: u64 = 200;
const MAX_DEPTH: usize = 32;
/// A variable may hold the whole conversation, and more than once.
const MAX_VALUE_BYTES: usize = 4 * MAX_PROMPT_BYTES;
const ITEM_BYTES: usize = 16;
/// A whole `set` tag, with its variable and with the sign before its end. Strings may hold `%}`.
const ASSIGNMENT: &str = r#"(?s)(\{%[-+]?\s*set\s+(\w+)(?:\.\w+)*\s*=(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[^"'])*?)([-+]?)%\}"#;

pub(super) fn render(
    mut jinja: Environment,
    template: &str,
    context: Value,
    turns: usize,
) -> Result<String> {
    jinja.set_fuel(Some(FUEL + FUEL_PER_PAIR_OF_TURNS * (turns as u64).pow(2)));
    // Assignments are what lets a value double again and again, or come to hold itself.
    jinja.add_function("check_size", |value: &Value| check_size(value));
    let template =
        Regex::new(ASSIGNMENT)?.replace_all(template, "${1}%}{% do check_size(${2}) ${3}%}");
    let mut text = Bounded(Vec::new());
    match jinja.template_from_str(&template)?.render_captured_to(context, &mut text) {
        Err(error) if error.kind() == ErrorKind::OutOfFuel => bail!("it does not come to an end"),
        rendered => drop(rendered?),
    }
    Ok(String::from_utf8(text.0)?)
}

pub(super) fn check_size(value: &Value) -> Result<(), Error> {
    measure(value, 0, &mut 0)
}

fn measure(value: &Value, depth: usize, bytes: &mut usize) -> Result<(), Error> {
    *bytes += ITEM_BYTES + value.as_str().map_or(0, str::len);
    if depth > MAX_DEPTH || *bytes > MAX_VALUE_BYTES {
        return Err(failure("a value is huge, or holds itself"));
    }
    let mut measure = |item: Value| measure(&item, depth + 1, bytes);
    match value.kind() {
        ValueKind::Seq => value.try_iter()?.try_for_each(measure),
        // An iterator of unknown length may be used up by a look at it.
        ValueKind::Iterable if value.len().is_some() => value.try_iter()?.try_for_each(measure),
        ValueKind::Map => value.try_iter()?.try_for_each(|key| measure(value.get_item(&key)?)),
        _ => Ok(()),
    }
}

struct Bounded(Vec<u8>);

impl Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_PROMPT_BYTES {
            return Err(io::Error::other(format!("it gives more than {MAX_PROMPT_BYTES} bytes")));
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
