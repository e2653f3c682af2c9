//! One product with one weight of the runtime's, by the way that moves and expands the least.

use burn::backend::DispatchDevice;
use burn::tensor::{DType, Device, Tensor, TensorData, module};
use burn_offload_core::device::Stored;
use burn_offload_core::storage::Form;
use burn_offload_core::tensor::Axes;
use burn_offload_kernels::{LinearOp, Op, Spec, WeightLayout, cpu};

use super::launcher::{Call, float_type, optional_spec, spec, unwrap, wrap};
#[cfg(feature = "cube")]
use crate::cube::{self, StoredWeight};
use crate::kernels;
use crate::weight::{Registration, lease_as_stored, onload};

/// A drain waits for Fusion's thread, so products with fewer rows than this, as in decoding, skip it.
#[cfg(feature = "cube")]
const MIN_ROWS_TO_DRAIN: usize = 256;

/// A matrix of `[in, out]`: a weight of the rank `R`, or an index of its first axis.
pub(super) struct Operand<'a, const R: usize> {
    pub weight: &'a Registration,
    pub axes: Axes,
    pub index: Option<usize>,
}

/// Whether a product of few rows reads such a weight as it is stored.
pub(super) fn reads_packed(form: &Form, device: &Device) -> bool {
    form.codec().is_some_and(|it| it.rounds())
        && max_rows(device) > 0
        && kernels::setting(device).takes_own(true)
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

/// `x × weight + bias`, with a weight that is on the device as an ordinary tensor.
pub(super) fn dense<const D: usize>(
    x: Tensor<D>,
    weight: Tensor<2>,
    bias: Option<Tensor<1>>,
) -> Tensor<D> {
    let Some(call) = call(&x, spec(&weight), &bias) else { return module::linear(x, weight, bias) };
    let [product] =
        call.run([unwrap(x), unwrap(weight)].into_iter().chain(bias.map(unwrap)).collect());
    wrap(product)
}

fn call<const D: usize>(
    x: &Tensor<D>,
    weight: Option<Spec>,
    bias: &Option<Tensor<1>>,
) -> Option<Call> {
    let call = Call::of(&x.device(), || {
        let (input, bias) = (spec(x)?, optional_spec(bias)?);
        Some(Op::Linear(LinearOp { input, weight: weight?, lora: None, bias }))
    })?;
    // Fusion's search for ops to join runs on past this product, and once it has too many chains it
    // fuses none of them. Draining its queue ends the search here.
    #[cfg(feature = "cube")]
    if rows_of(x) >= MIN_ROWS_TO_DRAIN {
        cube::drain(&x.device());
    }
    Some(call)
}

fn rows_of<const D: usize>(x: &Tensor<D>) -> usize {
    x.dims()[..D - 1].iter().product()
}

impl<const R: usize> Operand<'_, R> {
    pub fn times<const D: usize>(&self, x: Tensor<D>, bias: Option<Tensor<1>>) -> Tensor<D> {
        if let Some(layout) = self.packed_layout() {
            let weight = Spec { shape: layout.shape.into(), dtype: layout.dtype };
            let is_in_a_block = self.weight.is_overwritten_in_place();
            match call(&x, Some(weight), &bias).filter(|it| is_in_a_block && it.reads_packed()) {
                Some(call) => {
                    let lease = lease_as_stored(self.weight);
                    let operands = [unwrap(x)].into_iter().chain(bias.map(unwrap)).collect();
                    let stored = (lease.stored(self.weight), Some(layout));
                    return wrap(call.run_over(operands, Some(stored)).remove(0));
                }
                None if self.has_few_rows(&x) => {
                    let add = |sum: Tensor<D>, bias: Tensor<1>| sum + bias.unsqueeze();
                    return bias.into_iter().fold(self.with_few_rows(x, layout), add);
                }
                None => {}
            }
        }
        #[cfg(feature = "cube")]
        if self.weight.is_overwritten_in_place() && self.weight.host().form().is_plain() {
            // The product is queued within the lease, so the weight need not be copied out.
            let lease = lease_as_stored(self.weight);
            let stored = StoredWeight::of(lease.stored(self.weight));
            let weight = stored.tensor(self.weight.host().form(), &self.axes);
            return dense(x, self.matrix_in(weight), bias);
        }
        dense(x, self.matrix_in(onload(self.weight, &self.axes)), bias)
    }

    fn matrix_in(&self, weight: Tensor<R>) -> Tensor<2> {
        match self.index {
            Some(index) => weight.narrow(0, index, 1).squeeze_dim(0),
            None => Tensor::from_dispatch(weight.into_dispatch()),
        }
    }

    fn packed_layout(&self) -> Option<WeightLayout> {
        let form = self.weight.host().form();
        let mut view = form.codec().map(|_| form.strided(&self.axes))?;
        self.index.inspect(|&index| view.slice(0, index..index + 1, 1));
        WeightLayout::of(form, &view).filter(|it| it.shape.iter().all(|&len| len > 1))
    }

    fn has_few_rows<const D: usize>(&self, x: &Tensor<D>) -> bool {
        let (rows, device) = (rows_of(x), x.device());
        reads_packed(self.weight.host().form(), &device)
            && (1..=max_rows(&device)).contains(&rows)
            && float_type(x.dtype()).is_some()
    }

    fn with_few_rows<const D: usize>(&self, x: Tensor<D>, layout: WeightLayout) -> Tensor<D> {
        let (mut shape, dtype, device) = (x.dims(), x.dtype(), x.device());
        shape[D - 1] = layout.shape[1];
        kernels::count(&device, cpu::MATVEC);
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
