//! A weight at rest, in host memory or in a file.

use std::io;
use std::sync::Arc;

use burn_backend::{Shape, TensorData};
use bytes::Bytes;

use super::extent::Extent;
use super::{Axes, Layout, Pages, View, view};

/// Two weights are compared this many bytes at a time.
const COMPARED_AT_ONCE: usize = 1 << 20;

/// Gives a weight's bytes exactly as the device will hold them, so that a plain copy moves it.
pub(crate) struct HostWeight {
    pub(super) layout: Layout,
    pub(super) rest: Rest,
}

pub(super) enum Rest {
    Memory(Arc<Pages>),
    File(Extent),
}

impl HostWeight {
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Absent if it is in a file.
    pub fn pages(&self) -> Option<&Arc<Pages>> {
        match &self.rest {
            Rest::Memory(pages) => Some(pages),
            Rest::File(_) => None,
        }
    }

    pub fn is_spilled(&self) -> bool {
        matches!(&self.rest, Rest::File(extent) if extent.file.is_spill())
    }

    /// Fills `into` with the padded bytes from `start` on. Both ends lie between elements.
    pub fn read_into(&self, start: usize, into: &mut [u8]) -> io::Result<()> {
        match &self.rest {
            Rest::Memory(pages) => into.copy_from_slice(&pages[start..][..into.len()]),
            Rest::File(extent) => extent.read(&self.layout, start, into)?,
        }
        Ok(())
    }

    /// The padded rows. From a file, they are in memory of their own, outside the host budget.
    pub fn bytes(&self) -> io::Result<Bytes> {
        if let Some(pages) = self.pages() {
            return Ok(pages.share());
        }
        let mut pages = Pages::new(self.layout.padded_bytes(), None)?;
        self.read_into(0, &mut pages)?;
        Ok(Arc::new(pages).share())
    }

    /// The tensor as stored.
    pub fn to_data(&self) -> io::Result<TensorData> {
        match self.layout.is_padded() {
            true => self.read(&Axes::default(), &[], self.layout.shape.clone()),
            false => Ok(self.layout.data_over(self.bytes()?)),
        }
    }

    /// The values that `axes` and then `views` show, which make up `shape`.
    pub fn read(&self, axes: &Axes, views: &[View], shape: Shape) -> io::Result<TensorData> {
        let elements = view::evaluate(&self.bytes()?, &self.layout, axes, views);
        Ok(TensorData::from_bytes_vec(elements, shape, self.layout.dtype))
    }

    /// Some rows of a matrix.
    pub fn rows(&self, rows: &[usize]) -> io::Result<TensorData> {
        let mut elements = vec![0; rows.len() * self.layout.row_bytes()];
        for (row, into) in rows.iter().zip(elements.chunks_exact_mut(self.layout.row_bytes())) {
            self.read_into(row * self.layout.pitch, into)?;
        }
        Ok(TensorData::from_bytes_vec(
            elements,
            [rows.len(), self.layout.width()],
            self.layout.dtype,
        ))
    }

    pub fn equals(&self, other: &Self) -> io::Result<bool> {
        if std::ptr::eq(self, other) || self.layout != other.layout {
            return Ok(std::ptr::eq(self, other));
        }
        let len = self.layout.padded_bytes();
        for start in (0..len).step_by(COMPARED_AT_ONCE) {
            // Padding is zero in memory, and a read from a file leaves it as it is.
            let [mut mine, mut theirs] =
                [(); 2].map(|()| vec![0; COMPARED_AT_ONCE.min(len - start)]);
            self.read_into(start, &mut mine)?;
            other.read_into(start, &mut theirs)?;
            if mine != theirs {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
