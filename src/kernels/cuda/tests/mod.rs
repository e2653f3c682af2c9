//! Each kernel against f64, on random shapes and strides, with NaN round every buffer.

mod attention;
mod conv;
mod experts;
mod huge;
mod layer_norm;
mod linear;
mod matvec;
mod ops;
mod rows;

use burn_backend::{BoolStore, DType, TensorData, TensorMetadata};
use burn_offload_kernels::cuda::Output;
use burn_offload_kernels::{Card, Kernel, Op, Spec, choose};
use burn_std::Metadata;
use cubecl::Runtime;
use cubecl::cuda::{CudaDevice, CudaRuntime};
use half::{bf16, f16};

use super::card::query;
use super::launch::{from_burn, to_burn};
use crate::convert::ToBurn;
use crate::kernels::describe;

type Tensor = burn_cubecl::tensor::CubeTensor<CudaRuntime>;
type KernelTensor = burn_offload_kernels::cuda::Tensor<super::launch::Buffer>;

const FLOATS: [DType; 3] = [DType::BF16, DType::F16, DType::F32];
const DEVICE: CudaDevice = CudaDevice { index: 0 };
/// Elements before and after each tensor.
const GUARD: usize = 4096;
/// Every bit set is NaN in each float type, and true in a mask.
const POISON: u8 = 0xff;

fn this_card() -> Card {
    query(&DEVICE).unwrap().expect("the card is older than Ampere")
}

fn kernel_for(card: Card, op: Op) -> Kernel {
    choose(card, &op).expect("no kernel covers it")
}

/// A sanitizer slows kernels so much that fewer will do.
fn cases(usual: u64) -> u64 {
    std::env::var("KERNEL_TEST_CASES").map_or(usual, |it| it.parse().unwrap())
}

struct Random(u64);

impl Random {
    fn below(&mut self, end: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        ((mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb) >> 32) as usize % end
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn value(&mut self) -> f64 {
        self.below(1 << 20) as f64 / f64::from(1 << 19) - 1.0
    }

    /// Often at the edge of a tile.
    fn length(&mut self, most: usize) -> usize {
        let edge = self.pick(&[2, 8, 64, 128, 256]) + self.below(3) - 1;
        let any = 1 + self.below(most);
        self.pick(&[edge, any, any]).min(most)
    }
}

/// A tensor on the device, and its values as they were rounded.
struct Operand {
    tensor: Tensor,
    values: Vec<f64>,
}

impl Operand {
    /// With its axes in any order, any padding, any start, and perhaps axes that are expanded.
    fn random(
        random: &mut Random,
        shape: &[usize],
        dtype: DType,
        value: impl Fn(&mut Random) -> f64,
    ) -> Self {
        let (mut order, is_tidy) = (Vec::from_iter(0..shape.len()), random.below(3) > 0);
        let shuffled = if random.below(4) == 0 { shape.len() } else { shape.len() - 1 };
        (1..shuffled).for_each(|axis| order.swap(axis, random.below(axis + 1)));
        let (mut strides, mut next) =
            (vec![0; shape.len()], if is_tidy { 1 } else { 1 + random.below(2) });
        for &axis in order.iter().rev() {
            if random.below(12) > 0 || axis + 1 == shape.len() {
                strides[axis] = next;
                next *= shape[axis];
                next = if is_tidy {
                    next.next_multiple_of(8) + 8 * random.below(2)
                } else {
                    next + random.below(3)
                };
            }
        }
        let start = GUARD + if is_tidy { 0 } else { random.below(8) };
        Self::laid_out(shape, &strides, start, dtype, || value(random))
    }

    fn laid_out(
        shape: &[usize],
        strides: &[usize],
        start: usize,
        dtype: DType,
        mut value: impl FnMut() -> f64,
    ) -> Self {
        let (places, size) = (places(shape, strides), dtype.size());
        let end = start + places.iter().max().unwrap() + 1;
        let mut bytes = vec![POISON; (end + GUARD) * size];
        let element = |place: &usize| (start + place) * size..(start + place + 1) * size;
        places.iter().for_each(|it| bytes[element(it)].copy_from_slice(&encode(value(), dtype)));
        let values = places.iter().map(|it| decode(&bytes[element(it)], dtype)).collect();
        Self { tensor: upload(&bytes, shape, strides, start, dtype), values }
    }

    /// In `values`. Axes of length one are broadcast.
    fn offset_of(&self, index: &[usize]) -> usize {
        let axes = self.tensor.meta.shape().iter().zip(index);
        axes.fold(0, |offset, (len, it)| offset * len + it % len)
    }

