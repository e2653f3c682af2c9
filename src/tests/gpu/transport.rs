//! Opening a card, and the layout of weights on it.

use burn::prelude::*;
use burn::tensor::DType;
use burn_backend::ops::FloatTensorOps;
use burn_offload_core::tensor::Layout;
use cubecl::cuda::CudaDevice;

use super::{DEVICE, MIB, Unfused};
use crate::convert::ToCore;
use crate::tests::budget;
use crate::{Error, MemorySize, Offload, device};

#[test]
#[ignore = "needs a CUDA card"]
fn weights_have_the_strides_that_an_upload_gives() {
    let padding = device::open::<Unfused>(&DEVICE).unwrap().capabilities().padding;
    for shape in
        [&[5][..], &[3, 1], &[3, 3], &[7, 24], &[7, 44], &[3, 576], &[4, 5, 3], &[2, 3, 1, 1]]
    {
        for dtype in [DType::F32, DType::BF16] {
            let data = TensorData::zeros::<f32, _>(shape.to_vec()).convert_dtype(dtype);
            let layout = Layout::new(data.shape.to_core(), dtype.to_core(), padding);
            let uploaded = Unfused::float_from_data(data, &DEVICE);
            assert_eq!(uploaded.meta.strides().to_vec(), layout.strides(), "{shape:?} {dtype:?}");
        }
    }
}

#[test]
fn a_card_or_a_driver_that_is_not_there_is_an_error_that_says_so() {
    let error = Offload::<Unfused>::new(&CudaDevice { index: 99 }, budget(MIB)).unwrap_err();
    assert!(matches!(error, Error::Device { .. }), "{error}");
    let causes = ["no CUDA driver", "CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_INVALID_DEVICE"];
    assert!(causes.iter().any(|cause| error.to_string().contains(cause)), "{error}");
}

#[test]
#[ignore = "needs a CUDA card"]
fn a_budget_larger_than_the_card_is_refused() {
    let offload = Offload::<Unfused>::new(&DEVICE, budget(MIB)).unwrap();
    let too_much = offload.report().device_total_bytes.unwrap() + 1;
    let refusals = [
        Offload::<Unfused>::new(&DEVICE, budget(too_much)).unwrap_err(),
        offload.set_weight_budget(MemorySize::bytes(too_much)).unwrap_err(),
    ];
    assert!(refusals.iter().all(|it| matches!(it, Error::LargerThanDevice { .. })), "{refusals:?}");
}
