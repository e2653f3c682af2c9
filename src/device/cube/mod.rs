//! What the devices for CubeCL's runtimes share: allocating, and making Burn's tensors.

mod allocation;
#[cfg(feature = "cuda")]
mod custom_op;
mod kind;

pub(crate) use allocation::allocate;
#[cfg(feature = "cuda")]
pub(crate) use custom_op::{custom_op, same};
pub(crate) use kind::BackendKind;
