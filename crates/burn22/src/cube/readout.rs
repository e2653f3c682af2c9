//! Copies or expands a weight into an ordinary tensor, which the program may keep.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use burn::backend::quantization::QParamTensor;
use burn::tensor::{DType, Shape};
use burn_cubecl::CubeDevice;
use burn_cubecl::tensor::{CubeTensor, QParams};
use burn_offload_core::storage::{Form, Part};
use burn_offload_core::tensor::Axes;
use burn_offload_expansion::{output_bytes, v11::expand};
use burn_std::Metadata;
use cubecl::client::Client;
use cubecl::prelude::*;
use cubecl::server::Handle;

use super::held::Held;
use super::{Launch, queue};
use crate::convert::to_burn;
use crate::device::Onloaded;

const WORDS_IN_A_VECTOR: usize = 4;

#[derive(Clone)]
pub(crate) struct Reader {
    pub device: CubeDevice,
    pub client: Client,
    /// The budget has room for one matrix that has been read out.
    pub held: Arc<Held>,
}

impl Reader {
    pub fn new(device: &CubeDevice, outlived: Arc<AtomicU64>) -> Self {
        Self {
            client: device.client(),
            device: device.clone(),
            held: Arc::new(Held::new(outlived)),
        }
    }

    /// `stored` has the bytes of `form`, padded to whole vectors unless it is packed.
    pub fn read(&self, stored: Handle, form: &Form, axes: &Axes) -> Onloaded {
        let (reader, form, axes) = (self.clone(), form.clone(), axes.clone());
        Onloaded::Tensor(Box::new(queue(Readout { reader, stored, form, axes })))
    }

    /// The same with no copy, for bytes that are never overwritten.
    pub fn in_place(&self, stored: Handle, form: &Form, axes: &Axes) -> Onloaded {
        match form.codec() {
            Some(_) => self.read(stored, form, axes),
            None => Onloaded::Shared(Box::new(self.tensor_over(stored, form, axes))),
        }
    }

    /// With the permutation in the strides, as a resident weight has it.
    pub(super) fn tensor_over(&self, handle: Handle, form: &Form, axes: &Axes) -> CubeTensor {
        let (layout, Self { client, device, .. }) = (&form.layout, self.clone());
        let view = |part: &Part| {
            let after = handle.size_in_used() - part.end() as u64;
            handle.clone().offset_start(part.start as u64).offset_end(after)
        };
        let (values, scales) = (&form.parts[0], form.parts.get(1).filter(|_| form.is_quantized()));
        let Some(scales) = scales else {
            let metadata =
                Metadata::new(axes.arrange(&layout.shape), axes.arrange(&layout.strides()));
            return CubeTensor::new(client, handle, metadata, device, to_burn(layout.dtype));
        };
        let of_scales = |part: &Part| {
            // Burn puts these offsets in the place of the handle's own.
            let Handle { offset_start, offset_end, .. } = view(part);
            QParamTensor {
                offset_start: offset_start.unwrap_or(0) as usize,
                offset_end: offset_end.unwrap_or(0) as usize,
                metadata: Metadata::new(part.layout.shape.to_vec(), part.layout.strides()),
                dtype: to_burn(part.layout.dtype),
            }
        };
        let qparams =
            QParams { scales: of_scales(scales), global: form.parts.get(2).map(of_scales) };
        let metadata = Metadata::new(layout.shape.to_vec(), values.layout.strides());
        let tensor = CubeTensor::new(client, view(values), metadata, device, to_burn(layout.dtype));
        CubeTensor { qparams: Some(qparams), ..tensor }
    }
}

struct Readout {
    reader: Reader,
    stored: Handle,
    form: Form,
    axes: Axes,
}

impl Launch for Readout {
    fn output(&self) -> (CubeDevice, Shape, DType) {
        let layout = &self.form.layout;
        (self.reader.device.clone(), self.axes.arrange(&layout.shape).into(), to_burn(layout.dtype))
    }

    fn launch(&self) -> CubeTensor {
        let Self { reader: reader @ Reader { client, .. }, stored, form, axes } = self;
        let is_matrix = form.layout.shape.len() > 1;
        if is_matrix {
            reader.held.sweep();
        }
        let bytes = match form.codec() {
            Some(_) => output_bytes(form),
            None => form.byte_len().next_multiple_of(4 * WORDS_IN_A_VECTOR),
        };
        let output = client.empty(bytes);
        match form.codec() {
            Some(_) => expand(client, form, stored.clone(), output.clone()),
            None => launch_copy(client, [stored.clone(), output.clone()], bytes),
        }
        if is_matrix {
            reader.held.watch(output.clone());
        }
        reader.tensor_over(output, form, axes)
    }
}

fn launch_copy(client: &Client, ends: [Handle; 2], bytes: usize) {
    let [source, target] = ends.map(|handle| {
        assert!(handle.size_in_used() >= bytes as u64);
        // SAFETY: it has that length, as just checked.
        unsafe { BufferArg::from_raw_parts(handle, bytes / 4) }
    });
    let cube = CubeDim::new_1d(256);
    let count = cubecl::calculate_cube_count_elemwise(client, bytes / 4 / WORDS_IN_A_VECTOR, cube);
    copy::launch(client, count, cube, WORDS_IN_A_VECTOR, source, target);
}

#[cube(launch)]
fn copy<N: Size>(source: &[Vector<u32, N>], target: &mut [Vector<u32, N>]) {
    if ABSOLUTE_POS < target.len() {
        target[ABSOLUTE_POS] = source[ABSOLUTE_POS];
    }
}
