//! Finds each parameter's tensor in a checkpoint, and accounts for all that does not match.

use super::filled::Parts;
use super::{Filled, Position, prefix};
use crate::Error;
use crate::error::NewError;
use crate::grouping::Patterns;
use crate::storage::names::unsupported_scheme;
use crate::storage::{
    Audit, Catalog, Checkpoint, DECLARATION, Element, Host, HostWeight, Keyed, Scales, Taken,
};
use crate::tensor::{Buffer, DType, HostTensor, Layout, Padding, Shape};

const PYTORCH_REMEDY: &str =
    "PyTorch seems to have written it, so use `Checkpoint::with_pytorch_layout`";

/// A parameter that the checkpoint has nothing for.
struct Missing {
    path: String,
    /// Those that were tried.
    keys: Vec<String>,
}

/// Finds each parameter's tensor in a checkpoint. When a method returns `None`, it has recorded
/// why, and [`finish`](Self::finish) reports that.
pub struct Matcher<'a> {
    checkpoint: &'a Catalog,
    scales: Scales<'a>,
    allowed_unused: Patterns,
    taken: Vec<Taken<'a>>,
    missing: Vec<Missing>,
    problems: Vec<String>,
    /// Whether a tensor would have been found, or would have fitted, in PyTorch's layout.
    suits_pytorch_layout: bool,
}

impl<'a> Matcher<'a> {
    pub fn new(checkpoint: &'a Checkpoint, allow_unused: &[String]) -> Result<Self, Error> {
        let checkpoint = Catalog::of(checkpoint);
        let names = checkpoint.tensors.values().map(|tensor| &*tensor.name);
        let keys = checkpoint.tensors.keys().chain(checkpoint.absent.keys()).map(String::as_str);
        let allowed_unused = Patterns::new(allow_unused, names.chain(keys).chain([DECLARATION]))?;
        let (scales, (taken, missing, problems)) = (Scales::of(checkpoint), Default::default());
        Ok(Self {
            checkpoint,
            scales,
            allowed_unused,
            taken,
            missing,
            problems,
            suits_pytorch_layout: false,
        })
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

    /// Turns a tensor that was found into a weight that is read from its file as `float`.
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
            let is_transposed = found.len() == 2 && found.iter().rev().eq(expected);
            self.suits_pytorch_layout |= is_transposed && !self.checkpoint.has_pytorch_layout;
            self.note(tensor, &format!("gives shape {found:?}, where the model has {expected:?}"));
        }
        found == expected
    }

    /// `problem` is the rest of a sentence about the tensor.
    pub fn note(&mut self, (_, tensor): Keyed, problem: &str) {
        self.problems.push(format!("`{}` {problem}", tensor.name));
    }

    pub fn finish(self) -> Result<Filled, Error> {
        let Self { checkpoint, scales, allowed_unused, taken, missing, problems, .. } = self;
        let layout = self.suits_pytorch_layout.then(|| PYTORCH_REMEDY.to_owned());
        let is_allowed = |name: &str| allowed_unused.cover(name);
        let audit = Audit::of(checkpoint, &scales, &taken, &is_allowed);
        let unused = || audit.unused.iter().map(|(_, tensor)| &*tensor.name);
        let scheme = unsupported_scheme(unused());
        if !(problems.is_empty() && audit.problems.is_empty()) {
            let problems =
                scheme.into_iter().chain(layout).chain(problems).chain(audit.problems).collect();
            return Err(Error::unfit_weights(checkpoint.path.clone(), problems));
        }
        let mut wanted = missing.iter().flat_map(|it| &it.keys);
        let absent = wanted.find_map(|key| checkpoint.absent.get(key));
        let remedy = scheme
            .or_else(|| absent.map(|it| format!("{it}; download that file again")))
            .or_else(|| {
                let wanted = missing.iter().filter_map(|it| it.keys.last()).map(String::as_str);
                let prefix = prefix::remedy(wanted, audit.unused.iter().map(|(key, _)| *key));
                [prefix, layout]
                    .into_iter()
                    .flatten()
                    .reduce(|first, second| format!("{first}; {second}"))
            });

        let mut parts = Parts::default();
        for Taken { tensor: (key, tensor), .. } in &taken {
            parts.add_path(key);
            parts.add_original_name(&tensor.name);
        }
        missing.iter().flat_map(|it| &it.keys).for_each(|key| parts.add_path(key));
        let dropped = audit.unused.iter().filter(|(key, _)| parts.contain(key));
        let dropped = dropped.map(|(_, tensor)| tensor.name.to_string()).collect();
        let missing = missing.into_iter().map(|it| it.path).collect();
        let unused = unused().map(str::to_owned).collect();
        Ok(Filled { missing, remedy, unused, dropped, ..Filled::default() })
    }

    fn find(
        &mut self,
        position: &Position,
        rank: usize,
        is_float: bool,
    ) -> Option<(Keyed<'a>, Element, Shape)> {
        let mut keys = vec![position.path(), position.path_without_variants()];
        keys.extend(keys.clone().iter().filter_map(|key| pytorch_norm_key(key)));
        let pytorchs =
            keys.split_off(if self.checkpoint.has_pytorch_layout { keys.len() } else { 1 });
        let found = keys.iter().find_map(|key| self.checkpoint.tensors.get_key_value(key));
        let Some((key, tensor)) = found else {
            self.suits_pytorch_layout |=
                pytorchs.iter().any(|it| self.checkpoint.tensors.contains_key(it));
            self.missing.push(Missing { path: position.path(), keys });
            return None;
        };
        self.taken.push(Taken { tensor: (key, tensor), is_float });

        // Burn has no tensors without dimensions.
        let may_lack_ones = tensor.shape.is_empty() || self.checkpoint.drops_outer_ones;
        let ones = if may_lack_ones { rank.saturating_sub(tensor.shape.len()) } else { 0 };
        let shape = Shape::from([&vec![1; ones][..], &tensor.shape].concat());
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
