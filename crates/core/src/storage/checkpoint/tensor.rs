//! A tensor of a checkpoint, and the weights that can be made of it without reading it.

use std::collections::HashMap;
use std::sync::Arc;

use super::Element;
use crate::Error;
use crate::error::NewError;
use crate::storage::codec::{BlockType, Cast, Code, Codec, Grid};
use crate::storage::extent::{Extent, Reads};
use crate::storage::region::Region;
use crate::storage::weight::Backing;
use crate::storage::{Form, Host, HostWeight, mxfp4};
use crate::tensor::{DType, Layout, Padding, QuantScheme, Shape};

/// A tensor whose place in its file has been checked.
#[derive(Clone)]
pub struct StoredTensor {
    /// Its name in the file. The parts that a mapping cuts a tensor into all share it.
    pub name: Arc<str>,
    pub shape: Shape,
    /// Its element type, or the name of a type that cannot be used.
    pub element: Result<Element, String>,
    pub(in crate::storage) region: Region,
    /// Present if a mapping has moved its rows, and its scale's with them.
    pub(super) scale: Option<Arc<Scale>>,
    /// The size of the groups, if ComfyUI's note says that its values were rotated.
    pub(super) rotation: Option<usize>,
    /// Present if `region` has only the codes of MXFP4 blocks.
    pub(super) exponents: Option<Region>,
}

/// What multiplies a weight in fp8 or integers.
pub(super) struct Scale {
    pub tensor: StoredTensor,
    pub dtype: DType,
    pub grid: Grid,
}

impl StoredTensor {
    pub(super) fn new(
        name: &str,
        shape: Shape,
        element: Result<Element, String>,
        region: Region,
    ) -> Self {
        Self {
            name: name.into(),
            shape,
            element,
            region,
            scale: None,
            rotation: None,
            exponents: None,
        }
    }

    /// Its size in the file.
    pub fn file_bytes(&self) -> u64 {
        self.region.len() + self.exponents.as_ref().map_or(0, Region::len)
    }

    /// Whether it is in fp8 or i8, which stand for floats with the help of a scale.
    pub fn is_coded(&self) -> bool {
        self.element.as_ref().is_ok_and(|element| element.code().is_some())
    }

    /// Makes a weight of it, which is read as floats of `layout`. `blocks` are the sizes that the
    /// checkpoint declares for scales. The error says what is wrong with this tensor.
    pub fn as_weight(
        &self,
        layout: Layout,
        scale: Option<&Self>,
        blocks: &[[usize; 2]],
        reads: &Arc<Reads>,
    ) -> Result<HostWeight, String> {
        let element =
            self.element.clone().map_err(|it| format!("has the unsupported type {it}"))?;
        let mut extents = vec![self.extent(self.region.clone(), element.of_same_size(), reads)];
        let codec = match (element, element.code()) {
            (_, Some(code)) => {
                let scale = self.scale(&layout.shape, scale, blocks)?;
                if scale.is_none() && code == Code::I8 {
                    return Err("is i8 and has no scale, so its parameter cannot hold it".into());
                }
                extents[0] = extents[0].as_bytes();
                extents.extend(scale.as_deref().map(|Scale { tensor, dtype, .. }| {
                    tensor.extent(tensor.region.clone(), *dtype, reads)
                }));
                let (elements, grid) = (layout.shape.num_elements(), scale.map(|it| it.grid));
                let unfit = |&group: &usize| {
                    !layout.width().is_multiple_of(group) || grid.is_some_and(|it| it.columns() > 1)
                };
                if let Some(group) = self.rotation.filter(unfit) {
                    return Err(format!(
                        "is rotated in groups of {group}, which do not fit its rows or its scales"
                    ));
                }
                Codec::Cast(Cast { code, grid, elements, rotation: self.rotation })
            }
            (Element::Blocks(kind), _) => {
                extents[0].exponents = self.exponents.clone();
                Codec::Blocks(kind)
            }
            (Element::Plain(dtype), _) if dtype.is_float() => {
                return Ok(HostWeight::new(Form::plain(layout), Backing::File(extents)));
            }
            _ => return Err(element.cannot_be_held()),
        };
        if !Codec::serves(&layout) {
            return Err(format!("cannot be expanded to {} at its size", layout.dtype.name()));
        }
        Ok(HostWeight::new(Form::packed(layout, codec), Backing::File(extents)))
    }