    fn at(&self, index: &[usize]) -> f64 {
        self.values[self.offset_of(index)]
    }
}

/// Of each element, in row-major order.
fn places(shape: &[usize], strides: &[usize]) -> Vec<usize> {
    shape.iter().zip(strides).fold(vec![0], |outer, (&len, &stride)| {
        outer.iter().flat_map(|start| (0..len).map(move |it| start + it * stride)).collect()
    })
}

fn encode(value: f64, dtype: DType) -> Vec<u8> {
    match dtype {
        DType::BF16 => bf16::from_f64(value).to_le_bytes().into(),
        DType::F16 => f16::from_f64(value).to_le_bytes().into(),
        DType::F32 => (value as f32).to_le_bytes().into(),
        _ => (value as u32).to_le_bytes()[..dtype.size()].into(),
    }
}

fn decode(bytes: &[u8], dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => bf16::from_le_bytes([bytes[0], bytes[1]]).into(),
        DType::F16 => f16::from_le_bytes([bytes[0], bytes[1]]).into(),
        DType::F32 => f32::from_le_bytes(bytes.try_into().unwrap()).into(),
        _ => bytes[0].into(),
    }
}

fn upload(bytes: &[u8], shape: &[usize], strides: &[usize], start: usize, dtype: DType) -> Tensor {
    let client = CudaRuntime::client(&DEVICE);
    let handle = client.create_from_slice(bytes).offset_start((start * dtype.size()) as u64);
    Tensor::new(client, handle, Metadata::new(shape.to_vec(), strides.to_vec()), DEVICE, dtype)
}

fn run(kernel: &Kernel, inputs: &[&Operand]) -> Vec<f64> {
    run_all(kernel, inputs.iter().map(|it| from_burn(it.tensor.clone())).collect()).remove(0)
}

fn new_outputs(kernel: &Kernel) -> Vec<(Spec, Vec<usize>)> {
    let new = |output| match output {
        Output::New { spec, strides } => Some((spec, strides)),
        Output::InPlace(_) => None,
    };
    kernel.outputs().into_iter().filter_map(new).collect()
}

/// The kernel's new outputs in row-major order. It must have written nothing round them.
fn run_all(kernel: &Kernel, inputs: Vec<KernelTensor>) -> Vec<Vec<f64>> {
    let poisoned = |(Spec { shape, dtype }, strides): (Spec, Vec<usize>)| {
        let elements = places(&shape, &strides).into_iter().max().unwrap() + 1 + 2 * GUARD;
        upload(&vec![POISON; elements * dtype.size()], &shape, &strides, 0, dtype.to_burn())
    };
    let wholes = Vec::from_iter(new_outputs(kernel).into_iter().map(poisoned));
    let within_guards = |mut output: Tensor| {
        output.handle = output.handle.offset_start((GUARD * output.dtype.size()) as u64);
        from_burn(output)
    };
    kernel.run_into(inputs, &Vec::from_iter(wholes.iter().cloned().map(within_guards)));

    let read = |whole: Tensor| {
        let (shape, size) = (whole.meta.shape(), whole.dtype.size());
        let places = places(shape, whole.meta.strides());
        let mut bytes = whole.client.read_one(whole.handle.clone()).unwrap().to_vec();
        let take = |place: usize| {
            let element = &mut bytes[size * (GUARD + place)..][..size];
            let value = decode(element, whole.dtype);
            element.fill(POISON);
            value
        };
        let found = places.iter().copied().map(take).collect();
        // The TMA stores whole 16 bytes, and the rest of a row's last ones is that row's padding.
        for end in places.chunks(shape[shape.len() - 1]).map(|row| GUARD + row[row.len() - 1] + 1) {
            bytes[size * end..(size * end).next_multiple_of(16)].fill(POISON);
        }
        let stray = bytes.iter().position(|&byte| byte != POISON);
        assert_eq!(stray, None, "{kernel:?} wrote outside its output");
        found
    };
    wholes.into_iter().map(read).collect()
}

/// Half the distance between neighbours, as a share of a value at most.
fn unit_roundoff(dtype: DType) -> f64 {
    match dtype {
        DType::BF16 => 2f64.powi(-8),
        DType::F16 => 2f64.powi(-11),
        _ => 2f64.powi(-24),
    }
}

/// Each expected value comes with the sum of its terms' sizes, which bounds what rounding can do.
/// `slack` is the share of that sum which is allowed, beyond the rounding of the result itself.
#[track_caller]
fn assert_close(found: &[f64], expected: &[(f64, f64)], dtype: DType, slack: f64, case: &str) {
    /// The smallest f16, below which values flush.
    const FLOOR: f64 = 6e-8;
    assert_eq!(found.len(), expected.len(), "{case}");
    for (index, (found, &(expected, size))) in found.iter().zip(expected).enumerate() {
        let allowed = unit_roundoff(dtype) * expected.abs() + slack * size + FLOOR;
        assert!(
            (found - expected).abs() <= allowed,
            "{case}: element {index} is {found}, not {expected}"
        );
    }
}

const MASKS: [DType; 2] = [DType::Bool(BoolStore::U8), DType::Bool(BoolStore::U32)];

fn values_of(data: TensorData) -> Vec<f64> {
    data.iter().collect()
}
