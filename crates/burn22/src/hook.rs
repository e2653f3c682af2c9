//! The hook through which `Param::val()` gives an offloaded weight in the place of its stub.

use std::any::Any;
use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use burn::backend::{Backend, Dispatch};
use burn::module::{
    Devices, Module, ModuleMapper, ModuleVisitor, Param, ParamId, ParamMapper, Reparameterization,
    Reparameterizer,
};
use burn::tensor::{DType, Device, Tensor};
use burn_offload_core::storage::SaveGuard;

use crate::convert::to_burn;
use crate::model::Value;
use crate::stub::Stub;
use crate::term::{Change, Term};
use crate::weight::Weight;

/// What Burn's visitors are told that a hook is.
pub(crate) const CONTAINER: &str = "Reparameterization";

thread_local! {
    /// Burn shows a visitor or a mapper only the parameter under a hook. So a hook that is visited
    /// leaves a clone here if the visitor has asked for one, and one that is mapped becomes what the
    /// mapper has left here.
    pub(crate) static HANDOVER: RefCell<Handover> = const { RefCell::new(Handover::Nothing) };
}

#[derive(Default)]
pub(crate) enum Handover {
    #[default]
    Nothing,
    Wanted,
    /// A `Hook` of the parameter's rank.
    Hook(Box<dyn Any>),
}

#[derive(Clone, Default)]
pub(crate) struct Hook<const D: usize> {
    /// `None` for a parameter that stays on the device, and has a hook only for its adapters.
    offloaded: Option<Arc<Offloaded<D>>>,
    pub terms: Vec<Arc<Term>>,
}

pub(crate) struct Offloaded<const D: usize> {
    pub path: String,
    pub device: Device,
    pub value: Value,
    pub weight: Arc<Weight>,
    /// The parameter's own changes at load and at save.
    pub mapper: ParamMapper<Tensor<D>>,
    id: ParamId,
    stub: Stub<D>,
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
        weight: Arc<Weight>,
        guard: Option<Arc<SaveGuard>>,
        device: &Device,
    ) -> Param<Tensor<D>> {
        let dtype = match to_burn(value.host.layout().dtype) {
            // No backend can make a quantized tensor without its values.
            DType::QFloat(_) => device.settings().float_dtype.into(),
            dtype => dtype,
        };
        let (was_just_loaded, was_mapped, was_replaced) = Default::default();
        let offloaded = Arc::new(Offloaded {
            stub: Stub::new(&path, &value.shape(), dtype, device),
            path,
            device: device.clone(),
            value,
            weight,
            mapper: mapper.clone(),
            id,
            was_just_loaded,
            was_mapped,
            was_replaced,
        });
        // Mappers outlive the hook, in a model that has been restored.
        let [for_load, for_save] = [(); 2].map(|()| Arc::downgrade(&offloaded));
        let own = mapper.clone();
        let param =
            Param::initialized(id, offloaded.stub.tensor.clone()).load_mapper(move |tensor| {
                for_load.upgrade().inspect(|it| it.was_just_loaded.store(true, Relaxed));
                own.on_load(tensor)
            });
        let param = param.save_mapper(move |tensor| {
            guard.iter().for_each(|guard| guard.before_save());
            let saved = for_save.upgrade().filter(|it| it.stub.is(&tensor));
            mapper.on_save(saved.map_or(tensor, |it| it.to_save()))
        });
        param.apply_reparameterization(Self { offloaded: Some(offloaded), terms: Vec::new() })
    }

    /// The weight, if `base` still stands for it.
    pub fn behind<const N: usize>(&self, base: &Tensor<N>) -> Option<&Offloaded<D>> {
        self.offloaded.as_deref().filter(|it| !it.was_mapped.load(Relaxed) || it.stub.is(base))
    }

    /// The same for an op.
    ///
    /// # Panics
    ///
    /// If the weight is being trained, or the op is being captured in a graph.
    pub fn for_op<const N: usize>(&self, base: &Tensor<N>) -> Option<&Offloaded<D>> {
        let offloaded @ Offloaded { path, stub, .. } = self.behind(base)?;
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
        Some(offloaded)
    }
}

