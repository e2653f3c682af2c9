//! From a list of a model's weights to the groups that they are copied in.

mod arrangement;
mod demand;
mod patterns;
mod specs;

use serde::{Deserialize, Serialize};

pub use arrangement::{Arrangement, Choices, Group};
pub use demand::{Demand, Fit, Footprint, MAX_EXPANSION, Unit};
pub use patterns::{Patterns, ancestry, parent};
pub(crate) use specs::specs;

use crate::storage::Form;
use crate::tensor::Shape;

/// Which weights travel to the device together.
///
/// Small tensors such as biases stay on the device where the budget allows. An `Embedding` table
/// always travels alone, and so does a stack of matrices such as `[experts, in, out]`. Weights
/// outside any block are grouped by leaf module.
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

/// What grouping needs to know of a parameter.
pub struct WeightInfo {
    pub path: String,
    /// As it is stored.
    pub shape: Shape,
    /// Its size as an ordinary tensor, without padding and with it.
    pub data_bytes: u64,
    pub device_bytes: u64,
    /// `None` if it cannot leave the device, as only floats with some elements can.
    pub form: Option<Form>,
    /// Whether ops look rows up in it.
    pub is_table: bool,
    /// Whether it belongs to a convolution, which always needs all of it.
    pub is_filter: bool,
    /// Whether an unchanged model takes it whole, as only explicit ops can ask for a part.
    pub is_whole_by_default: bool,
    /// Whether its output channels lie along the last stored axis, and not the first.
    pub has_outputs_last: bool,
    /// The type of each module on its path, outermost first. Lists and tuples have none.
    pub module_types: Vec<Option<String>>,
    /// Its element of the outermost list of modules.
    pub block: Option<String>,
    /// The index of the first parameter with the same weight, which is its own unless it is tied.
    pub original: usize,
}

impl WeightInfo {
    /// Copying a small vector would cost more in latency than in bytes.
    pub fn is_small(&self) -> bool {
        const MAX_BYTES: u64 = 1 << 20;
        self.shape.iter().filter(|&&len| len > 1).count() <= 1 && self.data_bytes <= MAX_BYTES
    }
}

/// The weights that are not tied to an earlier one, with their indices.
pub fn originals<'a>(weights: &[&'a WeightInfo]) -> impl Iterator<Item = (usize, &'a WeightInfo)> {
    weights.iter().copied().enumerate().filter(|(index, weight)| weight.original == *index)
}
