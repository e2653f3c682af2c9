//! Runs CUDA C on CubeCL's own stream, which orders it and keeps its buffers as for any kernel.

use burn::backend::{DispatchTensor, TensorMetadata};
use burn_cubecl::CubeDevice;
use burn_cubecl::kernel::untile;
use burn_cubecl::tensor::CubeTensor;
use burn_offload_kernels::Kernel;
use burn_offload_kernels::cuda::{self as kernels, Defines, Launch, Output, Program};
use burn_std::Metadata;
use cubecl::client::Client;
use cubecl::ir::UIntKind;
use cubecl::prelude::*;
use cubecl::server::{
    Handle, KernelArguments, MetadataBindingInfo, TensorMapBinding, TensorMapMeta,
};
use cubecl::{CubeKernel, PrecompiledSource};
use cubecl_runtime::kernel::BufferIOAttr;

use super::StoredOperand;
use crate::convert::{to_burn, to_core};
use crate::cube::{self, StoredWeight};

/// `stored` is the kernel's second operand, which `operands` then lacks.
pub(crate) fn run(
    kernel: Kernel,
    operands: Vec<DispatchTensor>,
    stored: Option<StoredOperand>,
) -> Vec<DispatchTensor> {
    let stored = stored.map(|(bytes, layout)| (StoredWeight::of(bytes).handle, layout));
    let describe = |output| match output {
        Output::New { spec, .. } => (spec.shape.to_vec().into(), to_burn(spec.dtype)),
        Output::InPlace(index) => {
            let operand = &operands[index - usize::from(stored.is_some())];
            (operand.shape(), operand.dtype())
        }
    };
    let outputs = kernel.outputs().into_iter().map(describe).collect();
    cube::custom_op(operands, outputs, move |inputs| {
        let mut inputs = Vec::from_iter(inputs.into_iter().map(from_cube));
        if let Some((handle, stored)) = stored.clone() {
            // Kernels write to a bank, and never to a weight.
            let io =
                if stored.is_some() { BufferIOAttr::ReadOnly } else { BufferIOAttr::ReadWrite };
            let (buffer, dtype) =
                (Buffer { handle, io, ..inputs[0].buffer.clone() }, inputs[0].dtype);
            let (shape, strides) = (Vec::new().into(), Vec::new());
            inputs.insert(1, kernels::Tensor { buffer, dtype, shape, strides, stored });
        }
        for output in kernel.outputs() {
            if let Output::InPlace(index) = output {
                inputs[index].buffer.io = BufferIOAttr::ReadWrite;
            }
        }
        kernel.run(inputs).into_iter().map(to_cube).collect()
    })
}

#[derive(Clone)]
struct Buffer {
    client: Client,
    device: CubeDevice,
    handle: Handle,
    /// If a launch fails, CubeCL makes all that it may write unreadable. Weights must not be among that.
    io: BufferIOAttr,
}

fn from_cube(tensor: CubeTensor) -> kernels::Tensor<Buffer> {
    let CubeTensor { client, handle, meta, device, dtype, .. } = untile(tensor);
    let (shape, strides) = (meta.shape().to_vec().into(), meta.strides().to_vec());
    let dtype = to_core(dtype).expect("the kernel was chosen for it");
    kernels::Tensor {
        buffer: Buffer { client, device, handle, io: BufferIOAttr::ReadOnly },
        dtype,
        shape,
        strides,
        stored: None,
    }
}

fn to_cube(tensor: kernels::Tensor<Buffer>) -> CubeTensor {
    let Buffer { client, device, handle, .. } = tensor.buffer;
    let metadata = Metadata::new(tensor.shape.to_vec(), tensor.strides);
    CubeTensor::new(client, handle, metadata, device, to_burn(tensor.dtype))
}

impl kernels::Buffer for Buffer {
    fn offset(&self) -> u64 {
        self.handle.offset_start.unwrap_or(0)
    }

    fn allocate(&self, bytes: usize, _: &'static str) -> Self {
        Self { handle: self.client.empty(bytes), io: BufferIOAttr::ReadWrite, ..self.clone() }
    }

    fn launch(launch: Launch<Self>) {
        let Launch { program, mut defines, shared_bytes, buffers, problem, .. } = launch;
        defines.extend((shared_bytes > 0).then_some(("STATIC_SHARED_BYTES", shared_bytes)));
        let mapped = Vec::from_iter(launch.maps.iter().map(|map| map.buffer.clone()));
        let maps = launch.maps.into_iter().map(bind_map).collect();
        let mut arguments = KernelArguments::new().with_tensor_maps(maps);
        arguments.declared_io.extend(mapped.iter().map(|it| it.io));
        for buffer in mapped.iter().chain(&mapped).chain(buffers.iter().copied()) {
            arguments = arguments.with_buffer_io(buffer.handle.clone().binding(), buffer.io);
        }
        buffers[0].client.launch(
            Box::new(Task { program, defines, cube_dim: CubeDim::new_1d(launch.threads as u32) }),
            CubeCount::Static(launch.blocks as u32, 1, 1),
            arguments.with_info(MetadataBindingInfo::new(problem.to_vec(), problem.len())),
        );
    }
}

fn bind_map(map: kernels::TensorMap<Buffer>) -> TensorMapBinding {
    let meta = TensorMapMeta {
        elem_stride: vec![1; map.shape.len()].into(),
        format: TensorMapFormat::Tiled(TiledArgs { tile_size: map.box_shape.into() }),
        metadata: Metadata::new(map.shape, map.strides),
        interleave: TensorMapInterleave::None,
        swizzle: TensorMapSwizzle::B128,
        prefetch: TensorMapPrefetch::B128,
        oob_fill: OobFill::Zero,
        elem_ty: burn::backend::cubecl::dtype_to_elem_type(to_burn(map.dtype)),
    };
    TensorMapBinding::new(map.buffer.handle.binding(), meta)
}

struct Task {
    program: &'static Program,
    defines: Defines,
    cube_dim: CubeDim,
}

impl KernelMetadata for Task {
    fn name(&self) -> &'static str {
        self.program.entry_point
    }

    fn id(&self) -> KernelId {
        let info = (self.program.checksum(), self.defines.clone());
        KernelId::new::<Self>().cube_dim(self.cube_dim.0).info(info)
    }

    fn address_type(&self) -> ElemType {
        UIntKind::U32.into()
    }
}

impl CubeKernel for Task {
    /// CubeCL takes only the size of a block from this.
    fn define(&self) -> KernelDefinition {
        let settings =
            KernelSettings::new(self.cube_dim.0, ExecutionMode::Checked, AddressType::U32);
        KernelDefinition { body: Scope::root(settings.clone()), settings, info: Default::default() }
    }

    fn source(&self) -> Option<PrecompiledSource> {
        let defines = self.defines.iter().map(|(name, value)| format!("#define {name} {value}\n"));
        Some(PrecompiledSource {
            source: defines.collect::<String>() + &self.program.source(),
            entrypoint_name: self.program.entry_point.to_owned(),
            lang: "cuda",
        })
    }
}
