//! The formats in which a model's weights can be stored.

use burn_backend::quantization::{QuantLevel, QuantParam, QuantScheme, QuantValue};
use burn_offload_core::error::NewError;
use burn_offload_core::storage::codec::{Code, Grid, Target};
use burn_offload_core::tensor::Shape;
use serde::{Deserialize, Serialize};

use crate::Error;

/// How a model's weights are held on the host, on the link and on the device.
///
/// A weight is expanded to the model's own float type just before each op that uses it, so
/// activations keep their type. One that the format would not make smaller stays as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum StorageFormat {
    /// As the model computes with them, or as a checkpoint of fp8 or quantized weights has them.
    #[default]
    Native,
    /// bf16 values in three quarters of their size, under bf16 or f32 compute. No bit changes.
    Lossless,
    /// PyTorch's `float8_e4m3fn`: three bits of mantissa, and values up to 448.
    Fp8E4m3,
    /// PyTorch's `float8_e5m2`: two bits of mantissa, and values up to 57344.
    Fp8E5m2,
    /// `float8_e4m3fn` with a scale for each output channel, so that small and large weights
    /// survive.
    Fp8Scaled,
    /// Half precision, for f32 compute.
    F16,
    /// bfloat16, for f32 compute.
    Bf16,
    /// Rounded as Burn's min-max quantizer does it. The scheme must have 8- or 4-bit integers and
    /// f32 scales, for the whole tensor or for blocks of one dimension.
    Quantized(QuantScheme),
}

impl StorageFormat {
    pub(super) fn rounds(self) -> bool {
        !matches!(self, Self::Native | Self::Lossless)
    }

    pub(super) fn check(self) -> Result<(), Error> {
        let Self::Quantized(scheme) = self else { return Ok(()) };
        let cause = match scheme.level {
            _ if integers(scheme).is_none() => "its values must be Q8S, Q8F, Q4S or Q4F",
            _ if scheme.param != QuantParam::F32 => "its scales must be F32",
            QuantLevel::Block(block) if block.len() != 1 || block[0] == 0 => {
                "its blocks must have one dimension, as in `QuantLevel::block([64])`"
            }
            _ => return Ok(()),
        };
        Err(Error::unsupported_scheme(cause))
    }

    /// For a weight that is stored with `shape`.
    pub(super) fn target(self, shape: &Shape, has_outputs_last: bool) -> Option<Target> {
        const ALL: usize = usize::MAX;
        let (code, grid) = match self {
            Self::Native => return None,
            Self::Lossless => return Some(Target::Lossless),
            Self::Fp8E4m3 => (Code::E4M3, None),
            Self::Fp8E5m2 => (Code::E5M2, None),
            Self::Fp8Scaled if has_outputs_last => (Code::E4M3, Some(Grid::new(shape, ALL, 1))),
            Self::Fp8Scaled => (Code::E4M3, Some(Grid::new(shape, 1, ALL))),
            Self::F16 => (Code::F16, None),
            Self::Bf16 => (Code::BF16, None),
            Self::Quantized(scheme) => match scheme.level {
                QuantLevel::Tensor => (integers(scheme)?, Some(Grid::whole(shape))),
                QuantLevel::Block(block) => {
                    (integers(scheme)?, Some(Grid::new(shape, 1, block.num_elements())))
                }
            },
        };
        Some(Target::Cast(code, grid))
    }
}

fn integers(scheme: QuantScheme) -> Option<Code> {
    use QuantValue::{Q4F, Q4S, Q8F, Q8S};
    let (bits, least) = (scheme.size_bits_value() as u32, scheme.value.range().0 as i8);
    matches!(scheme.value, Q8S | Q8F | Q4S | Q4F).then_some(Code::Int { bits, least })
}
