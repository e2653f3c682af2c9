//! Walks a `Module`: its paths and sizes, and loading, applying and restoring it.

mod adapter;
mod export;
mod front_end;
mod hooks;
mod in_place;
mod install;
mod inventory;
mod loader;
mod restore;
mod shortfalls;
mod source;
mod ties;
mod values;
mod walk;

pub use adapter::AdapterHandle;
pub(crate) use adapter::add_adapter;
pub(crate) use export::export;
pub use loader::Loader;
pub(crate) use restore::restore;
pub(crate) use shortfalls::Shortfalls;
pub use source::WeightSource;
pub(crate) use values::Value;
