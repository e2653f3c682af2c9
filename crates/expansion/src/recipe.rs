//! Chooses the kernel's variant and its arguments for a weight.

use burn_offload_core::storage::Form;
use burn_offload_core::storage::codec::blocks::Codes;
use burn_offload_core::storage::codec::{BlockType, Cast, Code, Codec, Grid, Minifloat};
use burn_offload_core::tensor::DType;

pub(crate) const VECTOR_BYTES: usize = 16;
pub(crate) const UNITS_IN_A_CUBE: u32 = 256;

/// The size of the buffer that a weight is expanded into.
pub fn output_bytes(form: &Form) -> usize {
    form.layout.padded_bytes().next_multiple_of(VECTOR_BYTES)
}

pub(crate) struct Launch {
    pub recipe: Recipe,
    pub units: usize,
    pub stored_words: usize,
    pub output_words: usize,
    /// The fields of the kernel's `Geometry` and `Sections`, in order.
    pub geometry: [u32; 8],
    pub sections: [u32; 5],
}

impl Launch {
    /// Panics unless the weight is packed, and buffers of these sizes hold it and its expansion.
    pub fn of(form: &Form, stored_size: u64, output_size: u64) -> Self {
        assert!(output_size >= output_bytes(form) as u64);
        let layout = &form.layout;
        let lanes = VECTOR_BYTES / layout.dtype.size();
        let is_aligned = !layout.is_padded() || layout.width().is_multiple_of(lanes);
        let recipe = Recipe::of(packed(form), layout.dtype, is_aligned);
        Self::with(Recipe { is_padded: layout.is_padded(), ..recipe }, form, stored_size)
    }

    /// Panics unless a buffer of this size holds the weight.
    pub fn with(recipe: Recipe, form: &Form, stored_size: u64) -> Self {
        assert!(stored_size >= form.byte_len() as u64);
        let (codec, layout) = (packed(form), &form.layout);
        let vectors = output_bytes(form) / VECTOR_BYTES;
        let grid = grid_of(codec).unwrap_or_else(|| Grid::whole(&layout.shape));
        let geometry = [
            vectors,
            layout.shape.num_elements(),
            layout.width(),
            layout.pitch / VECTOR_BYTES,
            grid.width,
            grid.block_height,
            grid.block_width,
            grid.columns(),
        ];
        let word = |byte: usize| (byte / 4) as u32;
        let sections = match codec {
            Codec::Cast(cast) => [word(cast.scales_at()), 0, 0, 0, 0],
            Codec::Blocks(_) => [0; 5],
            Codec::Lossless(it) => [
                0,
                word(it.codes_at()),
                word(it.index_at()),
                word(it.escapes_at()),
                it.min_exponent.into(),
            ],
        };
        Self {
            recipe,
            units: vectors / recipe.vectors_of_a_unit() as usize,
            stored_words: form.byte_len() / 4,
            output_words: output_bytes(form) / 4,
            geometry: geometry.map(|it| it as u32),
            sections,
        }
    }
}

pub(crate) fn packed(form: &Form) -> Codec {
    form.codec().expect("these kernels read only packed weights")
}

fn grid_of(codec: Codec) -> Option<Grid> {
    match codec {
        Codec::Cast(cast) => cast.grid,
        Codec::Lossless(_) | Codec::Blocks(_) => None,
    }
}

/// All that is fixed when the kernel is compiled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Recipe {
    pub input: Input,
    pub scales: Option<Scales>,
    /// `None` for `f32`.
    pub output: Option<Minifloat>,
    pub is_padded: bool,
    /// Whether each vector starts at an element whose index is a multiple of its length.
    pub is_aligned: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Input {
    Cast(Code),
    /// 8-bit integers of values that were rotated in groups of this size.
    Rotated(u32),
    Lossless,
    Blocks(BlockType),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scales {
    pub lie: Lie,
    /// Divisions are most of the kernel's work, so it leaves out those that it can.
    pub rows: Cut,
    pub columns: Cut,
}

/// How the scales of one vector's values lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Lie {
    Shared,
    Consecutive,
    Scattered,
}

/// How an axis of the grid is cut into blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Cut {
    Nowhere,
    Everywhere,
    InBlocks,
}

impl Recipe {
    /// For values of `dtype`, whose size sets how many a unit takes, in rows with no padding.
    pub fn of(codec: Codec, dtype: DType, is_aligned: bool) -> Self {
        let lanes = VECTOR_BYTES / dtype.size();
        let scales = grid_of(codec).map(|grid| {
            let is_in_one_row = is_aligned && grid.width.is_multiple_of(lanes);
            let lie = match grid.block_width {
                _ if grid.scale_count() == 1 => Lie::Shared,
                block if is_in_one_row && block.is_multiple_of(lanes) => Lie::Shared,
                1 if is_in_one_row => Lie::Consecutive,
                _ => Lie::Scattered,
            };
            let cut = |count, block| match (count, block) {
                (1, _) => Cut::Nowhere,
                (_, 1) => Cut::Everywhere,
                _ => Cut::InBlocks,
            };
            Scales {
                lie,
                rows: cut(grid.rows(), grid.block_height),
                columns: cut(grid.columns(), grid.block_width),
            }
        });
        Self {
            input: match codec {
                Codec::Cast(Cast { rotation: Some(group), .. }) => Input::Rotated(group as u32),
                Codec::Cast(cast) => Input::Cast(cast.code),
                Codec::Lossless(_) => Input::Lossless,
                Codec::Blocks(kind) => Input::Blocks(*kind),
            },
            scales,
            output: match dtype {
                DType::BF16 => Some(Minifloat::BF16),
                DType::F16 => Some(Minifloat::F16),
                _ => None,
            },
            is_padded: false,
            is_aligned,
        }
    }

    /// Those of the weight's codebook.
    pub fn points(self) -> Option<&'static [u8]> {
        match self.input {
            Input::Blocks(BlockType { codes: Codes::Codebook(it), .. }) => Some(it.points.bytes()),
            _ => None,
        }
    }

    pub fn lanes(self) -> u32 {
        if self.output.is_some() { 8 } else { 4 }
    }

    /// How many vectors one thread writes. Finding a block's scales takes as long as a vector's
    /// values, so two vectors share that work.
    pub fn vectors_of_a_unit(self) -> u32 {
        if matches!(self.input, Input::Blocks(_)) { 2 } else { 1 }
    }

    /// Whether the values are bf16 ones already, and need no rounding to become so.
    pub fn gives_bf16(self) -> bool {
        self.scales.is_none() && !matches!(self.input, Input::Cast(Code::F16) | Input::Blocks(_))
    }
}
