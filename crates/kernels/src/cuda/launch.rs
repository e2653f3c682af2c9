//! What a front end must provide to run a kernel: device memory, and a way to launch CUDA C.

use std::sync::OnceLock;

use burn_offload_core::tensor::DType;

pub(super) const COMMON: &str = include_str!("common.cuh");
pub(super) const ELEMENT: &str = include_str!("element.cuh");
pub(super) const PLAN: &str = include_str!("plan.cuh");
pub(super) const AMPERE: &str = include_str!("ampere.cuh");
pub(super) const HOPPER: &str = include_str!("hopper.cuh");
/// Shared memory beyond a Hopper kernel's tiles: room to align them, and the barriers after them.
pub(super) const SHARED_OVERHEAD: usize = 1024 + 256;

pub type Defines = Vec<(&'static str, usize)>;

/// A handle to device memory.
pub trait Buffer: Clone {
    /// The bytes from the start of its allocation, which is aligned.
    fn offset(&self) -> u64;

    /// New memory on the same device. An error should name `kernel`.
    fn allocate(&self, bytes: usize, kernel: &'static str) -> Self;

    /// Compiles the kernel if need be, and queues it on the device of its first buffer.
    fn launch(launch: Launch<Self>);
}

/// A kernel's source.
pub struct Program {
    pub entry_point: &'static str,
    files: &'static [&'static str],
    checksum: OnceLock<u32>,
}

impl Program {
    pub const fn new(entry_point: &'static str, files: &'static [&'static str]) -> Self {
        Self { entry_point, files, checksum: OnceLock::new() }
    }

    /// It compiles once the [`defines`](Launch::defines) of a launch are put before it.
    pub fn source(&self) -> String {
        self.files.concat()
    }

    /// Part of a compiled kernel's key, so that a cache on disk never serves another version's
    /// code.
    pub fn checksum(&self) -> u32 {
        *self.checksum.get_or_init(|| crc32fast::hash(self.source().as_bytes()))
    }
}

/// The kernel's arguments are `maps`, then the memory of each map twice over, then `buffers`, and
/// last `problem`, by value.
pub struct Launch<'a, B> {
    pub program: &'static Program,
    /// The values of the macros that the source lists as its parameters.
    pub defines: Defines,
    pub blocks: usize,
    pub threads: usize,
    pub shared_bytes: usize,
    pub maps: Vec<TensorMap<B>>,
    pub buffers: &'a [&'a B],
    /// The kernel's `Problem` struct.
    pub problem: &'a [u64],
}

/// A tensor as Hopper's tensor memory accelerator (TMA) copies it: in boxes, with the 128-byte
/// swizzle, and with zeros beyond its edges.
pub struct TensorMap<B> {
    pub buffer: B,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub strides: Vec<usize>,
    pub box_shape: Vec<usize>,
}

/// The macro that tells every kernel its element type.
pub(super) fn element_type(dtype: DType) -> (&'static str, usize) {
    ("IS_BF16", (dtype == DType::BF16).into())
}

/// The same for a kernel that serves f32 too.
pub(super) fn any_element_type(dtype: DType) -> [(&'static str, usize); 2] {
    [element_type(dtype), ("IS_F32", (dtype == DType::F32).into())]
}
