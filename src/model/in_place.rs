//! Points a model's parameters at the tensors of a [`Checkpoint`].

use std::collections::HashSet;
use std::sync::Arc;

use burn::module::{Module, ModuleMapper, Param};
use burn_backend::{Backend, DType, Shape};
use burn_tensor::{Bool, Int, Tensor};

use super::walk::Position;
use crate::backend::Lazy;
use crate::runtime::{Axes, Layout, Runtime, Weight};
use crate::storage::{Companions, Element, StoredTensor};
use crate::{Checkpoint, Error, OffloadBackend};

/// Returns the model and the paths that the checkpoint has nothing for.
pub(super) fn attach<B: Backend, M: Module<OffloadBackend<B>>>(
    runtime: &Runtime<B>,
    checkpoint: &Checkpoint,
    model: M,
) -> Result<(M, HashSet<String>), Error> {
    let (position, used, missing, problems) = Default::default();
    let companions = Companions::of(checkpoint);
    let mut attacher =
        Attacher { runtime, checkpoint, companions, position, used, missing, problems };
    let model = model.map(&mut attacher);
    attacher.check_scales();
    if attacher.problems.is_empty() {
        return Ok((model, attacher.missing));
    }
    Err(Error::UnfitWeights { path: checkpoint.path().to_owned(), problems: attacher.problems })
}

struct Attacher<'a, B: Backend> {
    runtime: &'a Runtime<B>,
    checkpoint: &'a Checkpoint,
    companions: Companions<'a>,
    position: Position,
    /// Each with whether it became a float weight.
    used: Vec<(&'a StoredTensor, bool)>,
    missing: HashSet<String>,
    problems: Vec<String>,
}

type Float<B, const D: usize> = Tensor<OffloadBackend<B>, D>;

impl<'a, B: Backend> Attacher<'a, B> {
    /// The present parameter's tensor, with its type and its shape in `rank` dimensions.
    fn find(&mut self, rank: usize, is_float: bool) -> Option<(&'a StoredTensor, Element, Shape)> {
        let mut keys = vec![self.position.path()];
        if self.checkpoint.has_pytorch_layout {
            keys.push(self.position.path_without_variants());
            keys.extend(keys.clone().iter().filter_map(|key| pytorch_norm_key(key)));
        }
        let Some(tensor) = keys.iter().find_map(|key| self.checkpoint.tensors.get(key)) else {
            self.missing.insert(self.position.path());
            return None;
        };
        self.used.push((tensor, is_float));

        // Burn has no tensors without dimensions.
        let shape =
            if tensor.shape.is_empty() { vec![1; rank].into() } else { tensor.shape.clone() };
        let problem = match &tensor.element {
            Err(dtype) => format!("has the unsupported type {dtype}"),
            Ok(_) if shape.len() != rank => {
                format!("has shape {shape}, where the model has {rank} dimensions")
            }
            Ok(element) => return Some((tensor, *element, shape)),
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
    fn values(
        &mut self,
        expected: &Shape,
        suits: fn(&DType) -> bool,
    ) -> Option<burn_backend::TensorData> {
        let (tensor, element, shape) = self.find(expected.len(), false)?;
        let dtype = match element {
            Element::Burn(dtype) if suits(&dtype) => dtype,
            _ => {
                self.problems.push(format!("`{}` {}", tensor.name, element.cannot_be_held()));
                return None;
            }
        };
        self.fits(tensor, &shape, expected).then_some(())?;
        tensor.to_data(shape, dtype).map_err(|error| self.problems.push(error.to_string())).ok()
    }

    fn handle<const D: usize>(
        &self,
        tensor: &StoredTensor,
        element: Element,
        shape: Shape,
        device: &B::Device,
    ) -> Result<Float<B, D>, String> {
        if shape.num_elements() == 0 {
            return Ok(Tensor::empty(shape, device));
        }
        let (padding, host) = (self.runtime.padding(), self.runtime.host());
        let stored = match element {
            Element::Burn(DType::QFloat(scheme)) => tensor.as_quantized(scheme, padding, host)?,
            _ => {
                let layout = Layout::new(shape, self.runtime.float_dtype(), padding);
                tensor.as_weight(layout, self.companions.scale_of(tensor), host)?
            }
        };
        let lazy = Lazy::new(Arc::new(Weight::new(stored, device)), Axes::default());
        Ok(Tensor::from_primitive(lazy.into_primitive()))
    }

    /// Each scale must be applied once: by the library, or by the model's own code.
    fn check_scales(&mut self) {
        let used: HashSet<_> = self.used.iter().map(|(tensor, _)| &tensor.name).collect();
        for &(weight, is_float) in &self.used {
            let applied = self.companions.scale_of(weight).filter(|_| is_float);
            for scale in self.companions.of_weight(weight) {
                let is_applied = applied.is_some_and(|it| it.name == scale.name);
                let fate = match (is_applied, used.contains(&scale.name)) {
                    (false, false) => "would be ignored",
                    (true, true) => "would be applied twice, as the model has it too",
                    _ => continue,
                };
                let (weight, scale) = (&weight.name, &scale.name);
                self.problems
                    .push(format!("`{weight}` is quantized, and its scale `{scale}` {fate}"));
            }
        }
    }
}

fn pytorch_norm_key(key: &str) -> Option<String> {
    let rename = |(burn, pytorch): (&str, &str)| {
        let module = key.strip_suffix(burn).filter(|it| it.is_empty() || it.ends_with('.'))?;
        Some(format!("{module}{pytorch}"))
    };
    [("gamma", "weight"), ("beta", "bias")].into_iter().find_map(rename)
}

fn is_transposed<B: Backend, const D: usize>(param: &Param<Float<B, D>>) -> bool {
    let is_permuted = |lazy: &Lazy<B>| lazy.axes != Axes::default() || !lazy.views.is_empty();
    Lazy::within(&param.val().into_primitive()).is_some_and(is_permuted)
}

impl<B: Backend> ModuleMapper<OffloadBackend<B>> for Attacher<'_, B> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.position.enter(name, container);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.position.exit();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Float<B, D>>) -> Param<Float<B, D>> {
        let Some((tensor, element, shape)) = self.find(D, true) else { return param };
        let mut handle = match self.handle::<D>(tensor, element, shape, &param.lazy_device()) {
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
        if self.checkpoint.has_pytorch_layout && is_linear && !is_transposed(&loaded) {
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
