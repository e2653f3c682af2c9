//! What the devices for CubeCL's runtimes share: blocks, fences, and making Burn's tensors.

mod allocation;
mod block;
mod custom_op;
mod fusion_thread;
mod kind;
mod leaks;
mod server;

pub(crate) use allocation::allocate;
pub(super) use block::CubeBlock;
pub(crate) use custom_op::custom_op;
#[cfg(feature = "cuda")]
pub(crate) use custom_op::same;
pub(crate) use fusion_thread::FusionThread;
pub(crate) use kind::BackendKind;
pub(super) use server::{ALLOCATING_STREAM, CubeServer, lost_fence, server_fault};
