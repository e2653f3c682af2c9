//! What the transports for CubeCL's runtimes share: making tensors, and expanding packed weights.

mod allocation;
mod expansion;
mod front;
mod kernel;
#[cfg(test)]
mod tests;

pub(super) use expansion::Expansion;
pub(super) use front::Front;
