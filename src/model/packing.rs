//! Chooses which weights get a model's storage format, and packs them.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, LazyLock};

use burn::module::Module;
use burn_backend::Backend;
use burn_offload_core::error::NewError;
use burn_offload_core::grouping::{Patterns, WeightInfo};
use burn_offload_core::storage::codec::Target;
use regex::Regex;

use super::inventory::{Entry, Inventory};
use super::walk::try_map_weights;
use crate::backend::{Lazy, Weight};
use crate::runtime::Runtime;
use crate::{Error, ModelOptions, OffloadBackend, Refused};

/// What models call the layers through which values enter and leave. The vaguer names count only
/// at the top.
static ENDS_OF_A_MODEL: LazyLock<Regex> = LazyLock::new(|| {
    let anywhere = r"embed|(^|\.)((proj|conv)_(in|out)|(lm_)?head|classifier|final_layer)(\.|$)";
    let at_the_top = r"^(in|out|input|output)(_proj|_projection|_layer)?\.";
    Regex::new(&format!("{anywhere}|{at_the_top}")).expect("the pattern is valid")
});

/// What each weight is to be packed into, by the path of the first parameter that has it.
pub(super) struct Targets(HashMap<String, Target>);

impl Targets {
    pub fn choose<B: Backend>(
        inventory: &Inventory<B>,
        options: &ModelOptions,
    ) -> Result<Self, Error> {
        let ModelOptions { storage, keep_precision_of_types: types, .. } = options;
        storage.check()?;
        let kept = Patterns::new(&options.keep_resident, inventory.paths())?;
        let precise = Patterns::new(&options.keep_precision, inventory.paths())?;
        check_types(types, inventory)?;

        let keeps_precision = |entry: &Entry<B>| {
            precise.cover(&entry.path)
                || entry.module_types.iter().flatten().any(|it| types.contains(it))
                || (options.default_exemptions && is_exempt_by_default(entry))
        };
        let mut is_left_alone = vec![false; inventory.0.len()];
        for entry in &inventory.0 {
            is_left_alone[entry.original] |= entry.is_small()
                || kept.cover(&entry.path)
                || (storage.rounds() && keeps_precision(entry));
        }
        let chosen = inventory.originals().filter(|(index, _)| !is_left_alone[*index]);
        let targets = chosen.filter_map(|(_, entry)| {
            entry.form.as_ref().filter(|form| form.is_plain())?;
            Some((entry.path.clone(), storage.target(&entry.shape, entry.has_outputs_last)?))
        });
        Ok(Self(targets.collect()))
    }

    /// Gives the entries the forms that packing is expected to give them.
    pub fn predict_forms<B: Backend>(&self, inventory: &mut Inventory<B>) {
        for Entry { info: WeightInfo { path, form, .. }, .. } in &mut inventory.0 {
            let pair = self.0.get(path).zip(form.as_ref());
            if let Some(packed) = pair.and_then(|(target, form)| target.expected_form(&form.layout))
            {
                *form = Some(packed);
            }
        }
    }

    /// Packs one weight at a time, each of which must be on the host. `on_progress` is told of
    /// the elements that are read from a checkpoint.
    pub fn pack<B: Backend, M: Module<OffloadBackend<B>>>(
        &self,
        runtime: &Runtime<B>,
        model: M,
        elements: u64,
        on_progress: &mut dyn FnMut(u64),
    ) -> Result<M, Refused<M>> {
        let mut store = runtime.core.weight_store(elements);
        // A weak reference frees the original's bytes, and keeps its address from being reused.
        let mut replaced = HashMap::new();
        try_map_weights(model, |path, tensor| {
            let Some(lazy) = Lazy::within(tensor) else { return Ok(tensor.clone()) };
            let (address, original) = (Arc::as_ptr(&lazy.weight), lazy.weight.host());
            if let Some(&target) = self.0.get(path) {
                if let Some(packed) = store.pack(&format!("`{path}`"), original, target)? {
                    if packed.saturated > 0 {
                        tracing::warn!(path, values = packed.saturated, "saturated by the cast");
                    }
                    let packed = Arc::new(Weight::new(packed, &runtime.device));
                    replaced.insert(address, (packed, Arc::downgrade(&lazy.weight)));
                }
                if original.is_in_checkpoint() {
                    on_progress(lazy.shape.num_elements() as u64);
                }
            }
            let weight = replaced.get(&address).map_or(&lazy.weight, |(packed, _)| packed).clone();
            Ok(Lazy { weight, ..lazy.clone() }.into_primitive())
        })
    }
}

fn is_exempt_by_default<B: Backend>(entry: &Entry<B>) -> bool {
    let holder = entry.module_types.last().and_then(Option::as_deref);
    holder.is_some_and(|it| it.ends_with("Norm") || it == "Embedding")
        || (entry.block.is_none() && ENDS_OF_A_MODEL.is_match(&entry.path))
}

fn check_types<B: Backend>(wanted: &[String], inventory: &Inventory<B>) -> Result<(), Error> {
    let types = inventory.0.iter().flat_map(|entry| entry.module_types.iter().flatten());
    let Some(name) = wanted.iter().find(|name| !types.clone().any(|it| it == *name)) else {
        return Ok(());
    };
    let types = Vec::from_iter(types.cloned().collect::<BTreeSet<_>>());
    Err(Error::unmatched_type(name.clone(), types))
}
