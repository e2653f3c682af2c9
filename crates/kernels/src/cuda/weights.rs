//! Tells `blocks.cuh` or `codes.cuh` how a weight is stored.

use std::collections::HashMap;
use std::sync::LazyLock;

use burn_offload_core::storage::codec::{Code, Codec};
use burn_offload_core::tensor::DType;
use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;

use super::blocks;
use super::launch::{AMPERE, COMMON, Defines, ELEMENT, Program};
use crate::WeightLayout;

/// The values that a thread decodes at once.
pub(super) const UNIT: usize = 16;
const VECTOR_BYTES: usize = 16;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Matrix {
    first: i64,
    pitch: i64,
    scales_at: i64,
    grid_width: i64,
    block_height: i64,
    block_width: i64,
    grid_columns: i64,
    codes_at: i64,
    index_at: i64,
    escapes_at: i64,
    min_exponent: i64,
}

/// As `codes.cuh` numbers them.
enum Codes {
    F32,
    BF16,
    F16,
    E4M3,
    E5M2,
    Int8,
    Int4,
    Lossless,
}

#[derive(Clone, Copy)]
enum Scales {
    None,
    One,
    Adjacent,
}

/// A kernel that reads weights, before it is told their format.
pub(super) struct Product {
    pub entry_point: &'static str,
    pub files: &'static [&'static str],
}

impl Product {
    pub fn program(&self, codec: Option<Codec>) -> &'static Program {
        type Key = (&'static str, Option<&'static str>);
        static PROGRAMS: LazyLock<Mutex<HashMap<Key, &Program>>> = LazyLock::new(Mutex::default);
        let blocks = match codec {
            Some(Codec::Blocks(kind)) => Some(kind),
            _ => None,
        };
        let join = || {
            let reader = blocks.map_or(include_str!("codes.cuh").to_owned(), blocks::source);
            let shared = [COMMON, AMPERE, ELEMENT, include_str!("weights.cuh"), reader.leak()];
            let files = [&shared, self.files].concat().leak();
            &*Box::leak(Box::new(Program::new(self.entry_point, files)))
        };
        PROGRAMS.lock().entry((self.entry_point, blocks.map(|it| it.name))).or_insert_with(join)
    }
}

/// The parameters for a weight whose stored bytes begin `offset` bytes into an allocation.
pub(super) fn describe(layout: &WeightLayout, offset: u64) -> (Matrix, Defines) {
    let (first, pitch) = (layout.first, layout.pitch());
    let mut matrix = Matrix { first: first as i64, pitch: pitch as i64, ..Matrix::zeroed() };
    let mut is_aligned = is_aligned(layout, offset);
    let mut scales = Scales::None;
    let codes = match layout.codec {
        // `blocks.cuh` takes no notice of it.
        Some(Codec::Blocks(_)) => Codes::F32,
        None if layout.dtype == DType::BF16 => Codes::BF16,
        None if layout.dtype == DType::F16 => Codes::F16,
        None => Codes::F32,
        Some(Codec::Lossless(it)) => {
            [matrix.codes_at, matrix.index_at, matrix.escapes_at] =
                [it.codes_at(), it.index_at(), it.escapes_at()].map(|it| it as i64);
            matrix.min_exponent = it.min_exponent.into();
            Codes::Lossless
        }
        Some(Codec::Cast(cast)) => {
            if let Some(grid) = cast.grid {
                [matrix.scales_at, matrix.grid_width, matrix.grid_columns] =
                    [cast.scales_at(), grid.width, grid.columns()].map(|it| it as i64);
                [matrix.block_height, matrix.block_width] =
                    [grid.block_height, grid.block_width].map(|it| it as i64);
                scales = if grid.block_width == 1 { Scales::Adjacent } else { Scales::One };
                is_aligned &= grid.width.is_multiple_of(UNIT)
                    && (grid.block_width == 1 || grid.block_width.is_multiple_of(UNIT));
            }
            match cast.code {
                Code::BF16 => Codes::BF16,
                Code::F16 => Codes::F16,
                Code::E4M3 => Codes::E4M3,
                Code::E5M2 => Codes::E5M2,
                Code::Int { bits: 8, .. } => Codes::Int8,
                Code::Int { bits: 4, .. } => Codes::Int4,
                other => unreachable!("no weight is cast to {other:?}"),
            }
        }
    };
    let defines = vec![
        ("RUNS_ALONG_INPUTS", layout.runs_along_inputs().into()),
        ("CODE", codes as usize),
        ("SCALES", scales as usize),
        ("IS_ALIGNED", is_aligned.into()),
        ("IS_RAGGED", (!layout.width().is_multiple_of(UNIT)).into()),
    ];
    (matrix, defines)
}

/// Whether each of its rows starts where a vector can be loaded.
pub(super) fn is_aligned(layout: &WeightLayout, offset: u64) -> bool {
    let granule = if layout.codec.is_some() { UNIT } else { VECTOR_BYTES / layout.dtype.size() };
    offset.is_multiple_of(VECTOR_BYTES as u64)
        && [layout.first, layout.pitch()].iter().all(|it| it.is_multiple_of(granule))
}
