//! Points a model's parameters at the tensors of a [`Checkpoint`].

use std::sync::Arc;

use burn::module::{Module, ModuleMapper, Param};
use burn_backend::{Backend, DType, Shape, TensorData};
use burn_offload_core::error::NewError;
use burn_offload_core::grouping::Patterns;
use burn_offload_core::storage::names::unsupported_scheme;
use burn_offload_core::storage::{
    Audit, Catalog, DECLARATION, Element, Keyed, Scales, StoredTensor, Taken,
};
use burn_offload_core::tensor as core;
use burn_offload_core::tensor::{Axes, Layout};
use burn_tensor::{Bool, Int, Tensor};

use super::prefix;
use super::source::Filled;
use super::walk::{Position, is_permuted};
use crate::backend::{Lazy, Weight};
use crate::convert::{ToBurn, ToCore};
use crate::runtime::Runtime;
use crate::{Checkpoint, Error, OffloadBackend};

pub(super) fn attach<B: Backend, M: Module<OffloadBackend<B>>>(
    runtime: &Runtime<B>,
    checkpoint: &Checkpoint,
    model: M,
    allow_unused: &[String],
) -> Result<(M, Filled), Error> {
    let checkpoint = Catalog::of(checkpoint);
    let names = checkpoint.tensors.values().map(|tensor| &*tensor.name);
    let keys = checkpoint.tensors.keys().chain(checkpoint.absent.keys()).map(String::as_str);
    let allowed = Patterns::new(allow_unused, names.chain(keys).chain([DECLARATION]))?;

    let (position, taken, missing, problems) = Default::default();
    let scales = &Scales::of(checkpoint);
    let mut attacher = Attacher { runtime, checkpoint, scales, position, taken, missing, problems };
    let model = model.map(&mut attacher);
    let Attacher { taken, missing, problems, .. } = attacher;

    let is_allowed = |name: &str| allowed.cover(name);
    let audit = Audit::of(checkpoint, scales, &taken, &is_allowed);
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
    Ok((model, Filled { missing, remedy, unused: unused().map(str::to_owned).collect() }))
}

/// A parameter that the checkpoint has nothing for.
struct Missing {
    path: String,
    /// Those that were tried.
    keys: Vec<String>,
}

struct Attacher<'a, B: Backend> {
    runtime: &'a Runtime<B>,
    checkpoint: &'a Catalog,
    scales: &'a Scales<'a>,
    position: Position,
    taken: Vec<Taken<'a>>,
    missing: Vec<Missing>,
    problems: Vec<String>,
}

type Float<B, const D: usize> = Tensor<OffloadBackend<B>, D>;

impl<'a, B: Backend> Attacher<'a, B> {
    /// The present parameter's tensor, with its type and its shape in `rank` dimensions.
    fn find(&mut self, rank: usize, is_float: bool) -> Option<(Keyed<'a>, Element, Shape)> {
        let mut keys = vec![self.position.path()];
        if self.checkpoint.has_pytorch_layout {
            keys.push(self.position.path_without_variants());
            keys.extend(keys.clone().iter().filter_map(|key| pytorch_norm_key(key)));
        }
        let found = keys.iter().find_map(|key| self.checkpoint.tensors.get_key_value(key));
        let Some((key, tensor)) = found else {
            self.missing.push(Missing { path: self.position.path(), keys });
            return None;
        };
        self.taken.push(Taken { tensor: (key, tensor), is_float });

        // Burn has no tensors without dimensions.
        let shape =
            if tensor.shape.is_empty() { vec![1; rank].into() } else { tensor.shape.to_burn() };
        let problem = match &tensor.element {
            Err(dtype) => format!("has the unsupported type {dtype}"),
            Ok(_) if shape.len() != rank => {
                format!("has shape {shape}, where the model has {rank} dimensions")
            }
            Ok(element) => return Some(((key, tensor), *element, shape)),
        };
        self.problems.push(format!("`{}` {problem}", tensor.name));
        None
    }

    fn fits(&mut self, tensor: &StoredTensor, found: &Shape, expected: &Shape) -> bool {
        if found != expected {
            let name = &tensor.name;
            self.problems
                .push(format!("`{name}` gives shape {found}, where the model has {expected}"));
        }
        found == expected
    }

