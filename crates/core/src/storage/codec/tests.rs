use half::{bf16, f16};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use serde::Deserialize;

use super::*;
use crate::storage::convert::test_values::{bytes_of, values_of};
use crate::tensor::{Buffer, HostTensor, Padding, Shape};

#[derive(Deserialize)]
struct PyTorch {
    values: Vec<u32>,
    runs: Vec<(u32, usize)>,
}

fn pytorch() -> [(Minifloat, PyTorch); 2] {
    let fixture: serde_json::Value = serde_json::from_str(include_str!("fp8.json")).unwrap();
    [(Minifloat::E4M3, "e4m3"), (Minifloat::E5M2, "e5m2")]
        .map(|(float, name)| (float, PyTorch::deserialize(&fixture[name]).unwrap()))
}

fn is_same(found: f32, expected: f32) -> bool {
    found.to_bits() == expected.to_bits() || (found.is_nan() && expected.is_nan())
}

fn pack(target: Target, data: &HostTensor) -> Option<Packed> {
    let layout = Layout::new(data.shape.clone(), data.dtype, Padding::None);
    target.pack(&layout, &data.bytes).unwrap()
}

fn floats(values: &[f32], shape: impl Into<Shape>) -> HostTensor {
    HostTensor {
        bytes: Buffer::Owned(bytes_of(values, DType::F32)),
        shape: shape.into(),
        dtype: DType::F32,
    }
}

fn unpack(packed: &Packed) -> HostTensor {
    packed.form.to_data(packed.pages.to_vec().into())
}

#[test]
fn all_256_codes_mean_what_they_do_in_pytorch() {
    for (float, PyTorch { values, .. }) in pytorch() {
        assert_eq!(values.len(), 256);
        for (code, bits) in (0..).zip(values) {
            assert!(is_same(float.decode(code), f32::from_bits(bits)), "{code:#x} of {float:?}");
        }
    }
}

#[test]
fn every_bf16_gets_pytorchs_code_or_saturates() {
    let inputs: Vec<_> = (0..=u16::MAX).map(bf16::from_bits).collect();
    for (float, PyTorch { runs, .. }) in pytorch() {
        let data = with_upper_halves(&Vec::from_iter(0..=u16::MAX), DType::BF16);
        let packed = pack(Target::Cast(Code::Float(float), None), &data).unwrap();
        let theirs = runs.iter().flat_map(|&(code, len)| std::iter::repeat_n(code, len));
        let (largest, mut in_range) = (float.decode(float.largest), 0);
        for ((input, &code), theirs) in inputs.iter().zip(&*packed.pages).zip(theirs) {
            let (input, found) = (input.to_f32(), float.decode(code.into()));
            if input.abs() <= largest {
                assert_eq!(u32::from(code), theirs, "{input}");
                in_range += 1;
            } else if input.is_nan() || (input.is_infinite() && float.has_infinity) {
                assert!(is_same(found, input), "{input}");
            } else {
                assert_eq!(found, largest.copysign(input), "{input}");
            }
        }
        assert_eq!(in_range, 2 * (u32::from(bf16::from_f32(largest).to_bits()) + 1));
    }
}

#[test]
fn only_values_that_would_overflow_count_as_saturated() {
    let values = [448.0, 464.0, 465.0, -1e30, f32::INFINITY, f32::NAN, 1e-30, 0.0];
    let saturated =
        |code| pack(Target::Cast(code, None), &floats(&values, [values.len()])).unwrap().saturated;
    assert_eq!([Code::E4M3, Code::E5M2, Code::F16, Code::BF16].map(saturated), [3, 1, 1, 0]);
}

#[test]
fn integers_do_not_stand_in_for_what_is_not_finite() {
    let mut values = [1.0; 64];
    let target = Target::Cast(Code::I8, Some(Grid::whole(&[64].into())));
    assert!(pack(target, &floats(&values, [values.len()])).is_some());
    values[40] = f32::NAN;
    assert!(pack(target, &floats(&values, [values.len()])).is_none());
}

#[test]
fn every_bit_pattern_survives_lossless_packing() {
    // They are a few among ordinary values, or the tensor would not shrink.
    let ordinary = |index: usize| bf16::from_f32((index as f32).sin()).to_bits();
    let half = |index| if index % 17 == 0 { (index / 17) as u16 } else { ordinary(index) };
    let halves: Vec<_> = (0..17 << 16).map(half).collect();
    for dtype in [DType::BF16, DType::F32] {
        let data = with_upper_halves(&halves, dtype);
        let packed = pack(Target::Lossless, &data).unwrap();
        assert!(unpack(&packed).bytes[..] == data.bytes[..]);
    }
}

