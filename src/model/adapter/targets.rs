//! Finds the weight that each of an adapter's layers is for.

use std::collections::HashMap;

use burn::module::Module;
use burn_backend::{Backend, DType, Shape, TensorData, TensorMetadata, TensorPrimitive};
use burn_offload_core::model::pytorch_norm_key;
use burn_offload_core::storage::Layer;
use burn_tensor::Tensor;

use crate::OffloadBackend;
use crate::model::walk::{Primitive, Visited, visit_weights};

pub(super) struct Target<'a> {
    pub layer: &'a Layer,
    pub path: String,
    pub dtype: DType,
    pub shape: Shape,
    /// Whether the parameter's value is `[inputs, outputs]`.
    pub has_inputs_first: bool,
}

struct Candidate<B: Backend> {
    path: String,
    value: Primitive<B>,
    /// Whether it is a `Linear`'s or an `Embedding`'s, and so known to be `[inputs, outputs]`.
    is_known: bool,
    is_linear: bool,
}

/// The error has a problem for each layer that fits nothing.
pub(super) fn find<'a, B: Backend>(
    model: &impl Module<OffloadBackend<B>>,
    layers: &'a [(String, Layer)],
) -> Result<Vec<Target<'a>>, Vec<String>> {
    // By their flattened keys, each with the keys that it goes by.
    let mut candidates = HashMap::<_, Vec<_>>::new();
    visit_weights(model, |position, Visited { value, .. }| {
        let is_linear = position.is_in("Struct:Linear");
        let is_known = is_linear || position.is_in("Struct:Embedding");
        let mut keys = vec![position.path(), position.path_without_variants()];
        keys.dedup();
        keys.extend(keys.clone().iter().filter_map(|key| pytorch_norm_key(key)));
        for key in keys {
            let candidate =
                Candidate { path: position.path(), value: value.clone(), is_known, is_linear };
            candidates.entry(flattened(&key)).or_default().push((key, candidate));
        }
    });

    let (mut targets, mut problems) = (Vec::new(), Vec::new());
    let mut layers_of = HashMap::<_, Vec<&Layer>>::new();
    for (key, layer) in layers {
        let alike = candidates.get(&flattened(key)).into_iter().flatten();
        let found = Vec::from_iter(alike.filter(|it| layer.is_flattened || it.0 == *key));
        let target = match found[..] {
            [] => Err(format!("is for `{key}`, which the model does not have")),
            [(_, candidate)] => {
                let others = layers_of.entry(&candidate.path).or_default();
                let twin = others.iter().find(|it| it.overlaps(layer)).map(|it| it.name().clone());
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
    problems.is_empty().then_some(targets).ok_or(problems)
}

fn flattened(key: &str) -> String {
    key.replace('.', "_")
}

impl<B: Backend> Candidate<B> {
    /// The error is the rest of a sentence that begins with the layer's name.
    fn fit<'a>(&self, layer: &'a Layer) -> Result<Target<'a>, String> {
        let Self { path, value, is_known, is_linear } = self;
        let (shape, dtype, own) = (value.shape(), value.dtype(), layer.shape());
        let target = |has_inputs_first| Target {
            layer,
            path: path.clone(),
            dtype,
            shape: shape.clone(),
            has_inputs_first,
        };
        if let TensorPrimitive::QFloat(_) = value {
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
        if let Some((name, values)) = layer.base()? {
            let own = Tensor::<_, 2>::from_primitive(value.clone());
            let own =
                if has_inputs_first == layer.has_inputs_as_rows { own } else { own.transpose() };
            let own = own.try_into_data().map_err(|error| error.to_string())?;
            let len = values.len();
            if TensorData::new(values, [len]).convert_dtype(own.dtype).as_bytes() != own.as_bytes()
            {
                return Err(format!(
                    "comes with `{name}`, which differs from `{path}`; load the weights that it \
                     was trained on, or save it with `save_embedding_layers=False`"
                ));
            }
        }
        Ok(target(has_inputs_first))
    }
}
