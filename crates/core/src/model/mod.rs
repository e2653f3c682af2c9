//! The steps of loading a model that are the same in each version of Burn. A front end walks its
//! `Module`, and hands each parameter's path, shape and bytes to these.

mod adapting;
mod filled;
mod joining;
mod load;
mod matching;
mod options;
mod packing;
mod position;
mod prefix;
mod progress;
#[deny(missing_docs)]
mod refused;
mod store;
mod ties;

pub use adapting::{Adaptable, AdaptedWeight, Candidates, Strength, factor_options, read_factors};
pub use filled::Filled;
pub use joining::Registered;
pub use load::{FrontEnd, Load, Loaded, Parameter, Place, Step};
pub use matching::{Matcher, pytorch_norm_key};
pub use options::{ModelOptions, Settings};
pub use packing::{Packing, Targets};
pub use position::Position;
pub use progress::{LoadProgress, Progress, ProgressCallback};
pub use refused::{Refused, refused};
pub use store::{StoreEntry, StoreResult, store_refusal};
pub use ties::{TieSource, Tied, Ties};
