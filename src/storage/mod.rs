//! Where a weight's bytes rest, and how they are read there.

mod checkpoint;
mod convert;
mod extent;
mod file;
mod keeper;
mod layout;
mod ledger;
mod pages;
mod read_mode;
mod system;
mod view;
mod weight;

pub use checkpoint::Checkpoint;
pub(crate) use checkpoint::StoredTensor;
pub(crate) use keeper::{Host, Keeper};
pub(crate) use layout::{Axes, Layout, Padding};
pub(crate) use pages::{Pages, Pinning};
pub(crate) use view::View;
pub(crate) use weight::HostWeight;
