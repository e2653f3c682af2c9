//! Converts between Burn's descriptions of a tensor and the core's.

use burn::tensor::quantization::{QuantMode, QuantScheme, QuantStore, QuantValue, ScaleDtype};
use burn::tensor::{AllocationProperty, BoolStore, Bytes, DType, Device, Tensor, TensorData};
use burn_offload_core::tensor::{self as core, Axes, Buffer, HostTensor};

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

const VALUES: [(QuantValue, core::QuantValue); 9] = [
    (QuantValue::Q8F, core::QuantValue::Q8F),
    (QuantValue::Q8S, core::QuantValue::Q8S),
    (QuantValue::Q4F, core::QuantValue::Q4F),
    (QuantValue::Q4S, core::QuantValue::Q4S),
    (QuantValue::Q2F, core::QuantValue::Q2F),
    (QuantValue::Q2S, core::QuantValue::Q2S),
    (QuantValue::E5M2, core::QuantValue::E5M2),
    (QuantValue::E4M3, core::QuantValue::E4M3),
    (QuantValue::E2M1, core::QuantValue::E2M1),
];
const SCALES: [(ScaleDtype, core::QuantParam); 5] = [
    (ScaleDtype::F32, core::QuantParam::F32),
    (ScaleDtype::F16, core::QuantParam::F16),
    (ScaleDtype::BF16, core::QuantParam::BF16),
    (ScaleDtype::UE8M0, core::QuantParam::UE8M0),
    (ScaleDtype::UE4M3, core::QuantParam::UE4M3),
];
const STORES: [(QuantStore, core::QuantStore); 3] = [
    (QuantStore::Native, core::QuantStore::Native),
    (QuantStore::PackedNative(0), core::QuantStore::PackedNative(0)),
    (QuantStore::PackedU32(0), core::QuantStore::PackedU32(0)),
];

fn forwards<A: PartialEq, B: Copy>(pairs: &[(A, B)], own: A) -> Option<B> {
    pairs.iter().find(|pair| pair.0 == own).map(|pair| pair.1)
}

fn backwards<A: Copy, B: PartialEq>(pairs: &[(A, B)], own: B) -> A {
    pairs.iter().find(|pair| pair.1 == own).expect("it came from one of Burn's").0
}

/// Returns `None` for a quantized type with a lookup table, which Burn cannot upload, or with values
/// that are packed along another axis than the last.
pub(crate) fn to_core(dtype: DType) -> Option<core::DType> {
    let DType::QFloat(scheme) = dtype else { return forwards(&DTYPES, dtype) };
    let has_global_scale = scheme.num_levels() > 1;
    // Burn's tensors have a global scale only in f32.
    let is_known = !has_global_scale || scheme.tensor_scale() == Some(ScaleDtype::F32);
    (is_known && scheme.mode == QuantMode::Symmetric).then_some(())?;
    let block = scheme.block_size().map(|it| core::BlockSize::new(it.as_slice()));
    Some(core::DType::QFloat(core::QuantScheme {
        value: forwards(&VALUES, scheme.value)?,
        param: forwards(&SCALES, scheme.scale_dtype())?,
        store: forwards(&STORES, scheme.store)?,
        level: block.map_or(core::QuantLevel::Tensor, core::QuantLevel::Block),
        mode: core::QuantMode::Symmetric,
        has_global_scale,
    }))
}

pub(crate) fn to_burn(dtype: core::DType) -> DType {
    let core::DType::QFloat(own) = dtype else { return backwards(&DTYPES, dtype) };
    let (value, store) = (backwards(&VALUES, own.value), backwards(&STORES, own.store));
    let scheme = QuantScheme::default().with_value(value).with_store(store);
    let scheme = if own.has_global_scale { scheme.per_tensor(ScaleDtype::F32) } else { scheme };
    let scale = backwards(&SCALES, own.param);
    DType::QFloat(match own.level {
        core::QuantLevel::Tensor => scheme.per_tensor(scale),
        core::QuantLevel::Block(block) => scheme.per_block(block.lengths(), scale),
    })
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
