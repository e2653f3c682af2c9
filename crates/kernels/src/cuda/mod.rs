//! Each kernel's CUDA C, and the Rust that lays its operands out and launches it.
//!
//! A kernel's scalar parameters are one struct, `Problem`, which is declared on both sides. A test
//! here checks that the two declarations agree.

mod adapted_linear;
mod attention;
mod conv;
mod launch;
mod layer_norm;
mod linear;
mod tensor;

pub use launch::{Buffer, Launch, Program, TensorMap};
pub use tensor::Tensor;

pub(crate) use adapted_linear::AdaptedLinear;
pub(crate) use attention::Attention;
pub(crate) use conv::Conv;
pub(crate) use layer_norm::LayerNorm;
pub(crate) use linear::{Linear, TILES};
pub(crate) use tensor::padded_strides;

#[cfg(test)]
mod tests {
    use std::fmt::Debug;

    use bytemuck::Zeroable;

    use super::*;

    /// How `Debug` would print this C struct if it were a Rust struct full of zeros.
    fn zeroed(source: &str, name: &str) -> String {
        match name {
            "i64" => return "0".to_owned(),
            "double" => return "0.0".to_owned(),
            _ => {}
        }
        let (_, body) = source.split_once(&format!("struct {name} {{")).expect(name);
        let mut fields = Vec::new();
        for line in body.split_once('}').unwrap().0.split(';') {
            let Some((kind, names)) = line.trim().split_once(' ') else { continue };
            let zero = zeroed(source, kind);
            fields.extend(names.split(", ").map(|field| match field.split_once('[') {
                Some((field, length)) => {
                    let length = length.trim_end_matches(']').parse().unwrap();
                    format!("{field}: [{}]", vec![&*zero; length].join(", "))
                }
                None => format!("{field}: {zero}"),
            }));
        }
        format!("{name} {{ {} }}", fields.join(", "))
    }

    #[track_caller]
    fn assert_declared_as<P: Zeroable + Debug>(program: &Program) {
        assert_eq!(format!("{:?}", P::zeroed()), zeroed(&program.source(), "Problem"));
    }

    #[test]
    fn parameters_have_the_same_fields_in_rust_and_in_c() {
        assert_declared_as::<attention::Problem>(&attention::WGMMA);
        assert_declared_as::<attention::Problem>(&attention::MMA);
        assert_declared_as::<conv::Problem>(&conv::PROGRAM);
        assert_declared_as::<layer_norm::Problem>(&layer_norm::PROGRAM);
        assert_declared_as::<linear::Problem>(&linear::PROGRAM);
        assert_declared_as::<tensor::Problem>(&tensor::COPY);
    }
}
