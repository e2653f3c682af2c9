//! Finds each parameter's tensor in a checkpoint, and accounts for all that does not match.

use std::collections::{HashMap, HashSet};

use super::{Position, prefix};
use crate::Error;
use crate::error::NewError;
use crate::grouping::Patterns;
use crate::storage::names::unsupported_scheme;
use crate::storage::{
    Audit, Catalog, Checkpoint, DECLARATION, Element, Host, HostWeight, Keyed, Scales, Taken,
};
use crate::tensor::{Buffer, DType, HostTensor, Layout, Padding, Shape};

const USUAL_REMEDY: &str =
    "remap its keys, or name weights that should start fresh with `ModelOptions::allow_missing`";

/// How well a source and a model have matched.
#[derive(Default)]
pub struct Filled {
    /// The paths that the source has nothing for.
    pub missing: HashSet<String>,
    /// What to do about them, where the cause is known.
    pub remedy: Option<String>,
    /// The source's tensors that the model has no place for, and that may matter.
    pub unused: Vec<String>,
}

impl Filled {
    /// Fails unless `allowed` covers all the `missing` paths. `doubts` has remedies for some.
    pub fn refuse_missing<'a>(
        &self,
        missing: impl Iterator<Item = &'a String>,
        allowed: &Patterns,
        doubts: &HashMap<String, String>,
    ) -> Result<(), Error> {
        let paths: Vec<_> = missing.filter(|path| !allowed.cover(path)).cloned().collect();
        let Some(first) = paths.first() else { return Ok(()) };
        let remedy = self.remedy.as_ref().or(doubts.get(first)).map_or(USUAL_REMEDY, |it| it);
        Err(Error::missing_weights(paths, remedy.to_owned()))
    }
}

/// A parameter that the checkpoint has nothing for.
struct Missing {
    path: String,
    /// Those that were tried.
    keys: Vec<String>,
}

/// A method that returns nothing has noted why, for [`finish`](Self::finish) to report.
pub struct Matcher<'a> {
    checkpoint: &'a Catalog,
    scales: Scales<'a>,
    allowed_unused: Patterns,
    taken: Vec<Taken<'a>>,
    missing: Vec<Missing>,
    problems: Vec<String>,
}

impl<'a> Matcher<'a> {
    pub fn new(checkpoint: &'a Checkpoint, allow_unused: &[String]) -> Result<Self, Error> {
        let checkpoint = Catalog::of(checkpoint);
        let names = checkpoint.tensors.values().map(|tensor| &*tensor.name);
        let keys = checkpoint.tensors.keys().chain(checkpoint.absent.keys()).map(String::as_str);
        let allowed_unused = Patterns::new(allow_unused, names.chain(keys).chain([DECLARATION]))?;
        let (scales, (taken, missing, problems)) = (Scales::of(checkpoint), Default::default());
        Ok(Self { checkpoint, scales, allowed_unused, taken, missing, problems })
    }

    /// Whether the checkpoint has this parameter as `[out, in]`, where Burn's usual is `[in, out]`.
    pub fn is_pytorch_matrix(&self, position: &Position, rank: usize) -> bool {
        self.checkpoint.has_pytorch_layout && rank == 2 && position.is_in("Struct:Linear")
    }

    /// A float parameter's tensor, with its type and its shape in `rank` dimensions.
    pub fn find_float(
        &mut self,
        position: &Position,
        rank: usize,
    ) -> Option<(Keyed<'a>, Element, Shape)> {
        self.find(position, rank, true)
    }

