//! How well a source of weights has matched a model, and which mismatches are refused.

use std::collections::{HashMap, HashSet};

use crate::Error;
use crate::error::list;
use crate::grouping::{Patterns, ancestry, parent};

const DEFAULT_REMEDY: &str =
    "remap its keys, or name weights that should start fresh with `ModelOptions::allow_missing`";
/// Only an adapter's tensors have these in their names.
const ADAPTER_MARKS: [&str; 6] = ["lora_A", "lora_B", "lora_down", "lora_up", "lokr_", "hada_"];

#[derive(Default)]
pub struct Filled {
    /// The paths that the source has nothing for.
    pub missing: HashSet<String>,
    /// What to do about them, where the cause is known.
    pub remedy: Option<String>,
    /// By path, why a missing parameter was not given the value of another with its id.
    pub doubts: HashMap<String, String>,
    /// The source's tensors that the model has no place for, and that may matter.
    pub unused: Vec<String>,
    /// Those of them that belong to a part which the model has.
    pub dropped: Vec<String>,
}

impl Filled {
    /// For a source whose names are the model's paths, of which it has `matched` some.
    pub fn of_paths<'a>(
        matched: impl Iterator<Item = &'a String>,
        missing: HashSet<String>,
        unused: Vec<String>,
        remedy: Option<String>,
    ) -> Self {
        let mut parts = Parts::default();
        matched.for_each(|path| parts.add_path(path));
        missing.iter().for_each(|path| parts.add_path(path));
        let dropped = unused.iter().filter(|name| parts.contain(name)).cloned().collect();
        Self { missing, remedy, unused, dropped, doubts: HashMap::new() }
    }

    /// Fails unless `allowed` covers all the `missing` paths.
    pub(super) fn refuse_missing<'a>(
        &self,
        missing: impl Iterator<Item = &'a String>,
        allowed: &Patterns,
    ) -> Result<(), Error> {
        let paths: Vec<_> = missing.filter(|path| !allowed.cover(path)).cloned().collect();
        let Some(first) = paths.first() else { return Ok(()) };
        let remedy =
            self.remedy.as_ref().or(self.doubts.get(first)).map_or(DEFAULT_REMEDY, |it| it);
        let remedy = match self.unused.is_empty() {
            true => remedy.to_owned(),
            false => format!("{remedy}. Nothing in the model matches its {}", list(&self.unused)),
        };
        Err(Error::MissingWeights { paths, remedy })
    }

    /// Refuses unused tensors that the model would compute wrongly without.
    pub fn refuse_dropped(&self) -> Result<(), Error> {
        let refusal = || Error::UnusedTensors { tensors: self.dropped.clone() };
        self.dropped.is_empty().then_some(()).ok_or_else(refusal)
    }
}

/// The modules and lists that a model has.
#[derive(Default)]
pub(super) struct Parts<'a> {
    modules: HashSet<&'a str>,
    /// Whether the model itself is a list, and whether it holds a parameter directly.
    is_list: bool,
    has_own_parameter: bool,
}

impl<'a> Parts<'a> {
    pub fn add_path(&mut self, path: &'a str) {
        self.modules.extend(ancestry(parent(path)).filter(|it| !it.is_empty()));
        self.is_list |= starts_with_index(path);
        self.has_own_parameter |= !path.contains('.') && !starts_with_index(path);
    }

    /// For a tensor's name before a remapping. Its prefix, such as `model`, may be no module of
    /// this model, so only its own module and the lists above it count.
    pub fn add_original_name(&mut self, name: &'a str) {
        let is_list = |module: &&str| name.get(module.len() + 1..).is_some_and(starts_with_index);
        let modules = ancestry(name).filter(is_list).chain([parent(name)]);
        self.modules.extend(modules.filter(|it| !it.is_empty()));
    }

    /// Whether a tensor lies inside one of them, or is an adapter's.
    pub fn contain(&self, name: &str) -> bool {
        ancestry(parent(name)).any(|module| self.modules.contains(module))
            || (self.is_list && starts_with_index(name))
            || (self.has_own_parameter && !name.contains('.'))
            || ADAPTER_MARKS.iter().any(|mark| name.contains(mark))
    }
}

fn starts_with_index(path: &str) -> bool {
    path.split('.').next().is_some_and(|first| first.parse::<usize>().is_ok())
}
