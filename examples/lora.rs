//! Adds, swaps and removes LoRA adapters over a base that is cast to fp8 and streamed.

use burn::tensor::{Distribution, Tensor};
use burn_flex::{Flex, FlexDevice};
use burn_offload::{Error, ModelOptions, Offload, OffloadBackend, OffloadConfig, StorageFormat};
use burn_offload_models::StackConfig;

type B = OffloadBackend<Flex>;

fn main() -> Result<(), Error> {
    let device = FlexDevice;
    let offload = Offload::new(&device, OffloadConfig::new().with_weight_budget("3MiB".parse()?))?;
    let config = StackConfig { blocks: 8, width: 256, hidden: 1024 };
    let options = ModelOptions::new().with_storage(StorageFormat::Fp8Scaled);
    let base = offload.with_options(options).apply(config.init::<B>(&device))?;

    // Adapters are ordinary tensors on the device. A large one can be offloaded like any model.
    let small = config.adapters::<B>(4, &device);
    let large = offload
        .with_options(ModelOptions::new().with_name("adapter"))
        .apply(config.adapters(64, &device))?;

    let input = Tensor::<B, 2>::random([16, config.width], Distribution::Default, &device);
    let plain = base.forward(input.clone());
    for (name, adapters) in [("small", &small[..]), ("large", &large), ("no", &[])] {
        let change = base.forward_adapted(input.clone(), adapters) - plain.clone();
        println!(
            "With {name} adapters the output moves by {:.3}",
            change.abs().max().into_scalar()
        );
    }
    println!("\n{}", offload.report());
    Ok(())
}
