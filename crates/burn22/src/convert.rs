//! Converts between Burn's descriptions of a tensor and the core's.

use burn::tensor::{AllocationProperty, BoolStore, Bytes, DType, Device, Tensor, TensorData};
use burn_offload_core::tensor::{self as core, Axes, Buffer, HostTensor};

/// Burn's quantized types have no pair, as their layout has changed since the core's was written.
const DTYPES: [(DType, core::DType); 16] = [
    (DType::F64, core::DType::F64),
    (DType::F32, core::DType::F32),
    (DType::Flex32, core::DType::Flex32),
    (DType::F16, core::DType::F16),
    (DType::BF16, core::DType::BF16),
    (DType::I64, core::DType::I64),
    (DType::I32, core::DType::I32),
    (DType::I16, core::DType::I16),
    (DType::I8, core::DType::I8),
    (DType::U64, core::DType::U64),
    (DType::U32, core::DType::U32),
    (DType::U16, core::DType::U16),
    (DType::U8, core::DType::U8),
    (DType::Bool(BoolStore::Native), core::DType::Bool(core::BoolStore::Native)),
    (DType::Bool(BoolStore::U8), core::DType::Bool(core::BoolStore::U8)),
    (DType::Bool(BoolStore::U32), core::DType::Bool(core::BoolStore::U32)),
];

pub(crate) fn to_core(dtype: DType) -> Option<core::DType> {
    DTYPES.iter().find(|pair| pair.0 == dtype).map(|pair| pair.1)
}

pub(crate) fn to_burn(dtype: core::DType) -> DType {
    let pair = DTYPES.iter().find(|pair| pair.1 == dtype);
    pair.expect("weights that Burn has quantized are refused at load").0
}

/// Nothing is copied.
pub(crate) fn into_data(HostTensor { bytes, shape, dtype }: HostTensor) -> TensorData {
    let bytes = match bytes {
        Buffer::Owned(bytes) => Bytes::from_bytes_vec(bytes),
        Buffer::Shared(bytes) => Bytes::from_shared(bytes, AllocationProperty::Other),
    };
    TensorData::from_bytes(bytes, shape.to_vec(), to_burn(dtype))
}

/// In its own type, whatever the device's default is.
pub(crate) fn upload<const D: usize>(data: TensorData, device: &Device) -> Tensor<D> {
    let dtype = data.dtype();
    Tensor::from_data(data, (device, dtype))
}

/// Shows a tensor's stored axes in the order `axes`.
pub(crate) fn arrange<const D: usize>(stored: Tensor<D>, axes: &Axes) -> Tensor<D> {
    match axes.order() {
        Some(order) => stored.permute(std::array::from_fn::<usize, D, _>(|axis| order[axis])),
        None => stored,
    }
}
