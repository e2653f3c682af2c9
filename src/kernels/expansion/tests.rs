//! The kernel against the host's codecs, for every input, output and arrangement.

use burn_backend::{DType, Shape, TensorData};
use burn_cubecl::CubeRuntime;
use burn_offload_core::storage::codec::{Cast, Code, Codec, Grid, Packed, Target, hadamard};
use burn_offload_core::storage::{Catalog, Checkpoint, Form};
use burn_offload_core::tensor::{Axes, Layout, Padding};
use burn_offload_support::testing::{BLOCK_TYPES, random_bytes};

use super::Expansion;
use crate::convert::{ToCore, into_data};

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a CUDA card"]
fn the_gpu_expands_to_the_bits_of_the_host() {
    check::<cubecl::cuda::CudaRuntime>();
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a CUDA card"]
fn the_gpu_expands_blocks_to_the_bits_of_the_host() {
    check_blocks::<cubecl::cuda::CudaRuntime>(0.0);
}

#[cfg(feature = "wgpu")]
#[test]
#[ignore = "needs a wgpu adapter"]
fn wgpu_expands_to_the_bits_of_the_host() {
    crate::tests::wgpu::start();
    check::<cubecl::wgpu::WgpuRuntime>();
}

#[cfg(feature = "wgpu")]
#[test]
#[ignore = "needs a wgpu adapter"]
fn wgpu_expands_blocks_to_the_bits_of_the_host() {
    crate::tests::wgpu::start();
    // Vulkan may take a subnormal scale as zero. MXFP4's largest code makes the most of one.
    check_blocks::<cubecl::wgpu::WgpuRuntime>(6.0 * f32::MIN_POSITIVE);
}

fn targets(shape: &Shape) -> Vec<Target> {
    const ALL: usize = usize::MAX;
    let scaled =
        |code, height, width| Target::Cast(code, Some(Grid::new(&shape.to_core(), height, width)));
    let mut targets = vec![
        Target::Lossless,
        scaled(Code::E4M3, 1, ALL),
        scaled(Code::E4M3, ALL, 1),
        scaled(Code::I8, ALL, ALL),
        scaled(Code::I8, 5, 7),
        scaled(Code::Int { bits: 4, minimum: -7 }, 1, 16),
    ];
    targets
        .extend([Code::E4M3, Code::E5M2, Code::F16, Code::BF16].map(|it| Target::Cast(it, None)));
    targets
}

/// Values that reach every code and corner that `target` has.
fn values(target: Target, shape: &Shape, dtype: DType) -> TensorData {
    let value = |index: u32| {
        let noise = index.wrapping_mul(2_654_435_761);
        let ordinary = (index as f32).sin() * 0.37f32.powi((index / 64 % 14) as i32);
        match target {
            Target::Lossless if index.is_multiple_of(19) => f32::from_bits(noise & 0xffff_0000),
            Target::Lossless => half::bf16::from_f32((index as f32).sin()).to_f32(),
            Target::Cast(_, None) => half::f16::from_bits((noise >> 16) as u16).to_f32(),
            Target::Cast(..) => ordinary,
        }
    };
    let values = (0..shape.num_elements() as u32).map(value).collect();
    TensorData::new(values, shape.clone()).convert_dtype(dtype)
}

/// By the kernel, and by the host.
fn expanded<R: CubeRuntime>(form: &Form, stored: &[u8]) -> [TensorData; 2] {
    let (device, layout) = (R::Device::default(), &form.layout);
    let client = R::client(&device);
    let (handle, path) = (client.create_from_slice(stored), "a weight".into());
    let expansion =
        Expansion::<R>::new(client.clone(), device, handle, form, &Axes::default(), &path);
    let padded = client.read_one(expansion.launch().handle).unwrap();
    let rows = padded[..layout.padded_bytes()].chunks(layout.pitch);
    let found = rows.flat_map(|row| &row[..layout.row_bytes()]).copied().collect();
    let found = TensorData::from_bytes_vec(found, expansion.shape(), expansion.dtype());
    [found, into_data(form.to_data(stored.to_vec().into()))]
}

/// Any NaN equals any other.
fn differences([found, expected]: &[TensorData; 2]) -> impl Iterator<Item = (usize, (f32, f32))> {
    let is_same = |(a, b): (f32, f32)| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan());
    found.iter().zip(expected.iter()).enumerate().filter(move |(_, pair)| !is_same(*pair))
}

