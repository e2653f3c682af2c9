//! Checks that CubeCL will be able to compile kernels.

use std::path::Path;

use burn_offload_core::device::Fault;

pub(super) fn check_compiler() -> Result<(), Fault> {
    // SAFETY: this only tries to load the library, as CubeCL would for its first kernel.
    let is_present = unsafe { cudarc::nvrtc::sys::is_culib_present() };
    is_present.then_some(()).ok_or(Fault("NVRTC is missing; install the CUDA toolkit".to_owned()))
}

/// CubeCL's kernels include these. Where it finds no toolkit, its thread panics at each launch and
/// outputs are left unwritten.
pub(super) fn check_headers(toolkit: Option<&Path>) -> Result<(), Fault> {
    const HEADERS: [&str; 4] = ["cuda_runtime.h", "cuda_fp16.h", "cuda_bf16.h", "mma.h"];
    const REMEDY: &str = "install the CUDA toolkit, or set `CUDA_PATH` to its folder";
    let absent = || Fault(format!("the CUDA headers were not found; {REMEDY}"));
    let folder = toolkit.ok_or_else(absent)?.join("include");
    match HEADERS.iter().find(|name| !folder.join(name).is_file()) {
        Some(name) => Err(Fault(format!("{} has no {name}; {REMEDY}", folder.display()))),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_headers_are_named_with_the_remedy() {
        let toolkit = tempfile::tempdir().unwrap();
        let message = |toolkit| check_headers(toolkit).unwrap_err().to_string();
        assert!(message(None).contains("`CUDA_PATH`"));
        std::fs::create_dir(toolkit.path().join("include")).unwrap();
        for name in ["cuda_runtime.h", "cuda_fp16.h", "cuda_bf16.h", "mma.h"] {
            let message = message(Some(toolkit.path()));
            assert!(message.contains(name) && message.contains("`CUDA_PATH`"), "{message}");
            std::fs::write(toolkit.path().join("include").join(name), "").unwrap();
        }
        check_headers(Some(toolkit.path())).unwrap();
    }
}
