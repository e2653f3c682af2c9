//! Walks a `Module`: its paths, sizes and groups, and loading, applying and restoring it.

mod arrangement;
mod dry_run;
mod export;
mod format;
mod in_place;
mod inventory;
mod loader;
mod missing;
mod options;
mod packing;
mod prefix;
mod refused;
mod residence;
mod saving;
mod source;
mod store;
mod ties;
mod walk;

pub use dry_run::{DryRun, ModuleSize, Placement, WeightPlan};
pub(crate) use export::export;
pub use format::StorageFormat;
pub use loader::{LoadProgress, Loader};
pub use options::{Grouping, ModelOptions};
pub use refused::Refused;
pub(crate) use residence::restore;
pub use source::WeightSource;
