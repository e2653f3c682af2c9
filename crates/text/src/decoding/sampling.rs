//! Turns logits into a token, or into guesses at the token that another model will choose.
//!
//! Sampling takes the largest logit after adding Gumbel noise, which gives exactly the softmax's
//! distribution. The noise is a function of the seed, the position and the token. So a draft model
//! can add the same noise, and guesses a sampled token about as well as a greedy one.

/// About how far a draft's logits are from a larger model's. At this temperature SmolLM2-135M best
/// predicts the greedy text of SmolLM2-360M.
const DRAFT_ERROR: f32 = 0.75;
/// A token is never guessed if its logit is below the best by this many times the draft's error
/// plus the temperature.
const GUESSED_RANGE: f32 = 12.0;

/// Logits are searched in runs of this length.
const RUN: usize = 64;

#[derive(Clone, Copy, Debug, Default)]
pub struct Sampling {
    /// Zero is greedy.
    pub temperature: f32,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    /// The least probability that a token may have, as a share of the likeliest one's.
    pub min_p: Option<f32>,
    pub seed: u64,
}

#[derive(Clone, Copy)]
struct Candidate {
    token: u32,
    /// Its logit minus the largest one.
    logit: f32,
}

impl Sampling {
    /// Returns `None` if no logit is finite.
    pub(super) fn choose(&self, logits: &[f32], position: usize) -> Option<u32> {
        let range = if self.temperature > 0.0 { f32::INFINITY } else { 0.0 };
        Some(self.perturbed(logits, position, range).into_iter().min_by(best_first)?.token)
    }

    /// Up to `count` tokens, each with the chance that a larger model chooses it.
    pub(super) fn guesses(&self, logits: &[f32], position: usize, count: usize) -> Vec<(u32, f64)> {
        let range = GUESSED_RANGE * self.temperature.max(DRAFT_ERROR);
        let mut candidates = self.perturbed(logits, position, range);
        keep_best(&mut candidates, count);
        let weight =
            |it: &Candidate| f64::from((it.logit - candidates[0].logit) / DRAFT_ERROR).exp();
        let total: f64 = candidates.iter().map(weight).sum();
        candidates.iter().map(|it| (it.token, weight(it) / total)).collect()
    }

    /// The tokens within `range` of the best that the settings leave, with their noise.
    fn perturbed(&self, logits: &[f32], position: usize, range: f32) -> Vec<Candidate> {
        // Only the best of each run is looked at first, which vectorises and passes most runs over.
        let best_of = |run: &[f32]| run.iter().map(|&it| ordered(it)).max().unwrap_or(i32::MIN);
        let bests = Vec::from_iter(logits.chunks(RUN).map(best_of));
        let largest = unordered(bests.iter().copied().max().unwrap_or(i32::MIN));
        // With so many runs at least this good, no logit below it is among the top ones.
        let top_k = self.top_k.filter(|&count| self.temperature > 0.0 && count < bests.len());
        let floor = top_k.map_or(i32::MIN, |count| {
            *bests.clone().select_nth_unstable_by(count, |a, b| b.cmp(a)).1
        });
        let is_wanted = |logit: f32| logit - largest >= -range && ordered(logit) >= floor;
        let runs = (0..).step_by(RUN).zip(logits.chunks(RUN)).zip(bests);
        let runs = runs.filter(|(_, best)| is_wanted(unordered(*best)));
        let mut candidates = Vec::from_iter(
            (runs.flat_map(|((first, run), _)| (first..).zip(run)))
                .filter(|(_, logit)| is_wanted(**logit))
                .map(|(token, logit)| Candidate { token, logit: logit - largest }),
        );
        if self.temperature == 0.0 {
            return candidates;
        }
        if let Some(count) = self.top_k {
            keep_best(&mut candidates, count);
        }
        if let Some(share) = self.top_p.filter(|&share| share < 1.0) {
            self.keep_nucleus(&mut candidates, share.into());
        }
        if let Some(share) = self.min_p {
            candidates.retain(|it| (it.logit / self.temperature).exp() >= share.min(1.0));
        }
        for Candidate { token, logit } in &mut candidates {
            *logit += self.temperature * self.gumbel(position, *token);
        }
        candidates
    }

    /// Keeps the fewest of the likeliest that have `share` of the probability.
    fn keep_nucleus(&self, candidates: &mut Vec<Candidate>, share: f64) {
        let weight = |it: &Candidate| f64::from(it.logit / self.temperature).exp();
        let total: f64 = candidates.iter().map(weight).sum();
        // Tokens below this probability sum to less than the share that is cut off, so they need
        // not be sorted.
        let least = (1.0 - share) * total / candidates.len() as f64;
        candidates.retain(|it| weight(it) >= least);
        candidates.sort_unstable_by(best_first);
        let mut lacking = share * total;
        candidates.retain(|it| {
            let is_needed = lacking > 0.0;
            lacking -= weight(it);
            is_needed
        });
    }

    fn gumbel(&self, position: usize, token: u32) -> f32 {
        let bits = [position as u64, token.into()].iter().fold(mix(self.seed), |it, n| mix(it ^ n));
        let uniform = ((bits >> 12) as f64 + 0.5) / 2f64.powi(52);
        -(-uniform.ln()).ln() as f32
    }
}

/// An integer that orders as the float does. NaN counts as the least, and both zeros as one.
fn ordered(logit: f32) -> i32 {
    let bits = (logit.max(f32::NEG_INFINITY) + 0.0).to_bits() as i32;
    bits ^ (bits >> 31 & i32::MAX)
}

fn unordered(key: i32) -> f32 {
    f32::from_bits((key ^ (key >> 31 & i32::MAX)) as u32)
}

/// A step of SplitMix64.
fn mix(state: u64) -> u64 {
    let bits = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

/// Of equals the lower token comes first, as in PyTorch's `argmax`.
fn best_first(a: &Candidate, b: &Candidate) -> std::cmp::Ordering {
    b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token))
}

/// Also sorts them.
fn keep_best(candidates: &mut Vec<Candidate>, count: usize) {
    if count < candidates.len() {
        candidates.select_nth_unstable_by(count, best_first);
        candidates.truncate(count);
    }
    candidates.sort_unstable_by(best_first);
}
