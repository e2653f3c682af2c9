//! Each kernel's CUDA C, and the Rust that lays its operands out and launches it.
//!
//! A kernel's scalar parameters are one struct, `Problem`, which is declared on both sides. A test
//! here checks that the two declarations agree.

mod adapted_linear;
mod attention;
mod blocks;
mod cached_attention;
mod conv;
mod experts;
mod gate;
mod gated_delta;
mod launch;
mod layer_norm;
mod linear;
mod linear_mma;
mod linear_narrow;
mod linear_wgmma;
mod matvec;
mod output;
mod product;
mod rms_norm;
mod rotate_pairs;
mod shared_expert;
mod tensor;
mod weights;

pub use experts::MAX_ROUNDS;
pub use launch::{Buffer, Defines, Launch, Program, TensorMap};
pub use output::Output;
pub use tensor::Tensor;

pub(crate) use adapted_linear::AdaptedLinear;
pub(crate) use attention::Attention;
pub(crate) use cached_attention::CachedAttention;
pub(crate) use conv::Conv;
pub(crate) use experts::Experts;
pub(crate) use gate::Gate;
pub(crate) use gated_delta::GatedDelta;
pub(crate) use layer_norm::LayerNorm;
pub(crate) use linear::Linear;
pub(crate) use matvec::Matvec;
pub(crate) use output::Described;
pub(crate) use rms_norm::RmsNorm;
pub(crate) use rotate_pairs::RotatePairs;
pub(crate) use shared_expert::SharedExpert;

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
        let code = body.lines().filter(|line| !line.trim().starts_with("//"));
        let body = String::from_iter(code);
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
        let in_rust = format!("{:?}", P::zeroed());
        assert!(in_rust.ends_with(&zeroed(&program.source(), "Problem")), "{in_rust}");
    }

    #[test]
    fn parameters_have_the_same_fields_in_rust_and_in_c() {
        assert_declared_as::<attention::Problem>(&attention::WGMMA);
        assert_declared_as::<attention::Problem>(&attention::MMA);
        assert_declared_as::<conv::Problem>(&conv::PROGRAM);
        assert_declared_as::<layer_norm::Problem>(&layer_norm::PROGRAM);
        assert_declared_as::<linear_wgmma::Problem>(&linear_wgmma::PROGRAM);
        assert_declared_as::<linear_mma::Problem>(linear_mma::PRODUCT.program(None));
        assert_declared_as::<linear_narrow::Problem>(&linear_narrow::PROGRAM);
        assert_declared_as::<tensor::Problem>(&tensor::COPY);
        assert_declared_as::<product::Problem>(product::MATVEC.program(None));
        assert_declared_as::<experts::RouteProblem>(&experts::ROUTE);
        assert_declared_as::<experts::FetchProblem>(&experts::FETCH);
        assert_declared_as::<experts::MixProblem>(&experts::MIX);
        assert_declared_as::<rms_norm::Problem>(&rms_norm::PROGRAM);
        assert_declared_as::<rotate_pairs::Problem>(&rotate_pairs::PROGRAM);
        assert_declared_as::<gate::Problem>(&gate::PROGRAM);
        assert_declared_as::<shared_expert::Problem>(&shared_expert::PROGRAM);
        assert_declared_as::<gated_delta::Problem>(&gated_delta::RULE);
        assert_declared_as::<cached_attention::StoreProblem>(&cached_attention::STORE);
        assert_declared_as::<cached_attention::SplitProblem>(&cached_attention::SPLIT);
        assert_declared_as::<cached_attention::JoinProblem>(&cached_attention::JOIN);
    }
}
