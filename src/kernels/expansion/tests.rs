//! The kernel against the host's codecs, for every input, output and arrangement.

use burn_backend::{DType, Shape, TensorData};
use burn_cubecl::CubeRuntime;
use burn_offload_core::storage::codec::{Code, Grid, Packed, Target};
use burn_offload_core::tensor::{Axes, Layout, Padding};

use super::Expansion;
use crate::convert::{ToCore, into_data};

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a CUDA card"]
fn the_gpu_expands_to_the_bits_of_the_host() {
    check::<cubecl::cuda::CudaRuntime>();
}

#[cfg(feature = "wgpu")]
#[test]
#[ignore = "needs a wgpu adapter"]
fn wgpu_expands_to_the_bits_of_the_host() {
    check::<cubecl::wgpu::WgpuRuntime>();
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
        scaled(Code::Int { bits: 4, least: -7 }, 1, 16),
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

fn check<R: CubeRuntime>() {
    let device = R::Device::default();
    let client = R::client(&device);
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
                let stored = client.create_from_slice(&pages);
                let expansion = Expansion::<R>::new(
                    client.clone(),
                    device.clone(),
                    stored,
                    &form,
                    &Axes::default(),
                    &"a weight".into(),
                );
                let padded = client.read_one(expansion.launch().handle).unwrap();
                let rows = padded[..layout.padded_bytes()].chunks(layout.pitch);
                let found = rows.flat_map(|row| &row[..layout.row_bytes()]).copied().collect();
                let found = TensorData::from_bytes_vec(found, shape.clone(), dtype);
                let expected = into_data(form.to_data(pages.to_vec().into()));

                let is_same =
                    |(a, b): (f32, f32)| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan());
                let agrees = match target {
                    Target::Lossless => found.as_bytes() == expected.as_bytes(),
                    Target::Cast(..) => found.iter().zip(expected.iter()).all(is_same),
                };
                assert!(agrees, "{target:?} to {layout:?}");
                checked += 1;
            }
        }
    }
    // No 16-bit type is cast to another, and f16 is not packed losslessly.
    assert_eq!(checked, arrangements.len() * (10 + 8 + 7));
}
