//! Finds the scale that multiplies a weight in fp8 or integers.

use std::collections::HashMap;

use super::names::split;
use super::{Catalog, StoredTensor};

/// Endings of a weight's own name, and names beside it, for scales that multiply its values.
const APPLIED_ENDINGS: [&str; 2] = ["_scale", "_scale_inv"];
const APPLIED_NAMES: [&str; 2] = ["scale_weight", "qscale_weight"];
/// What other quantizers add to a weight's name, or put beside it.
const OTHER_ENDINGS: [&str; 6] =
    ["_scales", ".scale", "._scale", ".absmax", "_zero_point", "_g_idx"];
const OTHER_NAMES: [&str; 3] = ["scale", "scales", "SCB"];

/// A tensor with its key, which is its name after any remapping.
pub type Keyed<'a> = (&'a str, &'a StoredTensor);

/// Finds a weight's scales, by the file's names and by the remapped keys. A remapping may rename a
/// weight and not its scale, or give a scale a name that is known.
pub struct Scales<'a> {
    by_name: HashMap<&'a str, Keyed<'a>>,
    by_key: &'a HashMap<String, StoredTensor>,
}

impl<'a> Scales<'a> {
    pub fn of(checkpoint: &'a Catalog) -> Self {
        let by_key = &checkpoint.tensors;
        Self { by_name: by_key.iter().map(|(key, it)| (&*it.name, (&**key, it))).collect(), by_key }
    }

    /// The scale that is known to multiply `weight`, unless it holds its own.
    pub fn applied_to(&self, weight: Keyed) -> Option<&'a StoredTensor> {
        let scale = self.beside(weight, &APPLIED_ENDINGS, &APPLIED_NAMES).into_iter().next();
        scale.filter(|_| weight.1.is_coded() && weight.1.scale.is_none())
    }

    /// Tensors whose names say that they belong to `weight`, even if that is in floats.
    pub(super) fn named_for(&self, weight: Keyed) -> Vec<&'a StoredTensor> {
        let mut found = self.beside(weight, &APPLIED_ENDINGS, &APPLIED_NAMES);
        found.extend(self.beside(weight, &OTHER_ENDINGS, &OTHER_NAMES));
        found
    }

    fn beside(
        &self,
        (key, weight): Keyed,
        endings: &[&str],
        names: &[&str],
    ) -> Vec<&'a StoredTensor> {
        let candidates = |weight: &str| {
            let own = split(weight).1;
            let module = &weight[..weight.len() - own.len()];
            let names = names.iter().filter(|_| own.ends_with("weight"));
            let ended = endings.iter().map(|ending| format!("{weight}{ending}"));
            Vec::from_iter(ended.chain(names.map(|name| format!("{module}{name}"))))
        };
        let by_name = candidates(&weight.name).into_iter();
        let by_name = by_name.filter_map(|name| Some(self.by_name.get(&*name)?.1));
        by_name.chain(candidates(key).iter().filter_map(|key| self.by_key.get(key))).collect()
    }
}
