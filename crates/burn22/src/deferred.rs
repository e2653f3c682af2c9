//! Flex tensors whose bytes are made when something first reads them. Views of one read nothing.

use std::mem::MaybeUninit;
use std::sync::{Arc, OnceLock};

use burn::backend::{BackendTensor, DispatchTensorKind};
use burn::tensor::{AllocationProperty, Bytes, DType, Device, Tensor, TensorData};
use burn_offload_core::tensor::Axes;
use burn_std::{AccessError, AccessPolicy, AllocationController};

use crate::convert::upload;

type Read = Box<dyn Fn() -> Bytes + Send + Sync>;

pub(crate) fn deferred<const D: usize>(
    shape: &[usize],
    dtype: DType,
    read: impl Fn() -> Bytes + Send + Sync + 'static,
) -> Tensor<D> {
    let (len, read) = (shape.iter().product::<usize>() * dtype.size(), Box::new(read));
    let controller = Deferred { read, bytes: OnceLock::new(), len, align: dtype.size() };
    // SAFETY: the controller hands out `len` initialised bytes, as it checks, or it panics.
    let bytes = unsafe { Bytes::from_controller(Box::new(controller), len) };
    upload(TensorData::from_bytes(bytes, shape.to_vec(), dtype), &Device::flex())
}

struct Deferred {
    read: Read,
    bytes: OnceLock<Bytes>,
    len: usize,
    align: usize,
}

impl AllocationController for Deferred {
    fn alloc_align(&self) -> usize {
        self.align
    }

    fn property(&self) -> AllocationProperty {
        AllocationProperty::Other
    }

    fn capacity(&self) -> usize {
        self.len
    }

    fn memory(&self, _: AccessPolicy) -> Result<&[MaybeUninit<u8>], AccessError> {
        // Not `get_or_init`: reading may use rayon, and a stolen job would wait for this very cell.
        if self.bytes.get().is_none() {
            let _ = self.bytes.set((self.read)());
        }
        let bytes: &[u8] = self.bytes.get().expect("it has just been set");
        assert!(bytes.len() == self.len && bytes.as_ptr().addr().is_multiple_of(self.align));
        // SAFETY: `MaybeUninit<u8>` has the layout of `u8`, and nothing can write through this.
        Ok(unsafe { std::slice::from_raw_parts(bytes.as_ptr().cast(), bytes.len()) })
    }

    unsafe fn memory_mut(
        &mut self,
        policy: AccessPolicy,
    ) -> Result<&mut [MaybeUninit<u8>], AccessError> {
        self.memory(policy)?;
        let bytes: &mut [u8] = self.bytes.get_mut().expect("it has just been set");
        // SAFETY: as above, and the caller promises to leave no byte uninitialised.
        Ok(unsafe { std::slice::from_raw_parts_mut(bytes.as_mut_ptr().cast(), bytes.len()) })
    }
}

/// Which memory a Flex tensor shows, and how.
pub(crate) struct View {
    memory: Arc<Bytes>,
    /// `None` unless it shows all of that memory once.
    pub axes: Option<Axes>,
}

impl View {
    pub fn of<const D: usize>(tensor: &Tensor<D>) -> Option<Self> {
        let kind = tensor.clone().without_autodiff().into_dispatch().kind;
        let DispatchTensorKind::Flex(BackendTensor::Float(flex)) = kind else { return None };
        let (memory, layout) = (flex.data_arc(), flex.layout());
        let (shape, strides) = (layout.shape(), layout.strides());

        let mut stored = Vec::from_iter(0..D);
        stored.sort_by_key(|&axis| std::cmp::Reverse((strides[axis], shape[axis])));
        let elements = stored.iter().rev().try_fold(1, |elements, &axis| {
            (shape[axis] == 1 || strides[axis] == elements as isize)
                .then_some(elements * shape[axis])
        });
        let is_whole = elements.map(|it| it * flex.dtype().size()) == Some(memory.len());
        let order = Axes::default().then(&stored).inverse().filter(|_| !layout.is_contiguous());
        let axes = order.map_or_else(Axes::default, |order| Axes::default().then(&order));
        Some(Self { memory, axes: is_whole.then_some(axes) })
    }

    /// The permutation that turns `stored` into `shown`, if nothing else lies between them.
    pub fn between<const D: usize>(stored: &Tensor<D>, shown: &Tensor<D>) -> Option<Axes> {
        let (own, other) = (Self::of(stored)?, Self::of(shown)?);
        let fits = |axes: &Axes| axes.arrange(&stored.dims()) == shown.dims();
        other.axes.filter(|axes| Arc::ptr_eq(&own.memory, &other.memory) && fits(axes))
    }
}
