//! Attaches an adapter's layers to a model's parameters, and takes them off again.

use std::collections::HashMap;
use std::sync::Arc;

use burn::module::{Module, Param, ParamId};
use burn::tensor::{Device, Tensor, TensorData};
use burn_offload_core::error::NewError;
use burn_offload_core::model::{
    Adaptable, AdaptedWeight, Candidates, Position, Strength, factor_options, read_factors,
};
use burn_offload_core::storage::{Factor, Layer};
use burn_offload_core::tensor::{DType, Shape};

use super::hooks::{Hooks, change_terms};
use super::walk::{Float, Look, look};
use crate::convert::{to_burn, to_core, upload};
use crate::term::Term;
use crate::{Adapter, Error, Offload};

/// An adapter that [`Offload::add_adapter`] has added to a model. Dropping this leaves it there.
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
    pub fn remove<M: Module>(self, model: &mut M) {
        self.strength.clear();
        *model = change_terms(model.clone(), |_, terms| {
            terms.retain(|it| !Arc::ptr_eq(&it.strength, &self.strength))
        });
    }
}

pub(crate) fn add_adapter<M: Module>(
    offload: &Offload,
    model: &mut M,
    adapter: &Adapter,
    strength: f64,
) -> Result<AdapterHandle, Error> {
    let handle = AdapterHandle { strength: Arc::default() };
    handle.set_strength(strength)?;
    let mut lister = Lister { hooks: Hooks::of(model), candidates: Candidates::default() };
    look(model, &mut lister);
    let targets = lister.candidates.find(adapter)?;
    let is_target = |path: &str| targets.iter().any(|it| it.path == path);
    if let Some((path, name)) = lister.hooks.foreign.iter().find(|it| is_target(&it.0)) {
        let problem = format!(
            "`{path}` has the reparameterization `{name}`; merge that first, with `Module::materialize`"
        );
        return Err(Error::adapter(Layer::all_of(adapter).0, vec![problem]));
    }

    let mut terms = HashMap::<_, Vec<_>>::new();
    for (target, factors) in targets.iter().zip(load_factors(offload, adapter, &targets)?) {
        let AdaptedWeight { layer, path, has_inputs_first, .. } = target;
        let (scale, strength) = (layer.scale, handle.strength.clone());
        let term = Term { factors, has_inputs_first: *has_inputs_first, scale, strength };
        terms.entry(&**path).or_default().push(Arc::new(term));
    }
    *model = change_terms(model.clone(), |path, own| {
        own.extend(terms.remove(path).into_iter().flatten())
    });
    Ok(handle)
}

/// As a model of their own, which counts towards the budget.
fn load_factors(
    offload: &Offload,
    adapter: &Adapter,
    targets: &[AdaptedWeight],
) -> Result<Vec<Vec<Param<Tensor<2>>>>, Error> {
    if targets.is_empty() {
        return Ok(Vec::new());
    }
    let (mut factors, mut bytes) = (Vec::new(), 0);
    let places = read_factors(adapter, targets, |target, Factor { shape, values }| {
        let data = TensorData::new(values, shape).convert_dtype(to_burn(target.dtype));
        bytes += data.as_bytes().len() as u64;
        // Lazy, so that the device holds one at a time before they are offloaded.
        let init = move |device: &Device, _| upload::<2>(data, device);
        let device = offload.device.clone();
        factors.push(Param::uninitialized(ParamId::new(), init, device, false, shape.into()));
        Ok(factors.len() - 1)
    })?;
    let options = factor_options(&offload.runtime, adapter, bytes);
    let factors = offload.with_options(options).apply(factors)?;
    let own = |places: Vec<usize>| places.into_iter().map(|it| factors[it].clone()).collect();
    Ok(places.into_iter().map(own).collect())
}

#[derive(Clone)]
struct Base {
    shape: Shape,
    dtype: DType,
    /// Gives its values, if it is a matrix.
    read: Arc<dyn Fn() -> Tensor<2>>,
}

impl Adaptable for Base {
    fn shape(&self) -> Shape {
        self.shape.clone()
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn has_values(&self, is_transposed: bool, values: Vec<f32>) -> Result<bool, String> {
        let own = if is_transposed { (self.read)().transpose() } else { (self.read)() };
        let (own, len) = (own.try_into_data().map_err(|error| error.to_string())?, values.len());
        Ok(TensorData::new(values, [len]).convert_dtype(own.dtype()).as_bytes() == own.as_bytes())
    }
}

struct Lister {
    hooks: Hooks,
    candidates: Candidates<Base>,
}

impl Look for Lister {
    fn float<const D: usize>(&mut self, at: &Position, param: &Float<D>) {
        let (path, base) = (at.path(), param.val());
        let value = self.hooks.get::<D>(&path).and_then(|it| it.behind(&base)).map(|it| &it.value);
        // A quantized scheme that the core cannot describe is no candidate either way.
        let Some(dtype) = value.map(|it| it.host.layout().dtype).or(to_core(base.dtype())) else {
            return;
        };
        let (shape, base) = (base.dims().into(), value.map_or(base, |it| it.deferred(&path)));
        let read = Arc::new(move || Tensor::from_dispatch(base.clone().into_dispatch()));
        self.candidates.add(at, Base { shape, dtype, read });
    }
}
