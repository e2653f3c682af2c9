//! Every kernel compiles with the real NVRTC, for each card that would choose it.

use burn::module::Param;
use burn::nn::{Linear, LinearConfig};
use burn::prelude::*;
use burn::tensor::module::{attention, conv2d, conv3d, linear};
use burn::tensor::ops::{AttentionModuleOptions, ConvOptions};
use burn::tensor::{DType, IntDType, TensorPrimitive, set_default_dtypes};
use burn_backend::ops::ModuleOps;
use burn_offload_support::testing::alone::is_alone;
use burn_offload_support::testing::{BLOCK_TYPES, File, Gguf, finite_blocks, formats, values};
use rayon::prelude::*;

use super::{Run, StandIn};
use crate::tests::budget;
use crate::tests::explicit::experts::Arrangement;
use crate::tests::gpu::{DEVICE, Unfused};
use crate::{
    Adapter, Checkpoint, Kernels, ModelOptions, Offload, OffloadBackend, StorageFormat, ops,
};

type B = OffloadBackend<Unfused>;

const TURING: u32 = 75;
/// RTX 20, A100, RTX 30, RTX 40, Hopper and RTX 50.
const CARDS: [u32; 6] = [TURING, 80, 86, 89, 90, 120];
const WIDTH: usize = 256;

#[test]
#[ignore = "needs NVRTC and its headers; `scripts/check_kernels.sh` fetches them"]
fn every_kernel_compiles_for_every_card() {
    if is_alone() {
        let dtype = if std::env::var_os("IS_BF16").is_some() { DType::BF16 } else { DType::F16 };
        set_default_dtypes::<Unfused>(&DEVICE, dtype, IntDType::I32).unwrap();
        match std::env::var("STAND_IN_CARD").unwrap() == TURING.to_string() {
            true => launch_what_turing_runs(),
            false => launch_all(dtype),
        }
        // A kernel that does not compile fails this.
        return B::sync(&DEVICE).unwrap();
    }
    let stand_in = StandIn::new();
    let command = |card, dtype| {
        let mut command = stand_in.command(card);
        command.env(dtype, "1");
        (card, command)
    };
    let commands = CARDS.map(|card| ["IS_BF16", "IS_F16"].map(|dtype| command(card, dtype)));
    // The first is bf16 on a card that does not have it.
    Vec::from_iter(commands.into_iter().flatten().skip(1)).into_par_iter().for_each(
        |(card, mut command)| {
            let run = Run::of(&mut command);
            let own = if card == 90 { &["attention_wgmma", "linear_wgmma"][..] } else { &[] };
            let common = "attention_mma conv_mma layer_norm copy_into_rows expand matvec rms_norm \
                 apply_gate store_keys attention_split attention_join route fetch_experts experts_mma \
                 mix_experts linear_mma linear_narrow rotate_pairs add_shared_expert delta_conv \
                 delta_rule delta_norm";
            let common = if card == TURING { "expand matmul" } else { common };
            for kernel in own.iter().copied().chain(common.split_whitespace()) {
                assert!(
                    run.count(&format!("launch {kernel}")) > 0,
                    "{kernel} on sm_{card}: {:?}",
                    run.calls
                );
            }
        },
    );
}

/// There the ops are Burn's, and only the expansion of packed weights is this crate's.
fn launch_what_turing_runs() {
    let options = AttentionModuleOptions { scale: Some(0.1), ..Default::default() };
    let [query, key, value] = [(); 3].map(|()| empty([1, 1, 64, 64]));
    drop(attention(query, key, value, None, None, options));
    launch_readers(false);
}

fn launch_all(dtype: DType) {
    for kernels in [Kernels::Own, Kernels::Ampere] {
        B::set_kernels(&DEVICE, kernels);
        launch_attention();
    }
    B::set_kernels(&DEVICE, Kernels::Own);
    // Each number of filters takes another tile.
    for filters in [8, 64, 96, 128] {
        let options = ConvOptions::new([1; 2], [1; 2], [1; 2], 1);
        drop(conv2d(empty([1, 16, 8, 8]), empty([filters, 16, 3, 3]), None, options));
    }
    let options = ConvOptions::new([1; 3], [1; 3], [1; 3], 1);
    drop(conv3d(empty([1, 16, 3, 8, 8]), empty([8, 16, 3, 3, 3]), None, options));
    for bias in [None, Some(empty([WIDTH]))] {
        let [input, gain] = [empty([4, WIDTH]).into_primitive(), empty([WIDTH]).into_primitive()];
        let bias = bias.map(|it| it.into_primitive().tensor());
        drop(B::layer_norm(input.tensor(), gain.tensor(), bias, 1e-5));
    }
    launch_products(dtype);
    if dtype == DType::BF16 {
        launch_tiles(DType::F32);
    }
    launch_explicit_ops(dtype);
    B::set_kernels(&DEVICE, Kernels::Ampere);
    launch_readers(true);
}

fn empty<const D: usize>(shape: [usize; D]) -> Tensor<B, D> {
    Tensor::empty(shape, &DEVICE)
}

/// Each branch of the kernels is in one of these.
fn launch_attention() {
    let scores = [1, 1, 8, 8];
    let mask = || Some(Tensor::<B, 4, Bool>::empty(scores, &DEVICE));
    let wide_bias = Some(Tensor::empty(scores, (&DEVICE, DType::F32)));
    for (head, is_causal, scale, mask, bias) in [
        (128, false, None, None, None),
        (64, true, None, mask(), Some(empty(scores))),
        (128, true, Some(-1.0), mask(), wide_bias),
        (512, false, None, None, None),
    ] {
        let options = AttentionModuleOptions { scale, softcap: None, is_causal };
        let [query, key, value] = [(); 3].map(|()| empty([1, 1, 8, head]));
        drop(attention(query, key, value, mask, bias, options));
    }
}

