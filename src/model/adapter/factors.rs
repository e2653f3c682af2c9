//! Loads an adapter's factors as a model of their own, which counts towards the budget.

use burn::module::{Param, ParamId};
use burn_backend::{Backend, TensorData};
use burn_offload_core::model::{AdaptedWeight, factor_options, read_factors};
use burn_offload_core::storage::Factor;
use burn_offload_core::tensor::Axes;
use burn_tensor::Tensor;

use crate::backend::{Lazy, Weight};
use crate::convert::ToBurn;
use crate::runtime::Runtime;
use crate::{Adapter, Error, Loader, OffloadBackend, OffloadTensor};

/// Each target's `down`, unless it is a difference, and its `up`.
pub(super) fn load<B: Backend>(
    runtime: &Runtime<B>,
    adapter: &Adapter,
    targets: &[AdaptedWeight],
) -> Result<Vec<Vec<OffloadTensor<B>>>, Error> {
    if targets.is_empty() {
        return Ok(Vec::new());
    }
    let mut store = runtime.core.weight_store(0);
    let (mut factors, mut bytes) = (Vec::<Param<Tensor<OffloadBackend<B>, 2>>>::new(), 0);
    let places = read_factors(adapter, targets, |target, Factor { shape, values }| {
        let data = TensorData::new(values, shape).convert_dtype(target.dtype.to_burn());
        let weight = Weight::store(&mut store, target.layer.name(), &data, &runtime.device)?;
        bytes += weight.host().form().device_bytes();
        let tensor = Tensor::from_primitive(Lazy::new(weight, Axes::default()).into_primitive());
        factors.push(Param::initialized(ParamId::new(), tensor));
        Ok(factors.len() - 1)
    })?;
    let options = factor_options(&runtime.core, adapter, bytes);
    let factors = Loader::new(runtime.clone(), options).apply(factors)?;
    let factor = |index: usize| factors[index].val().into_primitive().tensor();
    Ok(places.into_iter().map(|own| own.into_iter().map(factor).collect()).collect())
}
