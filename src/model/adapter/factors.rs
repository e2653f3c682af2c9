//! Loads an adapter's factors as a model of their own, which counts towards the budget.

use std::collections::HashMap;
use std::path::Path;

use burn::module::{Param, ParamId};
use burn_backend::{Backend, TensorData};
use burn_offload_core::error::NewError;
use burn_offload_core::storage::Factor;
use burn_offload_core::tensor::Axes;
use burn_tensor::Tensor;

use super::targets::Target;
use crate::backend::{Lazy, Weight};
use crate::runtime::Runtime;
use crate::{Error, Loader, ModelOptions, OffloadBackend, OffloadTensor};

/// Factors are too small to stream well, so they are kept if they take no more than this part of
/// what the budget has left.
const KEPT_SHARE_DIVISOR: u64 = 4;

/// Each target's `down`, unless it is a difference, and its `up`.
pub(super) fn load<B: Backend>(
    runtime: &Runtime<B>,
    path: &Path,
    targets: &[Target],
) -> Result<Vec<Vec<OffloadTensor<B>>>, Error> {
    if targets.is_empty() {
        return Ok(Vec::new());
    }
    let mut store = runtime.core.weight_store(0);
    let (mut factors, mut bytes) = (Vec::<Param<Tensor<OffloadBackend<B>, 2>>>::new(), 0);
    let mut add = |target: &Target, factor: Result<Factor, String>| {
        let Factor { shape, values } = factor.map_err(|it| Error::adapter(path, vec![it]))?;
        let data = TensorData::new(values, shape).convert_dtype(target.dtype);
        let weight = Weight::store(&mut store, target.layer.name(), &data, &runtime.device)?;
        bytes += weight.host().form().device_bytes();
        let tensor = Tensor::from_primitive(Lazy::new(weight, Axes::default()).into_primitive());
        factors.push(Param::initialized(ParamId::new(), tensor));
        Ok::<_, Error>(factors.len() - 1)
    };
    let (mut places, mut downs) = (Vec::new(), HashMap::new());
    for target @ Target { layer, dtype, .. } in targets {
        let known = downs.get(&(layer.name(), *dtype)).copied();
        let read = || layer.down().map(|it| add(target, it));
        let down = known.map(Ok).or_else(read).transpose()?;
        downs.extend(down.map(|it| ((layer.name(), *dtype), it)));
        places.push(Vec::from_iter(down.into_iter().chain([add(target, layer.up())?])));
    }

    let others = runtime.core.requirements();
    let budget = others.budget.unwrap_or_else(|| runtime.core.report().budget_bytes);
    let left = budget.saturating_sub(others.kept_bytes + others.untiled.total());
    let mut options = ModelOptions::new().with_name(path.display().to_string());
    if bytes <= left / KEPT_SHARE_DIVISOR {
        options = options.keep_resident("");
    }
    let factors = Loader::new(runtime.clone(), options).apply(factors)?;
    let factor = |index: usize| factors[index].val().into_primitive().tensor();
    Ok(places.into_iter().map(|own| own.into_iter().map(factor).collect()).collect())
}
