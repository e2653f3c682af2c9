//! Where `load` can get weights from.

use std::sync::Arc;

use burn::module::Module;
use burn::tensor::Tensor;
use burn_offload_core::error::NewError;
use burn_offload_core::model::{Filled, Position, StoreEntry, StoreResult, store_refusal};
use burn_store::{ApplyResult, ModuleStore};
use parking_lot::Mutex;

use super::in_place;
use super::values::Values;
use super::walk::{Change, Float, identity, walk};
use crate::{Checkpoint, Error, Loader};

/// Something that [`Offload::load`](crate::Offload::load) can read: a [`Checkpoint`], or `&mut`
/// any of Burn's stores, with its remapping, adapters and filters. This trait is sealed.
pub trait WeightSource: Sealed {}

pub(super) type Loaded<M> = burn_offload_core::model::Loaded<M, Values>;

pub trait Sealed {
    fn fill<M: Module>(self, loader: &Loader, model: M, values: Values) -> Loaded<M>;
}

impl WeightSource for Checkpoint {}

impl Sealed for Checkpoint {
    fn fill<M: Module>(self, loader: &Loader, model: M, values: Values) -> Loaded<M> {
        (&self).fill(loader, model, values)
    }
}

impl WeightSource for &Checkpoint {}

impl Sealed for &Checkpoint {
    fn fill<M: Module>(self, loader: &Loader, model: M, mut values: Values) -> Loaded<M> {
        let (model, filled) = in_place::attach(loader, self, model, &mut values)?;
        Ok((Box::new(model), values, filled))
    }
}

impl<S: ModuleStore> WeightSource for &mut S {}

impl<S: ModuleStore> Sealed for &mut S {
    fn fill<M: Module>(self, loader: &Loader, model: M, values: Values) -> Loaded<M> {
        let allow_unused = loader.settings()?.allow_unused;
        let paths = values.movable_paths();
        capture(model, values, |model| fill_from(self, model, &paths, allow_unused))
    }
}

fn fill_from<M: Module>(
    store: &mut impl ModuleStore,
    mut model: M,
    paths: &[String],
    allow_unused: &[String],
) -> Result<(M, Filled), Error> {
    let result = match store.apply_to(&mut model) {
        Ok(result) => result,
        Err(cause) => {
            let paths = Vec::from_iter(paths.iter().map(String::as_str));
            return Err(store_refusal(cause, &store.keys().unwrap_or_default(), &paths));
        }
    };
    let ApplyResult { applied, skipped, missing, unused, errors } = result;
    let missing = missing.into_iter().map(|(path, _)| path).collect();
    let errors = errors.iter().map(ToString::to_string).collect();
    let entries = || {
        let entries = store.get_all_tensors().map_err(Error::load)?.iter().map(|(name, it)| {
            let is_integer = it.dtype.is_int() || it.dtype.is_uint();
            (name.clone(), StoreEntry { shape: it.shape.to_vec(), is_integer })
        });
        Ok(entries.collect())
    };
    let result = StoreResult { applied, skipped, missing, unused, errors };
    Ok((model, result.into_filled(allow_unused, entries)?))
}

/// Runs any loading code. Each weight goes to the host as soon as it reaches its parameter.
pub(super) fn capture<M: Module>(
    model: M,
    values: Values,
    load: impl FnOnce(M) -> Result<(M, Filled), Error>,
) -> Loaded<M> {
    let mut capture = Capture(Arc::new(Mutex::new(Some(Ok(values)))));
    let (model, filled) = load(walk(model, &mut capture))?;
    let values = capture.0.lock().take().expect("only this takes them");
    Ok((Box::new(model), values?, filled))
}

/// Empty once the load is over, after which the parameters' mappers change nothing.
#[derive(Clone)]
struct Capture(Arc<Mutex<Option<Result<Values, Error>>>>);

impl Capture {
    /// Leaves a tensor in its place that reads the host's copy, should the loading code read it.
    fn take<const D: usize>(&self, path: &str, tensor: Tensor<D>) -> Tensor<D> {
        let mut state = self.0.lock();
        let Some(Ok(values)) = &mut *state else { return tensor };
        match values.is_movable(path).then(|| values.store(path, tensor.clone())) {
            Some(Ok(Some(value))) => return value.deferred(path),
            Some(Err(error)) => *state = Some(Err(error)),
            _ => {}
        }
        tensor
    }
}

impl Change for Capture {
    fn float<const D: usize>(&mut self, at: &Position, param: Float<D>) -> Float<D> {
        let (capture, path, (_, own)) = (self.clone(), at.path(), identity(param.clone()));
        param.load_mapper(move |tensor| capture.take(&path, own.on_load(tensor)))
    }
}
