//! The options of one model.

use regex::Regex;
use serde::{Deserialize, Serialize};

use crate::{Error, StorageFormat};

/// Which weights travel to the device together.
///
/// Small tensors such as biases stay on the device where the budget allows, and an `Embedding`
/// table always travels alone. Weights outside any block are grouped by leaf module.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum Grouping {
    /// Each tensor travels alone, in the order in which it is seen to be used. This fits the
    /// smallest budget and gives the planner the most freedom.
    #[default]
    Auto,
    /// The weights of each module that holds them directly, such as a `Linear`.
    Leaf,
    /// So many consecutive blocks. The blocks are the elements of each outermost `Vec` or array
    /// of modules, however deep it lies.
    Blocks(usize),
    /// So many consecutive blocks, where a block is an outermost module whose path matches.
    Matching {
        /// A regular expression, such as `layers\.\d+`.
        pattern: String,
        /// Blocks to a group.
        per_group: usize,
    },
}

/// How one model is offloaded. Pass them to [`Offload::with_options`](crate::Offload::with_options).
///
/// A pattern is a regular expression that is searched for in paths such as `blocks.3.up.weight`.
/// It takes in a weight if it matches the weight's path or that of a module above it. A pattern
/// that matches nothing is an error.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ModelOptions {
    pub(super) name: Option<String>,
    pub(super) grouping: Grouping,
    pub(super) keep_resident: Vec<String>,
    pub(super) allow_missing: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) allow_unused: Vec<String>,
    pub(super) storage: StorageFormat,
    pub(super) keep_precision: Vec<String>,
    pub(super) keep_precision_of_types: Vec<String>,
    pub(super) default_exemptions: bool,
}

impl Default for ModelOptions {
    fn default() -> Self {
        Self {
            name: None,
            grouping: Grouping::default(),
            keep_resident: Vec::new(),
            allow_missing: Vec::new(),
            allow_unused: Vec::new(),
            storage: StorageFormat::default(),
            keep_precision: Vec::new(),
            keep_precision_of_types: Vec::new(),
            default_exemptions: true,
        }
    }
}

impl ModelOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Names the model in reports.
    #[must_use]
    pub fn with_name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Chooses which weights travel together.
    #[must_use]
    pub fn with_grouping(self, grouping: Grouping) -> Self {
        Self { grouping, ..self }
    }

    /// Keeps the weights that match on the device for good, with no copy on the host. They count
    /// towards the budget. Each call adds a pattern.
    #[must_use]
    pub fn keep_resident(mut self, pattern: impl Into<String>) -> Self {
        self.keep_resident.push(pattern.into());
        self
    }

    /// Lets the weights that match be absent from a checkpoint, and then runs their initialisers.
    /// One that shares its `ParamId` with a single loaded value gets that value instead. A store
    /// must allow a partial load too. Each call adds a pattern.
    #[must_use]
    pub fn allow_missing(mut self, pattern: impl Into<String>) -> Self {
        self.allow_missing.push(pattern.into());
        self
    }

    /// Lets the checkpoint's tensors that match go unused. Otherwise they are named in a warning
    /// and in the report, or refused if they may change what a quantized weight means. This
    /// pattern is searched for in the checkpoint's names, before and after any remapping. Each
    /// call adds a pattern.
    #[must_use]
    pub fn allow_unused(mut self, pattern: impl Into<String>) -> Self {
        self.allow_unused.push(pattern.into());
        self
    }

    /// Stores the weights in fewer bytes. Small vectors such as biases, and the weights that
    /// [`keep_resident`](Self::keep_resident) names, always stay as they are.
    #[must_use]
    pub fn with_storage(self, storage: StorageFormat) -> Self {
        Self { storage, ..self }
    }

    /// Exempts the weights that match from a storage format that rounds. Each call adds a pattern.
    #[must_use]
    pub fn keep_precision(mut self, pattern: impl Into<String>) -> Self {
        self.keep_precision.push(pattern.into());
        self
    }

    /// Exempts every weight inside a module of this type, such as `"Conv2d"` or a struct of your
    /// own. It is an error if the model has none. Each call adds a type.
    #[must_use]
    pub fn keep_precision_of_type(mut self, name: impl Into<String>) -> Self {
        self.keep_precision_of_types.push(name.into());
        self
    }

    /// By default a format that rounds leaves alone the weights of an `Embedding`, those of a
    /// type whose name ends in `Norm`, and the input and output projections, which are known by
    /// names such as `proj_in` and `lm_head`. With `false`, only what you name is exempt.
    #[must_use]
    pub fn with_default_exemptions(self, default_exemptions: bool) -> Self {
        Self { default_exemptions, ..self }
    }
}

/// Patterns that are known to match something.
pub(super) struct Patterns(Vec<Regex>);

impl Patterns {
    pub fn new<'a>(
        patterns: &[String],
        paths: impl Iterator<Item = &'a str> + Clone,
    ) -> Result<Self, Error> {
        let check = |pattern: &String| {
            let pattern = pattern.clone();
            let regex = match Regex::new(&pattern) {
                Ok(regex) => regex,
                Err(cause) => {
                    return Err(Error::InvalidPattern { pattern, cause: cause.to_string() });
                }
            };
            if paths.clone().flat_map(ancestry).any(|path| regex.is_match(path)) {
                return Ok(regex);
            }
            Err(Error::UnmatchedPattern {
                pattern,
                paths: paths.clone().map(str::to_owned).collect(),
            })
        };
        patterns.iter().map(check).collect::<Result<_, _>>().map(Self)
    }

    /// The outermost module on the way to `path` that matches, or `path` itself if it does.
    pub fn outermost<'a>(&self, path: &'a str) -> Option<&'a str> {
        ancestry(path).find(|path| self.0.iter().any(|regex| regex.is_match(path)))
    }

    pub fn cover(&self, path: &str) -> bool {
        self.outermost(path).is_some()
    }
}

/// For `a.b.c`: `a`, `a.b` and `a.b.c`.
pub(super) fn ancestry(path: &str) -> impl Iterator<Item = &str> {
    path.match_indices('.').map(|(dot, _)| &path[..dot]).chain([path])
}

/// The module that holds `path` directly.
pub(super) fn parent(path: &str) -> &str {
    path.rsplit_once('.').map_or("", |(parent, _)| parent)
}
