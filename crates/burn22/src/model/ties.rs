//! Gives a tied parameter the value that a checkpoint holds only once, where the core finds that
//! certain.

use std::collections::HashSet;

use burn::module::Module;
use burn_offload_core::grouping::Patterns;
use burn_offload_core::model::{Filled, Position, TieSource, Ties};

use super::source::Loaded;
use super::values::{Value, Values, axes_of};
use super::walk::{Change, Float, Look, identity, look, walk};

/// Runs `fill`, and then fills the ties that it has left missing.
pub(super) fn with_ties<M: Module>(
    model: M,
    allowed_missing: &Patterns,
    fill: impl FnOnce(M) -> Loaded<M>,
) -> Loaded<M> {
    let mut transposed = Transposed::default();
    look(&model, &mut transposed);
    let (model, mut values, filled) = fill(model)?;
    let ties = Ties::new(transposed.0, allowed_missing);
    let mut filler = Filler { ties, values: &mut values, missing: &filled.missing };
    look(&*model, &mut filler);
    let model = walk(*model, &mut filler);
    let doubts = filler.ties.finish()?;
    Ok((Box::new(model), values, Filled { doubts, ..filled }))
}

/// The paths of parameters that were made by transposing another.
#[derive(Default)]
struct Transposed(HashSet<String>);

impl Look for Transposed {
    fn float<const D: usize>(&mut self, at: &Position, param: &Float<D>) {
        let saved = param.is_initialized().then(|| param.transform_for_save().val());
        let is_permuted = saved.as_ref().and_then(axes_of).is_some_and(|it| it.order().is_some());
        self.0.extend(is_permuted.then(|| at.path()));
    }
}

struct Filler<'a> {
    ties: Ties<'a, Value>,
    values: &'a mut Values,
    missing: &'a HashSet<String>,
}

impl Look for Filler<'_> {
    fn float<const D: usize>(&mut self, at: &Position, param: &Float<D>) {
        let path = at.path();
        let Some(value) = self.values.get(&path) else { return };
        let (id, mapper) = identity(param.clone());
        if let (_, Some(saved)) = value.as_saved(&mapper, &path) {
            let (host, has_column_layout) = (value.host.clone(), saved.axes != value.axes);
            self.ties.add_source(at, id.val(), TieSource { host, saved, has_column_layout });
        }
    }
}

impl Change for Filler<'_> {
    fn float<const D: usize>(&mut self, at: &Position, param: Float<D>) -> Float<D> {
        let path = at.path();
        let is_missing = !param.is_initialized() || self.missing.contains(&path);
        if !is_missing || self.values.get(&path).is_some() || !self.values.is_movable(&path) {
            return param;
        }
        let load = |saved: &Value, transposes: bool| {
            (saved.shape().len() == D).then_some(())?;
            let axes = match transposes && D == 2 {
                true => saved.axes.then(&[1, 0]),
                false => saved.axes.clone(),
            };
            let given = Value { host: saved.host.clone(), axes };
            let loaded = given.as_loaded(&identity(param.clone()).1, &path)?;
            // Until it is initialised, a parameter tells the shape that it would be saved in.
            let shown = if param.is_initialized() { &loaded } else { &given };
            let is_permuted = loaded.axes.order().is_some();
            (shown.shape() == param.lazy_shape().to_vec()).then_some((loaded, is_permuted))
        };
        let Some(value) = self.ties.fill(at, param.id.val(), load) else { return param };
        let device = param.lazy_device();
        self.values.insert(&path, value).parked(identity(param), device, false)
    }
}
