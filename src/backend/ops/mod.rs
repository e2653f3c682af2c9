//! One table for each of Burn's op traits. Every method has a row or is written out, those with
//! defaults too: a default would silently replace the inner backend's kernel.

#[macro_use]
mod table;

mod activation;
mod boolean;
mod float;
mod int;
mod module;
mod quantized;
mod transaction;
