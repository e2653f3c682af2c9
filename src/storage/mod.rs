//! Where a weight's bytes rest, and how they are read there.

mod changes;
mod checkpoint;
pub(crate) mod codec;
mod convert;
mod export;
mod extent;
mod file;
mod form;
mod host;
mod keeper;
mod layout;
mod ledger;
mod pages;
mod read_mode;
mod snapshot;
mod system;
mod view;
mod weight;

pub use checkpoint::Checkpoint;
pub(crate) use checkpoint::{
    Audit, DECLARATION, Element, Keyed, Scales, StoredTensor, Taken, names, refusal,
};
pub(crate) use export::{Exported, export};
pub(crate) use form::{Form, Part};
pub(crate) use host::Host;
pub(crate) use keeper::Keeper;
pub(crate) use layout::{Axes, Layout, Padding};
pub(crate) use pages::{Pages, Pinning};
pub(crate) use snapshot::SaveGuard;
pub(crate) use view::View;
pub(crate) use weight::HostWeight;
