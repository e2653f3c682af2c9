//! Gives a tied parameter the value that a checkpoint holds only once.
//!
//! Burn marks a tie by a shared `ParamId`, but layers that were cloned from one share their ids
//! too, and an id does not say whether one side is transposed. Where either is in doubt the
//! parameter is left missing.

use std::collections::{HashMap, HashSet};

use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn_backend::{Backend, TensorMetadata};
use burn_offload_core::error::NewError;
use burn_offload_core::grouping::{Patterns, parent};
use burn_offload_core::model::Position;
use burn_tensor::{Bool, Int, Tensor};

use super::walk::{Primitive, Visited, is_permuted, visit_weights};
use crate::backend::Lazy;
use crate::{Error, OffloadBackend};

const OTHER_SHAPE: &str = "has another shape";

type Float<B, const D: usize> = Param<Tensor<OffloadBackend<B>, D>>;

/// What a model says of its ties before it is loaded.
pub(super) struct Ties {
    /// The paths of parameters that were made by transposing another.
    transposed: HashSet<String>,
}

impl Ties {
    pub fn of<B: Backend>(model: &impl Module<OffloadBackend<B>>) -> Self {
        let mut transposed = HashSet::new();
        visit_weights(model, |position, Visited { saved, .. }| {
            if is_permuted(&saved) {
                transposed.insert(position.path());
            }
        });
        Self { transposed }
    }

    /// Also returns, by path, why each doubtful tie was not made. A clone that `allowed` covers
    /// is taken to be tied.
    pub fn restore<B: Backend, M: Module<OffloadBackend<B>>>(
        self,
        model: M,
        allowed: &Patterns,
    ) -> Result<(M, HashMap<String, String>), Error> {
        let (mut sources, mut filled_modules) = (HashMap::<_, Vec<_>>::new(), HashSet::new());
        visit_weights(&model, |position, Visited { id, value, saved }| {
            if Lazy::within(&saved).is_some() {
                filled_modules.insert(parent(&position.path()).to_owned());
                let (place, has_column_layout) =
                    (Place::of(position), is_permuted(&value) != is_permuted(&saved));
                sources.entry(id).or_default().push(Source { place, saved, has_column_layout });
            }
        });
        let (position, agreements, doubts, failure) = Default::default();
        let mut filler = Filler {
            ties: self,
            allowed,
            sources,
            filled_modules,
            position,
            agreements,
            doubts,
            failure,
        };
        let model = model.map(&mut filler);
        filler.failure.map_or(Ok((model, filler.doubts)), Err)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Holder {
    Embedding,
    Linear,
    Other,
}

struct Place {
    path: String,
    /// The path with every index into a list left out.
    pattern: String,
    /// The type of the module that holds the parameter, and its field.
    field: Option<(String, String)>,
    holder: Holder,
}

impl Place {
    fn of(position: &Position) -> Self {
        let holder = match () {
            () if position.is_in("Struct:Embedding") => Holder::Embedding,
            () if position.is_in("Struct:Linear") => Holder::Linear,
            () => Holder::Other,
        };
        let (path, pattern) = (position.path(), position.path_without_indices());
        Self { path, pattern, field: position.last().cloned(), holder }
    }
}

struct Source<B: Backend> {
    place: Place,
    /// As a checkpoint would hold it.
    saved: Primitive<B>,
    /// Whether it is transposed as it is loaded and saved.
    has_column_layout: bool,
}

struct Filler<'a, B: Backend> {
    ties: Ties,
    allowed: &'a Patterns,
    sources: HashMap<ParamId, Vec<Source<B>>>,
    /// The modules that have a loaded parameter of their own.
    filled_modules: HashSet<String>,
    position: Position,
    /// Whether all the sources of an id hold one value, once that has been asked.
    agreements: HashMap<ParamId, bool>,
    doubts: HashMap<String, String>,
    failure: Option<Error>,
}

impl<B: Backend> Filler<'_, B> {
    fn sources_agree(&mut self, id: ParamId) -> bool {
        *self.agreements.entry(id).or_insert_with(|| {
            let mut weights = self.sources[&id].iter().filter_map(|it| Lazy::within(&it.saved));
            let first = weights.next().expect("an id is listed with its first source");
            weights.all(|other| {
                let equal = first.weight.host().equals(other.weight.host());
                equal.map_err(|error| self.failure = Some(Error::load(error))).unwrap_or(false)
            })
        })
    }

