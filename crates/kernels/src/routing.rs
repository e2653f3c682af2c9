//! Which experts each token takes, and their shares.

/// How tokens choose among the experts.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    per_token: usize,
    is_normalized: bool,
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
pub struct Assignment {
    pub tokens: Vec<i32>,
    pub shares: Vec<f32>,
}

/// How many experts a token takes, and whether their shares add up to one.
///
/// # Panics
///
/// If that is none, or more than there are.
pub fn settings(Routing { per_token, is_normalized }: Routing, experts: usize) -> (usize, bool) {
    assert!(
        (1..=experts).contains(&per_token),
        "a token cannot take {per_token} of {experts} experts"
    );
    (per_token, is_normalized)
}

/// The portable form, for each expert. `scores` has a row for each token.
pub fn assign(scores: &[f32], experts: usize, routing: Routing) -> Vec<Assignment> {
    let (per_token, is_normalized) = settings(routing, experts);
    let mut assignments = vec![Assignment::default(); experts];
    for (token, scores) in (0..).zip(scores.chunks(experts)) {
        let mut ranked = Vec::from_iter(0..scores.len());
        ranked.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let best = &ranked[..per_token];
        let weight = |&expert: &usize| (scores[expert] - scores[best[0]]).exp();
        let sharing = if is_normalized { best } else { &ranked };
        let total: f32 = sharing.iter().map(weight).sum();
        for expert in best {
            assignments[*expert].tokens.push(token);
            assignments[*expert].shares.push(weight(expert) / total);
        }
    }
    assignments
}