    /// The scale that has followed its rows, or else `beside`, for a weight of `shape`.
    pub(super) fn scale(
        &self,
        shape: &Shape,
        beside: Option<&Self>,
        blocks: &[[usize; 2]],
    ) -> Result<Option<Arc<Scale>>, String> {
        let (None, Some(tensor)) = (&self.scale, beside) else { return Ok(self.scale.clone()) };
        let Self { name, shape: counts, element, .. } = tensor;
        let dtype = element.iter().map(|it| it.of_same_size()).find(|it| it.is_float());
        let dtype = dtype.ok_or_else(|| format!("has a scale `{name}` that is no float"))?;
        let grid = Grid::declared(shape, counts, blocks).or(Grid::implied_by(shape, counts));
        let grid = grid.ok_or_else(|| {
            format!("has shape {}, which its scale `{name}` of {counts} does not fit", self.shape)
        })?;
        Ok(Some(Arc::new(Scale { tensor: tensor.clone(), dtype, grid })))
    }

    /// Reads all its values as `f32`.
    pub(in crate::storage) fn values(
        &self,
        scale: Option<&Self>,
        blocks: &[[usize; 2]],
    ) -> Result<Vec<f32>, String> {
        const PIECE: usize = 1 << 20;
        if self.shape.num_elements() == 0 {
            return Ok(Vec::new());
        }
        let layout = Layout::new(self.shape.clone(), DType::F32, Padding::None);
        let weight = self.as_weight(layout, scale, blocks, &Reads::in_pieces_of(PIECE));
        let weight = weight.map_err(|problem| format!("`{}` {problem}", self.name))?;
        let data = weight.to_data().map_err(|error| error.to_string())?;
        Ok(data.bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect())
    }

    pub fn as_quantized(
        &self,
        scheme: QuantScheme,
        padding: Padding,
        host: &Host,
    ) -> Result<HostWeight, String> {
        let form = Form::quantized(self.shape.clone(), scheme, padding);
        let len = self.region.len();
        let form = form.filter(|form| form.stored_bytes() == len).ok_or(
            "is quantized in a layout that cannot be read in place; load it through `BurnpackStore`",
        )?;
        let [values, scales] = [0, 1].map(|part| &form.parts[part].layout);
        let scales_region = Region::joined([(&self.region, values.data_bytes() as u64..len)]);
        let extents = vec![
            self.extent(self.region.clone(), values.dtype, &host.reads),
            self.extent(scales_region, scales.dtype, &host.reads),
        ];
        Ok(HostWeight::new(form, Backing::File(extents)))
    }

    fn extent(&self, region: Region, dtype: DType, reads: &Arc<Reads>) -> Extent {
        Extent::new(self.name.clone(), region, dtype, reads.clone())
    }

    pub fn bytes(&self) -> Result<Vec<u8>, Error> {
        self.bytes_from(0, u64::MAX)
    }

    fn bytes_from(&self, start: u64, most: u64) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; most.min(self.region.len() - start) as usize];
        let read = self.region.read(start, &mut bytes);
        read.map(|()| bytes).map_err(|error| Error::checkpoint(&self.region.file().path, error))
    }

    pub(super) fn equals(&self, other: &Self) -> Result<bool, Error> {
        const STEP: u64 = 1 << 20;
        let len = self.region.len();
        if (&self.shape, &self.element, len) != (&other.shape, &other.element, other.region.len())
            || self.exponents.is_some()
        {
            return Ok(false);
        }
        for start in (0..len).step_by(STEP as usize) {
            if self.bytes_from(start, STEP)? != other.bytes_from(start, STEP)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// Makes each `_blocks` tensor of MXFP4 codes one of floats, which takes in the `_scales` beside it.
pub(super) fn join_mxfp4(tensors: &mut HashMap<String, StoredTensor>) {
    let is_bytes = |it: &StoredTensor| it.element == Ok(Element::Plain(DType::U8));
    let stems = tensors.keys().filter_map(|key| key.strip_suffix("_blocks").map(str::to_owned));
    for stem in Vec::from_iter(stems) {
        let [key, scales_key] = ["_blocks", "_scales"].map(|ending| format!("{stem}{ending}"));
        let (codes, Some(scales)) = (&tensors[&key], tensors.get(&scales_key)) else { continue };
        let Some((&blocks, outer)) = scales.shape.split_last() else { continue };
        if is_bytes(codes)
            && is_bytes(scales)
            && *codes.shape == [outer, &[blocks, mxfp4::CODE_BYTES]].concat()
        {
            let joined = StoredTensor {
                shape: [outer, &[blocks * 2 * mxfp4::CODE_BYTES]].concat().into(),
                element: Ok(Element::Blocks(&BlockType::MXFP4)),
                exponents: Some(scales.region.clone()),
                ..codes.clone()
            };
            tensors.remove(&scales_key);
            tensors.insert(key, joined);
        }
    }
}
