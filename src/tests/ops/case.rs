//! One way to call a row's op: which operands are weights, and which views lead to them.

use std::fmt;

use burn_backend::{Backend, TensorPrimitive};

use super::operand::{LeasedOperands, Route, Spec};
use super::row::{Output, Row};

pub(super) struct Case {
    pub route: Route,
    weights: Vec<(usize, Spec)>,
    /// No two weights of a row's cases are alike.
    seed: u64,
}

impl Case {
    /// Each operand alone and all together, by each route.
    pub fn all_of<B: Backend>(row: &Row<B>) -> Vec<Self> {
        let mut survey = LeasedOperands::default();
        drop((row.run)(&mut survey));
        let all: Vec<_> = survey.specs.into_iter().enumerate().collect();
        let choices = all.chunks(1).chain((all.len() > 1).then_some(&all[..]));
        let pairs = choices.flat_map(|weights| Route::ALL.map(|route| (route, weights)));
        let pairs = pairs.filter(|(route, weights)| weights.iter().all(|it| route.suits(&it.1)));
        let case = |((route, weights), index): ((_, &[_]), u64)| Self {
            route,
            weights: weights.to_vec(),
            seed: 100 * index,
        };
        pairs.zip(1..).map(case).collect()
    }

    pub fn weights<B: Backend>(&self) -> Vec<TensorPrimitive<B>> {
        let make =
            |(place, spec): &(usize, Spec)| self.route.stored(spec).make(self.seed + *place as u64);
        self.weights.iter().map(make).collect()
    }

    pub fn run<B: Backend>(&self, row: &Row<B>, weights: &[TensorPrimitive<B>]) -> Output<B> {
        (row.run)(&mut self.operands(weights))
    }

    /// With a fresh upload of its values in the place of each view.
    pub fn run_on_copies<B: Backend>(
        &self,
        row: &Row<B>,
        weights: &[TensorPrimitive<B>],
    ) -> Output<B> {
        (row.run)(&mut LeasedOperands { copies_views: true, ..self.operands(weights) })
    }

    fn operands<B: Backend>(&self, weights: &[TensorPrimitive<B>]) -> LeasedOperands<B> {
        let given = self.places().zip(weights.iter().map(|it| (it.clone(), self.route)));
        LeasedOperands { given: given.collect(), ..LeasedOperands::default() }
    }

    fn places(&self) -> impl Iterator<Item = usize> {
        self.weights.iter().map(|(place, _)| *place)
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "with weights at {:?}, {:?}", Vec::from_iter(self.places()), self.route)
    }
}
