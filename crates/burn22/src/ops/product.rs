//! One product with one weight of the runtime's, by the way that moves and expands the least.

use burn::backend::DispatchDevice;
use burn::tensor::{DType, Device, Tensor, TensorData, module};
use burn_offload_core::device::Stored;
use burn_offload_core::storage::Form;
use burn_offload_core::tensor::Axes;
use burn_offload_kernels::{WeightLayout, cpu};

#[cfg(feature = "cube")]
use crate::cube::{self, StoredWeight};
use crate::weight::{Registration, lease_as_stored, onload};

/// A matrix of `[in, out]`: a weight of the rank `R`, or an index of its first axis.
pub(super) struct Operand<'a, const R: usize> {
    pub weight: &'a Registration,
    pub axes: Axes,
    pub index: Option<usize>,
}

/// Whether a product of few rows reads such a weight as it is stored.
pub(super) fn reads_packed(form: &Form, device: &Device) -> bool {
    form.codec().is_some_and(|it| it.rounds()) && max_rows(device) > 0
}

fn max_rows(device: &Device) -> usize {
    match device.as_dispatch() {
        DispatchDevice::Flex(_) => cpu::MAX_ROWS,
        #[cfg(feature = "cube")]
        DispatchDevice::Cube(_) => burn_offload_expansion::MAX_ROWS,
        #[allow(unreachable_patterns)]
        _ => 0,
    }
}

impl<const R: usize> Operand<'_, R> {
    pub fn times<const D: usize>(&self, x: Tensor<D>, bias: Option<Tensor<1>>) -> Tensor<D> {
        if let Some(layout) = self.packed_layout(&x) {
            let add = |sum: Tensor<D>, bias: Tensor<1>| sum + bias.unsqueeze();
            return bias.into_iter().fold(self.with_packed(x, layout), add);
        }
        #[cfg(feature = "cube")]
        if self.weight.is_overwritten_in_place() && self.weight.host().form().is_plain() {
            // The product is queued within the lease, so the weight need not be copied out.
            let lease = lease_as_stored(self.weight);
            let stored = StoredWeight::of(lease.stored(self.weight));
            let weight = stored.tensor(self.weight.host().form(), &self.axes);
            return module::linear(x, self.matrix_in(weight), bias);
        }
        module::linear(x, self.matrix_in(onload(self.weight, &self.axes)), bias)
    }

    fn matrix_in(&self, weight: Tensor<R>) -> Tensor<2> {
        match self.index {
            Some(index) => weight.narrow(0, index, 1).squeeze_dim(0),
            None => Tensor::from_dispatch(weight.into_dispatch()),
        }
    }

    fn packed_layout<const D: usize>(&self, x: &Tensor<D>) -> Option<WeightLayout> {
        let (form, device) = (self.weight.host().form(), x.device());
        let rows = x.dims()[..D - 1].iter().product::<usize>();
        let is_covered = reads_packed(form, &device)
            && (1..=max_rows(&device)).contains(&rows)
            && matches!(x.dtype(), DType::F32 | DType::F16 | DType::BF16);
        let mut view = is_covered.then(|| form.strided(&self.axes))?;
        self.index.inspect(|&index| view.slice(0, index..index + 1, 1));
        WeightLayout::of(form, &view).filter(|it| it.shape.iter().all(|&len| len > 1))
    }

    fn with_packed<const D: usize>(&self, x: Tensor<D>, layout: WeightLayout) -> Tensor<D> {
        let (mut shape, dtype, device) = (x.dims(), x.dtype(), x.device());
        shape[D - 1] = layout.shape[1];
        let (x, lease) = (x.cast(DType::F32), lease_as_stored(self.weight));
        match lease.stored(self.weight) {
            Stored::Host(bytes) => {
                // The bytes keep themselves alive, and the kernel's threads may steal a job that waits
                // for a lease.
                drop(lease);
                let input = x.into_data();
                let output = cpu::matvec(input.as_slice().expect("it is in f32"), &bytes, &layout);
                Tensor::from_data(TensorData::new(output, shape), (&device, dtype))
            }
            #[cfg(feature = "cube")]
            stored => cube::matvec(x, self.weight.host().clone(), StoredWeight::of(stored), layout)
                .cast(dtype),
            #[cfg(not(feature = "cube"))]
            Stored::Device(_) => unreachable!("only CubeCL's devices have such bytes"),
        }
    }
}
