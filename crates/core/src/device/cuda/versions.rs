//! Checks that NVRTC suits the card and the driver. A mismatch would otherwise show at the first
//! kernel, as pages of the compiler's output.

use std::fmt;

use cudarc::driver::{self, CudaContext};
use cudarc::nvrtc::{self, sys::nvrtcResult};

use crate::device::Fault;

/// A CUDA release, or a card's compute capability.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub i32, pub i32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

impl Version {
    /// The latest CUDA that the driver runs.
    pub fn of_driver() -> Result<Self, Fault> {
        super::require_driver()?;
        let mut number = 0;
        // SAFETY: the driver writes only to `number`.
        unsafe { driver::sys::cuDriverGetVersion(&mut number) }.result()?;
        Ok(Self(number / 1000, number % 1000 / 10))
    }

    /// NVRTC must have been [loaded](super::toolkit::load).
    pub fn of_compiler() -> Result<Self, Fault> {
        Ok(describe_compiler()?.0)
    }

    /// The compute capability of each card.
    pub fn of_cards() -> Result<Vec<Self>, Fault> {
        use driver::result::device;
        use driver::sys::CUdevice_attribute::*;
        super::require_driver()?;
        let of_card = |ordinal| {
            // SAFETY: the device comes straight from the driver.
            let number =
                |attribute| unsafe { device::get_attribute(device::get(ordinal)?, attribute) };
            let major = number(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
            Ok(Self(major, number(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?))
        };
        (0..CudaContext::device_count()?).map(of_card).collect()
    }
}

/// NVRTC must have been [loaded](super::toolkit::load).
pub fn check_compiler(ordinal: usize) -> Result<(), Fault> {
    let (card, driver, (compiler, targets)) =
        (Version::of_cards()?[ordinal], Version::of_driver()?, describe_compiler()?);
    let problem = if targets.iter().all(|&target| target > card) {
        format!("no longer compiles for cards of compute capability {card}; install CUDA 12")
    } else if !targets.contains(&card) {
        format!("is too old for a card of compute capability {card}; install CUDA {driver}")
    } else if compiler > driver && !does_the_driver_load_a_kernel(ordinal) {
        format!("is newer than the driver; update that, or install CUDA {driver}")
    } else {
        return Ok(());
    };
    Err(Fault(format!("NVRTC {compiler} {problem} in its place")))
}

/// NVRTC's version, and the compute capabilities that it compiles for.
fn describe_compiler() -> Result<(Version, Vec<Version>), Fault> {
    let checked =
        |result: nvrtcResult| result.result().map_err(|it| Fault(format!("NVRTC reports {it}")));
    let (mut version, mut count) = (Version(0, 0), 0);
    // SAFETY: it writes only to the two numbers.
    checked(unsafe { nvrtc::sys::nvrtcVersion(&mut version.0, &mut version.1) })?;
    // SAFETY: it writes only to `count`.
    checked(unsafe { nvrtc::sys::nvrtcGetNumSupportedArchs(&mut count) })?;
    let mut targets = vec![0; count as usize];
    // SAFETY: it writes as many numbers as it has just counted.
    checked(unsafe { nvrtc::sys::nvrtcGetSupportedArchs(targets.as_mut_ptr()) })?;
    Ok((version, targets.into_iter().map(|it| Version(it / 10, it % 10)).collect()))
}

/// A driver takes a later compiler's output only if the PTX version has not changed in between.
fn does_the_driver_load_a_kernel(ordinal: usize) -> bool {
    let Ok(ptx) = nvrtc::compile_ptx("extern \"C\" __global__ void empty() {}") else {
        return false;
    };
    CudaContext::new(ordinal).and_then(|context| context.load_module(ptx)).is_ok()
}
