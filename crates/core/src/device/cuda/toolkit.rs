//! Finds NVRTC and the CUDA headers, with which kernels are compiled at run time.

use std::env::consts::{ARCH, DLL_PREFIX};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use libloading::Library;

use crate::device::Fault;

/// CubeCL's kernels include these. Without them its thread panics at each launch.
const HEADERS: [&str; 5] = ["cuda_runtime.h", "cuda_fp16.h", "cuda_bf16.h", "mma.h", "crt/mma.h"];
/// Where a toolkit has NVRTC: from NVIDIA's installers, conda, and the wheels for Windows.
const LIBRARY_FOLDERS: [&str; 5] = ["lib64", "lib", "bin", "bin/x64", "bin/x86_64"];
const INSTALL: &str = "run `pip install \"cuda-toolkit[nvrtc,cudart,crt,cccl]==13.0.*\"`, which needs \
                       a driver of version 580 or later, or install the CUDA toolkit";
const PRINT_SITE_PACKAGES: &str =
    "import site; print(*site.getsitepackages(), site.getusersitepackages(), sep='\\n')";

/// Makes NVRTC ready for use. `toolkit` is the folder in which CubeCL will look for the headers.
pub fn load(toolkit: Option<&Path>) -> Result<(), Fault> {
    let Some(toolkit) = toolkit.filter(|it| missing_header(it).is_none()) else {
        let cause =
            match toolkit.filter(|it| it.exists()).and_then(|it| Some((it, missing_header(it)?))) {
                Some((folder, header)) => format!("{} has no include/{header}", folder.display()),
                None => "no CUDA toolkit was found".to_owned(),
            };
        return Err(Fault(match packaged() {
            Some(folder) => format!("{cause}; set `CUDA_PATH` to {}", folder.display()),
            None => format!("{cause}; {INSTALL}"),
        }));
    };
    if !is_nvrtc_at_hand() {
        LIBRARY_FOLDERS.iter().try_for_each(|name| preload(&toolkit.join(name)))?;
    }
    let lacks_nvrtc = || Fault(format!("{} has no NVRTC; {INSTALL}", toolkit.display()));
    is_nvrtc_at_hand().then_some(()).ok_or_else(lacks_nvrtc)
}

/// The first header that kernels need and this folder lacks.
pub fn missing_header(toolkit: &Path) -> Option<&'static str> {
    HEADERS.into_iter().find(|name| !toolkit.join("include").join(name).is_file())
}

/// A toolkit in the active conda environment, or in the packages of the Python on the `PATH`.
pub fn packaged() -> Option<PathBuf> {
    let conda = env::var_os("CONDA_PREFIX").map(PathBuf::from);
    let own = if cfg!(windows) { "Library".to_owned() } else { format!("targets/{ARCH}-linux") };
    let wheels = ["python3", "python"].into_iter().flat_map(site_packages);
    let mut folders =
        conda.map(|it| it.join(own)).into_iter().chain(wheels.map(|it| it.join("nvidia/cu13")));
    folders.find(|it| missing_header(it).is_none())
}

fn site_packages(python: &str) -> Vec<PathBuf> {
    let mut command = Command::new(python);
    command.args(["-X", "utf8", "-c", PRINT_SITE_PACKAGES]).stdin(Stdio::null());
    let printed = command.output().map(|it| it.stdout).unwrap_or_default();
    String::from_utf8_lossy(&printed).lines().map(PathBuf::from).collect()
}

fn is_nvrtc_at_hand() -> bool {
    // SAFETY: this only tries to load the library, as CubeCL would for its first kernel.
    unsafe { cudarc::nvrtc::sys::is_culib_present() }
}

/// Loads NVRTC and its built-ins for good. cudarc asks the system for NVRTC by name alone, and then
/// gets the one that is loaded.
fn preload(folder: &Path) -> Result<(), Fault> {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_shared = name.contains(".so") || name.ends_with(".dll");
        if name.starts_with(&format!("{DLL_PREFIX}nvrtc")) && is_shared && !name.contains(".alt.") {
            let cannot = |cause: &dyn std::error::Error| {
                Fault(format!("could not load {}: {cause}", entry.path().display()))
            };
            let path = under_a_known_name(entry.path()).map_err(|cause| cannot(&cause))?;
            // SAFETY: it is the toolkit's own library, whose initializers any use of NVRTC runs.
            std::mem::forget(unsafe { Library::new(path) }.map_err(|cause| cannot(&cause))?);
        }
    }
    Ok(())
}

/// Windows knows a library by its file's name, and cudarc never tries the one that CUDA 12 has.
fn under_a_known_name(library: PathBuf) -> std::io::Result<PathBuf> {
    if !library.ends_with("nvrtc64_120_0.dll") {
        return Ok(library);
    }
    // Each minor version has that name, and another size.
    let folder = format!("burn-offload/nvrtc-{}", library.metadata()?.len());
    let folder = dirs::cache_dir().unwrap_or_else(env::temp_dir).join(folder);
    let copy = folder.join("nvrtc64_12.dll");
    if !copy.exists() {
        fs::create_dir_all(folder)?;
        crate::storage::replace_file(&copy, |to| {
            std::io::copy(&mut fs::File::open(&library)?, to).map(drop)
        })?;
    }
    Ok(copy)
}