    /// Whether a missing parameter may be a clone that only shares the source's id. That is so for
    /// elements of one list, and for modules of one type of which the file has only one. Tables in
    /// different places are nearly always tied.
    fn may_be_clone(&self, place: &Place, source: &Place) -> bool {
        place.pattern == source.pattern
            || place.field == source.field
                && place.holder != Holder::Embedding
                && !self.filled_modules.contains(parent(&place.path))
    }

    /// The error is the reason to doubt the tie.
    fn tied<const D: usize>(&mut self, param: &Float<B, D>) -> Result<Float<B, D>, &'static str> {
        let place = Place::of(&self.position);
        if !self.sources_agree(param.id) {
            return Err(
                "the checkpoint has several values for that id, so they are clones and not \
                        a tie. Check the model's config",
            );
        }
        let Source { place: origin, saved, has_column_layout } = &self.sources[&param.id][0];
        if self.may_be_clone(&place, origin) && !self.allowed.cover(&place.path) {
            return Err("clones do that too. Check the model's config, or if they are meant to \
                        share their values, name it with `ModelOptions::allow_missing`");
        }
        if saved.rank() != D {
            return Err(OTHER_SHAPE);
        }
        let saved = Tensor::<_, D>::from_primitive(saved.clone());
        let shape = match param.is_initialized() {
            true => param.transform_for_save().val().shape(),
            false => param.lazy_shape(),
        };
        let load = |transposes: bool| {
            let value =
                if transposes && D == 2 { saved.clone().transpose() } else { saved.clone() };
            (value.shape() == shape).then(|| param.clone().transform_for_load(value, param.id))
        };
        let was_transposed = |place: &Place| self.ties.transposed.contains(&place.path);
        let transposes = was_transposed(&place) != was_transposed(origin);
        let holders = [place.holder, origin.holder];
        if !(holders.contains(&Holder::Embedding) && holders.contains(&Holder::Linear)) {
            return load(transposes).ok_or(OTHER_SHAPE);
        }
        // A head multiplies by its table's transpose, which shapes show unless they are square.
        let is_column_head = |tied: &Float<B, D>| match place.holder {
            Holder::Linear => is_permuted(&tied.val().into_primitive()),
            _ => *has_column_layout,
        };
        match (load(transposes), load(!transposes)) {
            (Some(tied), Some(_)) if transposes || is_column_head(&tied) => Ok(tied),
            (Some(_), Some(_)) => {
                Err("the table is square, so nothing says whether the `Linear` is \
                                       its transpose. Give that `LinearLayout::Col`, or tie it to \
                                       the table's `transpose()`")
            }
            (tied, transposed) => tied.or(transposed).ok_or(OTHER_SHAPE),
        }
    }
}

impl<B: Backend> ModuleMapper<OffloadBackend<B>> for Filler<'_, B> {
    fn enter_module(&mut self, name: &str, container: &str) {
        self.position.enter(name, container);
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.position.exit();
    }

    fn map_float<const D: usize>(&mut self, param: Float<B, D>) -> Float<B, D> {
        let is_loaded =
            param.is_initialized() && Lazy::within(&param.val().into_primitive()).is_some();
        if is_loaded || !self.sources.contains_key(&param.id) {
            return param;
        }
        self.tied(&param).unwrap_or_else(|doubt| {
            let (path, source) = (self.position.path(), &self.sources[&param.id][0].place.path);
            let doubt = format!("`{path}` shares its `ParamId` with `{source}`, but {doubt}");
            self.doubts.insert(path, doubt);
            param
        })
    }

    // The defaults would run these parameters' initialisers.
    fn map_int<const D: usize>(
        &mut self,
        param: Param<Tensor<OffloadBackend<B>, D, Int>>,
    ) -> Param<Tensor<OffloadBackend<B>, D, Int>> {
        param
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<OffloadBackend<B>, D, Bool>>,
    ) -> Param<Tensor<OffloadBackend<B>, D, Bool>> {
        param
    }
}
