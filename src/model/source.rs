//! Where `load` can get weights from.

use std::collections::HashSet;

use burn::module::Module;
use burn_backend::Backend;
use burn_store::ModuleStore;

use super::in_place;
use crate::{Checkpoint, Error, Loader, OffloadBackend};

/// Something that [`Offload::load`](crate::Offload::load) can read: a [`Checkpoint`], or `&mut`
/// any of Burn's stores, with its remapping, adapters and filters. This trait is sealed.
pub trait WeightSource: Sealed {}

pub trait Sealed {
    /// Also returns the paths that the source has nothing for.
    fn fill<B: Backend, M: Module<OffloadBackend<B>>>(
        self,
        loader: &Loader<B>,
        model: M,
    ) -> Result<(M, HashSet<String>), Error>;
}

impl<S: ModuleStore> WeightSource for &mut S {}

impl<S: ModuleStore> Sealed for &mut S {
    fn fill<B: Backend, M: Module<OffloadBackend<B>>>(
        self,
        _: &Loader<B>,
        mut model: M,
    ) -> Result<(M, HashSet<String>), Error> {
        let result = self.apply_to(&mut model).map_err(Error::load)?;
        let errors: Vec<_> = result.errors.iter().map(ToString::to_string).collect();
        if !errors.is_empty() {
            return Err(Error::load(errors.join("; ")));
        }
        Ok((model, result.missing.into_iter().map(|(path, _)| path).collect()))
    }
}

impl WeightSource for &Checkpoint {}

impl Sealed for &Checkpoint {
    fn fill<B: Backend, M: Module<OffloadBackend<B>>>(
        self,
        loader: &Loader<B>,
        model: M,
    ) -> Result<(M, HashSet<String>), Error> {
        in_place::attach(&loader.runtime, self, model)
    }
}

impl WeightSource for Checkpoint {}

impl Sealed for Checkpoint {
    fn fill<B: Backend, M: Module<OffloadBackend<B>>>(
        self,
        loader: &Loader<B>,
        model: M,
    ) -> Result<(M, HashSet<String>), Error> {
        (&self).fill(loader, model)
    }
}
