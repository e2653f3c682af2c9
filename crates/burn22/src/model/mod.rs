//! Walks a `Module`: its paths and sizes, and loading, applying and restoring it.

mod front_end;
mod in_place;
mod install;
mod inventory;
mod loader;
mod shortfalls;
mod source;
mod values;
mod walk;

pub(crate) use install::restore;
pub use loader::Loader;
pub(crate) use shortfalls::Shortfalls;
pub use source::WeightSource;
pub(crate) use values::Value;
