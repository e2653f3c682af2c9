//! Runs CUDA C on CubeCL's own stream.
//!
//! CubeCL compiles and caches whatever source a task gives it, and orders the launch and the
//! lifetimes of its buffers as for any kernel of its own.

use burn_cubecl::tensor::CubeTensor;
use burn_offload_kernels::WeightLayout;
use burn_offload_kernels::cuda::{self as kernels, Defines, Launch, Program};
use burn_std::Metadata;
use cubecl::cuda::{CudaDevice, CudaRuntime};
use cubecl::prelude::*;
use cubecl::server::{
    Handle, KernelArguments, MetadataBindingInfo, TensorMapBinding, TensorMapMeta,
};
use cubecl::{CompilationError, Compiler, CubeTask};

use crate::convert::{ToBurn, ToCore};
use crate::device::cube::allocate;

#[derive(Clone)]
pub(super) struct Buffer {
    client: ComputeClient<CudaRuntime>,
    device: CudaDevice,
    handle: Handle,
}

pub(super) fn from_burn(tensor: CubeTensor<CudaRuntime>) -> kernels::Tensor<Buffer> {
    let CubeTensor { client, handle, meta, device, dtype, .. } = tensor;
    let (shape, strides) = (meta.shape().to_core(), meta.strides().to_vec());
    let buffer = Buffer { client, device, handle };
    kernels::Tensor { buffer, dtype: dtype.to_core(), shape, strides, stored: None }
}

/// Stored bytes as an operand, on the device of `input`.
pub(super) fn over_stored(
    handle: Handle,
    stored: Option<WeightLayout>,
    input: &kernels::Tensor<Buffer>,
) -> kernels::Tensor<Buffer> {
    let (client, device) = (input.buffer.client.clone(), input.buffer.device.clone());
    let (buffer, shape) = (Buffer { client, device, handle }, Vec::new().into());
    kernels::Tensor { buffer, dtype: input.dtype, shape, strides: Vec::new(), stored }
}

pub(super) fn to_burn(tensor: kernels::Tensor<Buffer>) -> CubeTensor<CudaRuntime> {
    let Buffer { client, device, handle } = tensor.buffer;
    let metadata = Metadata::new(tensor.shape.to_burn(), tensor.strides);
    CubeTensor::new(client, handle, metadata, device, tensor.dtype.to_burn())
}

impl kernels::Buffer for Buffer {
    fn offset(&self) -> u64 {
        self.handle.offset_start.unwrap_or(0)
    }

    fn allocate(&self, bytes: usize, kernel: &'static str) -> Self {
        let purpose = move || format!("a tensor of `{kernel}`");
        let (client, device) = (self.client.clone(), self.device.clone());
        Self { handle: allocate(&client, &device, bytes, purpose), client, device }
    }

    fn launch(launch: Launch<Self>) {
        let Launch { program, defines, shared_bytes, buffers, problem, .. } = launch;
        let maps = Vec::from_iter(launch.maps.into_iter().map(bind_map));
        // CubeCL waits for another stream's writes only to what is listed as a buffer.
        let mapped = maps.iter().map(|map| map.binding.clone());
        let bindings = mapped.chain(buffers.iter().map(|it| it.handle.clone().binding())).collect();
        let arguments = KernelArguments::new().with_tensor_maps(maps).with_buffers(bindings);
        let (client, cube_dim) = (&buffers[0].client, CubeDim::new_1d(launch.threads as u32));
        client.launch(
            Box::new(Task { program, defines, cube_dim, shared_bytes, client: client.clone() }),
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
        storage_ty: map.dtype.to_burn().into(),
    };
    TensorMapBinding::new(map.buffer.handle.binding(), meta)
}

struct Task {
    program: &'static Program,
    defines: Defines,
    cube_dim: CubeDim,
    shared_bytes: usize,
    client: ComputeClient<CudaRuntime>,
}

impl KernelMetadata for Task {
    fn name(&self) -> &'static str {
        self.program.entry_point
    }

    fn id(&self) -> KernelId {
        let info = (self.program.checksum(), self.defines.clone(), self.shared_bytes);
        KernelId::new::<Self>().cube_dim(self.cube_dim).info(info)
    }

    fn address_type(&self) -> StorageType {
        AddressType::U32.unsigned_type()
    }
}

impl<C: Compiler> CubeTask<C> for Task {
    fn compile(
        &self,
        compiler: &mut C,
        options: &C::CompilationOptions,
        mode: ExecutionMode,
        address_type: StorageType,
    ) -> Result<CompiledKernel<C>, CompilationError> {
        let settings = KernelSettings::default().cube_dim(self.cube_dim);
        let (argument, words) =
            (ArrayCompilationArg { inplace: None }, self.shared_bytes.div_ceil(4).max(1));
        let stand_in =
            reserve::Reserve::<CudaRuntime>::new(settings, self.client.clone(), argument, words);
        let defines = self.defines.iter().map(|(name, value)| format!("#define {name} {value}\n"));
        Ok(CompiledKernel {
            entrypoint_name: self.program.entry_point.to_owned(),
            debug_name: Some(self.program.entry_point),
            source: defines.collect::<String>() + &self.program.source(),
            repr: Some(compiler.compile(stand_in.define(), options, mode, address_type)?),
            cube_dim: self.cube_dim,
            debug_info: None,
        })
    }
}

/// This kernel never runs. CubeCL takes a launch's shared memory size only from a kernel in its own
/// language, so each task also compiles this one, with the size that it needs.
#[cube(launch)]
fn reserve(output: &mut Array<u32>, #[comptime] words: usize) {
    let mut shared = SharedMemory::<u32>::new(words);
    shared[UNIT_POS as usize] = output[0];
    sync_cube();
    output[1] = shared[0];
}
