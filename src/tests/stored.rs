//! Random matrices in every form that a kernel can read, and the CPU's kernel over them.

use burn_offload_core::storage::Form;
use burn_offload_core::storage::codec::{Code, Codec, Grid, Target};
use burn_offload_core::tensor::{DType, Layout, Padding, Shape};
use burn_offload_kernels::{WeightLayout, cpu};
use burn_offload_support::testing::{BLOCK_TYPES, finite_blocks, random_bytes};
use half::{bf16, f16};

/// Dense, lossless, ten kinds of cast, and GGUF's blocks.
pub(crate) const FORMATS: usize = 12 + BLOCK_TYPES.len();

pub(crate) struct StoredMatrix {
    pub bytes: Vec<u8>,
    #[cfg(feature = "wgpu")]
    pub form: Form,
    pub layout: WeightLayout,
    /// By input and then by output, as the core unpacks them in f32.
    pub values: Vec<f64>,
}

impl StoredMatrix {
    /// What the width of a stored row must be a multiple of.
    pub fn granule(format: usize) -> usize {
        format.checked_sub(12).map_or(1, |index| BLOCK_TYPES[index].1.elements as usize)
    }

    /// `shape` is `[inputs, outputs]`. The matrix is the stored one without its first `skipped` rows.
    pub fn new(
        seed: u64,
        (format, dtype): (usize, DType),
        shape: [usize; 2],
        runs_along_inputs: bool,
        skipped: usize,
    ) -> Self {
        let [rows, width] = if runs_along_inputs { [shape[1], shape[0]] } else { shape };
        let (bytes, form) = stored(seed, format, dtype, [skipped + rows, width].into());
        let strides = if runs_along_inputs { [1, width] } else { [width, 1] };
        let layout =
            WeightLayout { dtype, codec: form.codec(), shape, first: skipped * width, strides };
        let unpacked = form.to_data(bytes.clone().into());
        let value =
            |at: usize| match (&unpacked.bytes[at * unpacked.dtype.size()..], unpacked.dtype) {
                (bytes, DType::BF16) => bf16::from_le_bytes([bytes[0], bytes[1]]).into(),
                (bytes, DType::F16) => f16::from_le_bytes([bytes[0], bytes[1]]).into(),
                (bytes, _) => f64::from(f32::from_le_bytes(*bytes.first_chunk().unwrap())),
            };
        let place =
            |it: usize| layout.first + it / shape[1] * strides[0] + it % shape[1] * strides[1];
        Self {
            values: (0..shape[0] * shape[1]).map(place).map(value).collect(),
            bytes,
            #[cfg(feature = "wgpu")]
            form,
            layout,
        }
    }

    /// `row` times the matrix. Each value comes with a bound on the sum of its terms' sizes.
    pub fn times(&self, row: &[f64]) -> Vec<(f64, f64)> {
        let outputs = self.layout.shape[1];
        // A block's scale and offset are summed apart, and each can be as large as any value.
        let largest = self.values.iter().fold(0.0, |most, it| it.abs().max(most));
        let floor = if matches!(self.layout.codec, Some(Codec::Blocks(_))) { largest } else { 0.0 };
        let mut sums = vec![(0.0, 0.0); outputs];
        for (x, weights) in row.iter().zip(self.values.chunks(outputs)) {
            for ((sum, size), weight) in sums.iter_mut().zip(weights) {
                (*sum, *size) = (*sum + x * weight, *size + x.abs() * weight.abs().max(floor));
            }
        }
        sums
    }

    /// Checks a product whose sums ran in f32.
    #[track_caller]
    pub fn assert_product(&self, input: &[f32], found: &[f32], seed: usize) {
        let widened = |row: &[f32]| Vec::from_iter(row.iter().map(|&it| it.into()));
        let rows = input.chunks(self.layout.shape[0]);
        let expected = Vec::from_iter(rows.flat_map(|row| self.times(&widened(row))));
        assert_eq!(found.len(), expected.len());
        for (&found, (expected, size)) in found.iter().zip(expected) {
            assert!(
                (f64::from(found) - expected).abs() <= 1e-6 * size,
                "seed {seed}: {found} {expected}"
            );
        }
    }
}

