//! Runs the engine against a simulated device with a clock of its own.

mod alternation;
mod device;
mod host;
mod planning;
mod safety;
mod slow_links;
mod sparse;
mod streaming;
