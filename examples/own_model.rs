//! Runs a model of your own in a third of its size. The model's code knows nothing of offloading.

use burn::nn::{Gelu, Linear, LinearConfig};
use burn::prelude::*;
use burn_offload::{Error, Offload, OffloadBackend, OffloadConfig};

// On a GPU, this is `OffloadBackend<burn_cuda::Cuda>`.
type B = OffloadBackend<burn_flex::Flex>;

const WIDTH: usize = 512;

#[derive(Module, Debug)]
struct Model<B: Backend> {
    layers: Vec<Linear<B>>,
    activation: Gelu,
}

impl<B: Backend> Model<B> {
    fn new(device: &B::Device) -> Self {
        let layers = (0..12).map(|_| LinearConfig::new(WIDTH, WIDTH).init(device)).collect();
        Self { layers, activation: Gelu::new() }
    }

    fn forward(&self, input: Tensor<B, 2>) -> Tensor<B, 2> {
        self.layers
            .iter()
            .fold(input, |x, layer| x.clone() + self.activation.forward(layer.forward(x)))
    }
}

fn main() -> Result<(), Error> {
    let device = Default::default();
    let offload = Offload::new(&device, OffloadConfig::new().with_weight_budget("4MiB".parse()?))?;
    let model = offload.apply(Model::<B>::new(&device))?;

    // The first steps teach the offloader the order of the weights.
    for step in 1..=4 {
        let output = model.forward(Tensor::ones([8, WIDTH], &device));
        println!("Step {step}: the mean is {:.4}", output.mean().into_scalar());
    }
    println!("\n{}", offload.report());
    Ok(())
}
