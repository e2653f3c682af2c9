//! The options of one model.

use serde::{Deserialize, Serialize};

use super::Packing;
use crate::Error;
use crate::grouping::Grouping;

/// How one model is offloaded. Pass them to `Offload::with_options`. `F` is the front end's
/// `StorageFormat`.
///
/// A pattern is a regular expression that is searched for in paths such as `blocks.3.up.weight`.
/// It takes in a weight if it matches the weight's path or that of a module above it. A pattern
/// that matches nothing is an error.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, bound(deserialize = "F: Default + Deserialize<'de>"))]
pub struct ModelOptions<F> {
    name: Option<String>,
    grouping: Grouping,
    keep_resident: Vec<String>,
    allow_missing: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    allow_unused: Vec<String>,
    storage: F,
    keep_precision: Vec<String>,
    keep_precision_of_types: Vec<String>,
    default_exemptions: bool,
}

impl<F: Default> Default for ModelOptions<F> {
    fn default() -> Self {
        Self {
            name: None,
            grouping: Grouping::default(),
            keep_resident: Vec::new(),
            allow_missing: Vec::new(),
            allow_unused: Vec::new(),
            storage: F::default(),
            keep_precision: Vec::new(),
            keep_precision_of_types: Vec::new(),
            default_exemptions: true,
        }
    }
}

impl<F: Default> ModelOptions<F> {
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

    /// Lets the checkpoint's tensors that match go unused. Otherwise one that lies inside a
    /// module or a list of the model is refused, and a whole part that the model does not have
    /// is named in the report. This pattern is searched for in the checkpoint's names, before
    /// and after any remapping. Each call adds a pattern.
    #[must_use]
    pub fn allow_unused(mut self, pattern: impl Into<String>) -> Self {
        self.allow_unused.push(pattern.into());
        self
    }

    /// Stores the weights in fewer bytes. Small vectors such as biases, and the weights that
    /// [`keep_resident`](Self::keep_resident) names, always stay as they are.
    #[must_use]
    pub fn with_storage(self, storage: F) -> Self {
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

/// A view of [`ModelOptions`] that does not depend on the front end.
#[derive(Clone, Copy)]
pub struct Settings<'a> {
    pub name: Option<&'a str>,
    pub grouping: &'a Grouping,
    pub keep_resident: &'a [String],
    pub allow_missing: &'a [String],
    pub allow_unused: &'a [String],
    pub packing: Packing,
    pub keep_precision: &'a [String],
    pub keep_precision_of_types: &'a [String],
    pub default_exemptions: bool,
}

impl<'a> Settings<'a> {
    /// `packing` translates the front end's storage format.
    pub fn of<F: Copy>(
        options: &'a ModelOptions<F>,
        packing: fn(F) -> Result<Packing, Error>,
    ) -> Result<Self, Error> {
        Ok(Self {
            name: options.name.as_deref(),
            grouping: &options.grouping,
            keep_resident: &options.keep_resident,
            allow_missing: &options.allow_missing,
            allow_unused: &options.allow_unused,
            packing: packing(options.storage)?,
            keep_precision: &options.keep_precision,
            keep_precision_of_types: &options.keep_precision_of_types,
            default_exemptions: options.default_exemptions,
        })
    }
}
