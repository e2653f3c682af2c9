//! The one sequence of a load, whatever the version of Burn.
//!
//! 1. Check all that can be checked before any weight moves.
//! 2. Fill the model from its source, and refuse missing weights and dropped tensors.
//! 3. Move the remaining weights to the host, and pack them into the storage format.
//! 4. Group them, register them with the runtime, and put the results into the model.
//!
//! A model that has its weights already skips the second step.

use std::any::type_name;
use std::marker::PhantomData;
use std::sync::Arc;

use super::joining::Joining;
use super::{
    Filled, Packing, Progress, ProgressCallback, Refused, Registered, Settings, Targets, refused,
};
use crate::Error;
use crate::device::Tensor;
use crate::dry_run::DryRun;
use crate::grouping::{Patterns, WeightInfo};
use crate::runtime::Runtime;
use crate::storage::HostWeight;
use crate::tensor::DType;

/// One of a model's parameters or running statistics.
pub struct Parameter {
    pub info: WeightInfo,
    pub place: Place,
}

/// Where a parameter's value is.
pub enum Place {
    /// Nowhere, as its initializer has not run.
    Uninitialized,
    Device,
    Host(Arc<HostWeight>),
}

/// A step that fails gives the model back whole. The model is boxed because a module can take many
/// kilobytes, and a debug build has a copy on the stack for each move.
pub type Step<M> = Result<Box<M>, Refused<M>>;

/// A model that has been given its source's weights, with the front end's state.
pub type Loaded<M, S> = Result<(Box<M>, S, Filled), Error>;

/// The steps of a load that walk a model of the type `M`, and so need Burn's own types.
pub trait FrontEnd<M> {
    type Tensor: Tensor;
    /// What the front end carries from one step of a load to the next.
    type State;

    fn runtime(&self) -> &Arc<Runtime<Self::Tensor>>;

    /// The device's default float type.
    fn float_dtype(&self) -> DType;

    /// Lists the parameters in the order of declaration, and runs no initializer. It fails if the
    /// model is offloaded already, or is on another device.
    fn describe(&self, model: &M, state: Option<&Self::State>) -> Result<Vec<Parameter>, Error>;

    fn start(&self, parameters: &[Parameter], progress: Progress) -> Self::State;

    /// Puts every float weight on the host, with tied ones stored once.
    fn move_to_host(&self, model: Box<M>, state: &mut Self::State) -> Step<M>;

    fn pack(&self, model: Box<M>, state: &mut Self::State, targets: &Targets) -> Step<M>;

    /// Gives each weight its registration, or uploads it if it has none.
    fn install(
        &self,
        model: Box<M>,
        state: &Self::State,
        registered: Registered<Self::Tensor>,
    ) -> Step<M>;
}

pub struct Load<'a, M, F> {
    front_end: &'a F,
    settings: Settings<'a>,
    on_progress: &'a ProgressCallback,
    model: PhantomData<M>,
}

/// A model that has been given its source's weights, and has yet to be packed and registered.
struct Pending<S> {
    state: S,
    progress: Progress,
    unused_tensors: Vec<String>,
}

impl<'a, M: Clone, F: FrontEnd<M>> Load<'a, M, F> {
    pub fn new(
        front_end: &'a F,
        settings: Settings<'a>,
        on_progress: &'a ProgressCallback,
    ) -> Self {
        Self { front_end, settings, on_progress, model: PhantomData }
    }

    /// `fill` gives the model the weights of its source. Its patterns are those of `allow_missing`.
    pub fn load(
        &self,
        model: M,
        fill: impl FnOnce(M, F::State, &Patterns) -> Loaded<M, F::State>,
    ) -> Result<M, Error> {
        let (model, pending) = self.fill(model, fill)?;
        Ok(*self.offload(model, pending, false)?)
    }

    /// For a model that has its weights already. If it is refused, it comes back unrounded.
    pub fn apply(&self, model: M) -> Result<M, Refused<M>> {
        let model = Box::new(model);
        let checked = self.inspect(&model, None).and_then(|parameters| {
            self.joining(&parameters).check_budget()?;
            Ok(self.start(&parameters))
        });
        match checked {
            Ok(pending) => {
                self.offload(model, pending, self.settings.packing.rounds()).map(|it| *it)
            }
            Err(error) => Err(refused(error, model)),
        }
    }

    pub fn dry_run(&self, model: &M) -> Result<DryRun, Error> {
        self.joining(&self.inspect(model, None)?).dry_run()
    }

    /// A dry run of the model as `fill` leaves it.
    pub fn dry_run_filled(
        &self,
        model: M,
        fill: impl FnOnce(M, F::State, &Patterns) -> Loaded<M, F::State>,
    ) -> Result<DryRun, Error> {
        let (model, pending) = self.fill(model, fill)?;
        self.joining(&self.inspect(&model, Some(&pending.state))?).dry_run()
    }