    /// The values of a tensor that stays on the device.
    fn values(&mut self, expected: &Shape, suits: fn(&DType) -> bool) -> Option<TensorData> {
        let ((_, tensor), element, shape) = self.find(expected.len(), false)?;
        let dtype = match element {
            Element::Plain(dtype) if suits(&dtype.to_burn()) => dtype.to_burn(),
            _ => {
                self.problems.push(format!("`{}` {}", tensor.name, element.cannot_be_held()));
                return None;
            }
        };
        self.fits(tensor, &shape, expected).then_some(())?;
        let bytes = tensor.bytes().map_err(|error| self.problems.push(error.to_string())).ok()?;
        Some(match dtype.is_bool() {
            true => TensorData::new(bytes.into_iter().map(|byte| byte != 0).collect(), shape),
            false => TensorData::from_bytes_vec(bytes, shape, dtype),
        })
    }

    fn handle<const D: usize>(
        &self,
        (key, tensor): Keyed,
        element: Element,
        shape: Shape,
        device: &B::Device,
    ) -> Result<Float<B, D>, String> {
        if shape.num_elements() == 0 {
            return Ok(Tensor::empty(shape, device));
        }
        let (padding, host) = (self.runtime.padding(), self.runtime.core.host());
        let stored = match element {
            Element::Plain(core::DType::QFloat(scheme)) => {
                tensor.as_quantized(scheme, padding, host)?
            }
            _ => {
                let layout = Layout::new(shape.to_core(), self.runtime.float_dtype(), padding);
                let scale = self.scales.applied_to((key, tensor));
                tensor.as_weight(
                    layout,
                    scale,
                    &self.checkpoint.quantization.blocks,
                    &host.reads,
                )?
            }
        };
        let lazy = Lazy::new(Arc::new(Weight::new(stored, device)), Axes::default());
        Ok(Tensor::from_primitive(lazy.into_primitive()))
    }
}

pub(super) fn pytorch_norm_key(key: &str) -> Option<String> {
    let rename = |(burn, pytorch): (&str, &str)| {
        let module = key.strip_suffix(burn).filter(|it| it.is_empty() || it.ends_with('.'))?;
        Some(format!("{module}{pytorch}"))
    };
    [("gamma", "weight"), ("beta", "bias")].into_iter().find_map(rename)
}

impl<B: Backend> ModuleMapper<OffloadBackend<B>> for Attacher<'_, B> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.position.enter(name, container);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.position.exit();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Float<B, D>>) -> Param<Float<B, D>> {
        let Some((keyed @ (_, tensor), element, shape)) = self.find(D, true) else { return param };
        let mut handle = match self.handle::<D>(keyed, element, shape, &param.lazy_device()) {
            Ok(handle) => handle,
            Err(problem) => {
                self.problems.push(format!("`{}` {problem}", tensor.name));
                return param;
            }
        };
        let load = |handle| param.clone().transform_for_load(handle, param.id);
        let mut loaded = load(handle.clone());
        // A `Linear` with the column layout transposes for itself.
        let is_linear = D == 2 && self.position.is_in("Struct:Linear");
        if self.checkpoint.has_pytorch_layout
            && is_linear
            && !is_permuted(&loaded.val().into_primitive())
        {
            handle = handle.transpose();
            loaded = load(handle.clone());
        }
        // Until it is initialised, a parameter tells the shape that it would be saved in.
        let found = if param.is_initialized() { loaded.val().shape() } else { handle.shape() };
        if self.fits(tensor, &found, &param.lazy_shape()) { loaded } else { param }
    }

    fn map_int<const D: usize>(
        &mut self,
        param: Param<Tensor<OffloadBackend<B>, D, Int>>,
    ) -> Param<Tensor<OffloadBackend<B>, D, Int>> {
        let suits = |dtype: &DType| dtype.is_int() || dtype.is_uint();
        let Some(data) = self.values(&param.lazy_shape(), suits) else { return param };
        let (tensor, id) = (Tensor::from_data(data, &param.lazy_device()), param.id);
        param.transform_for_load(tensor, id)
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<OffloadBackend<B>, D, Bool>>,
    ) -> Param<Tensor<OffloadBackend<B>, D, Bool>> {
        let suits = |dtype: &DType| dtype.is_bool() || dtype.is_uint();
        let Some(data) = self.values(&param.lazy_shape(), suits) else { return param };
        let (tensor, id) =
            (Tensor::from_data(data.convert::<bool>(), &param.lazy_device()), param.id);
        param.transform_for_load(tensor, id)
    }
}
