//! Stores weights that cannot be read from a checkpoint: in RAM up to the host budget, then in a
//! spill file.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::Arc;

use super::codec::{Code, Packed, Target};
use super::extent::Extent;
use super::file::SourceFile;
use super::quota::Reservation;
use super::region::Region;
use super::weight::Backing;
use super::{Form, Host, HostWeight, Pages, Part};
use crate::Error;
use crate::error::NewError;
use crate::size::Rounded;
use crate::tensor::{DType, Padding, Shape};

/// Puts one model's weights in host memory or in a spill file.
pub struct WeightStore {
    host: Arc<Host>,
    padding: Padding,
    /// The elements that are yet to come.
    expected: u64,
    spill: Option<Arc<SourceFile>>,
    /// For the weight that is being packed.
    buffer: Option<Pages>,
}

impl WeightStore {
    pub fn new(host: Arc<Host>, padding: Padding, expected: u64) -> Self {
        Self { host, padding, expected, spill: None, buffer: None }
    }

    /// Whether [`store`](Self::store) takes a quantized tensor of `len` bytes, as not every layout
    /// is understood.
    pub fn understands(&self, shape: Shape, dtype: DType, len: usize) -> bool {
        self.form_of(shape, dtype, len).is_some()
    }

    fn form_of(&self, shape: Shape, dtype: DType, len: usize) -> Option<Form> {
        Form::of(shape, dtype, self.padding).filter(|form| form.stored_bytes() == len as u64)
    }

    /// The tensor must have at least one element.
    pub fn store(
        &mut self,
        name: &str,
        shape: Shape,
        dtype: DType,
        bytes: &[u8],
    ) -> Result<HostWeight, Error> {
        let Some(form) = self.form_of(shape.clone(), dtype, bytes.len()) else {
            return Err(Error::load(format_args!(
                "{name} has {} bytes, which is no {dtype:?} tensor of shape {shape}",
                bytes.len()
            )));
        };
        let mut rest = bytes;
        let split = |part: &Part| rest.split_off(..part.layout.data_bytes()).expect("sizes agree");
        let parts: Vec<_> = form.parts.iter().map(split).collect();
        let Some(reservation) = self.reserve(&form) else { return self.spill(name, form, &parts) };

        let mut pages = self
            .host
            .pages(form.byte_len(), Some(reservation))
            .map_err(|source| Error::HostMemory { weight: name.to_owned(), source })?;
        for (Part { start, layout }, bytes) in form.parts.iter().zip(parts) {
            let rows = bytes.chunks_exact(layout.row_bytes());
            for (row, padded) in rows.zip(pages[*start..].chunks_exact_mut(layout.pitch)) {
                padded[..row.len()].copy_from_slice(row);
            }
        }
        Ok(HostWeight::new(form, Backing::Memory(Arc::new(pages))))
    }

    /// Packs a plain weight. Returns `None` if it is better left as it is.
    pub fn pack(
        &mut self,
        name: &str,
        weight: &HostWeight,
        target: Target,
    ) -> Result<Option<HostWeight>, Error> {
        let Some(form) = target.expected_form(weight.layout()) else { return Ok(None) };
        // A file that has the narrow type already needs no second copy.
        if let (Some(extent), Target::Cast(code, None)) = (weight.extent(), target)
            && matches!((extent.dtype, code), (DType::F16, Code::F16) | (DType::BF16, Code::BF16))
        {
            return Ok(Some(HostWeight::new(form, Backing::File(vec![extent.as_bytes()]))));
        }
        let values = weight.values(&mut self.buffer).map_err(Error::load)?;
        let packed = target.pack(weight.layout(), values);
        let packed = packed.map_err(|source| Error::HostMemory { weight: name.into(), source })?;
        let Some(Packed { form, pages, saturated }) = packed else { return Ok(None) };

        let kept = match self.reserve(&form) {
            Some(room) => {
                HostWeight::new(form, Backing::Memory(Arc::new(self.host.adopt(pages.under(room)))))
            }
            None => {
                let parts: Vec<_> =
                    form.parts.iter().map(|it| &pages[it.start..it.end()]).collect();
                self.spill(name, form, &parts)?
            }
        };
        Ok(Some(HostWeight { saturated, ..kept }))
    }

    fn reserve(&mut self, form: &Form) -> Option<Reservation> {
        self.expected = self.expected.saturating_sub(form.layout.shape.num_elements() as u64);
        self.host.quota.reserve(form.byte_len() as u64)
    }

    /// `parts` has the unpadded bytes of each of the form's.
    fn spill(&mut self, name: &str, form: Form, parts: &[&[u8]]) -> Result<HostWeight, Error> {
        let folder = self.host.spill_folder();
        let weights_to_come = 1.0 + self.expected as f64 / form.layout.shape.num_elements() as f64;
        let to_come = (weights_to_come * form.stored_bytes() as f64) as u64;
        let extents = self.spill_file(&folder, to_come).and_then(|spill| {
            let append = |(part, bytes): (&Part, &&[u8])| {
                let region = Region::new(spill.clone(), spill.append(bytes)?, bytes.len() as u64);
                let (name, reads) = (name.trim_matches('`').into(), self.host.reads.clone());
                Ok(Extent::new(name, region, part.layout.dtype, reads))
            };
            form.parts.iter().zip(parts).map(append).collect()
        });
        let extents = extents.map_err(|source| Error::Spill { folder, source })?;
        Ok(HostWeight::new(form, Backing::File(extents)))
    }

    fn spill_file(&mut self, folder: &Path, to_come: u64) -> io::Result<Arc<SourceFile>> {
        if let Some(spill) = &self.spill {
            return Ok(spill.clone());
        }
        let spill = SourceFile::private(create_spill_file(folder, to_come)?, folder);
        Ok(self.spill.insert(Arc::new(spill)).clone())
    }
}

/// It has no name, so no other run can open it, and not even a kill leaves it behind.
pub(super) fn create_spill_file(folder: &Path, needed: u64) -> io::Result<File> {
    std::fs::create_dir_all(folder)?;
    let free = fs4::available_space(folder)?;
    if free < needed {
        let cause = format!("{} are needed and {} are free", Rounded(needed), Rounded(free));
        return Err(io::Error::new(io::ErrorKind::StorageFull, cause));
    }
    tempfile::tempfile_in(folder)
}
