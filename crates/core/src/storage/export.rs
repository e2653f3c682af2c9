//! Writes weights as safetensors, with cast ones in their narrow type and scales beside them.

use std::collections::HashSet;
use std::io;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, json};

use super::codec::{Cast, Code, Codec, Grid, Source};
use super::convert::BATCH;
use super::replace::replace_entry;
use super::{Element, HostWeight};
use crate::Error;
use crate::error::NewError;
use crate::tensor::{Axes, DType, Layout, Padding, Shape, Strided};

/// A tensor whose bytes are made when its turn comes, so that only one is in memory at a time.
pub struct Exported {
    name: String,
    element: Element,
    shape: Shape,
    bytes: Box<dyn FnOnce() -> io::Result<Vec<u8>>>,
}

impl Exported {
    pub fn new(
        name: String,
        element: Element,
        shape: Shape,
        bytes: impl FnOnce() -> io::Result<Vec<u8>> + 'static,
    ) -> Self {
        Self { name, element, shape, bytes: Box::new(bytes) }
    }

    /// The codes and scales of a weight as `axes` shows it. Returns `None` if it is not cast, or if
    /// it or its scales would be misread.
    pub fn of_cast(name: &str, weight: &Arc<HostWeight>, axes: &Axes) -> Option<Vec<Self>> {
        let Some(Codec::Cast(cast @ Cast { rotation: None, .. })) = weight.form().codec() else {
            return None;
        };
        let stored = weight.layout().shape.clone();
        let shown = Shape::from(axes.arrange(&stored));
        let tensor = |name, element: Element, shape: Shape, read: fn(&HostWeight, Cast) -> _| {
            let (weight, axes, shown) = (weight.clone(), axes.clone(), axes.arrange(&shape).into());
            let layout = Layout::new(shape, element.of_same_size(), Padding::None);
            Self::new(name, element, shown, move || {
                let bytes: io::Result<Vec<u8>> = read(&weight, cast);
                Ok(Strided::new(&layout, &axes).gather(&bytes?, layout.dtype.size()))
            })
        };
        let mut tensors = vec![tensor(name.to_owned(), Element::of(cast.code), stored, codes)];
        let Some(grid) = cast.grid else { return Some(tensors) };

        (axes.order().is_none() || shown.len() == 2).then_some(())?;
        let [counts, block] =
            [[grid.rows(), grid.columns()], [grid.block_height, grid.block_width]]
                .map(|pair| axes.arrange(&pair));
        (Grid::implied_by(&shown, &counts)? == Grid::new(&shown, block[0], block[1]))
            .then_some(())?;
        let shape = [grid.rows(), grid.columns()].into();
        tensors.push(tensor(format!("{name}_scale"), Element::Plain(DType::F32), shape, scales));
        Some(tensors)
    }
}

/// Safetensors has no 4-bit integers, so those get a byte each.
fn codes(weight: &HostWeight, cast: Cast) -> io::Result<Vec<u8>> {
    let codes = weight.fetch(0..cast.code_bytes())?;
    let Code::Int { bits: 4, .. } = cast.code else { return Ok(codes.into_owned()) };
    let mut bytes = Vec::with_capacity(cast.elements);
    for first in (0..cast.elements).step_by(BATCH) {
        let batch = &mut [0.0; BATCH][..BATCH.min(cast.elements - first)];
        cast.code.decode(&codes[first / 2..], first, batch);
        bytes.extend(batch.iter().map(|&value| value as i8 as u8));
    }
    Ok(bytes)
}

fn scales(weight: &HostWeight, cast: Cast) -> io::Result<Vec<u8>> {
    let len = cast.grid.map_or(0, |grid| 4 * grid.scale_count());
    Ok(weight.fetch(cast.scales_at()..cast.scales_at() + len)?.into_owned())
}

pub fn refuse_quantized(path: &Path, weight: &str) -> Error {
    let cause = format!(
        "safetensors cannot hold `{weight}`, which Burn quantized; save the model with `BurnpackStore`"
    );
    Error::file(path, cause)
}

/// The file appears whole or not at all.
pub fn export(path: &Path, mut tensors: Vec<Exported>) -> Result<(), Error> {
    let mut names = HashSet::new();
    if let Some(Exported { name, .. }) = tensors.iter().find(|it| !names.insert(&it.name)) {
        let cause = format!("`{name}` is the name of both a weight and a scale; rename the weight");
        return Err(Error::file(path, cause));
    }
    // This leaves every tensor aligned.
    tensors.sort_by_key(|tensor| std::cmp::Reverse(tensor.element.of_same_size().size()));
    write(path, tensors).map_err(|error| Error::file(path, error))
}

fn write(path: &Path, tensors: Vec<Exported>) -> io::Result<()> {
    let (mut header, mut end) = (Map::new(), 0);
    for Exported { name, element, shape, .. } in &tensors {
        let start = end;
        end += shape.num_elements() * element.of_same_size().size();
        let entry =
            json!({ "dtype": element.name(), "shape": shape[..], "data_offsets": [start, end] });
        header.insert(name.clone(), entry);
    }
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');

    replace_entry(path, |file| {
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;
        tensors.into_iter().try_for_each(|tensor| file.write_all(&(tensor.bytes)()?))
    })
}
