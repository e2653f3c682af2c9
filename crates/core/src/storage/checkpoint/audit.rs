//! Accounts for every tensor of a checkpoint once a model has taken its own.
//!
//! A tensor is used, applied as a scale, known to be harmless, allowed by the user, or unused. An
//! unused one may change what a quantized weight means, so under such a weight's module it is
//! refused.

use std::collections::{HashMap, HashSet};
use std::ptr;

use super::names::{LOAD_INSTEAD, is_harmless, modules_above, split};
use super::quantization::DECLARATION;
use super::scales::{Keyed, Scales};
use super::{Catalog, Element, StoredTensor, comfy};
use crate::storage::codec::Grid;
use crate::tensor::DType;

/// A tensor that a parameter has taken.
#[derive(Clone, Copy)]
pub struct Taken<'a> {
    pub tensor: Keyed<'a>,
    /// Whether the parameter is a float, to which the library applies any scale.
    pub is_float: bool,
}

pub struct Audit<'a> {
    checkpoint: &'a Catalog,
    scales: &'a Scales<'a>,
    is_allowed: &'a dyn Fn(&str) -> bool,
    /// The tensors that the model has taken or the library has applied.
    used: HashSet<*const StoredTensor>,
    /// From the modules of quantized weights, by name and by key, to those weights' names.
    quantized: HashMap<&'a str, &'a str>,
    /// From tensors that are named as a weight's scales to that weight's name.
    named_for: HashMap<&'a str, &'a str>,
    /// The rotations that are undone, by the names of their weights' modules.
    rotations: HashMap<&'a str, usize>,
    /// Why the checkpoint cannot be used.
    pub problems: Vec<String>,
    /// Sorted by name.
    pub unused: Vec<Keyed<'a>>,
}

