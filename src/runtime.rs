//! The core's runtime, for the tensors and the device of a Burn backend.

use std::sync::Arc;

use burn_backend::{Backend, ExecutionError, TensorPrimitive, get_device_settings};
use burn_offload_core::device::Device;
use burn_offload_core::error::NewError;
use burn_offload_core::runtime as core;
use burn_offload_core::tensor::{DType, Padding};

use crate::convert::ToCore;
use crate::device::{self, health};
use crate::{Error, OffloadConfig};

pub(crate) type Lease<B> = core::Lease<TensorPrimitive<B>>;
pub(crate) type ModelHandle<B> = core::ModelHandle<TensorPrimitive<B>>;
pub(crate) type Registration<B> = core::Registration<TensorPrimitive<B>>;

#[derive(Clone)]
pub(crate) struct Runtime<B: Backend> {
    pub core: Arc<core::Runtime<TensorPrimitive<B>>>,
    pub device: B::Device,
}

impl<B: Backend> Runtime<B> {
    pub fn open(device: &B::Device, config: &OffloadConfig) -> Result<Self, Error> {
        let opened = device::open::<B>(device).map_err(Error::device)?;
        health::watch::<B>(device);
        let runtime = Self::over(opened, device, config)?;
        runtime.core.host().check_budget()?;
        Ok(runtime)
    }

    /// `opened` must be the same device as `device`.
    pub fn over(
        opened: Arc<dyn Device<TensorPrimitive<B>>>,
        device: &B::Device,
        config: &OffloadConfig,
    ) -> Result<Self, Error> {
        Ok(Self { core: Arc::new(core::Runtime::new(opened, config)?), device: device.clone() })
    }

    /// Fails if anything that set-up has asked of the device has failed.
    pub fn check_device(&self) -> Result<(), Error> {
        health::sync::<B>(&self.device).map_err(|error| match error {
            ExecutionError::WithContext { reason } | ExecutionError::Generic { reason, .. } => {
                Error::device(reason)
            }
        })
    }

    /// The type that floats have unless they say otherwise.
    pub fn float_dtype(&self) -> DType {
        burn_backend::DType::from(get_device_settings::<B>(&self.device).float_dtype).to_core()
    }

    pub fn padding(&self) -> Padding {
        self.core.capabilities().padding
    }
}