    /// Checks the options against the model, and describes each weight as packing would leave it.
    fn inspect(&self, model: &M, state: Option<&F::State>) -> Result<Vec<Parameter>, Error> {
        let mut parameters = self.front_end.describe(model, state)?;
        self.allowed_missing(&parameters)?;
        let targets = Targets::choose(&infos(&parameters), self.settings)?;
        parameters.iter_mut().for_each(|it| targets.predict_form(&mut it.info));
        self.joining(&parameters).check_grouping()?;
        Ok(parameters)
    }

    fn start(&self, parameters: &[Parameter]) -> Pending<F::State> {
        let floats = parameters.iter().filter(|it| it.info.form.is_some());
        let elements = floats.map(|it| it.info.shape.num_elements() as u64).sum();
        let progress = Progress::new(self.on_progress.clone(), elements);
        let state = self.front_end.start(parameters, progress.clone());
        Pending { state, progress, unused_tensors: Vec::new() }
    }

    fn fill(
        &self,
        model: M,
        fill: impl FnOnce(M, F::State, &Patterns) -> Loaded<M, F::State>,
    ) -> Result<(Box<M>, Pending<F::State>), Error> {
        // The budget is checked later, as only the source knows the weights' types.
        let parameters = self.inspect(&model, None)?;
        let (allowed, pending) = (self.allowed_missing(&parameters)?, self.start(&parameters));
        drop(parameters);
        let (model, state, filled) = fill(model, pending.state, &allowed)?;

        let parameters = self.front_end.describe(&model, Some(&state))?;
        let is_missing = |it: &&Parameter| match it.place {
            Place::Uninitialized => true,
            // Its initializer ran before the load, so only the source can tell.
            Place::Device => filled.missing.contains(&it.info.path),
            Place::Host(_) => false,
        };
        filled.refuse_missing(
            parameters.iter().filter(is_missing).map(|it| &it.info.path),
            &allowed,
        )?;
        filled.refuse_dropped()?;
        Ok((model, Pending { state, progress: pending.progress, unused_tensors: filled.unused }))
    }

    /// With `keeps_originals`, a refusal gives back the weights as they were before packing.
    fn offload(
        &self,
        model: Box<M>,
        Pending { mut state, progress, unused_tensors }: Pending<F::State>,
        keeps_originals: bool,
    ) -> Step<M> {
        let model = self.front_end.move_to_host(model, &mut state)?;
        // Weights that return to the device would each keep a large page of the pool from being
        // freed.
        self.front_end.runtime().free_pool();
        let original = keeps_originals.then(|| model.clone());
        let packed = self.pack(model, &mut state);
        let offloaded = packed.and_then(|model| self.register(model, &state, unused_tensors));
        offloaded.inspect(|_| progress.finish()).map_err(|failure| match original {
            Some(original) => refused(failure.into(), original),
            None => failure,
        })
    }

    fn pack(&self, model: Box<M>, state: &mut F::State) -> Step<M> {
        if self.settings.packing == Packing::Native {
            return Ok(model);
        }
        let choose = || {
            // Packing takes a while, so a budget that is too small is refused first. Only a format
            // that rounds has sizes that are known beforehand.
            if self.settings.packing.rounds() {
                self.joining(&self.inspect(&model, Some(state))?).check_budget()?;
            }
            Targets::choose(&infos(&self.front_end.describe(&model, Some(state))?), self.settings)
        };
        match choose() {
            Ok(targets) => self.front_end.pack(model, state, &targets),
            Err(error) => Err(refused(error, model)),
        }
    }

    fn register(&self, model: Box<M>, state: &F::State, unused: Vec<String>) -> Step<M> {
        let registered = self.front_end.describe(&model, Some(state)).and_then(|parameters| {
            let host = |index: usize| match &parameters[index].place {
                Place::Host(weight) => weight.clone(),
                _ => unreachable!("every weight that can be offloaded has been moved to the host"),
            };
            self.joining(&parameters).register(host, unused)
        });
        match registered {
            Ok(registered) => self.front_end.install(model, state, registered),
            Err(error) => Err(refused(error, model)),
        }
    }

    fn allowed_missing(&self, parameters: &[Parameter]) -> Result<Patterns, Error> {
        Patterns::new(self.settings.allow_missing, parameters.iter().map(|it| &*it.info.path))
    }

    fn joining<'b>(&'b self, parameters: &'b [Parameter]) -> Joining<'b, F::Tensor> {
        let without_generics = type_name::<M>().split('<').next().unwrap_or_default();
        let name = self.settings.name.or(without_generics.rsplit("::").next()).unwrap_or_default();
        Joining {
            runtime: self.front_end.runtime(),
            name: name.to_owned(),
            weights: infos(parameters),
            settings: self.settings,
            float: self.front_end.float_dtype(),
        }
    }
}

fn infos(parameters: &[Parameter]) -> Vec<&WeightInfo> {
    parameters.iter().map(|it| &it.info).collect()
}
