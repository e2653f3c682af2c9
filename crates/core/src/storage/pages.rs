//! Host memory that a device can copy from, and that goes back to its owner when dropped.

use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use memmap2::MmapMut;

use super::quota::Reservation;

pub enum Pinning {
    /// It lasts until the guard is dropped.
    Pinned {
        _guard: Box<dyn Send + Sync>,
    },
    /// The device gains nothing from it.
    Needless,
    Refused,
}

/// Zeroed bytes that stay at one address.
pub type HostBuffer = Box<dyn DerefMut<Target = [u8]> + Send + Sync>;

pub struct Pages {
    /// Declared first, so that it is undone while the memory still exists.
    pinning: OnceLock<Pinning>,
    buffer: HostBuffer,
    _reservation: Option<Reservation>,
}

impl Pages {
    pub fn new(bytes: usize, reservation: Option<Reservation>) -> io::Result<Self> {
        let map = MmapMut::map_anon(bytes)?;
        // Huge pages fill and pin several times faster. Without them all still works.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self { pinning: OnceLock::new(), buffer: Box::new(map), _reservation: reservation })
    }

    /// Swaps the memory for a buffer that a device's driver has allocated, and so has pinned.
    pub(super) fn replaced_by(self, buffer: HostBuffer) -> Self {
        let pinning = Pinning::Pinned { _guard: Box::new(()) }.into();
        Self { pinning, buffer, ..self }
    }

    pub(super) fn under(self, reservation: Reservation) -> Self {
        Self { _reservation: Some(reservation), ..self }
    }

    /// Calls `pin` unless that has been done. The bytes stay where they are for as long as its
    /// result lives.
    pub fn pin_with(&self, pin: impl FnOnce(&[u8]) -> Pinning) {
        self.pinning.get_or_init(|| pin(&self.buffer));
    }

    pub fn pinning(&self) -> Option<&Pinning> {
        self.pinning.get()
    }

    pub fn share(self: &Arc<Self>) -> Bytes {
        Bytes::from_owner(Shared(self.clone()))
    }
}

impl Deref for Pages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.buffer
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.buffer
    }
}

struct Shared(Arc<Pages>);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
