//! The CUDA transport and the kernels over a stand-in for the driver, which needs no GPU.

#![cfg(target_os = "linux")]

#[expect(dead_code)]
#[path = "../../support/src/testing/alone.rs"]
mod alone;
#[path = "../../support/src/testing/stand_in.rs"]
mod stand_in;

use burn::module::Param;
use burn::tensor::{Bool, Device, FloatDType, Tensor, TensorData};
use burn_offload_22::ops::{self, Experts, Heads, KvCache, Routing};
use burn_offload_22::{
    Kernels, MemorySize, ModelOptions, Offload, OffloadConfig, StorageFormat, set_kernels,
};
use burn_offload_core::device::Fault;

use alone::is_alone;
use stand_in::{Run, StandIn};

const HOPPER: u32 = 90;
const WIDTH: usize = 192;
/// Each kind of call, with the cause that its failure must be given.
const CALLS: [(&str, &str); 4] = [
    ("allocation", "out of device memory"),
    ("load", "out of memory"),
    ("compile", "the stand-in refuses this kernel"),
    ("launch", "too many resources"),
];

fn open() -> (Device, Offload) {
    let mut device = Device::cuda(0);
    device.configure(FloatDType::BF16).unwrap();
    let config = OffloadConfig::new().with_weight_budget(MemorySize::bytes(200 << 10));
    (device.clone(), Offload::new(&device, config).unwrap())
}

fn ones<const D: usize>(shape: [usize; D], device: &Device) -> Tensor<D> {
    Tensor::from_data(TensorData::ones::<f32, _>(shape), device)
}

/// Three matrices, which take turns in the budget unless they are packed.
fn model(
    offload: &Offload,
    device: &Device,
    format: StorageFormat,
) -> Result<Vec<Param<Tensor<2>>>, Fault> {
    let weights = Vec::from_iter((0..3).map(|_| Param::from_tensor(ones([WIDTH; 2], device))));
    let loader = offload.with_options(ModelOptions::new().with_storage(format));
    loader.apply(weights).map_err(|refused| Fault(refused.to_string()))
}

#[test]
fn a_device_that_refuses_any_one_call_gives_no_number() {
    if is_alone() {
        let (device, offload) = open();
        let forward = |weights: &[Param<Tensor<2>>]| {
            let x = ops::linear(ones([40, WIDTH], &device), &weights[0], None);
            let x = (x.clone() + x.exp()) * weights[1].val().narrow(0, 0, 40);
            let output = ops::linear(ops::swiglu(x.clone(), x), &weights[2], None);
            output.try_into_data().map_err(|error| Fault(error.to_string()))
        };
        let report = |Fault(error)| println!("\nan error: {}", error.replace('\n', " "));
        let weights = match Fault::catch(|| model(&offload, &device, StorageFormat::Native)) {
            Ok(weights) => weights,
            Err(fault) => return report(fault),
        };
        for _ in 0..2 {
            match Fault::catch(|| forward(&weights)) {
                Ok(_) => println!("\na number"),
                Err(fault) => report(fault),
            }
        }
        return;
    }
    let stand_in = StandIn::with_compiler();
    let clean = Run::of(&mut stand_in.command(HOPPER));
    assert!(clean.text.contains("a number"), "{}", clean.text);
    for (call, cause) in CALLS {
        let mut errors = 0;
        for index in 0..clean.count(call) {
            let mut command = stand_in.command(HOPPER);
            command.env("STAND_IN_REFUSE", format!("{call} {index}")).env("STAND_IN_FULL", "1");
            let run = Run::of(&mut command);
            let error = run.text.lines().find(|it| it.starts_with("an error"));
            let is_named = error.is_some_and(|it| it.contains(cause));
            assert!(is_named || run.count("refused") == 0, "{call} {index}: {}", run.text);
            // A full device stays full. After any other failure the weights must still serve.
            assert!(
                call == "allocation" || run.text.contains("a number"),
                "{call} {index}: {}",
                run.text
            );
            errors += usize::from(is_named);
        }
        assert!(errors >= 3, "{call}");
    }
}

