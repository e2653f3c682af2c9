//! Opening a card, the layout of weights on it, and its fences.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use burn::prelude::*;
use burn::tensor::DType;
use burn_backend::StreamId;
use burn_backend::ops::FloatTensorOps;
use burn_offload_core::device::Stream;
use burn_offload_core::tensor::Layout;
use cubecl::cuda::{CudaDevice, CudaRuntime};
use parking_lot::Mutex;

use super::{DEVICE, Fused, MIB, Unfused};
use crate::convert::ToCore;
use crate::device::cube::custom_op;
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

#[test]
#[ignore = "needs a CUDA card"]
fn a_fence_follows_the_ops_in_fusions_queue_and_its_caller_goes_on() {
    /// Only keeps a failure from hanging.
    const PATIENCE: Duration = Duration::from_secs(10);
    let device = device::open::<Fused>(&DEVICE).unwrap();
    let input = Tensor::<Fused, 1>::ones([4], &DEVICE);
    let output = (input.shape(), input.dtype());
    let ((go_on, may_go_on), (launches, launch)) = (mpsc::channel(), mpsc::channel());
    let may_go_on = Mutex::new(may_go_on);
    let _held_up = custom_op::<Fused, CudaRuntime>(
        "held_up",
        &DEVICE,
        vec![input.into_primitive().tensor()],
        None,
        vec![output],
        move |inputs| {
            let was_let_go = may_go_on.lock().recv_timeout(PATIENCE).is_ok();
            launches.send((was_let_go, Instant::now())).unwrap();
            vec![Unfused::float_neg(inputs[0].clone())]
        },
    );

    let passed = device.fence(Stream(StreamId::current().value)).unwrap();
    // The op has dropped its end if it gave up.
    let _ = go_on.send(());
    let fenced = passed().unwrap();
    let (was_let_go, launched) = launch.try_recv().expect("the fence passed before the op ran");
    assert!(was_let_go, "the fence made its caller wait for the op");
    assert!(launched <= fenced);
}
