//! Runs CUDA C on CubeCL's own stream.
//!
//! CubeCL compiles and caches whatever source a task gives it, and orders the launch and the
//! lifetimes of its buffers as for any kernel of its own.

use std::sync::LazyLock;

use burn_backend::DType;
use cubecl::cuda::CudaRuntime;
use cubecl::prelude::*;
use cubecl::server::{KernelArguments, MetadataBindingInfo, TensorMapBinding};
use cubecl::{CompilationError, Compiler, CubeTask};

use super::Tensor;

pub(super) const COMMON: &str = include_str!("common.cuh");
pub(super) const AMPERE: &str = include_str!("ampere.cuh");
pub(super) const HOPPER: &str = include_str!("hopper.cuh");
/// Room to align the tiles, and for barriers after them.
pub(super) const SHARED_OVERHEAD: usize = 1024 + 256;

/// A kernel's source.
pub(super) struct Program {
    pub entry_point: &'static str,
    files: &'static [&'static str],
    /// Keeps CubeCL's cache on disk from serving another version's code.
    checksum: u32,
}

impl Program {
    pub fn new(entry_point: &'static str, files: &'static [&'static str]) -> Self {
        Self { entry_point, files, checksum: crc32fast::hash(files.concat().as_bytes()) }
    }
}

pub(super) struct Launch<'a> {
    pub program: &'static LazyLock<Program>,
    pub dtype: DType,
    /// The values of the names that its files list, apart from `IS_BF16`.
    pub parameters: Vec<(&'static str, usize)>,
    pub blocks: usize,
    pub threads: usize,
    pub shared_bytes: usize,
    /// The kernel takes the maps, then their memory twice over, the buffers, and `problem`.
    pub maps: Vec<TensorMapBinding>,
    pub buffers: &'a [&'a Tensor],
    /// The fields of the kernel's `Problem`, which all have eight bytes.
    pub problem: Vec<u64>,
}

impl Launch<'_> {
    /// The first buffer gives the device.
    pub fn run(self) {
        let Self {
            program,
            dtype,
            mut parameters,
            blocks,
            threads,
            shared_bytes,
            maps,
            buffers,
            problem,
        } = self;
        let client = &buffers[0].client;
        parameters.push(("IS_BF16", usize::from(dtype == DType::BF16)));
        // CubeCL waits for another stream's writes only to what is listed as a buffer.
        let mapped = maps.iter().map(|map| map.binding.clone());
        let bindings = mapped.chain(buffers.iter().map(|it| it.handle.clone().binding())).collect();
        let by_value = problem.len();
        let arguments = KernelArguments::new().with_tensor_maps(maps).with_buffers(bindings);
        let cube_dim = CubeDim::new_1d(threads as u32);
        client.launch(
            Box::new(Task { program, parameters, cube_dim, shared_bytes, client: client.clone() }),
            CubeCount::Static(blocks as u32, 1, 1),
            arguments.with_info(MetadataBindingInfo::new(problem, by_value)),
        );
    }
}

struct Task {
    program: &'static Program,
    parameters: Vec<(&'static str, usize)>,
    cube_dim: CubeDim,
    shared_bytes: usize,
    client: ComputeClient<CudaRuntime>,
}

impl KernelMetadata for Task {
    fn name(&self) -> &'static str {
        self.program.entry_point
    }

    fn id(&self) -> KernelId {
        let info = (self.program.checksum, self.parameters.clone(), self.shared_bytes);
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
        let defines =
            self.parameters.iter().map(|(name, value)| format!("#define {name} {value}\n"));
        Ok(CompiledKernel {
            entrypoint_name: self.program.entry_point.to_owned(),
            debug_name: Some(self.program.entry_point),
            source: defines.collect::<String>() + &self.program.files.concat(),
            repr: Some(compiler.compile(stand_in.define(), options, mode, address_type)?),
            cube_dim: self.cube_dim,
            debug_info: None,
        })
    }
}

/// Never runs. CubeCL reads the size of a launch's shared memory off a kernel of its own language.
#[cube(launch)]
fn reserve(output: &mut Array<u32>, #[comptime] words: usize) {
    let mut shared = SharedMemory::<u32>::new(words);
    shared[UNIT_POS as usize] = output[0];
    sync_cube();
    output[1] = shared[0];
}
