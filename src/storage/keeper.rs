//! The host budget, and how weights that are in no usable file are put to rest within it.

use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use burn_backend::TensorData;

use super::extent::{Extent, Reads};
use super::file::SourceFile;
use super::ledger::Ledger;
use super::system::{HostMemory, default_spill_folder};
use super::weight::Rest;
use super::{HostWeight, Layout, Padding, Pages};
use crate::size::Rounded;
use crate::{Error, OffloadConfig};

/// Files are read in pieces of this size, unless the budget is too small for that many of them.
const LARGEST_PIECE: u64 = 4 << 20;
const PIECES_IN_A_BUDGET: u64 = 128;

/// One `Offload`'s share of the host.
pub(crate) struct Host {
    pub budget: u64,
    /// For whole weights. It leaves out the staging ring and the readers' buffers.
    pub ledger: Arc<Ledger>,
    pub reads: Arc<Reads>,
    spill_folder: Option<PathBuf>,
}

impl Host {
    pub const SMALLEST_BUDGET: u64 = 8 << 20;
    pub const STAGING_SLOTS: usize = 32;
    pub const MOST_READERS: usize = 12;
    const PIECES_AT_WORK: u64 = (Self::STAGING_SLOTS + Self::MOST_READERS) as u64;
    pub const LARGEST_WORKSPACE: u64 = Self::PIECES_AT_WORK * LARGEST_PIECE;

    pub fn new(config: &OffloadConfig) -> Result<Arc<Self>, Error> {
        let HostMemory { total, available } = HostMemory::now();
        let budget = match config.host_budget {
            Some(size) => size.resolve(Some(total)).expect("the total is known"),
            None => (available / 4 * 3).min(total / 2).max(Self::SMALLEST_BUDGET),
        };
        if let Some(size) = config.host_budget.filter(|_| budget > total) {
            return Err(Error::LargerThanHost { size, host_bytes: total });
        }
        let piece = 1 << (budget / PIECES_IN_A_BUDGET).clamp(64, LARGEST_PIECE).ilog2();
        Ok(Arc::new(Self {
            budget,
            ledger: Ledger::new(budget.saturating_sub(Self::PIECES_AT_WORK * piece)),
            reads: Reads::in_pieces_of(piece as usize),
            spill_folder: config.spill_folder.clone(),
        }))
    }
}

/// Puts one model's weights in memory while the budget lasts, and the rest in a spill file.
pub(crate) struct Keeper {
    host: Arc<Host>,
    padding: Padding,
    /// The elements that are yet to come.
    expected: u64,
    spill: Option<Arc<SourceFile>>,
}

impl Keeper {
    pub fn new(host: Arc<Host>, padding: Padding, expected: u64) -> Self {
        Self { host, padding, expected, spill: None }
    }

    /// `data` must have at least one element.
    pub fn keep(&mut self, name: &str, data: &TensorData) -> Result<HostWeight, Error> {
        let layout = Layout::new(data.shape.clone(), data.dtype, self.padding);
        let elements = data.as_bytes();
        if elements.len() != layout.data_bytes() {
            let (found, shape, dtype) = (elements.len(), &layout.shape, data.dtype);
            return Err(Error::load(format_args!(
                "{name} has {found} bytes, which is no {dtype:?} tensor of shape {shape}"
            )));
        }
        let to_come = self.expected.max(data.num_elements() as u64) * data.dtype.size() as u64;
        self.expected = self.expected.saturating_sub(data.num_elements() as u64);

        let Some(reservation) = self.host.ledger.reserve(layout.padded_bytes() as u64) else {
            let folder = self.host.spill_folder.clone().unwrap_or_else(default_spill_folder);
            let spilled = self.spill(&folder, name, data, to_come);
            let extent = spilled.map_err(|source| Error::Spill { folder, source })?;
            return Ok(HostWeight { layout, rest: Rest::File(extent) });
        };
        let mut pages = Pages::new(layout.padded_bytes(), Some(reservation))
            .map_err(|source| Error::HostMemory { weight: name.to_owned(), source })?;
        let rows = elements.chunks_exact(layout.row_bytes());
        for (row, padded) in rows.zip(pages.chunks_exact_mut(layout.pitch)) {
            padded[..row.len()].copy_from_slice(row);
        }
        Ok(HostWeight { layout, rest: Rest::Memory(Arc::new(pages)) })
    }

    fn spill(
        &mut self,
        folder: &Path,
        name: &str,
        data: &TensorData,
        to_come: u64,
    ) -> io::Result<Extent> {
        let spill = match &self.spill {
            Some(spill) => spill,
            None => {
                std::fs::create_dir_all(folder)?;
                let free = fs4::available_space(folder)?;
                if free < to_come {
                    let cause =
                        format!("{} are needed and {} are free", Rounded(to_come), Rounded(free));
                    return Err(io::Error::new(io::ErrorKind::StorageFull, cause));
                }
                // It has no name, so no other run can open it, and not even a kill leaves it behind.
                self.spill
                    .insert(Arc::new(SourceFile::private(tempfile::tempfile_in(folder)?, folder)))
            }
        };
        let offset = (&spill.file).seek(SeekFrom::End(0))?;
        (&spill.file).write_all(data.as_bytes())?;
        Ok(Extent {
            name: name.trim_matches('`').into(),
            file: spill.clone(),
            offset,
            dtype: data.dtype,
            reads: self.host.reads.clone(),
            elements_read: 0.into(),
        })
    }
}