#[test]
fn what_would_grow_or_lose_bits_is_left_alone() {
    let noise: Vec<_> = (0..1 << 16).map(|index: u32| index.wrapping_mul(40_503) as u16).collect();
    assert!(pack(Target::Lossless, &with_upper_halves(&noise, DType::BF16)).is_none());
    let mut values = [0.5f32; 1000];
    assert!(pack(Target::Lossless, &floats(&values, [values.len()])).is_some());
    values[999] = 0.1;
    assert!(pack(Target::Lossless, &floats(&values, [values.len()])).is_none());
}

/// By bits, as a conversion would change a NaN's payload.
fn with_upper_halves(halves: &[u16], dtype: DType) -> HostTensor {
    let bytes_of = |half: &u16| (u32::from(*half) << 16).to_le_bytes()[4 - dtype.size()..].to_vec();
    let bytes = Buffer::Owned(halves.iter().flat_map(bytes_of).collect());
    HostTensor { bytes, shape: [halves.len()].into(), dtype }
}

/// Arbitrary bits, of which some share have exponents near each other's.
fn halves() -> impl Strategy<Value = Vec<u16>> {
    (any::<u8>(), 0..12u32).prop_flat_map(|(minimum, wildness)| {
        let tame = (any::<u16>(), 0..15u8).prop_map(move |(bits, offset)| {
            bits & 0x807f | u16::from(minimum.saturating_add(offset)) << 7
        });
        vec(prop_oneof![100 => tame, wildness => any::<u16>()], 1..3 * lossless::SPAN)
    })
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(96))]

    #[test]
    fn arbitrary_bits_round_trip_whole_and_in_part(
        halves in halves(),
        dtype in select(&[DType::BF16, DType::F32]),
        ends in any::<[prop::sample::Index; 2]>(),
    ) {
        let data = with_upper_halves(&halves, dtype);
        let Some(packed) = pack(Target::Lossless, &data) else {
            prop_assert!(dtype == DType::BF16 || halves.len() < 64, "f32 leaves room to spare");
            return Ok(());
        };
        prop_assert!(packed.pages.len() < data.bytes.len());
        prop_assert!(unpack(&packed).bytes[..] == data.bytes[..]);

        let [a, b] = ends.map(|end| end.index(halves.len()));
        let expected = &data.bytes[a.min(b) * dtype.size()..a.max(b) * dtype.size()];
        let mut found = vec![0; expected.len()];
        packed.form.codec().unwrap().unpack(&*packed.pages, a.min(b), dtype, &mut found).unwrap();
        prop_assert!(found == expected);
    }

    #[test]
    fn half_precision_rounds_as_the_half_crate_does(bits in vec(any::<u32>(), 1000)) {
        for value in bits.into_iter().map(f32::from_bits) {
            let mut narrowed = [0; 2];
            crate::storage::convert::narrow(&[value], &mut narrowed, DType::BF16);
            prop_assert_eq!(narrowed, bf16::from_f32(value).to_le_bytes());
            for (float, expected) in [
                (Minifloat::F16, f16::from_f32(value).to_f32()),
                (Minifloat::BF16, bf16::from_f32(value).to_f32()),
            ] {
                let (code, saturated) = float.encode(value);
                prop_assert_eq!(saturated, value.is_finite() && expected.is_infinite());
                prop_assert!(saturated || is_same(float.decode(code), expected), "{}", value);
            }
        }
    }

    #[test]
    fn each_value_is_rounded_by_the_scale_of_its_own_block(
        shape in [4..60usize, 20..90usize],
        block in [select(&[1, 3, usize::MAX]), select(&[1, 8, 13, usize::MAX])],
        code in select(&[Code::E4M3, Code::I8, Code::Int { bits: 4, minimum: -7 }]),
        first in 0..80usize,
    ) {
        let grid = Grid::new(&Shape::from(shape), block[0], block[1]);
        let block_of = |index: usize| (index / shape[1] / block[0], index % shape[1] / block[1]);
        // Neighbouring blocks differ a thousandfold, so a wrong scale cannot go unnoticed.
        let size_of = |(row, column): (usize, usize)| 1e3f32.powi(((2 * row + column) % 5) as i32 - 2);
        let value = |index| (index as f32).sin() * size_of(block_of(index));
        let values: Vec<_> = (0..shape[0] * shape[1]).map(value).collect();
        let packed = pack(Target::Cast(code, Some(grid)), &floats(&values, shape));
        prop_assume!(packed.is_some());
        let packed = packed.unwrap();

        let (found, step) = (unpack(&packed), if code == Code::I8 { 0.004 } else { 0.072 });
        for (index, (found, value)) in values_of(&found.bytes, DType::F32).into_iter().zip(values).enumerate() {
            prop_assert!((found - value).abs() <= step * size_of(block_of(index)), "{}", index);
        }
        let mut rest = vec![0; found.bytes.len() - 4 * first];
        packed.form.codec().unwrap().unpack(&*packed.pages, first, DType::F32, &mut rest).unwrap();
        prop_assert!(rest == found.bytes[4 * first..]);
    }
}
