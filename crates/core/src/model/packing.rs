//! Chooses which weights get a model's storage format, and what each is packed into.

use std::collections::{BTreeSet, HashMap};
use std::sync::LazyLock;

use regex::Regex;

use super::Settings;
use crate::Error;
use crate::error::NewError;
use crate::grouping::{Patterns, WeightInfo, originals};
use crate::storage::codec::{Code, Grid, Target};
use crate::storage::{HostWeight, WeightStore};
use crate::tensor::QuantValue;

/// The usual names of a model's input and output projections. Vague ones, such as `out`, count only
/// at the model's top level.
static ENDS_OF_A_MODEL: LazyLock<Regex> = LazyLock::new(|| {
    let anywhere = r"embed|(^|\.)((proj|conv)_(in|out)|(lm_)?head|classifier|final_layer)(\.|$)";
    let at_the_top = r"^(in|out|input|output)(_proj|_projection|_layer)?\.";
    Regex::new(&format!("{anywhere}|{at_the_top}")).expect("the pattern is valid")
});

/// A storage format.
#[derive(Clone, Copy, PartialEq)]
pub enum Packing {
    Native,
    Lossless,
    Cast(Code),
    /// With a scale for each output channel.
    ScaledByChannel(Code),
    /// With a scale for each run of so many values, or else for the whole tensor.
    ScaledInBlocks(Code, Option<usize>),
}

impl Packing {
    /// From a scheme of Burn's. `value` is absent if the core has no name for it.
    pub fn quantized(
        value: Option<QuantValue>,
        has_f32_scales: bool,
        block: Option<&[u8]>,
    ) -> Result<Self, Error> {
        let refuse = |cause| Err(Error::unsupported_scheme(cause));
        let (bits, minimum) = match value {
            Some(QuantValue::Q8F) => (8, -128),
            Some(QuantValue::Q8S) => (8, -127),
            Some(QuantValue::Q4F) => (4, -8),
            Some(QuantValue::Q4S) => (4, -7),
            _ => return refuse("its values must be Q8S, Q8F, Q4S or Q4F"),
        };
        let block = match block {
            _ if !has_f32_scales => return refuse("its scales must be F32"),
            None => None,
            Some(&[length @ 1..=u8::MAX]) => Some(length.into()),
            Some(_) => return refuse("its blocks must have one dimension, such as `[64]`"),
        };
        Ok(Self::ScaledInBlocks(Code::Int { bits, minimum }, block))
    }

    pub fn rounds(self) -> bool {
        !matches!(self, Self::Native | Self::Lossless)
    }

    fn target(self, WeightInfo { shape, has_outputs_last, .. }: &WeightInfo) -> Option<Target> {
        const ALL: usize = usize::MAX;
        let (code, grid) = match self {
            Self::Native => return None,
            Self::Lossless => return Some(Target::Lossless),
            Self::Cast(code) => (code, None),
            Self::ScaledByChannel(code) if *has_outputs_last => {
                (code, Some(Grid::new(shape, ALL, 1)))
            }
            Self::ScaledByChannel(code) => (code, Some(Grid::new(shape, 1, ALL))),
            Self::ScaledInBlocks(code, None) => (code, Some(Grid::whole(shape))),
            Self::ScaledInBlocks(code, Some(block)) => (code, Some(Grid::new(shape, 1, block))),
        };
        Some(Target::Cast(code, grid))
    }
}

/// What each weight is to be packed into, by the path of the first parameter that has it.
pub struct Targets(HashMap<String, Target>);

impl Targets {
    pub fn choose(weights: &[&WeightInfo], settings: Settings) -> Result<Self, Error> {
        let Settings { packing, keep_precision_of_types: types, .. } = settings;
        let paths = weights.iter().map(|weight| &*weight.path);
        let kept = Patterns::new(settings.keep_resident, paths.clone())?;
        let precise = Patterns::new(settings.keep_precision, paths)?;
        check_types(types, weights)?;

        let keeps_precision = |weight: &WeightInfo| {
            precise.cover(&weight.path)
                || weight.module_types.iter().flatten().any(|it| types.contains(it))
                || (settings.default_exemptions && is_exempt_by_default(weight))
        };
        let mut is_left_alone = vec![false; weights.len()];
        for weight in weights {
            is_left_alone[weight.original] |= weight.is_small()
                || kept.cover(&weight.path)
                || (packing.rounds() && keeps_precision(weight));
        }
        let chosen = originals(weights).filter(|(index, _)| !is_left_alone[*index]);
        let targets = chosen.filter_map(|(_, weight)| {
            weight.form.as_ref().filter(|form| form.is_plain())?;
            Some((weight.path.clone(), packing.target(weight)?))
        });
        Ok(Self(targets.collect()))
    }

    pub fn includes(&self, path: &str) -> bool {
        self.0.contains_key(path)
    }

    /// Gives the weight the form that packing is expected to give it.
    pub fn predict_form(&self, WeightInfo { path, form, .. }: &mut WeightInfo) {
        let pair = self.0.get(path).zip(form.as_ref());
        if let Some(packed) = pair.and_then(|(target, form)| target.expected_form(&form.layout)) {
            *form = Some(packed);
        }
    }

    /// Returns `None` if the weight stays as it is.
    pub fn pack(
        &self,
        store: &mut WeightStore,
        path: &str,
        weight: &HostWeight,
    ) -> Result<Option<HostWeight>, Error> {
        let Some(&target) = self.0.get(path) else { return Ok(None) };
        let packed = store.pack(&format!("`{path}`"), weight, target)?;
        if let Some(values) = packed.as_ref().map(|it| it.saturated).filter(|&it| it > 0) {
            tracing::warn!(path, values, "saturated by the cast");
        }
        Ok(packed)
    }
}

fn is_exempt_by_default(weight: &WeightInfo) -> bool {
    let holder = weight.module_types.last().and_then(Option::as_deref);
    holder.is_some_and(|it| it.ends_with("Norm") || it == "Embedding")
        || (weight.block.is_none() && ENDS_OF_A_MODEL.is_match(&weight.path))
}

fn check_types(wanted: &[String], weights: &[&WeightInfo]) -> Result<(), Error> {
    let types = weights.iter().flat_map(|weight| weight.module_types.iter().flatten());
    let Some(name) = wanted.iter().find(|name| !types.clone().any(|it| it == *name)) else {
        return Ok(());
    };
    let types = Vec::from_iter(types.cloned().collect::<BTreeSet<_>>());
    Err(Error::unmatched_type(name.clone(), types))
}
