//! The tensors without which a quantized weight's values mean nothing.
//!
//! They are found by the names in the file, as a remapping may rename a weight and not its scale.

use std::collections::HashMap;

use super::{Checkpoint, StoredTensor};

/// Endings of a weight's own name, and a name beside it, for scales that multiply its values.
const APPLIED_ENDINGS: [&str; 2] = ["_scale", "_scale_inv"];
const APPLIED_NAME: &str = "scale_weight";
/// What other quantizers add to a weight's name, or put beside it.
const OTHER_ENDINGS: [&str; 6] =
    ["_scales", ".scale", "._scale", ".absmax", "_zero_point", "_g_idx"];
const OTHER_NAMES: [&str; 3] = ["scale", "scales", "SCB"];
/// A scale with one of these words in its name is for activations, which stay floats here.
const NOT_FOR_WEIGHTS: [&str; 8] = ["input", "output", "activation", "act", "q", "k", "v", "kv"];

pub(crate) struct Companions<'a> {
    /// By the module that has them, and then by their own name.
    modules: HashMap<&'a str, HashMap<&'a str, &'a StoredTensor>>,
}

impl<'a> Companions<'a> {
    pub fn of(checkpoint: &'a Checkpoint) -> Self {
        let mut modules: HashMap<_, HashMap<_, _>> = HashMap::new();
        for tensor in checkpoint.tensors.values() {
            let (module, name) = split(&tensor.name);
            modules.entry(module).or_default().insert(name, tensor);
        }
        Self { modules }
    }

    /// The scale that is known to multiply `weight`.
    pub fn scale_of(&self, weight: &StoredTensor) -> Option<&'a StoredTensor> {
        let scales = self.named(weight, &APPLIED_ENDINGS, &[APPLIED_NAME]);
        scales.into_iter().next().filter(|_| is_coded(weight))
    }

    /// All that may bear on `weight`'s values, that scale included.
    pub fn of_weight(&self, weight: &StoredTensor) -> Vec<&'a StoredTensor> {
        if !is_coded(weight) && !weight.name.ends_with("weight") {
            return Vec::new();
        }
        let mut found = self.named(weight, &APPLIED_ENDINGS, &[APPLIED_NAME]);
        found.extend(self.named(weight, &OTHER_ENDINGS, &OTHER_NAMES));
        let (module, own) = split(&weight.name);
        if is_coded(weight) {
            let may_bear = |name: &str| {
                let words = || name.split('_');
                words().any(|word| ["scale", "scales", "zero", "zeros", "offset"].contains(&word))
                    && !words().any(|word| NOT_FOR_WEIGHTS.contains(&word))
                    && (own == "weight" || name.starts_with(own))
            };
            found.extend(self.modules[module].iter().filter(|it| may_bear(it.0)).map(|it| *it.1));
        }
        found.sort_by_key(|tensor| &tensor.name);
        found.dedup_by_key(|tensor| &tensor.name);
        found
    }

    fn named(
        &self,
        weight: &StoredTensor,
        endings: &[&str],
        neighbours: &[&str],
    ) -> Vec<&'a StoredTensor> {
        let (module, own) = split(&weight.name);
        let find = |(module, name): (&str, &str)| self.modules.get(module)?.get(name).copied();
        let ended = endings.iter().filter_map(|it| find(split(&format!("{}{it}", weight.name))));
        let beside = neighbours.iter().filter(|_| own.ends_with("weight"));
        ended.chain(beside.filter_map(|name| find((module, name)))).collect()
    }
}

fn is_coded(tensor: &StoredTensor) -> bool {
    tensor.element.as_ref().is_ok_and(|element| element.code().is_some())
}

fn split(name: &str) -> (&str, &str) {
    name.rsplit_once('.').unwrap_or(("", name))
}
