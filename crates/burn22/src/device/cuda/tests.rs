//! The window is refilled under running kernels unless the fence holds the copy back.

use std::thread;

use burn::module::Param;
use burn::tensor::{Distribution, Tensor};
use burn_offload_core::device::signalled;

use super::*;
use crate::device::{Transport, open};
use crate::{MemorySize, ModelOptions, Offload, OffloadConfig, StorageFormat};

/// The real transport, with fences that pass at once.
struct Unfenced(Transport);

impl Device<Onloaded> for Unfenced {
    fn fence(&self, stream: Stream) -> Result<Signal<Instant>, Fault> {
        thread::spawn(self.0.fence(stream)?);
        Ok(signalled(Instant::now()))
    }

    fn capabilities(&self) -> Capabilities {
        self.0.capabilities()
    }

    fn memory(&self) -> Option<DeviceMemory> {
        self.0.memory()
    }

    fn pin(&self, pages: &Pages) {
        self.0.pin(pages);
    }

    fn allocate(&self, bytes: u64) -> Result<Arc<dyn Block<Onloaded>>, Fault> {
        self.0.allocate(bytes)
    }

    fn reclaim(&self) {
        self.0.reclaim();
    }

    fn free_pool(&self, stream: Option<Stream>) -> Result<(), Fault> {
        self.0.free_pool(stream)
    }
}

#[test]
#[ignore = "needs a CUDA card"]
fn the_fence_is_what_keeps_numbers_right() {
    const WIDTH: usize = 1024;
    const TOKENS: usize = 1 << 17;
    let device = burn::tensor::Device::cuda(0);
    let random =
        |rows, size| Tensor::random([rows, WIDTH], Distribution::Normal(0.0, size), &device);
    // Kernels take far longer than copies here, and no matrix keeps its place in the window.
    let (input, weights) =
        (random(TOKENS, 1.0), [(); 14].map(|()| Param::from_tensor(random(WIDTH, 0.03))));
    let forward = |weights: &[Param<Tensor<2>>; 14]| {
        let output = weights.iter().fold(input.clone(), |x, weight| x.matmul(weight.val()));
        output.into_data()
    };
    let wrong_steps = |transport: Transport, format, mebibytes: u64| {
        let config = OffloadConfig::new().with_weight_budget(MemorySize::bytes(mebibytes << 20));
        let offload = Offload::over(transport, device.clone(), Arc::default(), &config).unwrap();
        let loader = offload.with_options(ModelOptions::new().with_storage(format));
        let model = loader.apply(weights.clone()).unwrap();
        let read = |weight: &Param<Tensor<2>>| Tensor::from_data(weight.val().into_data(), &device);
        let expected = forward(&model.each_ref().map(read).map(Param::from_tensor));
        assert!(expected.iter::<f32>().take(1 << 16).all(f32::is_finite));
        (0..4).filter(|_| forward(&model) != expected).count()
    };
    // Each budget has room for three stored matrices, and for one that is read out.
    for (format, mebibytes) in [(StorageFormat::Native, 16), (StorageFormat::Bf16, 10)] {
        let real = open(&device, &Arc::default()).unwrap();
        let transports = [real.clone(), Arc::new(Unfenced(real))];
        let wrong = transports.map(|it| wrong_steps(it, format, mebibytes));
        assert!(wrong[0] == 0 && wrong[1] > 0, "{format:?}: {wrong:?} with the fence and without");
    }
}
