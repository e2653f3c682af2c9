//! Chooses the variant and the arguments of a product with a packed weight.

use burn_offload_core::storage::Form;
use burn_offload_core::tensor::DType;
use burn_offload_kernels::WeightLayout;

use crate::recipe::{Launch, Recipe, UNITS_IN_A_CUBE, packed};

/// With more rows, a unit's sums no longer fit its registers.
pub const MAX_ROWS: usize = 8;
/// The values in a run of a piece.
pub(crate) const LANES: u32 = 8;
/// The units that share one output's sum.
pub(crate) const TEAM: u32 = 32;
pub(crate) const TEAMS: u32 = UNITS_IN_A_CUBE / TEAM;

pub(crate) struct Product {
    /// With the units of the product, and the words of its output.
    pub launch: Launch,
    pub input_words: usize,
    /// The fields of the kernel's `Matrix`, in order.
    pub matrix: [u32; 5],
}

impl Product {
    /// Panics unless buffers of these sizes hold the packed weight, the input and the output.
    pub fn of(form: &Form, layout: &WeightLayout, rows: usize, sizes: [u64; 3]) -> Self {
        let ([inputs, outputs], [stored_size, input_size, output_size]) = (layout.shape, sizes);
        let [input_words, output_words] = [rows * inputs, rows * outputs];
        assert!(layout.is_readable() && (1..=MAX_ROWS).contains(&rows));
        assert!(input_size >= 4 * input_words as u64 && output_size >= 4 * output_words as u64);

        let lengths = [layout.first, layout.pitch(), layout.width()];
        let is_aligned = lengths.iter().all(|it| it.is_multiple_of(LANES as usize));
        // A type of 16 bits makes runs of `LANES`. The values are not rounded to it.
        let recipe = Recipe::of(packed(form), DType::BF16, is_aligned);
        let pieces = layout.width().div_ceil(piece_len(recipe) as usize);
        let teams = match layout.runs_along_inputs() {
            true => outputs,
            false => rows * pieces.next_multiple_of(TEAMS as usize),
        };
        let units = teams * TEAM as usize;
        Self {
            launch: Launch { units, output_words, ..Launch::with(recipe, form, stored_size) },
            input_words,
            matrix: [layout.first, layout.pitch(), inputs, outputs, pieces].map(|it| it as u32),
        }
    }
}

pub(crate) fn piece_len(recipe: Recipe) -> u32 {
    LANES * recipe.vectors_of_a_unit()
}
