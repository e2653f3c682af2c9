//! The window is refilled under running kernels unless the fence holds the copy back.

use std::sync::Arc;
use std::time::Instant;

use burn::module::Param;
use burn::tensor::{Distribution, Tensor};
use burn_offload_core::device::{
    Block, Capabilities, Device, DeviceMemory, Fault, Signal, Stream, signalled,
};
use burn_offload_core::storage::{HostAccess, Pages};

use super::{Onloaded, Transport, open};
use crate::{MemorySize, ModelOptions, Offload, OffloadConfig, StorageFormat, ops};

/// The real transport, with fences that pass at once.
struct Unfenced(Transport);

impl Device<Onloaded> for Unfenced {
    fn fence(&self, _: Stream) -> Result<Signal<Instant>, Fault> {
        Ok(signalled(Instant::now()))
    }

    fn capabilities(&self) -> Capabilities {
        self.0.capabilities()
    }

    fn memory(&self) -> Option<DeviceMemory> {
        self.0.memory()
    }

    fn host_access(&self) -> HostAccess {
        self.0.host_access()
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
#[ignore = "needs a GPU"]
fn the_fence_is_what_keeps_numbers_right() {
    // On CUDA, kernels must take far longer than copies. On wgpu, they need only be held back.
    let (width, tokens) = if cfg!(feature = "cuda") { (1024, 1 << 17) } else { (64, 4) };
    let device = burn::tensor::Device::default();
    let real = open(&device, &Arc::default()).unwrap();
    let normal = Distribution::Normal(0.0, (width as f64).powf(-0.5));
    let random = |rows| Tensor::random([rows, width], normal, &device);
    // No matrix keeps its place in the window.
    let (input, weights) = (random(tokens), [(); 14].map(|()| Param::from_tensor(random(width))));
    type Product = fn(Tensor<2>, &Param<Tensor<2>>) -> Tensor<2>;
    let products: [Product; 2] = [|x, it| x.matmul(it.val()), |x, it| ops::linear(x, it, None)];
    let outputs = |transport: Transport, (format, half_matrices), product: Product| {
        let budget = MemorySize::bytes(half_matrices * 2 * (width * width) as u64);
        let config = OffloadConfig::new().with_weight_budget(budget);
        let offload = Offload::over(transport, device.clone(), Arc::default(), &config).unwrap();
        let loader = offload.with_options(ModelOptions::new().with_storage(format));
        let model = loader.apply(weights.clone()).unwrap();
        [(); 4].map(|()| model.iter().fold(input.clone(), product).into_data())
    };
    // Each budget has room for three stored matrices, and for one that is read out.
    for case @ (format, _) in [(StorageFormat::Native, 8u64), (StorageFormat::Bf16, 5)] {
        for product in products {
            let expected = outputs(real.clone(), (format, 40), product);
            assert!(expected[0].iter::<f32>().take(1 << 16).all(f32::is_finite));
            assert!(outputs(real.clone(), case, product) == expected, "wrong in {format:?}");
            let unfenced = outputs(Arc::new(Unfenced(real.clone())), case, product);
            assert!(unfenced != expected, "no race showed without the fence, in {format:?}");
        }
    }
}
