//! The CUDA transport on a real card: `cargo test --lib gpu -- --ignored --test-threads 1`.

use std::any::TypeId;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use burn::nn::{LinearConfig, LinearLayout};
use burn::prelude::*;
use burn::tensor::{Distribution, Tolerance};
use burn_backend::StreamId;
use burn_cubecl::CubeBackend;
use burn_flex::{Flex, FlexDevice};
use cubecl::cuda::{CudaDevice, CudaRuntime};
use parking_lot::Mutex;

use super::aliases::check_kept_results;
use super::budget;
use super::models::{KvCache, LlamaConfig, Stack, StackConfig, Zoo};
use super::support::{Weights, is_same, round_to_bf16, zoo};
use crate::runtime::Runtime;
use crate::storage::{Layout, Padding, Pages};
use crate::transport::{self, Block, DeviceMemory, Fault, Signal, Transport, signalled};
use crate::{
    Error, Grouping, MemorySize, ModelOptions, Offload, OffloadBackend, StorageFormat,
    TransportKind,
};

type Unfused = CubeBackend<CudaRuntime, f32, i32, u8>;
type Fused = burn_fusion::Fusion<Unfused>;

const DEVICE: CudaDevice = CudaDevice { index: 0 };
const MIB: u64 = 1 << 20;

macro_rules! fused_and_unfused {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            #[ignore = "needs a CUDA card"]
            fn fused() {
                super::$test::<$crate::tests::gpu::Fused>();
            }

            #[test]
            #[ignore = "needs a CUDA card"]
            fn unfused() {
                super::$test::<$crate::tests::gpu::Unfused>();
            }
        }
    )*};
}

mod formats;

fused_and_unfused!(
    the_release_fence_is_what_keeps_numbers_right,
    every_grouping_gives_the_resident_numbers,
    decoding_gives_the_resident_logits,
    one_row_gives_the_numbers_of_the_cpu,
    kept_results_do_not_change,
    weights_on_disk_give_the_resident_numbers,
    threads_share_a_tight_budget,
    memory_goes_back_to_the_driver,
);

/// The real transport, except that its fences pass at once. It frees nothing, since a kernel that
/// read freed memory would end the process's use of the card.
struct Unfenced<B: Backend>(Arc<dyn Transport<B>>, Mutex<Vec<Arc<dyn Block<B>>>>);

impl<B: Backend> Transport<B> for Unfenced<B> {
    fn fence(&self, stream: StreamId) -> Result<Signal<Instant>, Fault> {
        // Waiting elsewhere still sends the ops off, and leaks no event.
        thread::spawn(self.0.fence(stream)?);
        Ok(signalled(Instant::now()))
    }

    fn kind(&self) -> TransportKind {
        self.0.kind()
    }

    fn padding(&self) -> Padding {
        self.0.padding()
    }

    fn copies_in_place(&self) -> bool {
        self.0.copies_in_place()
    }

    fn lookup_cost(&self, bytes: u64) -> u64 {
        self.0.lookup_cost(bytes)
    }

    fn memory(&self) -> Option<DeviceMemory> {
        self.0.memory()
    }

    fn pin(&self, pages: &Pages) {
        self.0.pin(pages);
    }

    fn allocate(&self, bytes: u64) -> Result<Arc<dyn Block<B>>, Fault> {
        self.0.allocate(bytes).inspect(|block| self.1.lock().push(block.clone()))
    }

    fn reclaim(&self) {
        self.0.reclaim();
    }
}

fn the_release_fence_is_what_keeps_numbers_right<B: Backend<Device = CudaDevice>>() {
    const STEPS: usize = 6;
    // Kernels take far longer than copies here, and no matrix keeps its place in the window.
    let config = StackConfig { blocks: 7, width: 1024, hidden: 1024 };
    let weights = Weights::of(&round_to_bf16(config.init::<B>(&DEVICE)));
    let input = Tensor::<B, 2>::random([32_768, 1024], Distribution::Default, &DEVICE);
    let offloaded_input = Tensor::<OffloadBackend<B>, 2>::from_data(input.to_data(), &DEVICE);

    let wrong_steps = |transport, format, bytes| {
        let runtime = Runtime::over(transport, &DEVICE, &budget(bytes)).unwrap();
        let offload = Offload { runtime: Arc::new(runtime) };
        let loader = offload.with_options(ModelOptions::new().with_storage(format));
        let model = loader.load(config.init(&DEVICE), &mut weights.store()).unwrap();
        let reference = Weights::of(&model).fill(config.init::<B>(&DEVICE));
        let expected = reference.forward(input.clone()).into_data();
        assert!(expected.iter::<f32>().take(1 << 16).all(f32::is_finite));
        let outputs: Vec<_> = (0..STEPS).map(|_| model.forward(offloaded_input.clone())).collect();
        outputs.into_iter().filter(|output| output.to_data() != expected).count()
    };
    let cuda = transport::open::<B>(&DEVICE).unwrap();
    // Each budget has room for three matrices, and for an expansion if there is one.
    for (format, bytes) in [
        (StorageFormat::Native, 13 * MIB),
        (StorageFormat::Lossless, 9 * MIB),
        (StorageFormat::Fp8Scaled, 7 * MIB + MIB / 2),
    ] {
        assert_eq!(wrong_steps(cuda.clone(), format, bytes), 0, "{format:?}");
        assert!(
            wrong_steps(Arc::new(Unfenced(cuda.clone(), Mutex::default())), format, bytes) > 0,
            "{format:?}"
        );
    }
}

