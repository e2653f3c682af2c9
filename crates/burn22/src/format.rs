//! The formats in which a model's weights can be stored.

use burn::tensor::quantization::{QuantScheme, QuantValue, ScaleDtype};
use burn_offload_core::error::NewError;
use burn_offload_core::model::Packing;
use burn_offload_core::storage::codec::Code;
use burn_offload_core::tensor as core;
use serde::{Deserialize, Serialize};

use crate::Error;

/// How a model's weights are held. Each `val()` expands a weight to the model's own float type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[non_exhaustive]
pub enum StorageFormat {
    /// As the model computes with them, or as a checkpoint of fp8 or GGUF's blocks has them.
    #[default]
    Native,
    /// bf16 values in three quarters of their size. No bit changes.
    Lossless,
    /// PyTorch's `float8_e4m3fn`.
    Fp8E4m3,
    /// PyTorch's `float8_e5m2`.
    Fp8E5m2,
    /// `float8_e4m3fn` with a scale for each output channel.
    Fp8Scaled,
    /// Half precision, for f32 compute.
    F16,
    /// bfloat16, for f32 compute.
    Bf16,
    /// 8- or 4-bit integers with f32 scales, for the whole tensor or for blocks of one dimension.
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
            Self::Quantized(scheme) => quantized(scheme)?,
        })
    }
}

fn quantized(scheme: QuantScheme) -> Result<Packing, Error> {
    let value = match scheme.value {
        QuantValue::Q8F => Some(core::QuantValue::Q8F),
        QuantValue::Q8S => Some(core::QuantValue::Q8S),
        QuantValue::Q4F => Some(core::QuantValue::Q4F),
        QuantValue::Q4S => Some(core::QuantValue::Q4S),
        _ => None,
    };
    if scheme.num_levels() > 1 {
        return Err(Error::unsupported_scheme("it must have one level of scales"));
    }
    let block = scheme.block_size();
    Packing::quantized(
        value,
        scheme.scale_dtype() == ScaleDtype::F32,
        block.as_ref().map(|it| it.as_slice()),
    )
}
