//! What an adapter adds to one weight: `scale × up × down`, as `[outputs, inputs]`.

use std::sync::Arc;

use crate::storage::StoredTensor;
use crate::storage::mapping::Rows;

#[derive(Clone)]
pub struct Layer {
    down: StoredTensor,
    up: StoredTensor,
    base: Option<StoredTensor>,
    /// For each output, its row of `up`, if it has one.
    rows: Vec<Option<usize>>,
    pub scale: f64,
    /// Whether its key has underscores in place of dots.
    pub is_flattened: bool,
    /// Whether a checkpoint holds the weight as `[inputs, outputs]`, as it does a table.
    pub has_inputs_as_rows: bool,
}

/// A row-major matrix.
pub struct Factor {
    pub shape: [usize; 2],
    pub values: Vec<f32>,
}

impl Layer {
    /// The factors must be matrices that fit each other.
    pub(super) fn new(
        [down, up]: [&StoredTensor; 2],
        base: Option<&StoredTensor>,
        scale: f64,
        is_flattened: bool,
        has_inputs_as_rows: bool,
    ) -> Self {
        let (down, up, base) = (down.clone(), up.clone(), base.cloned());
        let rows = (0..up.shape[0]).map(Some).collect();
        Self { down, up, base, rows, scale, is_flattened, has_inputs_as_rows }
    }

    /// Its first factor's name in the file. The parts of a split layer share that factor.
    pub fn name(&self) -> &Arc<str> {
        &self.down.name
    }

    /// The inputs and outputs of the weight that it fits.
    pub fn shape(&self) -> [usize; 2] {
        [self.down.shape[1], self.rows.len()]
    }

    /// Whether both adapt some of the same outputs.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.rows.iter().zip(&other.rows).any(|(own, other)| own.and(*other).is_some())
    }

    /// As `[rank, inputs]`.
    pub fn down(&self) -> Result<Factor, String> {
        Ok(Factor { shape: [self.down.shape[0], self.down.shape[1]], values: finite(&self.down)? })
    }

    /// As `[outputs, rank]`.
    pub fn up(&self) -> Result<Factor, String> {
        let (stored, rank) = (finite(&self.up)?, self.up.shape[1]);
        let mut values = vec![0.0; self.rows.len() * rank];
        for (row, into) in self.rows.iter().zip(values.chunks_mut(rank)) {
            row.inspect(|row| into.copy_from_slice(&stored[row * rank..][..rank]));
        }
        Ok(Factor { shape: [self.rows.len(), rank], values })
    }

    /// The name and values of the copy that the file has of the weight itself.
    pub fn base(&self) -> Result<Option<(&str, Vec<f32>)>, String> {
        self.base.as_ref().map(|it| Ok((&*it.name, it.values(None, &[])?))).transpose()
    }
}

/// A factor's values. One NaN or infinity among them would spoil every output.
fn finite(factor: &StoredTensor) -> Result<Vec<f32>, String> {
    let values = factor.values(None, &[])?;
    let is_finite = values.iter().all(|value| value.is_finite());
    is_finite
        .then_some(values)
        .ok_or_else(|| format!("`{}` has values that are not finite", factor.name))
}

impl Rows for Layer {
    fn is_flattened(&self) -> bool {
        self.is_flattened
    }

    fn row_count(&self) -> Result<usize, String> {
        match self.has_inputs_as_rows || self.base.is_some() {
            true => Err("adapts a table, a head or a weight that is stored transposed".to_owned()),
            false => Ok(self.rows.len()),
        }
    }

    fn with_rows(&self, rows: &[usize]) -> Result<Self, String> {
        Ok(Self { rows: rows.iter().map(|&row| self.rows[row]).collect(), ..self.clone() })
    }

    /// Each part stays a layer, which leaves the other parts' outputs alone.
    fn joined(parts: Vec<(Option<Self>, usize)>) -> Result<Vec<Self>, String> {
        let (total, mut start) = (parts.iter().map(|(_, count)| count).sum(), 0);
        let place = |(part, count): (Option<Self>, usize)| {
            let (mut rows, own) = (vec![None; total], start..start + count);
            start += count;
            rows[own].copy_from_slice(&part.as_ref()?.rows);
            Some(Self { rows, ..part? })
        };
        Ok(parts.into_iter().filter_map(place).collect())
    }
}
