//! Finds the weight that each of an adapter's layers is for, and lists the factors to load.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::{ModelOptions, Position, pytorch_norm_key};
use crate::Error;
use crate::device::Tensor;
use crate::error::NewError;
use crate::runtime::Runtime;
use crate::storage::{Adapter, Factor, Layer};
use crate::tensor::{DType, Shape};

/// Factors are too small to stream well, so they are kept if they take no more than this part of
/// what the budget has left.
const KEPT_SHARE_DIVISOR: u64 = 4;

/// All the terms of one adapter share it.
#[derive(Debug, Default)]
pub struct Strength(AtomicU64);

impl Strength {
    pub fn get(&self) -> f64 {
        f64::from_bits(self.0.load(Relaxed))
    }

    pub fn set(&self, strength: f64) -> Result<(), Error> {
        let store = || self.0.store(strength.to_bits(), Relaxed);
        strength.is_finite().then(store).ok_or(Error::InvalidStrength)
    }

    pub fn clear(&self) {
        self.0.store(0, Relaxed);
    }
}

/// A float parameter that a layer may be for.
pub trait Adaptable {
    fn shape(&self) -> Shape;

    fn dtype(&self) -> DType;

    /// Whether this matrix, or its transpose, has these values once they are rounded to its type.
    fn has_values(&self, is_transposed: bool, values: Vec<f32>) -> Result<bool, String>;
}

pub struct AdaptedWeight<'a> {
    pub layer: &'a Layer,
    pub path: String,
    pub dtype: DType,
    pub shape: Shape,
    /// Whether the parameter's value is `[inputs, outputs]`.
    pub has_inputs_first: bool,
}

struct Candidate<T> {
    path: String,
    value: T,
    /// Whether it is a `Linear`'s or an `Embedding`'s, and so known to be `[inputs, outputs]`.
    is_known: bool,
    is_linear: bool,
}

/// A model's parameters by their flattened keys, each with a key that it goes by.
pub struct Candidates<T>(HashMap<String, Vec<(String, Candidate<T>)>>);

impl<T> Default for Candidates<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T: Adaptable + Clone> Candidates<T> {
    pub fn add(&mut self, position: &Position, value: T) {
        let is_linear = position.is_in("Struct:Linear");
        let is_known = is_linear || position.is_in("Struct:Embedding");
        let mut keys = vec![position.path(), position.path_without_variants()];
        keys.dedup();
        keys.extend(keys.clone().iter().filter_map(|key| pytorch_norm_key(key)));
        for key in keys {
            let candidate =
                Candidate { path: position.path(), value: value.clone(), is_known, is_linear };
            self.0.entry(flattened(&key)).or_default().push((key, candidate));
        }
    }

    /// The error names each layer that fits nothing.
    pub fn find<'a>(&self, adapter: &'a Adapter) -> Result<Vec<AdaptedWeight<'a>>, Error> {
        let ((file, layers), mut targets, mut problems) =
            (Layer::all_of(adapter), Vec::new(), Vec::new());
        let mut layers_of = HashMap::<_, Vec<&Layer>>::new();
        for (key, layer) in layers {
            let alike = self.0.get(&flattened(key)).into_iter().flatten();
            let found = Vec::from_iter(alike.filter(|it| layer.is_flattened || it.0 == *key));
            let target = match found[..] {
                [] => Err(format!("is for `{key}`, which the model does not have")),
                [(_, candidate)] => {
                    let others = layers_of.entry(&candidate.path).or_default();
                    let twin =
                        others.iter().find(|it| it.overlaps(layer)).map(|it| it.name().clone());
                    others.push(layer);
                    twin.map_or_else(|| candidate.fit(layer), |it| Err(format!("repeats `{it}`")))
                }
                [(first, _), (second, _), ..] => Err(format!("could mean `{first}` or `{second}`")),
            };
            match target {
                Ok(target) => targets.push(target),
                Err(problem) => problems.push(format!("`{}` {problem}", layer.name())),
            }
        }
        problems.is_empty().then_some(targets).ok_or_else(|| Error::adapter(file, problems))
    }
}