/// The fixture's blocks, which the host expands as the `gguf` package does, and then random ones.
/// Values up to `may_flush` may come out as zeros.
fn check_blocks<R: CubeRuntime>(may_flush: f32) {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/gguf/blocks.gguf");
    let (fixture, mut faults) = (Checkpoint::open(path).unwrap(), Vec::new());
    for (_, kind) in BLOCK_TYPES {
        let mut blocks = Catalog::of(&fixture).tensors[kind.name].bytes().unwrap();
        blocks.extend(random_bytes(0, 1 << 18));
        for dtype in [DType::F32, DType::BF16, DType::F16] {
            // Rows of three small blocks are padded, and start at every alignment.
            let shape = [301, 3 * kind.elements as usize].into();
            let layout = Layout::new(shape, dtype.to_core(), Padding::Pitched(512));
            let form = Form::packed(layout, Codec::Blocks(kind));
            let both = expanded::<R>(&form, &blocks[..form.byte_len()]);
            let is_flushed = |(found, expected): (f32, f32)| {
                found == 0.0 && expected != 0.0 && expected.abs() <= may_flush
            };
            let fault = differences(&both).find(|&(_, pair)| !is_flushed(pair));
            faults.extend(fault.map(|fault| (kind, dtype, fault)));
        }
    }
    assert_eq!(faults, []);
}

fn check<R: CubeRuntime>() {
    let pitched = Padding::Pitched(512);
    let arrangements: [(&[usize], _); 5] = [
        (&[512, 256], pitched),
        (&[301, 24], pitched),
        (&[211, 45], pitched),
        (&[33, 31, 3], pitched),
        (&[211, 45], Padding::None),
    ];
    let mut checked = 0;
    for (shape, padding) in arrangements {
        let shape = Shape::from(shape.to_vec());
        for dtype in [DType::F32, DType::BF16, DType::F16] {
            let layout = Layout::new(shape.to_core(), dtype.to_core(), padding);
            for target in targets(&shape) {
                let packed =
                    target.pack(&layout, values(target, &shape, dtype).as_bytes()).unwrap();
                let Some(Packed { form, pages, .. }) = packed else { continue };
                let both = expanded::<R>(&form, &pages);
                let agrees = match target {
                    Target::Lossless => both[0].as_bytes() == both[1].as_bytes(),
                    Target::Cast(..) => differences(&both).next().is_none(),
                };
                assert!(agrees, "{target:?} to {layout:?}");
                checked += 1;
            }
        }
    }
    // No 16-bit type is cast to another, and f16 is not packed losslessly.
    assert_eq!(checked, arrangements.len() * (10 + 8 + 7));
    hadamard::GROUPS.into_iter().for_each(check_rotated::<R>);
}

fn check_rotated<R: CubeRuntime>(group: usize) {
    let shape = Shape::from([37, 3 * group]).to_core();
    let (grid, elements) = (Some(Grid::new(&shape, 1, usize::MAX)), shape.num_elements());
    let cast = Cast { code: Code::I8, grid, elements, rotation: Some(group) };
    let mut stored = random_bytes(1, cast.scales_at());
    // The largest sums that there can be.
    stored[..group].fill(127);
    stored[group..2 * group].fill(128);
    stored.extend((0..37).flat_map(|row| (1e-3 + row as f32).to_le_bytes()));
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        let layout = Layout::new(shape.clone(), dtype.to_core(), Padding::Pitched(512));
        let both = expanded::<R>(&Form::packed(layout, Codec::Cast(cast)), &stored);
        assert_eq!(differences(&both).next(), None, "groups of {group} to {dtype:?}");
    }
}
