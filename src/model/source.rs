//! Where `load` can get weights from.

use std::collections::HashSet;

use burn::module::Module;
use burn_backend::Backend;
use burn_store::ModuleStore;

use super::{in_place, store};
use crate::{Checkpoint, Error, Loader, OffloadBackend};

/// Something that [`Offload::load`](crate::Offload::load) can read: a [`Checkpoint`], or `&mut`
/// any of Burn's stores, with its remapping, adapters and filters. This trait is sealed.
pub trait WeightSource: Sealed {}

/// How well a source and a model have matched.
#[derive(Default)]
pub struct Filled {
    /// The paths that the source has nothing for.
    pub(super) missing: HashSet<String>,
    /// What to do about them, where the cause is known.
    pub(super) remedy: Option<String>,
    /// The source's tensors that the model has no place for, and that may matter.
    pub(super) unused: Vec<String>,
}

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
        store::fill(self, model, &loader.options.allow_unused)
    }
}

impl WeightSource for &Checkpoint {}

impl Sealed for &Checkpoint {
    fn fill<B: Backend, M: Module<OffloadBackend<B>>>(
        self,
        loader: &Loader<B>,
        model: M,
    ) -> Result<(M, Filled), Error> {
        in_place::attach(&loader.runtime, self, model, &loader.options.allow_unused)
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