#[cfg(feature = "fusion")]
#[test]
fn burns_ops_between_products_of_many_rows_are_fused() {
    const BLOCKS: usize = 6;
    if is_alone() {
        let (device, _offload) = open();
        let norm = burn::nn::RmsNormConfig::new(WIDTH).init(&device);
        let weight = Param::from_tensor(ones([WIDTH; 2], &device));
        let product = |x| ops::linear(x, &weight, None);
        let block = |x: Tensor<2>, _| {
            x.clone() + product(burn::tensor::activation::gelu(product(norm.forward(x))))
        };
        return drop((0..BLOCKS).fold(ones([256, WIDTH], &device), block).into_data());
    }
    let run = Run::of(&mut StandIn::with_compiler().command(HOPPER));
    assert_eq!(run.count("launch linear_wgmma"), 2 * BLOCKS);
    // Unfused, a block has up to 16. Two more fill the norm's gain and make the last sum.
    assert_eq!(run.count("launch"), 7 * BLOCKS + 2, "{:?}", run.calls);
}

#[test]
#[ignore = "needs NVRTC and its headers; `scripts/check_kernels.sh` fetches them"]
fn kernels_compile_and_get_their_arguments() {
    if is_alone() {
        let (device, offload) = open();
        for format in [StorageFormat::Native, StorageFormat::Fp8Scaled] {
            let weights = model(&offload, &device, format).unwrap();
            for rows in [3, 37] {
                drop(ops::linear(ones([rows, WIDTH], &device), &weights[0], None));
            }
        }
        let [query, key, value] = [(); 3].map(|()| ones([1, 5, 40, 64], &device));
        let mask = Tensor::<4, Bool>::empty([1, 1, 40, 40], &device);
        drop(ops::attention(query, key, value, Some(mask), None, Default::default()));
        let stacks = [(); 3].map(|()| Param::from_tensor(ones([4, 64, 64], &device)));
        let loader = offload.with_options(ModelOptions::new().with_default_exemptions(false));
        let stacks = loader.apply(stacks).unwrap();
        let (x, scores) = (ones([6, 64], &device), ones([6, 4], &device));
        drop(ops::routed_experts(x, scores, Experts::Stacked(stacks.each_ref()), Routing::top(2)));
        let mut cache = KvCache::new([None]);
        cache.append(7);
        let x = ops::rms_norm(ones([7, WIDTH], &device), ones([WIDTH], &device), 1e-6);
        let x = ops::add_shared_expert(x.clone(), x.clone(), x, ones([WIDTH, 1], &device));
        drop(cache.attend(0, [x.clone(), x.clone(), x], Heads::new(64)).into_data());
        return device.sync().unwrap();
    }
    // Each with the first of the sizes that are its last argument.
    let common = [
        "matvec (3)",
        "rms_norm (192)",
        "add_shared_expert (192)",
        "store_keys (7)",
        "attention_split (7)",
    ];
    let cases = [
        (86, "13000", &[][..]),
        (HOPPER, "12080", &[]),
        (HOPPER, "13000", &["linear_wgmma (37)", "route (6)", "attention_wgmma (5)"]),
        (120, "13000", &["linear_mma (37)", "route (6)", "attention_mma (5)"]),
    ];
    for (card, driver, with_tiles) in cases {
        let run = Run::of(StandIn::new().command(card).env("STAND_IN_DRIVER", driver));
        let count = |launch: &str| run.count(&format!("launch {launch}"));
        for launch in common.iter().chain(with_tiles) {
            assert!(count(launch) > 0, "{launch} on sm_{card}: {:?}", run.calls);
        }
        assert_eq!(count("linear_") == 0, with_tiles.is_empty(), "sm_{card} and CUDA {driver}");
    }
}

#[test]
#[ignore = "needs NVRTC and its headers; `scripts/check_kernels.sh` fetches them"]
fn the_choice_of_kernels_holds_from_the_next_op_on() {
    if is_alone() {
        let (device, offload) = open();
        let weights = model(&offload, &device, StorageFormat::Native).unwrap();
        for (kernels, rows) in [(Kernels::Ampere, 37), (Kernels::Auto, 38)] {
            set_kernels(&device, kernels);
            drop(ops::linear(ones([rows, WIDTH], &device), &weights[0], None).into_data());
        }
        set_kernels(&device, Kernels::Burn);
        let x = ones([7, WIDTH], &device);
        return drop(ops::swiglu(x.clone(), x).into_data());
    }
    let run = Run::of(StandIn::new().command(HOPPER).env("STAND_IN_DRIVER", "13000"));
    let launches = ["linear_mma (37)", "linear_wgmma (38)", "linear_", "apply_gate"];
    assert_eq!(
        launches.map(|it| run.count(&format!("launch {it}"))),
        [1, 1, 2, 0],
        "{:?}",
        run.calls
    );
}
