//! Runs this crate's kernels on the decorator's tensors.

use burn_backend::ops::FloatTensorOps;
use burn_backend::tensor::{BoolTensor, FloatTensor};
use burn_backend::{Backend, DType, TensorData, TensorMetadata, read_sync};
use burn_offload_core::device::Stored;
use burn_offload_kernels::{Kernel, Op, cpu};

use super::lease::isolate;
use super::stored::{self, StoredWeight};
use super::{Aliasing, LeasedOperands, OffloadBackend, OffloadTensor, Operand, View, with_floats};
use crate::kernels::{self, describe};
use crate::runtime::Registration;

/// A product with one matrix, for which this crate has a kernel.
pub(super) enum Product {
    Cuda(Box<Kernel>),
    Cpu,
    #[cfg(feature = "wgpu")]
    Wgpu,
}

impl Product {
    pub fn of<B: Backend>(
        x: &OffloadTensor<B>,
        weight: &OffloadTensor<B>,
        bias: Option<&OffloadTensor<B>>,
    ) -> Option<Self> {
        let (device, is_rounded) = (x.device(), is_rounded(weight));
        let op = || describe::linear([x, weight], bias);
        if stored::offloaded(weight).is_some() && kernels::serves_cpu::<B>(&device, is_rounded) {
            return matches!(op(), Op::Linear(op) if cpu::covers(&op)).then_some(Self::Cpu);
        }
        #[cfg(feature = "wgpu")]
        if is_rounded && kernels::wgpu::is_served::<B>(&device) {
            return matches!(op(), Op::Linear(op) if kernels::wgpu::covers(&op))
                .then_some(Self::Wgpu);
        }
        kernels::instead_of_burn::<B>(&device, op, is_rounded).map(|it| Self::Cuda(it.into()))
    }

    /// Whether it reads a packed weight without expanding it.
    pub fn reads_packed(&self) -> bool {
        !matches!(self, Self::Cuda(kernel) if !kernel.reads_packed())
    }

    pub fn run<B: Backend>(
        self,
        x: OffloadTensor<B>,
        weight: OffloadTensor<B>,
        bias: Option<OffloadTensor<B>>,
    ) -> OffloadTensor<B> {
        let multiply = match self {
            Self::Cuda(kernel) => {
                return with_kernel(*kernel, [x, weight].into_iter().chain(bias), None);
            }
            Self::Cpu => on_cpu,
            #[cfg(feature = "wgpu")]
            Self::Wgpu => on_wgpu,
        };
        let product = match stored::lease(weight, &x) {
            Ok(stored) => multiply(x, stored),
            Err(weight) => {
                let shape = [&vec![1; x.rank() - weight.rank()][..], &weight.shape()].concat();
                let operands = [x, weight.view(View::Reshape(shape.into()))];
                with_floats(operands, Aliasing::Never, |[x, it]| B::float_matmul(x, it))
            }
        };
        bias.into_iter().fold(OffloadTensor::from_inner(product), |product, bias| {
            let row = [&vec![1; product.rank() - 1][..], &bias.shape()].concat();
            OffloadBackend::float_add(product, bias.view(View::Reshape(row.into())))
        })
    }
}

/// Whether it is a weight in a format that rounds, whose products need not have Burn's bits.
pub(super) fn is_rounded<B: Backend>(tensor: &OffloadTensor<B>) -> bool {
    let codec = stored::offloaded(tensor).and_then(|it| it.weight.host().form().codec());
    codec.is_some_and(|codec| codec.rounds())
}

/// For a CUDA kernel with one output.
pub(super) fn with_kernel<B: Backend>(
    kernel: Kernel,
    floats: impl IntoIterator<Item = OffloadTensor<B>>,
    mask: Option<BoolTensor<B>>,
) -> OffloadTensor<B> {
    on_cuda(kernel, floats.into_iter().collect(), mask).remove(0)
}

pub(super) fn on_cuda<B: Backend>(
    kernel: Kernel,
    mut floats: Vec<OffloadTensor<B>>,
    mask: Option<BoolTensor<B>>,
) -> Vec<OffloadTensor<B>> {
    let lies_in_a_block = |weight: &OffloadTensor<B>| {
        let registration = weight.as_lazy().and_then(|handle| handle.weight.registration());
        registration.is_some_and(Registration::<B>::is_overwritten_in_place)
    };
    let (mut operand, mut _lease) = (None, None);
    if kernel.reads_packed() && lies_in_a_block(&floats[1]) {
        match stored::lease(floats.remove(1), &floats[0]) {
            Ok(StoredWeight { bytes, layout, lease, .. }) => {
                (operand, _lease) = (Some((bytes, Some(layout))), Some(lease));
            }
            Err(ordinary) => floats.insert(1, ordinary),
        }
    }
    let mut operands = LeasedOperands::of(floats.iter().map(Operand::Float), Aliasing::Never);
    let floats = floats.into_iter().map(|it| operands.take_value(it)).collect();
    let outputs = kernels::run::<B>(kernel, floats, mask, operand);
    outputs.into_iter().map(OffloadTensor::from_value).collect()
}

#[cfg(feature = "wgpu")]
pub(super) fn explicit_on_wgpu<B: Backend>(
    op: Op,
    floats: Vec<OffloadTensor<B>>,
) -> Vec<OffloadTensor<B>> {
    let mut operands = LeasedOperands::of(floats.iter().map(Operand::Float), Aliasing::Never);
    let floats = floats.into_iter().map(|it| operands.take(it)).collect();
    kernels::wgpu::run::<B>(op, floats).into_iter().map(OffloadTensor::from_inner).collect()
}

#[cfg(feature = "wgpu")]
fn on_wgpu<B: Backend>(x: OffloadTensor<B>, weight: StoredWeight<B>) -> FloatTensor<B> {
    let StoredWeight { bytes, host, layout, lease: _lease } = weight;
    with_floats([x], Aliasing::Never, |[x]| kernels::wgpu::matvec::<B>(x, host, bytes, layout))
}

fn on_cpu<B: Backend>(x: OffloadTensor<B>, weight: StoredWeight<B>) -> FloatTensor<B> {
    let StoredWeight { bytes, layout, lease, .. } = weight;
    let Stored::Host(bytes) = bytes else { unreachable!("the device is the CPU") };
    let (device, dtype, mut shape) = (x.device(), x.dtype(), x.shape());
    shape[x.rank() - 1] = layout.shape[1];
    let input = read_sync(OffloadBackend::float_into_data(x));
    let input = input.unwrap_or_else(|error| panic!("could not read a product's input: {error}"));
    let input = input.convert_dtype(DType::F32);
    let multiply = || cpu::matvec(input.as_slice().expect("it was converted"), &bytes, &layout);
    let output = if lease.is_isolated() { isolate(multiply) } else { multiply() };
    kernels::count::<B>(&device, cpu::MATVEC);
    let output = TensorData::new(output, shape).convert_dtype(dtype);
    B::float_from_data(output, &device)
}