/// A packed form unpacks to f32, so that nothing is rounded twice.
fn stored(seed: u64, format: usize, dtype: DType, shape: Shape) -> (Vec<u8>, Form) {
    const ALL: usize = usize::MAX;
    let layout = Layout::new(shape.clone(), DType::F32, Padding::None);
    if let Some((_, kind)) = format.checked_sub(12).map(|index| BLOCK_TYPES[index]) {
        let form = Form::packed(layout, Codec::Blocks(kind));
        let mut bytes = tame_blocks(finite_blocks(seed, kind, shape.num_elements()), &form);
        bytes.resize(form.byte_len(), 0);
        return (bytes, form);
    }
    // They are exact in bf16 and in f16. The rare small ones are escapes for lossless packing.
    let values = random_bytes(seed, shape.num_elements()).into_iter().enumerate();
    let values =
        values.map(|(at, it)| f32::from(it as i8) / if at % 53 == 0 { 4e6 } else { 1024.0 });
    let values = values.map(|it| bf16::from_f32(f16::from_f32(it).to_f32()).to_f32());
    let grid = |height, width| Some(Grid::new(&shape, height, width));
    let int4 = Code::Int { bits: 4, minimum: -8 };
    let target = match format {
        0 => None,
        1 => Some(Target::Lossless),
        2..=5 => {
            Some(Target::Cast([Code::E4M3, Code::E5M2, Code::F16, Code::BF16][format - 2], None))
        }
        6 => Some(Target::Cast(Code::E4M3, grid(1, ALL))),
        7 => Some(Target::Cast(Code::E4M3, grid(ALL, 1))),
        8 => Some(Target::Cast(Code::E4M3, grid(3, 32))),
        9 => Some(Target::Cast(Code::I8, grid(ALL, ALL))),
        10 => Some(Target::Cast(int4, grid(1, 64))),
        _ => Some(Target::Cast(int4, grid(1, 5))),
    };
    let wide = Vec::from_iter(values.clone().flat_map(f32::to_le_bytes));
    // A tiny matrix gains nothing from packing, and stays dense.
    if let Some(packed) = target.and_then(|it| it.pack(&layout, &wide).unwrap()) {
        return (packed.pages.to_vec(), packed.form);
    }
    let bytes = match dtype {
        DType::BF16 => values.flat_map(|it| bf16::from_f32(it).to_le_bytes()).collect(),
        DType::F16 => values.flat_map(|it| f16::from_f32(it).to_le_bytes()).collect(),
        _ => wide,
    };
    (bytes, Form::plain(layout.with_dtype(dtype)))
}

/// Gives each block's floats sizes that keep its values below about one, as a model's are.
fn tame_blocks(mut bytes: Vec<u8>, form: &Form) -> Vec<u8> {
    use burn_offload_core::storage::codec::blocks::{Float, PerGroup};
    let Some(Codec::Blocks(kind)) = form.codec() else { unreachable!("it is in blocks") };
    for block in bytes.chunks_mut(kind.bytes as usize) {
        for term in [kind.scale].into_iter().chain(kind.offset) {
            match term.float {
                Float::Exponent(at) => block[at as usize] = 121 + block[at as usize] % 3,
                Float::Scattered(at) => {
                    let [third, last] = [5, 7].map(|it| at as usize + it);
                    [block[third], block[last]] = [block[third] & 0x7f, block[last] & 0x8f];
                }
                Float::Half(at) | Float::NegatedHalf(at) => {
                    let exponent = if term.per_group == PerGroup::One { 7 } else { 2 };
                    block[at as usize + 1] = block[at as usize + 1] & 0x87 | exponent << 2;
                }
            }
        }
    }
    bytes
}

#[test]
fn the_cpus_kernel_is_right_in_every_format_and_direction() {
    for seed in 0..4 * FORMATS {
        let (format, runs_along_inputs) = (seed % FORMATS, (seed / FORMATS).is_multiple_of(2));
        let granule = StoredMatrix::granule(format);
        let width = [77usize, 544][seed / FORMATS / 2].next_multiple_of(granule);
        let (height, rows) = ([300, 9][seed / FORMATS / 2], 1 + seed % 3);
        let shape = if runs_along_inputs { [width, height] } else { [height, width] };
        let dtype = [DType::F32, DType::BF16, DType::F16][seed % 3];
        let matrix =
            StoredMatrix::new(seed as u64, (format, dtype), shape, runs_along_inputs, seed % 2);
        assert!(matrix.layout.is_readable() && (format == 0) == matrix.layout.codec.is_none());

        let input = Vec::from_iter((0..rows * shape[0]).map(|it| (0.7 * (it + seed) as f32).sin()));
        let found = cpu::matvec(&input, &matrix.bytes, &matrix.layout);
        matrix.assert_product(&input, &found, seed);
    }
}