fn resident_outputs<B: Backend<Device = CudaDevice>>() -> (Vec<TensorData>, Weights) {
    let (reference, weights) = zoo::<B>(&DEVICE);
    ((0..24).map(|step| reference.forward(step).into_data()).collect(), weights)
}

fn is_fused<B: Backend>() -> bool {
    TypeId::of::<B>() == TypeId::of::<Fused>()
}

/// Fusion rounds a multiply and an add once, unless a streamed bias cuts the chain between them.
fn is_cut_inside_norms<B: Backend>(offload: &Offload<B>) -> bool {
    is_fused::<B>() && offload.report().kept_bytes == 0
}

/// Bit for bit, unless a last bit may differ, which a TF32 product then magnifies.
fn assert_agrees<B: Backend>(model: &Zoo<B>, expected: &[TensorData], last_bit_may_differ: bool) {
    const TOLERANCE: f32 = 1e-3;
    for (step, expected) in expected.iter().enumerate() {
        let found = model.forward(step).into_data();
        assert!(found == *expected || last_bit_may_differ, "step {step} differs");
        let scale = expected.iter().map(f32::abs).fold(0.0, f32::max);
        for (found, expected) in found.iter::<f32>().zip(expected.iter::<f32>()) {
            assert!((found - expected).abs() <= TOLERANCE * scale, "{found} for {expected}");
        }
    }
}

fn every_grouping_gives_the_resident_numbers<B: Backend<Device = CudaDevice>>() {
    let (expected, weights) = resident_outputs::<B>();
    for grouping in [Grouping::Auto, Grouping::Leaf, Grouping::Blocks(2)] {
        for (bytes, prefetch) in [(48_000, true), (80_000, true), (MIB, true), (MIB, false)] {
            let offload =
                Offload::<B>::new(&DEVICE, budget(bytes).with_prefetch(prefetch)).unwrap();
            let loader = offload.with_options(ModelOptions::new().with_grouping(grouping.clone()));
            let model = loader.apply(weights.fill(Zoo::new(&DEVICE))).unwrap();
            let is_cut = is_cut_inside_norms(&offload);
            assert_agrees(&model, &expected, is_cut);

            let report = offload.report();
            assert_eq!(report.transport, TransportKind::Cuda);
            assert!(report.peak_weight_bytes <= bytes && report.failed_pin_bytes == 0, "{report}");
            assert!(Weights::of(&model) == weights);
            assert_agrees(&offload.restore(model).unwrap(), &expected[..1], false);
        }
    }
}

fn weights_on_disk_give_the_resident_numbers<B: Backend<Device = CudaDevice>>() {
    let (expected, weights) = resident_outputs::<B>();
    let folder = tempfile::tempdir().unwrap();
    let config = budget(80_000).with_host_budget(MemorySize::bytes(40_000));
    let config = config.with_spill_folder(folder.path());
    for is_in_place in [true, false] {
        let runtime = Runtime::over(transport::open::<B>(&DEVICE).unwrap(), &DEVICE, &config);
        let offload = Offload { runtime: Arc::new(runtime.unwrap()) };
        let model = match is_in_place {
            true => offload.load(Zoo::new(&DEVICE), weights.checkpoint_in(folder.path())),
            false => offload.load(Zoo::new(&DEVICE), &mut weights.store()),
        };
        let model = model.unwrap();
        assert_agrees(&model, &expected, false);
        let report = offload.report();
        assert!(
            report.read_bytes > 4 * report.model_bytes && report.failed_pin_bytes == 0,
            "{report}"
        );
    }
}

fn decoding_gives_the_resident_logits<B: Backend<Device = CudaDevice>>() {
    let config = LlamaConfig {
        vocab_size: 32_768,
        hidden_size: 128,
        intermediate_size: 384,
        num_hidden_layers: 4,
        num_attention_heads: 4,
        num_key_value_heads: Some(2),
        ..LlamaConfig::default()
    };
    let weights = Weights::of(&config.init::<B>(&DEVICE));
    let reference = weights.fill(config.init::<B>(&DEVICE));
    let offload = Offload::<B>::new(&DEVICE, budget(17 * MIB)).unwrap();
    let model = offload.load(config.init(&DEVICE), &mut weights.store()).unwrap();
    let mut caches = (KvCache::new(&config, &DEVICE), KvCache::new(&config, &DEVICE));
    for token in (0..100).map(|step| [step * 301]) {
        let expected = reference.forward(&token, &mut caches.1);
        assert!(is_same(model.forward(&token, &mut caches.0), expected), "token {token:?}");
    }
    assert_eq!(offload.report().row_lookups, 100);
}

