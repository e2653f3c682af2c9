//! Where `load` can get weights from.

use burn::module::Module;
use burn_backend::Backend;
use burn_offload_core::model::Filled;
use burn_store::ModuleStore;

use super::{in_place, store};
use crate::{Checkpoint, Error, Loader, OffloadBackend};

/// Something that [`Offload::load`](crate::Offload::load) can read: a [`Checkpoint`], or `&mut`
/// any of Burn's stores, with its remapping, adapters and filters. This trait is sealed.
pub trait WeightSource: Sealed {}

pub trait Sealed {
    fn fill<B: Backend, M: Module<OffloadBackend<B>>>(
        self,
        loader: &Loader<B>,
        model: M,
    ) -> Result<(M, Filled), Error>;
}

impl<S: ModuleStore> WeightSource for &mut S {}

impl<S: ModuleStore> Sealed for &mut S {
    fn fill<B: Backend, M: Module<OffloadBackend<B>>>(
        self,
        loader: &Loader<B>,
        model: M,
    ) -> Result<(M, Filled), Error> {
        store::fill(self, model, loader.settings()?.allow_unused)
    }
}

impl WeightSource for &Checkpoint {}

impl Sealed for &Checkpoint {
    fn fill<B: Backend, M: Module<OffloadBackend<B>>>(
        self,
        loader: &Loader<B>,
        model: M,
    ) -> Result<(M, Filled), Error> {
        in_place::attach(&loader.runtime, self, model, loader.settings()?.allow_unused)
    }
}

impl WeightSource for Checkpoint {}

impl Sealed for Checkpoint {
    fn fill<B: Backend, M: Module<OffloadBackend<B>>>(
        self,
        loader: &Loader<B>,
        model: M,
    ) -> Result<(M, Filled), Error> {
        (&self).fill(loader, model)
    }
}
