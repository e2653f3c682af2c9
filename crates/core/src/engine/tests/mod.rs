//! Runs the engine against a simulated device with a clock of its own.

mod alternation;
mod device;
mod host;
mod planning;
mod safety;
mod sparse;
mod streaming;