impl<const D: usize> Offloaded<D> {
    fn to_save(&self) -> Tensor<D> {
        match self.value.host.form().is_quantized() {
            // Flex would give it another scheme.
            true => self.value.upload(&self.device).unwrap_or_else(|error| panic!("{error}")),
            false => self.value.deferred(&self.path),
        }
    }

    /// For a value that has been loaded in the stub's place.
    fn replacement<const N: usize>(&self, base: Tensor<N>) -> Tensor<N> {
        if !self.was_replaced.swap(true, Relaxed) {
            let path = &self.path;
            tracing::warn!("`{path}` was loaded after offloading, and is now outside the budget");
            self.weight.whole.count_temporary_copy();
        }
        let device = self.device.clone().with_autodiff_context_from(&base.device());
        base.to_device(&device)
    }

    /// Burn has just mapped the stub, and will put the hook back over any that the mapper attached.
    /// To see whether the mapper changes the weight, it is given a second tensor, on Flex and under
    /// the same path.
    fn check_mapper(&self, mapper: &mut impl ModuleMapper) {
        let Self { id, path, stub, value, was_just_loaded, was_mapped, .. } = self;
        was_mapped.store(true, Relaxed);
        if !was_just_loaded.swap(false, Relaxed) {
            let stub = Stub::<D>::new(path, &value.shape(), stub.tensor.dtype(), &Device::flex());
            mapper.exit_module(Hook::<D>::NAME, CONTAINER);
            let mapped = mapper.map_float(Param::initialized(*id, stub.tensor.clone()));
            mapper.enter_module(Hook::<D>::NAME, CONTAINER);
            assert!(
                stub.is(&mapped.base()) && !has_hook(&mapped),
                "`{path}` is offloaded, so a `ModuleMapper` cannot change it and Burn's LoRA cannot \
                 attach to it. Do that after `restore`, or name it with `ModelOptions::keep_resident`"
            );
        }
    }
}

impl<const D: usize> Reparameterization for Hook<D> {
    const NAME: &'static str = "offload";

    fn apply<const N: usize>(&self, base: Tensor<N>) -> Tensor<N> {
        let base = match (self.for_op(&base), &self.offloaded) {
            (Some(it), _) => it.weight.val(&it.value.axes, &it.device),
            (None, Some(replaced)) => replaced.replacement(base),
            (None, None) => base,
        };
        Change::all_of(&self.terms).fold(base, |sum, change| change.add_to(sum))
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
    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        if let Handover::Hook(successor) = HANDOVER.take() {
            return *successor.downcast().expect("it was left for this parameter");
        }
        self.offloaded.iter().for_each(|it| it.check_mapper(mapper));
        self
    }

    fn visit<V: ModuleVisitor>(&self, _: &mut V) {
        if let Handover::Wanted = HANDOVER.take() {
            HANDOVER.set(Handover::Hook(Box::new(self.clone())));
        }
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        devices
    }

    fn to_device(self, device: &Device) -> Self {
        if let Some(Offloaded { path, device: own, .. }) = self.offloaded.as_deref() {
            assert!(
                device.clone().without_autodiff() == *own,
                "`{path}` is offloaded, and cannot move to {device:?}. Call `restore` first"
            );
        }
        for factor in self.terms.iter().flat_map(|it| &it.factors) {
            assert!(
                device.clone().without_autodiff() == factor.lazy_device(),
                "a weight with an adapter cannot move to {device:?}. Remove the adapter first"
            );
        }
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
        let path = self.offloaded.as_ref().map(|it| &it.path);
        f.debug_struct("Hook").field("offloaded", &path).field("terms", &self.terms.len()).finish()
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
