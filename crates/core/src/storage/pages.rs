//! Host memory that can be pinned where it lies, and goes back to the system when dropped.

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

pub struct Pages {
    /// Declared first, so that it is undone while the mapping still exists.
    pinning: OnceLock<Pinning>,
    map: MmapMut,
    _reservation: Option<Reservation>,
}

impl Pages {
    pub fn new(bytes: usize, reservation: Option<Reservation>) -> io::Result<Self> {
        let map = MmapMut::map_anon(bytes)?;
        // Huge pages fill and pin several times faster. Without them all still works.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self { pinning: OnceLock::new(), map, _reservation: reservation })
    }

    pub fn under(self, reservation: Reservation) -> Self {
        Self { _reservation: Some(reservation), ..self }
    }

    /// Calls `pin` unless that has been done. The bytes stay where they are for as long as its
    /// result lives.
    pub fn pin_with(&self, pin: impl FnOnce(&[u8]) -> Pinning) {
        self.pinning.get_or_init(|| pin(&self.map));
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
        &self.map
    }
}

impl DerefMut for Pages {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.map
    }
}

struct Shared(Arc<Pages>);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