impl<'a> Audit<'a> {
    pub fn of(
        checkpoint: &'a Catalog,
        scales: &'a Scales<'a>,
        taken: &[Taken<'a>],
        is_allowed: &'a dyn Fn(&str) -> bool,
    ) -> Self {
        let used = taken.iter().map(|it| ptr::from_ref(it.tensor.1)).collect();
        let (quantized, named_for, rotations, problems, unused) = Default::default();
        let mut audit = Self {
            checkpoint,
            scales,
            is_allowed,
            used,
            quantized,
            named_for,
            rotations,
            problems,
            unused,
        };
        let applied: Vec<_> = taken.iter().filter_map(|&it| audit.check_weight(it)).collect();
        audit.used.extend(applied);
        audit.check_declaration(taken);
        audit.check_the_rest();
        audit
    }

    /// Returns the scale that the library applies to it.
    fn check_weight(
        &mut self,
        Taken { tensor, is_float }: Taken<'a>,
    ) -> Option<*const StoredTensor> {
        let (key, weight) = tensor;
        let name = &*weight.name;
        let is_integer = |dtype: DType| dtype.is_int() || dtype.is_uint();
        let is_quantized = weight.is_coded()
            || matches!(weight.element, Ok(Element::Blocks(_)))
            || matches!(weight.element, Ok(Element::Plain(it)) if is_integer(it))
                && split(name).1.contains("weight");
        if is_quantized {
            self.quantized.extend([name, key].map(|it| (split(it).0, name)));
        }
        if is_quantized || name.ends_with("weight") {
            self.named_for.extend(self.scales.named_for(tensor).iter().map(|it| (&*it.name, name)));
        }
        self.rotations.extend(weight.rotation.filter(|_| is_float).map(|it| (split(name).0, it)));
        let scale = self.scales.applied_to(tensor).filter(|_| is_float)?;
        if self.used.contains(&ptr::from_ref(scale)) {
            self.problems.push(format!(
                "`{name}` is quantized, and its scale `{}` would be applied twice, as the model \
                 has it too",
                scale.name
            ));
        }
        Some(scale)
    }

    /// Checks the quantized weights against what the checkpoint's config declares.
    fn check_declaration(&mut self, taken: &[Taken<'a>]) {
        if (self.is_allowed)(DECLARATION) {
            return;
        }
        let declared = &*self.checkpoint.quantization;
        let expanded = taken.iter().filter(|it| it.is_float && it.tensor.1.is_coded());
        let mut objections = Vec::new();
        if let Some(cause) = &declared.rotation {
            objections.push(format!("{cause}, and rotated weights are not supported"));
        }
        if expanded.clone().next().is_some() {
            let unsupported = declared.unsupported.iter();
            objections.extend(unsupported.map(|it| format!("{it}, which is not supported")));
            if !declared.unknown.is_empty() {
                let settings = declared.unknown.join("`, `");
                tracing::warn!(
                    "the checkpoint's quantization settings `{settings}` are not applied"
                );
            }
        }
        for &Taken { tensor: tensor @ (_, weight), .. } in expanded {
            let contradiction = match self.scales.applied_to(tensor) {
                None if declared.has_scales && weight.scale.is_none() => {
                    Some("its config says that it has a scale".into())
                }
                Some(scale) if Grid::contradicts(&weight.shape, &scale.shape, &declared.blocks) => {
                    let (name, shape, blocks) = (&scale.name, &scale.shape, &declared.blocks);
                    Some(format!("`{name}` of shape {shape} does not fit blocks of {blocks:?}"))
                }
                _ => (declared.note_on(split(&weight.name).0))
                    .and_then(|note| comfy::objection(note, weight.rotation))
                    .map(|it| format!("`_quantization_metadata` {it}")),
            };
            objections
                .extend(contradiction.map(|it| format!("`{}` is unreadable: {it}", weight.name)));
        }
        if let Some(last) = objections.last_mut() {
            *last += &format!(
                "; {LOAD_INSTEAD}, or overrule that with `ModelOptions::allow_unused(\"{DECLARATION}\")`"
            );
        }
        // These go first, so that a long list of problems that is cut short still has the remedy.
        self.problems.extend(objections.into_iter().rev());
    }

    fn check_the_rest(&mut self) {
        let Catalog { tensors, absent, .. } = self.checkpoint;
        let is_quantized = !self.quantized.is_empty();
        let mut rest: Vec<_> =
            tensors.iter().filter(|(_, it)| !self.used.contains(&ptr::from_ref(*it))).collect();
        rest.sort_by_key(|(_, tensor)| &tensor.name);
        for (key, tensor) in rest {
            let name = &*tensor.name;
            if is_harmless(name, &tensor.shape, is_quantized) || self.allows(name, key) {
                continue;
            }
            let objection = (split(name).1 == comfy::NOTE).then(|| self.objection_to(tensor));
            let problem = match (self.weight_of(name, key), objection) {
                (_, Some(None)) => continue,
                (Some(weight), Some(Some(objection))) => {
                    format!("`{weight}` is unreadable: `{name}` {objection}; {LOAD_INSTEAD}")
                }
                (Some(weight), None) => {
                    let noun =
                        if name.to_lowercase().contains("scale") { "scale" } else { "tensor" };
                    format!("`{weight}` is quantized, and its {noun} `{name}` would be ignored")
                }
                (None, _) => {
                    self.unused.push((key, tensor));
                    continue;
                }
            };
            self.unused.push((key, tensor));
            self.problems.push(refusal(problem));
        }
        for (key, it) in absent {
            let is_excused = is_harmless(&it.name, &[], is_quantized) || self.allows(&it.name, key);
            // Weights that were merged and expanded have no use for the scales of an old index.
            if let Some(weight) = self.weight_of(&it.name, key).filter(|_| !is_excused) {
                self.problems.push(refusal(format!("`{weight}` is quantized, and {it}")));
            }
        }
    }

    fn objection_to(&self, note: &StoredTensor) -> Option<String> {
        let rotation = self.rotations.get(split(&note.name).0).copied();
        comfy::read_note(note)
            .map_or(Some("is not JSON".into()), |it| comfy::objection(&it, rotation))
    }

    fn allows(&self, name: &str, key: &str) -> bool {
        (self.is_allowed)(name) || (self.is_allowed)(key)
    }

    /// The weight whose meaning this tensor may change.
    fn weight_of(&self, name: &str, key: &str) -> Option<&'a str> {
        let mut modules = modules_above(name).chain(modules_above(key));
        self.named_for.get(name).or_else(|| modules.find_map(|it| self.quantized.get(it))).copied()
    }
}

/// Adds the remedy to the reason for refusing an unused tensor.
pub fn refusal(problem: String) -> String {
    format!("{problem} (`ModelOptions::allow_unused` loads it all the same)")
}
