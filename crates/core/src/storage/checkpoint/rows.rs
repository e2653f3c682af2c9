//! Makes tensors of other tensors' rows, for a mapping. Scales follow the rows that they multiply.

use std::collections::{HashMap, HashSet};
use std::ptr;
use std::sync::Arc;

use super::tensor::Scale;
use super::{Catalog, Element, Scales, StoredTensor};
use crate::storage::Mapping;
use crate::storage::codec::Grid;
use crate::storage::mapping::Rows;
use crate::storage::region::Region;
use crate::tensor::{DType, Shape};

/// A tensor, with the scale that lies beside it if its rows have not moved.
#[derive(Clone)]
struct Item<'a> {
    tensor: StoredTensor,
    beside: Option<&'a StoredTensor>,
    blocks: &'a [[usize; 2]],
}

/// The catalog's tensors by their new keys.
pub(super) fn mapped(
    catalog: &Catalog,
    mapping: &Mapping,
) -> Result<HashMap<String, StoredTensor>, String> {
    let (scales, blocks) = (Scales::of(catalog), &*catalog.quantization.blocks);
    let mut items = Vec::from_iter(catalog.tensors.iter().map(|(key, tensor)| {
        let beside = scales.applied_to((key, tensor));
        (key.clone(), Item { tensor: tensor.clone(), beside, blocks })
    }));
    items.sort_by(|a, b| a.0.cmp(&b.0));
    let scales_of = |items: &[(String, Item)]| -> HashSet<Arc<str>> {
        items.iter().filter_map(|(_, item)| Some(item.beside?.name.clone())).collect()
    };
    let before = scales_of(&items);
    let items = mapping.apply(items)?;
    let followed = &before - &scales_of(&items);

    let mut tensors = HashMap::new();
    for (key, Item { tensor, .. }) in items {
        let name = tensor.name.clone();
        if !followed.contains(&name)
            && let Some(other) = tensors.insert(key.clone(), tensor)
        {
            return Err(format!(
                "the mapping gives both `{name}` and `{}` the name `{key}`",
                other.name
            ));
        }
    }
    Ok(tensors)
}

impl Rows for Item<'_> {
    fn is_flattened(&self) -> bool {
        false
    }

    fn row_count(&self) -> Result<usize, String> {
        let StoredTensor { shape, element, exponents, .. } = &self.tensor;
        match element.clone().map_err(|name| format!("has the unsupported type {name}"))? {
            _ if shape.is_empty() || shape.num_elements() == 0 => Err("has no rows".to_owned()),
            _ if exponents.is_some() => Err("is in MXFP4, with its scales apart".to_owned()),
            Element::Plain(DType::QFloat(_)) => Err("was quantized by Burn".to_owned()),
            Element::Blocks(kind) if shape.len() == 1 => Err(format!("is a vector in {kind:?}")),
            _ => Ok(shape[0]),
        }
    }

    fn with_rows(&self, rows: &[usize]) -> Result<Self, String> {
        gather(&[(self, rows)])
    }

    fn joined(parts: Vec<(Option<Self>, usize)>) -> Result<Vec<Self>, String> {
        let rows = Vec::from_iter(parts.iter().map(|(_, count)| Vec::from_iter(0..*count)));
        let present = parts.iter().zip(&rows).enumerate().map(|(index, ((part, _), rows))| {
            Ok((part.as_ref().ok_or(format!("lacks its part number {}", index + 1))?, &**rows))
        });
        Ok(vec![gather(&present.collect::<Result<Vec<_>, String>>()?)?])
    }
}

impl Item<'_> {
    fn scale(&self) -> Result<Option<Arc<Scale>>, String> {
        let (Self { tensor, beside, blocks }, shape) = (self, &self.tensor.shape);
        if let Some(it) = beside.filter(|it| Grid::contradicts(shape, &it.shape, blocks)) {
            return Err(format!(
                "has a scale `{}` that does not fit blocks of {blocks:?}",
                it.name
            ));
        }
        tensor.scale(shape, *beside, blocks)
    }
}

/// These rows of each item, one after another.
fn gather<'a>(parts: &[(&Item<'a>, &[usize])]) -> Result<Item<'a>, String> {
    let Item { tensor: first, blocks, .. } = parts[0].0;
    let scales = parts.iter().map(|(item, _)| item.scale()).collect::<Result<Vec<_>, _>>()?;
    let kind_of = |index: usize| {
        let StoredTensor { element, shape, rotation, .. } = &parts[index].0.tensor;
        let scale = scales[index].as_ref().map(|it| (it.dtype, it.grid.block_width));
        (element, &shape[1..], rotation, scale)
    };
    if let Some(odd) = (1..parts.len()).find(|&index| kind_of(index) != kind_of(0)) {
        let (first, odd) = (&first.name, &parts[odd].0.tensor.name);
        return Err(format!(
            "has parts `{first}` and `{odd}` that differ in type, width or scales"
        ));
    }
    let rows =
        || parts.iter().enumerate().flat_map(|(part, it)| it.1.iter().map(move |&row| (part, row)));
    let mut shape = first.shape.clone();
    shape[0] = rows().count();
    let region = Region::joined(rows().map(|(part, index)| {
        let StoredTensor { region, shape, .. } = &parts[part].0.tensor;
        row(region, shape[0], index)
    }));
    let scales = Vec::from_iter(scales.iter().flatten());
    let scale = (!scales.is_empty())
        .then(|| gather_scales(&shape, rows().map(|(part, row)| (&**scales[part], row))));
    let tensor = StoredTensor { shape, region, scale: scale.map(Arc::new), ..first.clone() };
    Ok(Item { tensor, beside: None, blocks })
}

/// The scale for a weight of `shape`, in blocks as high as its rows allow. Each row comes with the
/// scale and the index that it had.
fn gather_scales<'a>(shape: &Shape, rows: impl Iterator<Item = (&'a Scale, usize)>) -> Scale {
    let rows = Vec::from_iter(rows.map(|(scale, row)| (scale, row / scale.grid.block_height)));
    let is_same = |a: (&Scale, usize), b: (&Scale, usize)| ptr::eq(a.0, b.0) && a.1 == b.1;
    let changes = (1..rows.len()).filter(|&row| !is_same(rows[row - 1], rows[row]));
    let height = changes.reduce(greatest_common_divisor).unwrap_or(rows.len());
    let Scale { tensor, dtype, grid } = rows[0].0;
    let grid = Grid::new(shape, height, grid.block_width);
    let picked = rows.iter().step_by(height);
    let region =
        Region::joined(picked.map(|(it, index)| row(&it.tensor.region, it.grid.rows(), *index)));
    let shape = [grid.rows(), grid.columns()].into();
    Scale { tensor: StoredTensor { shape, region, ..tensor.clone() }, dtype: *dtype, grid }
}

fn row(region: &Region, count: usize, index: usize) -> (&Region, std::ops::Range<u64>) {
    let (len, index) = (region.len() / count as u64, index as u64);
    (region, index * len..(index + 1) * len)
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
