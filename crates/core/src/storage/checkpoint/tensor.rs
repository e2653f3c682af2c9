//! A tensor of a checkpoint, and the weights that can be made of it without reading it.

use std::sync::Arc;

use super::Element;
use crate::Error;
use crate::error::NewError;
use crate::storage::codec::{Cast, Code, Codec, Grid};
use crate::storage::extent::Extent;
use crate::storage::file::SourceFile;
use crate::storage::weight::Backing;
use crate::storage::{Form, Host, HostWeight};
use crate::tensor::{DType, Layout, Padding, QuantScheme, Shape};

/// A tensor whose place in its file has been checked.
#[derive(Clone)]
pub struct StoredTensor {
    /// As the file has it.
    pub name: Arc<str>,
    pub shape: Shape,
    /// Or the name of a type that cannot be used.
    pub element: Result<Element, String>,
    pub(super) file: Arc<SourceFile>,
    pub(super) offset: u64,
    pub(super) len: u64,
}

impl StoredTensor {
    /// Whether it is in fp8 or i8, which stand for floats with the help of a scale.
    pub fn is_coded(&self) -> bool {
        self.element.as_ref().is_ok_and(|element| element.code().is_some())
    }

    /// A weight of as many elements, which is read as floats of `layout`. `blocks` are the sizes
    /// that the checkpoint declares for scales. The error says what is wrong with this tensor.
    pub fn as_weight(
        &self,
        layout: Layout,
        scale: Option<&Self>,
        blocks: &[[usize; 2]],
        host: &Host,
    ) -> Result<HostWeight, String> {
        let element = self.element.clone()?;
        match (element, element.code()) {
            (_, Some(code)) => self.as_cast(layout, code, scale, blocks, host),
            (Element::Plain(dtype), _) if dtype.is_float() => Ok(HostWeight::new(
                Form::plain(layout),
                Backing::File(vec![self.extent(0, dtype, host)]),
            )),
            _ => Err(element.cannot_be_held()),
        }
    }

    fn as_cast(
        &self,
        layout: Layout,
        code: Code,
        scale: Option<&Self>,
        blocks: &[[usize; 2]],
        host: &Host,
    ) -> Result<HostWeight, String> {
        let (mut extents, mut grid) = (vec![self.extent(0, DType::U8, host)], None);
        if let Some(scale @ Self { name, shape, element, .. }) = scale {
            let dtype = element.iter().map(|it| it.of_same_size()).find(|it| it.is_float());
            let dtype = dtype.ok_or_else(|| format!("has a scale `{name}` that is no float"))?;
            let declared = Grid::declared(&layout.shape, shape, blocks);
            grid = Some(declared.or(Grid::implied_by(&layout.shape, shape)).ok_or_else(|| {
                format!(
                    "has shape {}, which its scale `{name}` of {shape} does not fit",
                    self.shape
                )
            })?);
            extents.push(scale.extent(0, dtype, host));
        } else if code == Code::I8 {
            return Err("is i8 and has no scale, so its parameter cannot hold it".to_owned());
        }
        if !Codec::serves(&layout) {
            return Err(format!("cannot be expanded to {} at its size", layout.dtype.name()));
        }
        let cast = Cast { code, grid, elements: layout.shape.num_elements() };
        Ok(HostWeight::new(Form::packed(layout, Codec::Cast(cast)), Backing::File(extents)))
    }

    pub fn as_quantized(
        &self,
        scheme: QuantScheme,
        padding: Padding,
        host: &Host,
    ) -> Result<HostWeight, String> {
        let form = Form::quantized(self.shape.clone(), scheme, padding);
        let form = form.filter(|form| form.stored_bytes() == self.len).ok_or(
            "is quantized in a layout that cannot be read in place; load it through `BurnpackStore`",
        )?;
        let [values, scales] = [0, 1].map(|part| &form.parts[part].layout);
        let extents = vec![
            self.extent(0, values.dtype, host),
            self.extent(values.data_bytes() as u64, scales.dtype, host),
        ];
        Ok(HostWeight::new(form, Backing::File(extents)))
    }

    fn extent(&self, skipped: u64, dtype: DType, host: &Host) -> Extent {
        let place = (self.file.clone(), self.offset + skipped);
        Extent::new(self.name.clone(), place, dtype, host.reads.clone())
    }

    pub fn bytes(&self) -> Result<Vec<u8>, Error> {
        self.bytes_from(0, self.len)
    }

    fn bytes_from(&self, start: u64, most: u64) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; most.min(self.len - start) as usize];
        let read = self.file.read(self.offset + start, &mut bytes);
        read.map(|()| bytes).map_err(|error| Error::checkpoint(&self.file.path, error))
    }

    pub(super) fn equals(&self, other: &Self) -> Result<bool, Error> {
        const STEP: u64 = 1 << 20;
        if (&self.shape, &self.element, self.len) != (&other.shape, &other.element, other.len) {
            return Ok(false);
        }
        for start in (0..self.len).step_by(STEP as usize) {
            if self.bytes_from(start, STEP)? != other.bytes_from(start, STEP)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