/// Each tile and each layout, with a bias and without.
fn launch_tiles(dtype: DType) {
    let empty = |shape: [usize; 2]| Tensor::<B, 2>::empty(shape, (&DEVICE, dtype));
    for (rows, columns) in [(9, WIDTH), (2048, 1024), (2048, 2048)] {
        let bias = Tensor::empty([columns], (&DEVICE, dtype));
        drop(linear(empty([rows, WIDTH]), empty([WIDTH, columns]), None));
        drop(linear(empty([rows, WIDTH]), empty([columns, WIDTH]).transpose(), Some(bias)));
    }
}

fn launch_products(dtype: DType) {
    launch_tiles(dtype);
    let file = tempfile::NamedTempFile::new().unwrap();
    let factors = [("0.lora_A.weight", [8, WIDTH]), ("0.lora_B.weight", [WIDTH, 8])];
    let with =
        |file: File, (name, shape): (_, [_; 2])| file.with(name, &values(0, &shape, DType::F32));
    factors.into_iter().fold(File::default(), with).write(&file);
    let offload = Offload::<Unfused>::new(&DEVICE, budget(16 << 20)).unwrap();
    let mut model: [Linear<B>; 1] = [LinearConfig::new(WIDTH, WIDTH).init(&DEVICE)];
    model = offload.apply(model).unwrap();
    offload.add_adapter(&mut model, &Adapter::open(&file).unwrap(), 1.0).unwrap();
    drop(model[0].forward(empty([9, WIDTH])));
    assert!(offload.report().kernels.keys().any(|name| name.starts_with("adapted_linear")));
}

/// In f32 too, which only these kernels and `matvec` take.
fn launch_explicit_ops(half: DType) {
    for dtype in [half, DType::F32] {
        let empty = |shape: [usize; 2]| Tensor::<B, 2>::empty(shape, (&DEVICE, dtype));
        let (x, gain) = (empty([1, 64]), || Tensor::empty([64], (&DEVICE, dtype)));
        drop(ops::add_rms_norm(x.clone(), ops::swiglu(x.clone(), x.clone()), gain(), 1e-5));
        drop(ops::rms_norm(empty([1, WIDTH]), Tensor::empty([WIDTH], (&DEVICE, dtype)), 1e-5));
        drop(ops::PairRotation::new([0.0; 32], 64, &DEVICE).apply_normed(x.clone(), gain(), 1e-5));
        let (mut cache, rotation) =
            (ops::KvCache::new([None]), ops::Rotation::new(&[1.0; 32], 1.0, &[0]));
        cache.append(1);
        let heads = ops::Heads::new(64).with_norms([gain(), gain()], 1e-5).with_rotation(&rotation);
        drop(cache.attend(0, [x.clone(), x.clone(), x.clone()], heads));
        drop(ops::add_shared_expert(x.clone(), x.clone(), x.clone(), x.transpose()));

        let vector = |len| Tensor::empty([len], (&DEVICE, dtype));
        let taps = Tensor::empty([320, 1, 4], (&DEVICE, dtype));
        let net = ops::DeltaNet::new(1, taps, [vector(1), vector(1)], (gain(), 1e-5));
        let [channels, gate, steps, strengths] = [320, 64, 1, 1].map(|it| empty([1, it]));
        drop(net.forward(
            ops::DeltaInputs { channels, gate, steps, strengths },
            &mut Default::default(),
        ));
    }
    for (size, tokens) in [(64, 40), (256, 40), (512, 1)] {
        let mut cache = ops::KvCache::new([Some(8)]);
        cache.append(tokens);
        let heads = ops::Heads::new(size).with_sinks(empty([1])).with_value_norm(1e-5);
        drop(cache.attend(0, [(); 3].map(|()| empty([tokens, size])), heads));
    }
    let offload = Offload::<Unfused>::new(&DEVICE, budget(200_000)).unwrap();
    for arrangement in [Arrangement::Stacked, Arrangement::Transposed] {
        let layer = match arrangement {
            Arrangement::Stacked => arrangement.layer(half).with_extras(half),
            _ => arrangement.layer(half),
        };
        let layer = offload.apply(layer).unwrap();
        drop([1, 20].map(|tokens| layer.forward(0, tokens, half)));
    }
}

/// The expansion and the `matvec` of each format, and a larger product with each kind of reader.
fn launch_readers(has_products: bool) {
    let offload = Offload::<Unfused>::new(&DEVICE, budget(16 << 20)).unwrap();
    let expand = |[weight]: [Param<Tensor<B, 2>>; 1], has_many_rows: bool| {
        for rows in [1].into_iter().chain(has_many_rows.then_some(9)).filter(|_| has_products) {
            drop(linear(empty([rows, WIDTH]), weight.val().transpose(), None));
        }
        let weight = [weight.val().into_primitive()].map(TensorPrimitive::tensor);
        B::with_inner(weight, crate::Aliasing::Never, drop);
    };
    let weight =
        || [Param::from_tensor(Tensor::from_data(values(0, &[8, WIDTH], DType::F32), &DEVICE))];
    for format in formats() {
        let loader = offload.with_options(ModelOptions::new().with_storage(format));
        expand(loader.apply(weight()).unwrap(), format == StorageFormat::Fp8E4m3);
    }
    for (number, kind) in BLOCK_TYPES {
        let file = tempfile::NamedTempFile::new().unwrap();
        Gguf::default()
            .with_tensor("0", number, &[8, WIDTH], &finite_blocks(0, kind, 8 * WIDTH))
            .write(&file);
        expand(
            offload.load(weight(), Checkpoint::open(&file).unwrap()).unwrap(),
            kind.name == "Q4_K",
        );
    }
}
