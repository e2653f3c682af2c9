//! Runs the engine against a simulated device with a clock of its own.

mod choice;
mod device;
mod host;
mod planning;
mod safety;
mod streaming;