    /// What was found, as a weight that is read in place as `float`.
    pub fn weight(
        &mut self,
        (keyed @ (_, tensor), element, shape): (Keyed<'a>, Element, Shape),
        float: DType,
        padding: Padding,
        host: &Host,
    ) -> Option<HostWeight> {
        let weight = match element {
            Element::Plain(DType::QFloat(scheme)) => tensor.as_quantized(scheme, padding, host),
            _ => tensor.as_weight(
                Layout::new(shape, float, padding),
                self.scales.applied_to(keyed),
                &self.checkpoint.quantization.blocks,
                &host.reads,
            ),
        };
        weight.map_err(|problem| self.note(keyed, &problem)).ok()
    }

    /// The values of a parameter that is no float, if its type `suits`.
    pub fn values(
        &mut self,
        position: &Position,
        expected: &[usize],
        suits: fn(DType) -> bool,
    ) -> Option<HostTensor> {
        let (keyed @ (_, tensor), element, shape) = self.find(position, expected.len(), false)?;
        let dtype = match element {
            Element::Plain(dtype) if suits(dtype) => dtype,
            _ => {
                self.note(keyed, &element.cannot_be_held());
                return None;
            }
        };
        self.fits(keyed, &shape, expected).then_some(())?;
        let mut bytes =
            tensor.bytes().map_err(|error| self.problems.push(error.to_string())).ok()?;
        if dtype.is_bool() {
            bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        Some(HostTensor { bytes: Buffer::Owned(bytes), shape, dtype })
    }

    pub fn fits(&mut self, tensor: Keyed, found: &[usize], expected: &[usize]) -> bool {
        if found != expected {
            self.note(tensor, &format!("gives shape {found:?}, where the model has {expected:?}"));
        }
        found == expected
    }

    /// `problem` is the rest of a sentence about the tensor.
    pub fn note(&mut self, (_, tensor): Keyed, problem: &str) {
        self.problems.push(format!("`{}` {problem}", tensor.name));
    }

    pub fn finish(self) -> Result<Filled, Error> {
        let Self { checkpoint, scales, allowed_unused, taken, missing, problems } = self;
        let is_allowed = |name: &str| allowed_unused.cover(name);
        let audit = Audit::of(checkpoint, &scales, &taken, &is_allowed);
        let unused = || audit.unused.iter().map(|(_, tensor)| &*tensor.name);
        let scheme = unsupported_scheme(unused());
        if !(problems.is_empty() && audit.problems.is_empty()) {
            let problems = scheme.into_iter().chain(problems).chain(audit.problems).collect();
            return Err(Error::unfit_weights(checkpoint.path.clone(), problems));
        }
        let mut wanted = missing.iter().flat_map(|it| &it.keys);
        let absent = wanted.find_map(|key| checkpoint.absent.get(key));
        let remedy = scheme
            .or_else(|| absent.map(|it| format!("{it}; download that file again")))
            .or_else(|| {
                let wanted = missing.iter().filter_map(|it| it.keys.last()).map(String::as_str);
                prefix::remedy(wanted, audit.unused.iter().map(|(key, _)| *key))
            });
        let missing = missing.into_iter().map(|it| it.path).collect();
        Ok(Filled { missing, remedy, unused: unused().map(str::to_owned).collect() })
    }

    fn find(
        &mut self,
        position: &Position,
        rank: usize,
        is_float: bool,
    ) -> Option<(Keyed<'a>, Element, Shape)> {
        let mut keys = vec![position.path()];
        if self.checkpoint.has_pytorch_layout {
            keys.push(position.path_without_variants());
            keys.extend(keys.clone().iter().filter_map(|key| pytorch_norm_key(key)));
        }
        let found = keys.iter().find_map(|key| self.checkpoint.tensors.get_key_value(key));
        let Some((key, tensor)) = found else {
            self.missing.push(Missing { path: position.path(), keys });
            return None;
        };
        self.taken.push(Taken { tensor: (key, tensor), is_float });

        // Burn has no tensors without dimensions.
        let shape =
            if tensor.shape.is_empty() { vec![1; rank].into() } else { tensor.shape.clone() };
        let problem = match &tensor.element {
            Err(dtype) => format!("has the unsupported type {dtype}"),
            Ok(_) if shape.len() != rank => {
                format!("has shape {:?}, where the model has {rank} dimensions", &shape[..])
            }
            Ok(element) => return Some(((key, tensor), *element, shape)),
        };
        self.note((key, tensor), &problem);
        None
    }
}

/// What PyTorch calls a norm's parameter.
pub fn pytorch_norm_key(key: &str) -> Option<String> {
    let rename = |(burn, pytorch): (&str, &str)| {
        let module = key.strip_suffix(burn).filter(|it| it.is_empty() || it.ends_with('.'))?;
        Some(format!("{module}{pytorch}"))
    };
    [("gamma", "weight"), ("beta", "bias")].into_iter().find_map(rename)
}
