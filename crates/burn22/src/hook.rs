//! The hook through which `Param::val()` gives an offloaded weight in the place of its stub.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use burn::backend::{Backend, Dispatch};
use burn::module::{
    Devices, Module, ModuleMapper, ModuleVisitor, Param, ParamId, ParamMapper, Reparameterization,
    Reparameterizer,
};
use burn::tensor::{Device, StreamId, Tensor};
use burn_offload_core::device::{Fault, Stream};
use burn_offload_core::runtime::{Lease, OpKind, Registration, Request, run_on_op_pool};
use burn_offload_core::storage::SaveGuard;

use crate::convert::to_burn;
use crate::device::Onloaded;
use crate::model::Value;
use crate::stub::Stub;

/// What Burn's visitors are told that a hook is.
pub(crate) const CONTAINER: &str = "Reparameterization";

#[derive(Clone)]
pub(crate) struct Hook<const D: usize>(Arc<Shared<D>>);

struct Shared<const D: usize> {
    id: ParamId,
    path: String,
    device: Device,
    stub: Stub<D>,
    value: Value,
    /// Tied parameters share it.
    registration: Arc<Registration<Onloaded>>,
    /// Whether a load has run for this parameter since the hook was last mapped.
    was_just_loaded: AtomicBool,
    /// Whether a mapper has run. Until one has, the parameter can hold only the stub, so `apply`
    /// need not check that.
    was_mapped: AtomicBool,
    was_replaced: AtomicBool,
}

impl<const D: usize> Hook<D> {
    /// `mapper` has the parameter's own changes at load and at save, which go on working.
    pub fn param(
        (id, mapper): (ParamId, ParamMapper<Tensor<D>>),
        path: String,
        value: Value,
        registration: Arc<Registration<Onloaded>>,
        guard: Option<Arc<SaveGuard>>,
        device: &Device,
    ) -> Param<Tensor<D>> {
        let stub = Stub::new(&path, &value.shape(), to_burn(value.host.layout().dtype), device);
        let (was_just_loaded, was_mapped, was_replaced) = Default::default();
        let shared = Shared {
            id,
            path,
            device: device.clone(),
            stub,
            value,
            registration,
            was_just_loaded,
            was_mapped,
            was_replaced,
        };
        let hook = Self(Arc::new(shared));
        // Mappers outlive the hook, in a model that has been restored.
        let [for_load, for_save] = [(); 2].map(|()| Arc::downgrade(&hook.0));
        let own = mapper.clone();
        let param = Param::initialized(id, hook.0.stub.tensor.clone()).load_mapper(move |tensor| {
            for_load.upgrade().inspect(|it| it.was_just_loaded.store(true, Relaxed));
            own.on_load(tensor)
        });
        let param = param.save_mapper(move |tensor| {
            guard.iter().for_each(|guard| guard.before_save());
            let saved = for_save.upgrade().filter(|it| it.stub.is(&tensor));
            mapper.on_save(saved.map_or(tensor, |it| it.value.deferred(&it.path)))
        });
        param.apply_reparameterization(hook)
    }
}

impl<const D: usize> Shared<D> {
    /// The lease can end at once, as the tensor keeps its own memory alive.
    fn onload(&self) -> Result<Onloaded, Fault> {
        let requests = [Request { weight: &self.registration, axes: Some(&self.value.axes) }];
        let mut lease =
            Lease::take(&requests, Stream(StreamId::current().value), 0, OpKind::Builtin)?;
        let (is_isolated, mut tensors) = (lease.is_isolated(), Ok(Vec::new()));
        let mut make = || tensors = lease.tensors(&requests);
        if is_isolated {
            run_on_op_pool(&mut make)
        } else {
            make()
        }
        Ok(tensors?.remove(0))
    }
}

impl<const D: usize> Reparameterization for Hook<D> {
    const NAME: &'static str = "offload";

    fn apply<const N: usize>(&self, base: Tensor<N>) -> Tensor<N> {
        let Shared { path, stub, registration, was_mapped, was_replaced, .. } = &*self.0;
        if was_mapped.load(Relaxed) && !stub.is(&base) {
            if !was_replaced.swap(true, Relaxed) {
                tracing::warn!(
                    "`{path}` was loaded after offloading, and is now outside the budget"
                );
                registration.count_temporary_copy();
            }
            return base
                .clone()
                .to_device(&self.0.device.clone().with_autodiff_context_from(&base.device()));
        }
        assert!(
            !base.is_require_grad(),
            "`{path}` is offloaded, and so cannot be trained; name it with `ModelOptions::keep_resident`"
        );
        if stub.is_capturing() {
            // A panic alone would leave the stream capturing for good.
            let _ = Dispatch::graph_stop_capture(base.device().as_dispatch());
            panic!(
                "`{path}` is offloaded, and a captured graph would replay without bringing it in. \
                 Capture only parts whose weights are named with `ModelOptions::keep_resident`"
            );
        }
        match self.0.onload() {
            Ok(onloaded) => onloaded.into_tensor(),
            Err(fault) => panic!("could not bring `{path}` onto the device: {fault}"),
        }
    }
}

impl<const D: usize> Reparameterizer for Hook<D> {
    type Reparam = Self;

    fn reparameterize<const N: usize>(
        &mut self,
        _: &str,
        param: Param<Tensor<N>>,
    ) -> (Param<Tensor<N>>, Option<Self>) {
        (param, Some(self.clone()))
    }
}

impl<const D: usize> Module for Hook<D> {
    /// Burn has just mapped the stub, and will put this hook back over any that the mapper
    /// attached. To see whether the mapper changes the weight, it is given a second tensor, on Flex
    /// and under the same path.
    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        let Shared { id, path, stub, value, was_just_loaded, was_mapped, .. } = &*self.0;
        was_mapped.store(true, Relaxed);
        if !was_just_loaded.swap(false, Relaxed) {
            let stub = Stub::<D>::new(path, &value.shape(), stub.tensor.dtype(), &Device::flex());
            mapper.exit_module(Self::NAME, CONTAINER);
            let mapped = mapper.map_float(Param::initialized(*id, stub.tensor.clone()));
            mapper.enter_module(Self::NAME, CONTAINER);
            assert!(
                stub.is(&mapped.base()) && !has_hook(&mapped),
                "`{path}` is offloaded, so a `ModuleMapper` cannot change it and Burn's LoRA cannot \
                 attach to it. Do that after `restore`, or name it with `ModelOptions::keep_resident`"
            );
        }
        self
    }

    fn visit<V: ModuleVisitor>(&self, _: &mut V) {}

    fn collect_devices(&self, devices: Devices) -> Devices {
        devices
    }

    fn to_device(self, device: &Device) -> Self {
        assert!(
            device.clone().without_autodiff() == self.0.device,
            "`{}` is offloaded, and cannot move to {device:?}. Call `restore` first",
            self.0.path
        );
        self
    }

    fn fork(self, device: &Device) -> Self {
        self.to_device(device)
    }

    fn train(self) -> Self {
        self
    }

    fn valid(&self) -> Self {
        self.clone()
    }

    fn materialize(self) -> Self {
        self
    }
}

impl<const D: usize> fmt::Debug for Hook<D> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Offloaded({})", self.0.path)
    }
}

fn has_hook(module: &impl Module) -> bool {
    struct Finder(bool);

    impl ModuleVisitor for Finder {
        fn enter_module(&mut self, _: &str, container: &str) {
            self.0 |= container == CONTAINER;
        }
    }

    let mut finder = Finder(false);
    module.visit(&mut finder);
    finder.0
}
