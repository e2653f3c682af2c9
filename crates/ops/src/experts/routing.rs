//! Which experts each token takes, and their shares.

use burn::prelude::*;

/// How tokens choose among the experts.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub(super) per_token: usize,
    pub(super) is_normalized: bool,
}

impl Routing {
    /// Each token takes the `count` experts with the highest scores, and of equal ones the first.
    /// Their shares are a softmax over them.
    pub fn top(count: usize) -> Self {
        Self { per_token: count, is_normalized: true }
    }

    /// With `false` the softmax runs over all experts, so that the shares add up to less than one.
    #[must_use]
    pub fn normalized(self, is_normalized: bool) -> Self {
        Self { is_normalized, ..self }
    }
}

/// The tokens that have chosen one expert, and its share in each.
#[derive(Clone, Default)]
pub(super) struct Assignment {
    pub tokens: Vec<i32>,
    pub shares: Vec<f32>,
}

/// The portable form, for each expert.
pub(super) fn assign<B: Backend>(scores: Tensor<B, 2>, routing: Routing) -> Vec<Assignment> {
    let mut assignments = vec![Assignment::default(); scores.dims()[1]];
    let scores = Vec::from_iter(scores.into_data().iter::<f32>());
    for (token, scores) in (0..).zip(scores.chunks(assignments.len())) {
        let mut ranked = Vec::from_iter(0..scores.len());
        ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let best = &ranked[..routing.per_token];
        let weight = |&expert: &usize| (scores[expert] - scores[best[0]]).exp();
        let sharing = if routing.is_normalized { best } else { &ranked };
        let total: f32 = sharing.iter().map(weight).sum();
        for expert in best {
            assignments[*expert].tokens.push(token);
            assignments[*expert].shares.push(weight(expert) / total);
        }
    }
    assignments
}