/// The plain backend is no reference here, as with autotune it can be wrong itself.
fn one_row_gives_the_numbers_of_the_cpu<B: Backend<Device = CudaDevice>>() {
    /// Products may be made in TF32.
    const TOLERANCE: f32 = 2e-3;
    let config = LinearConfig::new(576, 576).with_bias(false).with_layout(LinearLayout::Col);
    let reference = config.init::<Flex>(&FlexDevice);
    let x = Tensor::<Flex, 2>::random([1, 576], Distribution::Normal(0.0, 1.0), &FlexDevice);
    let expected = (reference.forward(x.clone()) + x.clone()).into_data();

    let offload = Offload::<B>::new(&DEVICE, budget(4 * MIB)).unwrap();
    let model = offload.load(config.init(&DEVICE), &mut Weights::of(&reference).store()).unwrap();
    let x = Tensor::<_, 2>::from_data(x.into_data(), &DEVICE);
    for _ in 0..4 {
        let found = (model.forward(x.clone()) + x.clone()).into_data();
        found.assert_approx_eq::<f32>(&expected, Tolerance::absolute(TOLERANCE));
    }
}

fn kept_results_do_not_change<B: Backend<Device = CudaDevice>>() {
    check_kept_results(&Offload::<B>::new(&DEVICE, budget(MIB).with_prefetch(false)).unwrap());
}

fn threads_share_a_tight_budget<B: Backend<Device = CudaDevice>>() {
    let (expected, weights) = resident_outputs::<B>();
    let offload = Offload::<B>::new(&DEVICE, budget(48_000)).unwrap();
    let model = offload.load(Zoo::new(&DEVICE), &mut weights.store()).unwrap();
    thread::scope(|scope| {
        for (model, expected) in (0..4).map(|_| (model.clone(), &expected)) {
            scope.spawn(move || assert_agrees(&model, expected, is_fused::<B>()));
        }
    });
    assert!(offload.report().peak_weight_bytes <= 48_000);
}

fn memory_goes_back_to_the_driver<B: Backend<Device = CudaDevice>>() {
    /// The driver hands memory out in large pieces.
    const SLACK: u64 = 80 * MIB;
    let config = StackConfig { blocks: 8, width: 4096, hidden: 4096 };
    let offload = Offload::<B>::new(&DEVICE, budget(1100 * MIB)).unwrap();
    let input = Tensor::<OffloadBackend<B>, 2>::random([16, 4096], Distribution::Default, &DEVICE);
    let used = || offload.report().device_used_bytes.unwrap();
    let model = config.init::<OffloadBackend<B>>(&DEVICE);
    let expected = model.forward(input.clone()).into_data();
    let run = |model: &Stack<_>| {
        (0..4).for_each(|_| assert!(model.forward(input.clone()).into_data() == expected));
    };

    let resident = used();
    let model = offload.apply(model).unwrap();
    assert!(used() + 1024 * MIB <= resident + SLACK, "{} after {resident}", used());
    run(&model);
    let full = used();
    let assert_holds = |mebibytes: u64| {
        let expected = full - (1024 - mebibytes) * MIB;
        assert!(used() <= expected + SLACK, "{} is in use, not {expected}", used());
    };
    offload.set_weight_budget(MemorySize::bytes(300 * MIB)).unwrap();
    assert_holds(300);
    run(&model);
    assert_holds(300);
    offload.release();
    assert_holds(0);
    run(&model);
    drop(model);
    assert_holds(0);
}

#[test]
#[ignore = "needs a CUDA card"]
fn weights_have_the_strides_that_an_upload_gives() {
    let padding = transport::open::<Unfused>(&DEVICE).unwrap().padding();
    for shape in
        [&[5][..], &[3, 1], &[3, 3], &[7, 24], &[7, 44], &[3, 576], &[4, 5, 3], &[2, 3, 1, 1]]
    {
        for dtype in [burn::tensor::DType::F32, burn::tensor::DType::BF16] {
            let data = TensorData::zeros::<f32, _>(shape.to_vec()).convert_dtype(dtype);
            let layout = Layout::new(data.shape.clone(), dtype, padding);
            let uploaded =
                <Unfused as burn_backend::ops::FloatTensorOps<_>>::float_from_data(data, &DEVICE);
            assert_eq!(uploaded.meta.strides().to_vec(), layout.strides(), "{shape:?} {dtype:?}");
        }
    }
}

#[test]
fn a_card_that_is_not_there_is_an_error() {
    let error = Offload::<Unfused>::new(&CudaDevice { index: 99 }, budget(MIB)).unwrap_err();
    assert!(matches!(error, Error::Device { .. }), "{error}");
}
