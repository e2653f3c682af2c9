//! Walks a `Module`: its paths, sizes and groups, and loading, applying and restoring it.

mod adapter;
mod export;
mod format;
mod front_end;
mod in_place;
mod inventory;
mod loader;
mod packing;
mod saving;
mod source;
mod store;
mod ties;
mod transfer;
mod walk;

pub use adapter::AdapterHandle;
pub(crate) use adapter::add_adapter;
pub(crate) use export::export;
pub use format::StorageFormat;
pub use loader::Loader;
pub use source::WeightSource;
pub(crate) use transfer::restore;
