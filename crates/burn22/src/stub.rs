//! What an offloaded parameter holds: a tensor with the weight's shape and type, whose
//! reading is an error.

use burn::tensor::{DType, Device, Tensor};
use burn_offload_core::tensor::Axes;

#[cfg(feature = "cube")]
use crate::cube::{self, Unreadable};
use crate::deferred::{View, deferred};

pub(crate) struct Stub<const D: usize> {
    pub tensor: Tensor<D>,
    /// `None` if the tensor is Flex's, as it is for every device that is not CubeCL's.
    #[cfg(feature = "cube")]
    unreadable: Option<Unreadable>,
}

impl<const D: usize> Stub<D> {
    #[cfg_attr(not(feature = "cube"), expect(unused_variables))]
    pub fn new(path: &str, shape: &[usize], dtype: DType, device: &Device) -> Self {
        let message = format!(
            "`{path}` is offloaded, and only `Param::val()` gives its values. Something has read it \
             past that, as a deref, `base`, `Param::map` or a `ModuleMapper` does. Do that before \
             offloading or after `restore`, or name it with `ModelOptions::keep_resident`"
        );
        #[cfg(feature = "cube")]
        if let Some(device) = cube::device_of(device) {
            let (unreadable, tensor) = Unreadable::new(device, shape, dtype, message);
            return Self { tensor: Tensor::from_dispatch(tensor), unreadable: Some(unreadable) };
        }
        Self {
            tensor: deferred(shape, dtype, move || panic!("{message}")),
            #[cfg(feature = "cube")]
            unreadable: None,
        }
    }

    /// Only on Flex does this tell the stub from a view of it.
    pub fn is<const N: usize>(&self, tensor: &Tensor<N>) -> bool {
        #[cfg(feature = "cube")]
        if let Some(unreadable) = &self.unreadable {
            return unreadable.is_behind(tensor);
        }
        let stub = Tensor::from_dispatch(self.tensor.clone().into_dispatch());
        View::between(&stub, tensor) == Some(Axes::default())
    }

    /// Whether the calling thread is recording its kernels into a graph.
    pub fn is_capturing(&self) -> bool {
        #[cfg(feature = "cube")]
        return self.unreadable.as_ref().is_some_and(Unreadable::is_capturing);
        #[cfg(not(feature = "cube"))]
        false
    }
}
