//! The steps of a load that walk a Burn 0.21 `Module`. The core decides their order.

use std::sync::Arc;

use burn::module::Module;
use burn_backend::{Backend, TensorPrimitive};
use burn_offload_core::model::{FrontEnd, Parameter, Place, Progress, Registered, Step, Targets};
use burn_offload_core::runtime as core;
use burn_offload_core::tensor::DType;

use super::inventory::{Entry, Holds, Inventory};
use super::{packing, transfer};
use crate::backend::OnProgress;
use crate::runtime::Runtime;
use crate::{Error, OffloadBackend};

impl<B: Backend, M: Module<OffloadBackend<B>>> FrontEnd<M> for Runtime<B> {
    type Tensor = TensorPrimitive<B>;
    /// The model's own tensors hold its weights on the host, so there is nothing else to carry.
    type State = Progress;

    fn runtime(&self) -> &Arc<core::Runtime<Self::Tensor>> {
        &self.core
    }

    fn float_dtype(&self) -> DType {
        Runtime::float_dtype(self)
    }

    fn describe(&self, model: &M, _: Option<&Progress>) -> Result<Vec<Parameter>, Error> {
        let inventory = Inventory::of(model, self.padding());
        inventory.check_is_fresh_on(&self.device)?;
        let parameter = |Entry { info, holds, .. }| {
            let place = match holds {
                Holds::Nothing => Place::Uninitialized,
                Holds::HostWeight(weight) => Place::Host(weight.host().clone()),
                Holds::DeviceTensor | Holds::OffloadedWeight => Place::Device,
            };
            Parameter { info, place }
        };
        Ok(inventory.0.into_iter().map(parameter).collect())
    }

    fn start(&self, _: &[Parameter], progress: Progress) -> Progress {
        progress
    }

    fn move_to_host(&self, model: Box<M>, progress: &mut Progress) -> Step<M> {
        transfer::move_to_host(self, *model, &mut counter(progress)).map(Box::new)
    }

    fn pack(&self, model: Box<M>, progress: &mut Progress, targets: &Targets) -> Step<M> {
        packing::pack(targets, self, *model, progress.total(), &mut counter(progress)).map(Box::new)
    }

    fn install(
        &self,
        model: Box<M>,
        _: &Progress,
        registered: Registered<Self::Tensor>,
    ) -> Step<M> {
        let Inventory(entries) = Inventory::of(&*model, self.padding());
        let has_matrices = entries.iter().any(|it| it.form.is_some() && it.shape.len() > 1);
        for (index, registration) in registered.weights {
            match &entries[index].holds {
                Holds::HostWeight(weight) => weight.register(registration),
                _ => unreachable!("only weights on the host are registered"),
            }
        }
        drop(entries);
        transfer::keep_the_rest(self, *model, &registered.handle, has_matrices).map(Box::new)
    }
}

pub(super) fn counter(progress: &Progress) -> OnProgress {
    let progress = progress.clone();
    Box::new(move |elements| progress.add(elements))
}
