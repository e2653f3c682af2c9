//! Points a model's parameters at the tensors of a [`Checkpoint`].

use std::collections::HashSet;
use std::sync::Arc;

use burn::module::{Module, ModuleMapper, Param};
use burn_backend::{Backend, DType, Shape, TensorPrimitive, get_device_settings};
use burn_tensor::{Bool, Int, Tensor};

use super::options::parent;
use super::walk::Position;
use crate::backend::Lazy;
use crate::runtime::{Axes, Layout, Runtime, Weight};
use crate::storage::StoredTensor;
use crate::{Checkpoint, Error, OffloadBackend, OffloadTensor};

/// What quantizers call the tensors without which a weight's values mean nothing: endings of the
/// weight's own name, and names beside it.
const SCALE_ENDINGS: [&str; 5] = ["_scale", "_scale_inv", "_scales", ".scale", ".absmax"];
const SCALE_NAMES: [&str; 4] = ["scale_weight", "scale", "scales", "SCB"];

/// Returns the model and the paths that the checkpoint has nothing for.
pub(super) fn attach<B: Backend, M: Module<OffloadBackend<B>>>(
    runtime: &Runtime<B>,
    checkpoint: &Checkpoint,
    model: M,
) -> Result<(M, HashSet<String>), Error> {
    let (position, used, missing, problems) = Default::default();
    let mut attacher = Attacher { runtime, checkpoint, position, used, missing, problems };
    let model = model.map(&mut attacher);
    attacher.find_ignored_scales();
    if attacher.problems.is_empty() {
        return Ok((model, attacher.missing));
    }
    Err(Error::UnfitWeights { path: checkpoint.path().to_owned(), problems: attacher.problems })
}

struct Attacher<'a, B: Backend> {
    runtime: &'a Runtime<B>,
    checkpoint: &'a Checkpoint,
    position: Position,
    /// Keys of the checkpoint.
    used: Vec<&'a str>,
    missing: HashSet<String>,
    problems: Vec<String>,
}

type Float<B, const D: usize> = Tensor<OffloadBackend<B>, D>;

impl<'a, B: Backend> Attacher<'a, B> {
    /// The present parameter's tensor, with its type and its shape in `rank` dimensions.
    fn find(
        &mut self,
        rank: usize,
        suits: fn(&DType) -> bool,
    ) -> Option<(&'a StoredTensor, DType, Shape)> {
        let mut keys = vec![self.position.path()];
        if self.checkpoint.has_pytorch_layout {
            keys.push(self.position.path_without_variants());
            keys.extend(keys.clone().iter().filter_map(|key| pytorch_norm_key(key)));
        }
        let Some((key, tensor)) =
            keys.iter().find_map(|key| self.checkpoint.tensors.get_key_value(key))
        else {
            self.missing.insert(self.position.path());
            return None;
        };
        self.used.push(key);

        // Burn has no tensors without dimensions.
        let shape =
            if tensor.shape.is_empty() { vec![1; rank].into() } else { tensor.shape.clone() };
        let problem = match &tensor.dtype {
            Err(dtype) => format!("has the unsupported type {dtype}"),
            Ok(dtype) if !suits(dtype) => {
                format!("is {}, which its parameter cannot hold", dtype.name())
            }
            Ok(_) if shape.len() != rank => {
                format!("has shape {shape}, where the model has {rank} dimensions")
            }
            Ok(dtype) => return Some((tensor, *dtype, shape)),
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
        let (tensor, dtype, shape) = self.find(expected.len(), suits)?;
        self.fits(tensor, &shape, expected).then_some(())?;
        tensor.to_data(shape, dtype).map_err(|error| self.problems.push(error.to_string())).ok()
    }

    fn handle<const D: usize>(
        &self,
        tensor: &StoredTensor,
        shape: Shape,
        device: &B::Device,
    ) -> Float<B, D> {
        if shape.num_elements() == 0 {
            return Tensor::empty(shape, device);
        }
        let dtype = get_device_settings::<B>(device).float_dtype.into();
        let stored = tensor
            .as_weight(Layout::new(shape, dtype, self.runtime.padding()), self.runtime.host());
        let lazy = Lazy::new(Arc::new(Weight::new(stored, device)), Axes::default());
        Tensor::from_primitive(TensorPrimitive::Float(OffloadTensor::lazy(lazy)))
    }

    fn find_ignored_scales(&mut self) {
        let used: HashSet<_> = self.used.iter().copied().collect();
        for key in self.used.iter().filter(|key| key.ends_with("weight")) {
            let module =
                if key.contains('.') { format!("{}.", parent(key)) } else { String::new() };
            let endings = SCALE_ENDINGS.iter().map(|ending| format!("{key}{ending}"));
            let scales = endings.chain(SCALE_NAMES.iter().map(|name| format!("{module}{name}")));
            let ignored = scales
                .filter(|it| !used.contains(&**it))
                .filter_map(|it| self.checkpoint.tensors.get(&it));
            self.problems.extend(ignored.map(|scale| {
                format!("`{key}` is quantized, and its scale `{}` would be ignored", scale.name)
            }));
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
    let TensorPrimitive::Float(tensor) = param.val().into_primitive() else { return false };
    tensor.as_lazy().is_some_and(|lazy| lazy.axes != Axes::default())
}

impl<B: Backend> ModuleMapper<OffloadBackend<B>> for Attacher<'_, B> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.position.enter(name, container);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.position.exit();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Float<B, D>>) -> Param<Float<B, D>> {
        let Some((tensor, _, shape)) = self.find(D, DType::is_float) else { return param };
        let mut handle = self.handle::<D>(tensor, shape, &param.lazy_device());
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