fn flattened(key: &str) -> String {
    key.replace('.', "_")
}

impl<T: Adaptable> Candidate<T> {
    /// The error is the rest of a sentence that begins with the layer's name.
    fn fit<'a>(&self, layer: &'a Layer) -> Result<AdaptedWeight<'a>, String> {
        let Self { path, value, is_known, is_linear } = self;
        let (shape, dtype, own) = (value.shape(), value.dtype(), layer.shape());
        let target = |has_inputs_first| AdaptedWeight {
            layer,
            path: path.clone(),
            dtype,
            shape: shape.clone(),
            has_inputs_first,
        };
        if let DType::QFloat(_) = dtype {
            return Err(format!("is for `{path}`, which Burn quantized; use a `StorageFormat`"));
        }
        if layer.is_difference() {
            let is_transposed = *is_linear && shape.len() == 2;
            let fits = match is_transposed {
                true => own.iter().rev().eq(shape.iter()),
                false => own.iter().filter(|&&it| it != 1).eq(shape.iter().filter(|&&it| it != 1)),
            };
            let unfit = || format!("has shape {own:?}, where `{path}` has shape {shape}");
            return fits.then(|| target(is_transposed)).ok_or_else(unfit);
        }
        let (outputs, inputs) = (own[0], own[1]);
        let fits = [[inputs, outputs], [outputs, inputs]].map(|it| shape[..] == it);
        let has_inputs_first = match (fits, is_known) {
            ([true, _], true) | ([true, false], false) => true,
            ([false, true], false) => false,
            ([true, true], false) => {
                return Err(format!(
                    "is for the square `{path}`, whose inputs only a `Linear` shows"
                ));
            }
            _ => {
                return Err(format!(
                    "has {inputs} inputs and {outputs} outputs, where `{path}` has shape {shape}"
                ));
            }
        };
        if let Some((name, values)) = layer.base()?
            && !value.has_values(has_inputs_first != layer.has_inputs_as_rows, values)?
        {
            return Err(format!(
                "comes with `{name}`, which differs from `{path}`; load the weights that it was \
                 trained on, or save it with `save_embedding_layers=False`"
            ));
        }
        Ok(target(has_inputs_first))
    }
}

/// Reads the factors one at a time, and gives each to `add`. Returns what that made of each target's
/// `down`, unless it is a difference, and of its `up`. The parts of a split layer share one `down`.
pub fn read_factors<F: Clone>(
    adapter: &Adapter,
    targets: &[AdaptedWeight],
    mut add: impl FnMut(&AdaptedWeight, Factor) -> Result<F, Error>,
) -> Result<Vec<Vec<F>>, Error> {
    let refuse = |problem| Error::adapter(Layer::all_of(adapter).0, vec![problem]);
    let (mut factors, mut downs) = (Vec::new(), HashMap::<_, F>::new());
    for target @ AdaptedWeight { layer, dtype, .. } in targets {
        let known = downs.get(&(layer.name(), *dtype)).cloned();
        let read = || layer.down().map(|it| add(target, it.map_err(refuse)?));
        let down = known.map(Ok).or_else(read).transpose()?;
        downs.extend(down.clone().map(|it| ((layer.name(), *dtype), it)));
        let up = add(target, layer.up().map_err(refuse)?)?;
        factors.push(Vec::from_iter(down.into_iter().chain([up])));
    }
    Ok(factors)
}

/// For factors of so many bytes, which are offloaded as a model of their own.
pub fn factor_options<T: Tensor, Format: Default>(
    runtime: &Runtime<T>,
    adapter: &Adapter,
    bytes: u64,
) -> ModelOptions<Format> {
    let (others, path) = (runtime.requirements(), Layer::all_of(adapter).0);
    let budget = others.budget.unwrap_or_else(|| runtime.report().budget_bytes);
    let left = budget.saturating_sub(others.kept_bytes + others.untiled.total());
    let options = ModelOptions::new().with_name(path.display().to_string());
    if bytes <= left / KEPT_SHARE_DIVISOR { options.keep_resident("") } else { options }
}
