//! Takes the hooks off a model's parameters, which leaves ordinary tensors.

use std::any::Any;
use std::collections::HashMap;

use burn::module::{Module, Reparameterization};
use burn::tensor::{DType, Tensor};
use burn_offload_core::error::NewError;
use burn_offload_core::model::{Position, refused};

use super::hooks::{Hooks, change_terms};
use super::walk::{Change, Float, walk};
use crate::hook::{HANDOVER, Handover, Hook};
use crate::{Error, Refused};

pub(crate) fn restore<M: Module>(model: M) -> Result<M, Refused<M>> {
    if let Some((path, name)) = Hooks::of(&model).foreign.first() {
        let cause = format!(
            "restoring would also merge the reparameterization `{name}` of `{path}`. If that is \
             meant, call `Module::materialize`"
        );
        return Err(refused(Error::load(cause), model));
    }
    // Adapters are taken off meanwhile, or they would be merged into the base.
    let mut adapters = HashMap::new();
    let bare = change_terms(model, |path, terms| {
        adapters.insert(path.to_owned(), std::mem::take(terms));
    });
    let mut aside = SetAside { hooks: Hooks::of(&bare), values: HashMap::new() };
    let plain = walk(walk(bare, &mut aside).materialize(), &mut PutBack(aside.values));
    Ok(change_terms(plain, |path, terms| *terms = adapters.remove(path).unwrap_or_default()))
}

/// Tensors of any rank, by path.
type Tensors = HashMap<String, Box<dyn Any>>;

/// Only `materialize` removes a hook, and it dequantizes. So a weight that Burn has quantized waits
/// here, and its parameter has a single float meanwhile.
struct SetAside {
    hooks: Hooks,
    values: Tensors,
}

impl Change for SetAside {
    fn float<const D: usize>(&mut self, at: &Position, param: Float<D>) -> Float<D> {
        let path = at.path();
        let Some(hook) = self.hooks.get::<D>(&path) else { return param };
        let base = param.val();
        let is_quantized = match hook.behind(&base) {
            Some(offloaded) => offloaded.value.host.form().is_quantized(),
            None => matches!(base.dtype(), DType::QFloat(_)),
        };
        if !is_quantized {
            HANDOVER.set(Handover::Hook(Box::new(hook.clone())));
            return param;
        }
        self.values.insert(path, Box::new(hook.apply(base)));
        HANDOVER.set(Handover::Hook(Box::new(Hook::<D>::default())));
        param.map(|base| Tensor::empty([1; D], &base.device()))
    }
}

struct PutBack(Tensors);

impl Change for PutBack {
    fn float<const D: usize>(&mut self, at: &Position, param: Float<D>) -> Float<D> {
        match self.0.remove(&at.path()) {
            Some(value) => param.map(|_| *value.downcast().expect("it has the parameter's rank")),
            None => param,
        }
    }
}
