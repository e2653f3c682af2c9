//! Where a weight's bytes rest, and how they are read there.

mod host;
mod layout;
mod view;

pub(crate) use host::HostWeight;
pub(crate) use layout::{Axes, Layout, Padding};
pub(crate) use view::View;
