//! A weight in host memory.

use std::io;
use std::sync::Arc;

use burn_backend::{AllocationProperty, Bytes, Shape, TensorData};
use memmap2::MmapMut;

use super::{Axes, Layout, Padding, View, view};

/// Holds a weight exactly as the device will, so that one plain copy moves it. It has pages of
/// its own, which can be pinned where they lie and go back to the system when it is dropped.
pub(crate) struct HostWeight {
    layout: Layout,
    /// Never written again, but pinning wants them mapped writable.
    pages: MmapMut,
}

impl HostWeight {
    /// `data` must have at least one element.
    pub fn new(data: &TensorData, padding: Padding) -> io::Result<Self> {
        let layout = Layout::new(data.shape.clone(), data.dtype, padding);
        let elements = data.as_bytes();
        if elements.len() != layout.data_bytes() {
            let (found, shape) = (elements.len(), &layout.shape);
            let cause = format!("{found} bytes are not a {:?} tensor of shape {shape}", data.dtype);
            return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
        }
        let mut pages = MmapMut::map_anon(layout.padded_bytes())?;
        // Huge pages fill and pin several times faster. Without them all still works.
        #[cfg(target_os = "linux")]
        let _ = pages.advise(memmap2::Advice::HugePage);

        let rows = elements.chunks_exact(layout.row_bytes());
        for (row, padded) in rows.zip(pages.chunks_exact_mut(layout.pitch)) {
            padded[..row.len()].copy_from_slice(row);
        }
        Ok(Self { layout, pages })
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The padded rows.
    pub fn bytes(&self) -> &[u8] {
        &self.pages
    }

    /// The tensor as stored. Unpadded bytes are shared, and copied only if someone writes to them.
    pub fn to_data(self: &Arc<Self>) -> TensorData {
        let Layout { shape, dtype, .. } = self.layout.clone();
        if self.layout.pitch != self.layout.row_bytes() {
            return self.read(&Axes::default(), &[], shape);
        }
        let shared = bytes::Bytes::from_owner(Shared(self.clone()));
        TensorData::from_bytes(Bytes::from_shared(shared, AllocationProperty::Other), shape, dtype)
    }

    /// The values that `axes` and then `views` show, which make up `shape`.
    pub fn read(&self, axes: &Axes, views: &[View], shape: Shape) -> TensorData {
        let elements = view::evaluate(self.bytes(), &self.layout, axes, views);
        self.data_from(elements, shape)
    }

    /// Some rows of a matrix, or the first index that is outside it.
    pub fn rows(&self, indices: &[i64]) -> Result<TensorData, i64> {
        let mut elements = Vec::with_capacity(indices.len() * self.layout.row_bytes());
        for &index in indices {
            let row = usize::try_from(index).ok().filter(|&row| row < self.layout.shape[0]);
            let start = row.ok_or(index)? * self.layout.pitch;
            elements.extend_from_slice(&self.bytes()[start..][..self.layout.row_bytes()]);
        }
        Ok(self.data_from(elements, [indices.len(), self.layout.shape[1]].into()))
    }

    fn data_from(&self, elements: Vec<u8>, shape: Shape) -> TensorData {
        TensorData::from_bytes_vec(elements, shape, self.layout.dtype)
    }
}

impl PartialEq for HostWeight {
    fn eq(&self, other: &Self) -> bool {
        self.layout == other.layout && self.bytes() == other.bytes()
    }
}

struct Shared(Arc<HostWeight>);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        self.0.bytes()
    }
}
