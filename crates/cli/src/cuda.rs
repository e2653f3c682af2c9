//! The parts of setting CUDA up that concern the whole process, and so are not a library's to do.

use std::env;

use burn_offload_core::device::cuda::{require_driver, toolkit};
use cubecl::cuda::install::cuda_path;

use crate::terminal;

/// Where there is no toolkit, points CubeCL at one that pip or conda has installed.
///
/// # Safety
///
/// No other thread may be running, as this changes the environment.
pub unsafe fn adopt_packaged_toolkit() {
    let has_toolkit = cuda_path().is_some_and(|it| toolkit::missing_header(&it).is_none());
    if has_toolkit || env::var_os("CUDA_PATH").is_some() || require_driver().is_err() {
        return;
    }
    if let Some(folder) = toolkit::packaged() {
        // SAFETY: the caller is the only thread, and loading the driver's library starts none.
        unsafe { env::set_var("CUDA_PATH", folder) };
    }
}

pub fn show_compilations() {
    if log::set_logger(&Compilations).is_ok() {
        log::set_max_level(log::LevelFilter::Trace);
    }
}

/// CubeCL's log is the only place where it tells that it compiles.
struct Compilations;

impl log::Log for Compilations {
    fn enabled(&self, metadata: &log::Metadata) -> bool {
        metadata.target() == "cubecl_cuda::compute::context"
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) && record.args().as_str() == Some("Compiling kernel") {
            terminal::count_compilation();
        }
    }

    fn flush(&self) {}
}
