//! Where `load` can get weights from.

use std::collections::HashSet;

use burn::module::Module;
use burn_backend::Backend;
use burn_store::ModuleStore;

use crate::Error;

/// Something that [`Offload::load`](crate::Offload::load) can read: `&mut` any of Burn's stores,
/// with its remapping, adapters and filters. This trait is sealed.
pub trait WeightSource: Sealed {}

pub trait Sealed {
    /// Returns the paths that the source has nothing for.
    fn load_into<B: Backend, M: Module<B>>(self, model: &mut M) -> Result<HashSet<String>, Error>;
}

impl<S: ModuleStore> WeightSource for &mut S {}

impl<S: ModuleStore> Sealed for &mut S {
    fn load_into<B: Backend, M: Module<B>>(self, model: &mut M) -> Result<HashSet<String>, Error> {
        let result = self.apply_to(model).map_err(Error::load)?;
        let errors: Vec<_> = result.errors.iter().map(ToString::to_string).collect();
        if !errors.is_empty() {
            return Err(Error::load(errors.join("; ")));
        }
        Ok(result.missing.into_iter().map(|(path, _)| path).collect())
    }
}
