//! Attaches an adapter's layers to a model's weights, and takes them off again.

mod factors;
mod targets;

use std::collections::HashMap;
use std::sync::Arc;

use burn::module::Module;
use burn_backend::ops::FloatTensorOps;
use burn_backend::{Backend, TensorPrimitive};
use burn_offload_core::model::Strength;

use super::walk::map_adapted_weights;
use crate::backend::{Adapted, Change, Term};
use crate::convert::ToBurn;
use crate::runtime::Runtime;
use crate::{Adapter, Error, OffloadBackend};

/// An adapter that [`Offload::add_adapter`](crate::Offload::add_adapter) has added to a model.
/// Dropping this leaves it there.
#[derive(Debug)]
pub struct AdapterHandle {
    strength: Arc<Strength>,
}

impl AdapterHandle {
    /// For every op from now on, in the model and its clones. At zero, the model gives the base's
    /// numbers bit for bit.
    pub fn set_strength(&self, strength: f64) -> Result<(), Error> {
        self.strength.set(strength)
    }

    /// Takes the adapter off `model`. It ends in the model's clones too, and its memory is given
    /// back once those are gone.
    pub fn remove<B: Backend, M: Module<OffloadBackend<B>>>(self, model: &mut M) {
        self.strength.clear();
        change_terms(model, |_, terms| {
            terms.retain(|it| !Arc::ptr_eq(&it.strength, &self.strength))
        });
    }
}

pub(crate) fn add_adapter<B: Backend, M: Module<OffloadBackend<B>>>(
    runtime: &Runtime<B>,
    model: &mut M,
    adapter: &Adapter,
    strength: f64,
) -> Result<AdapterHandle, Error> {
    let handle = AdapterHandle { strength: Arc::default() };
    handle.set_strength(strength)?;
    let targets = targets::find(model, adapter)?;
    let factors = factors::load(runtime, adapter, &targets)?;

    let mut terms = HashMap::<_, Vec<_>>::new();
    for (target, loaded) in targets.iter().zip(factors) {
        let (_loaded, transposed) = (Arc::<[_]>::from(loaded), OffloadBackend::float_transpose);
        let change = match (&*_loaded, target.has_inputs_first) {
            ([down, up], true) => Change::Factors([down, up].map(|it| transposed(it.clone()))),
            ([down, up], false) => Change::Factors([up, down].map(Clone::clone)),
            (whole, true) => Change::Difference(transposed(whole[0].clone())),
            (whole, false) => {
                let shape = target.shape.to_burn();
                Change::Difference(OffloadBackend::float_reshape(whole[0].clone(), shape))
            }
        };
        let term =
            Term { change, _loaded, scale: target.layer.scale, strength: handle.strength.clone() };
        terms.entry(&*target.path).or_default().push(Arc::new(term));
    }
    change_terms(model, |path, own| own.extend(terms.remove(path).into_iter().flatten()));
    Ok(handle)
}

/// `change` gets each float weight's path and terms.
fn change_terms<B: Backend, M: Module<OffloadBackend<B>>>(
    model: &mut M,
    mut change: impl FnMut(&str, &mut Vec<Arc<Term<B>>>),
) {
    *model = map_adapted_weights(model.clone(), |path, weight| {
        let TensorPrimitive::Float(weight) = weight else { return weight };
        let mut terms = weight.as_adapted().map_or_else(Vec::new, |it| it.terms.clone());
        change(path, &mut terms);
        let adapted = Adapted { base: weight.without_adapters(), terms, path: path.into() };
        TensorPrimitive::Float(adapted.into_tensor())
    });
}
