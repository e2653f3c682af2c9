//! The formats in which a model's weights can be stored.

use burn_backend::quantization::{QuantLevel, QuantParam, QuantScheme};
use burn_offload_core::model::Packing;
use burn_offload_core::storage::codec::Code;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::convert::ToCore;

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
    pub(crate) fn packing(self) -> Result<Packing, Error> {
        Ok(match self {
            Self::Native => Packing::Native,
            Self::Lossless => Packing::Lossless,
            Self::Fp8E4m3 => Packing::Cast(Code::E4M3),
            Self::Fp8E5m2 => Packing::Cast(Code::E5M2),
            Self::Fp8Scaled => Packing::ScaledByChannel(Code::E4M3),
            Self::F16 => Packing::Cast(Code::F16),
            Self::Bf16 => Packing::Cast(Code::BF16),
            Self::Quantized(scheme) => {
                let block = match &scheme.level {
                    QuantLevel::Tensor => None,
                    QuantLevel::Block(block) => Some(block.as_slice()),
                };
                Packing::quantized(
                    Some(scheme.value.to_core()),
                    scheme.param == QuantParam::F32,
                    block,
                )?
            }
        })
    }
}
