//! Which experts a mixture uses, and how often ideal caches would miss them.

use std::collections::HashMap;

/// The experts that one token uses in each layer.
pub type Routing = Vec<Vec<usize>>;

/// An endless run of tokens that each choose `chosen` of `experts` in every layer. An expert's
/// chance falls with its rank to the power `skew`, and the ranks differ by layer and by `topic`.
pub fn skewed(
    [layers, experts, chosen]: [usize; 3],
    skew: f64,
    topic: usize,
) -> impl Iterator<Item = Routing> {
    let mut state = topic as u64;
    let mut uniform = move || {
        state =
            state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        ((state >> 11) + 1) as f64 / (1u64 << 53) as f64
    };
    let mut choose = move |layer: usize| {
        // The first of several exponential clocks to ring is drawn in proportion to its rate.
        let ring = |rank: usize| (-uniform().ln() * (rank as f64 + 1.0).powf(skew), rank);
        let mut clocks = Vec::from_iter((0..experts).map(ring));
        clocks.sort_by(|a, b| a.0.total_cmp(&b.0));
        let expert = |&(_, rank): &(f64, usize)| (rank + layer + topic * experts / 2) % experts;
        clocks[..chosen].iter().map(expert).collect()
    };
    std::iter::repeat_with(move || (0..layers).map(&mut choose).collect())
}

/// Each token's misses in a cache that holds `capacity` experts and starts empty. The cache is
/// whichever misses less in all: one that evicts the least recently used, or the least often used.
pub fn ideal_misses(tokens: &[Routing], capacity: usize) -> Vec<usize> {
    let play = |rank: fn(usize, usize) -> [usize; 2]| {
        let (mut uses, mut held, mut now) = (HashMap::new(), HashMap::new(), 0);
        let mut is_miss = |expert: &(usize, usize)| {
            let count = *uses.entry(*expert).and_modify(|count| *count += 1).or_insert(1);
            let is_miss = !held.contains_key(expert);
            if is_miss && held.len() == capacity {
                let coldest = held.iter().min_by_key(|&(_, rank)| rank).map(|(&it, _)| it);
                held.remove(&coldest.expect("a cache holds something"));
            }
            now += 1;
            held.insert(*expert, rank(count, now));
            is_miss
        };
        let misses = |token: &Routing| {
            let used =
                token.iter().enumerate().flat_map(|(at, it)| it.iter().map(move |&it| (at, it)));
            used.filter(&mut is_miss).count()
        };
        Vec::from_iter(tokens.iter().map(misses))
    };
    // Of experts that are used equally often, the latest will be needed last.
    let [recent, frequent] = [play(|_, now| [now, 0]), play(|count, now| [count, !now])];
    std::cmp::min_by_key(recent, frequent, |misses| misses.iter().sum::<usize>())
}
