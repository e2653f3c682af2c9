//! What an adapter adds to one weight: `scale × up × down`, as `[outputs, inputs]`. A
//! *difference* has no `down`, and its `up` has the parameter's own shape.

use std::sync::Arc;

use crate::storage::StoredTensor;
use crate::storage::mapping::Rows;

#[derive(Clone)]
pub struct Layer {
    down: Option<StoredTensor>,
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
        let (down, up, base) = (Some(down.clone()), up.clone(), base.cloned());
        let rows = (0..up.shape[0]).map(Some).collect();
        Self { down, up, base, rows, scale, is_flattened, has_inputs_as_rows }
    }

    pub(super) fn of_difference(tensor: &StoredTensor, is_flattened: bool) -> Self {
        let (up, rows) = (tensor.clone(), tensor.shape.first().copied().unwrap_or(1));
        let (rows, has_inputs_as_rows) = ((0..rows).map(Some).collect(), false);
        Self { down: None, up, base: None, rows, scale: 1.0, is_flattened, has_inputs_as_rows }
    }

    pub fn is_difference(&self) -> bool {
        self.down.is_none()
    }

    /// Its first tensor's name in the file. The parts of a split layer share that tensor.
    pub fn name(&self) -> &Arc<str> {
        &self.down.as_ref().unwrap_or(&self.up).name
    }

    /// The shape of the parameter that it fits, with the outputs first.
    pub fn shape(&self) -> Vec<usize> {
        let inner = self.down.as_ref().unwrap_or(&self.up).shape.iter().skip(1).copied();
        [self.rows.len()].into_iter().chain(inner).collect()
    }

    /// Whether both are of one kind, and adapt some of the same outputs.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.is_difference() == other.is_difference()
            && self.rows.iter().zip(&other.rows).any(|(own, other)| own.and(*other).is_some())
    }

    /// As `[rank, inputs]`.
    pub fn down(&self) -> Option<Result<Factor, String>> {
        let down = self.down.as_ref()?;
        Some(finite(down).map(|values| Factor { shape: [down.shape[0], down.shape[1]], values }))
    }

    /// With a row for each output.
    pub fn up(&self) -> Result<Factor, String> {
        let (stored, width) = (finite(&self.up)?, self.up.shape.iter().skip(1).product());
        let mut values = vec![0.0; self.rows.len() * width];
        for (row, into) in self.rows.iter().zip(values.chunks_mut(width)) {
            row.inspect(|row| into.copy_from_slice(&stored[row * width..][..width]));
        }
        Ok(Factor { shape: [self.rows.len(), width], values })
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
