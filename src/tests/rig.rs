//! Lets one check run on every transport.

use std::cell::RefCell;
use std::rc::Rc;

use burn::prelude::*;
use burn_flex::Flex;

use super::{Behaviour, simulated};
use crate::{Offload, OffloadConfig};

type Open<B> = Box<dyn Fn(OffloadConfig) -> Offload<B>>;

pub(super) struct Rig<B: Backend> {
    pub open: Open<B>,
    pub tolerance: Tolerance,
}

/// How far a result may be from the resident one, as a share of its largest value.
#[derive(Clone, Copy)]
pub(super) struct Tolerance(pub f32);

impl<B: Backend> Rig<B> {
    /// Over the transport that a user would get.
    pub fn usual(tolerance: Tolerance) -> Self {
        let open = Box::new(|config| Offload::new(&Default::default(), config).unwrap());
        Self { open, tolerance }
    }
}

/// Runs `check` over the portable transport and the simulated device, which must see no race.
pub(super) fn on_the_cpu(check: impl Fn(&Rig<Flex>)) {
    check(&Rig::usual(Tolerance::NONE));
    on_the_simulated_device(check);
}

pub(super) fn on_the_simulated_device(check: impl Fn(&Rig<Flex>)) {
    let devices = Rc::new(RefCell::new(Vec::new()));
    let opened = devices.clone();
    let open = Box::new(move |config| {
        let (offload, device) = simulated(&config, Behaviour::default());
        opened.borrow_mut().push(device);
        offload
    });
    check(&Rig { open, tolerance: Tolerance::NONE });
    for device in devices.take() {
        assert_eq!(device.races(), [""; 0]);
        let usage = device.usage.lock();
        assert_eq!((usage.allocated, usage.pinned_bytes), (0, 0));
    }
}

impl Tolerance {
    pub const NONE: Self = Self(0.0);
    /// Fusion may round once where the resident model rounds twice, which TF32 then magnifies.
    #[cfg(any(feature = "cuda", feature = "wgpu"))]
    pub const FUSED: Self = Self(1e-3);

    #[track_caller]
    pub fn check(self, found: &[TensorData], expected: &[TensorData], case: &str) {
        assert_eq!(found.len(), expected.len(), "{case}");
        for (found, expected) in found.iter().zip(expected) {
            assert!(expected.iter::<f32>().all(f32::is_finite), "{case} is not finite");
            assert_eq!((&found.shape, found.dtype), (&expected.shape, expected.dtype), "{case}");
            assert!(self.0 > 0.0 || found == expected, "{case} differs");
            let scale = expected.iter().map(f32::abs).fold(0.0, f32::max);
            for (found, expected) in found.iter::<f32>().zip(expected.iter::<f32>()) {
                assert!(
                    (found - expected).abs() <= self.0 * scale,
                    "{case}: {found} for {expected}"
                );
            }
        }
    }
}
