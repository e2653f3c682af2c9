//! The host budget.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use super::extent::Reads;
use super::pages::{HostBuffer, Pages};
use super::quota::{Quota, Reservation};
use super::system::{HostMemory, default_spill_folder};
use crate::{Error, MemorySize, OffloadConfig};

/// Files are read in pieces of this size, unless the budget is too small for that many of them.
const MAX_PIECE: u64 = 4 << 20;
const PIECES_IN_A_BUDGET: u64 = 128;

/// Returns a buffer of so many bytes, or `None` if the driver has no more.
pub type HostAllocator = Arc<dyn Fn(usize) -> Option<HostBuffer> + Send + Sync>;

/// What a device needs of the host memory that weights rest in.
#[derive(Clone, Default)]
pub struct HostAccess {
    /// For a driver that cannot pin memory, and copies at full speed only from its own.
    pub allocator: Option<HostAllocator>,
    /// Whether the device's memory is RAM too, so that a weight in both would be held twice.
    pub is_unified: bool,
}

/// One `Offload`'s share of the host.
pub struct Host {
    pub budget: u64,
    /// The host memory for whole weights. It leaves out the staging ring and the readers' buffers.
    pub quota: Arc<Quota>,
    pub reads: Arc<Reads>,
    spill_folder: Option<PathBuf>,
    allocator: Option<HostAllocator>,
}

impl Host {
    pub const MIN_BUDGET: u64 = 8 << 20;
    pub const STAGING_SLOTS: usize = 32;
    pub const MAX_READERS: usize = 12;
    const PIECES_AT_WORK: u64 = (Self::STAGING_SLOTS + Self::MAX_READERS) as u64;
    pub const MAX_WORKSPACE: u64 = Self::PIECES_AT_WORK * MAX_PIECE;

    pub fn new(config: &OffloadConfig, access: HostAccess) -> Result<Arc<Self>, Error> {
        let HostMemory { limit, total, available } = HostMemory::now();
        let budget = match config.host_budget {
            Some(size) => size.resolve(Some(total)).expect("the total is known"),
            None if access.is_unified => Self::MAX_WORKSPACE,
            None => (available / 4 * 3).min(total / 2).max(Self::MIN_BUDGET),
        };
        if let Some(size) = config.host_budget.filter(|_| budget > limit) {
            return Err(Error::LargerThanHost { size, host_bytes: limit });
        }
        let piece = match config.host_budget {
            // That leaves no quota, so weights rest in their files.
            None if access.is_unified => MAX_PIECE,
            _ => 1 << (budget / PIECES_IN_A_BUDGET).clamp(64, MAX_PIECE).ilog2(),
        };
        Ok(Arc::new(Self {
            budget,
            quota: Quota::new(budget.saturating_sub(Self::PIECES_AT_WORK * piece)),
            reads: Reads::in_pieces_of(piece as usize),
            spill_folder: config.spill_folder.clone(),
            allocator: access.allocator,
        }))
    }

    /// Memory for bytes that the device will copy.
    pub fn pages(&self, bytes: usize, reservation: Option<Reservation>) -> io::Result<Pages> {
        Ok(self.exchange(Pages::new(bytes, reservation)?))
    }

    /// Swaps blank pages for the driver's, if it has any.
    pub fn exchange(&self, blank: Pages) -> Pages {
        match self.driver_buffer(blank.len()) {
            Some(buffer) => blank.replaced_by(buffer),
            None => blank,
        }
    }

    /// The same for pages that have been written.
    pub(super) fn adopt(&self, pages: Pages) -> Pages {
        let Some(mut buffer) = self.driver_buffer(pages.len()) else { return pages };
        buffer.copy_from_slice(&pages);
        pages.replaced_by(buffer)
    }

    fn driver_buffer(&self, bytes: usize) -> Option<HostBuffer> {
        self.allocator.as_ref()?(bytes)
    }

    /// Only tests go below the smallest budget.
    pub fn check_budget(&self) -> Result<(), Error> {
        if self.budget >= Self::MIN_BUDGET {
            return Ok(());
        }
        let smallest_budget = MemorySize::bytes(Self::MIN_BUDGET);
        Err(Error::HostBudgetTooSmall { budget_bytes: self.budget, smallest_budget })
    }

    pub(super) fn spill_folder(&self) -> PathBuf {
        self.spill_folder.clone().unwrap_or_else(default_spill_folder)
    }
}
