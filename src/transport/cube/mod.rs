//! What the transports for CubeCL's runtimes share: making tensors, and expanding packed weights.

mod allocation;
#[cfg(feature = "cuda")]
mod custom_op;
mod expansion;
mod front;
mod kernel;
#[cfg(test)]
mod tests;

pub(super) use expansion::Expansion;
pub(crate) use front::Front;
#[cfg(feature = "cuda")]
pub(crate) use {allocation::allocate, custom_op::custom_op};
