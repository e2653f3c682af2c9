//! Converts between Burn's descriptions of a tensor and the core's.

use burn_backend::quantization as burn_quantization;
use burn_backend::{AllocationProperty, Bytes, TensorData};
use burn_offload_core::tensor::{self as core, Buffer, HostTensor};

pub(crate) trait ToCore {
    type Core;

    fn to_core(&self) -> Self::Core;
}

pub(crate) trait ToBurn {
    type Burn;

    fn to_burn(&self) -> Self::Burn;
}

/// Pairs two enums whose variants have the same names. A variant's field is converted too.
macro_rules! same_variants {
    ($burn:path, $core:path: $($variant:ident $(($field:ident))?),*) => {
        impl ToCore for $burn {
            type Core = $core;

            fn to_core(&self) -> $core {
                match self {
                    $(Self::$variant $(($field))? => Self::Core::$variant $(($field.to_core()))?),*
                }
            }
        }

        impl ToBurn for $core {
            type Burn = $burn;

            fn to_burn(&self) -> $burn {
                match self {
                    $(Self::$variant $(($field))? => Self::Burn::$variant $(($field.to_burn()))?),*
                }
            }
        }
    };
}

same_variants!(burn_backend::DType, core::DType:
    F64, F32, Flex32, F16, BF16, I64, I32, I16, I8, U64, U32, U16, U8, Bool(store), QFloat(scheme));
same_variants!(burn_backend::BoolStore, core::BoolStore: Native, U8, U32);
same_variants!(burn_quantization::QuantValue, core::QuantValue:
    Q8F, Q8S, Q4F, Q4S, Q2F, Q2S, E5M2, E4M3, E2M1);
same_variants!(burn_quantization::QuantParam, core::QuantParam: F32, F16, BF16, UE8M0, UE4M3);
same_variants!(burn_quantization::QuantStore, core::QuantStore:
    Native, PackedNative(axis), PackedU32(axis));
same_variants!(burn_quantization::QuantLevel, core::QuantLevel: Tensor, Block(size));
same_variants!(burn_quantization::QuantMode, core::QuantMode: Symmetric);

/// Pairs two types by a function each way.
macro_rules! pair {
    ($burn:ty, $core:ty, $to_core:expr, $to_burn:expr) => {
        impl ToCore for $burn {
            type Core = $core;

            fn to_core(&self) -> $core {
                ($to_core as fn(&$burn) -> $core)(self)
            }
        }

        impl ToBurn for $core {
            type Burn = $burn;

            fn to_burn(&self) -> $burn {
                ($to_burn as fn(&$core) -> $burn)(self)
            }
        }
    };
}

pair!(usize, usize, |it| *it, |it| *it);
pair!(burn_backend::Shape, core::Shape, |it| it.to_vec().into(), |it| it[..].into());
pair!(
    burn_quantization::BlockSize,
    core::BlockSize,
    |it| core::BlockSize::new(it.as_slice()),
    |it| burn_quantization::BlockSize::new(it.lengths())
);
pair!(
    burn_quantization::QuantScheme,
    core::QuantScheme,
    |it| core::QuantScheme {
        value: it.value.to_core(),
        param: it.param.to_core(),
        store: it.store.to_core(),
        level: it.level.to_core(),
        mode: it.mode.to_core(),
        has_global_scale: false,
    },
    |it| burn_quantization::QuantScheme {
        value: it.value.to_burn(),
        param: it.param.to_burn(),
        store: it.store.to_burn(),
        level: it.level.to_burn(),
        mode: it.mode.to_burn(),
    }
);

/// Nothing is copied.
pub(crate) fn into_data(HostTensor { bytes, shape, dtype }: HostTensor) -> TensorData {
    let bytes = match bytes {
        Buffer::Owned(bytes) => Bytes::from_bytes_vec(bytes),
        Buffer::Shared(bytes) => Bytes::from_shared(bytes, AllocationProperty::Other),
    };
    TensorData::from_bytes(bytes, shape.to_burn(), dtype.to_burn())
}

#[cfg(test)]
mod tests {
    use burn_backend::{DType, Shape};
    use burn_quantization::{QuantLevel, QuantScheme, QuantStore, QuantValue, params_shape};

    use super::*;

    #[test]
    fn the_core_reads_and_measures_a_quantized_type_as_burn_does() {
        use QuantStore::{Native, PackedNative, PackedU32};
        use QuantValue::{E2M1, E4M3, Q2F, Q4S, Q8F};
        let stores = [
            (PackedU32(0), Q2F),
            (PackedU32(1), Q4S),
            (Native, Q8F),
            (Native, E4M3),
            (PackedNative(0), E2M1),
        ];
        let levels = [
            QuantLevel::Tensor,
            QuantLevel::block([4]),
            QuantLevel::block([3, 8]),
            QuantLevel::block([2, 3, 5]),
        ];
        for ((store, value), level) in
            stores.into_iter().flat_map(|it| levels.map(|level| (it, level)))
        {
            let scheme =
                QuantScheme::default().with_store(store).with_value(value).with_level(level);
            let (dtype, shape, ours) =
                (DType::QFloat(scheme), Shape::new([10, 20]), scheme.to_core());
            let read: core::DType =
                serde_json::from_value(serde_json::to_value(dtype).unwrap()).unwrap();
            assert_eq!((read, read.to_burn(), read.size()), (dtype.to_core(), dtype, dtype.size()));
            assert_eq!(ours.word_bits() / ours.value_bits(), scheme.num_quants());
            assert_eq!(
                ours.scales_shape(&shape.to_core()).unwrap().to_burn(),
                params_shape(&shape, level)
            );
        }
    }
}
