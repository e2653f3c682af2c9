//! Host buffers, copies and free memory on wgpu. The one source is compiled for the wgpu of each
//! Burn, and tested by each of the two front ends.

#![deny(clippy::undocumented_unsafe_blocks)]
#![allow(clippy::duplicate_mod)]

#[cfg(feature = "wgpu29")]
#[path = "."]
pub mod v29 {
    mod host_buffers;
    mod memory;
    mod transport;

    pub use transport::Transport;
    pub use wgpu29 as wgpu;
}

#[cfg(feature = "wgpu30")]
#[path = "."]
pub mod v30 {
    mod host_buffers;
    mod memory;
    mod transport;

    pub use transport::Transport;
    pub use wgpu30 as wgpu;
}
