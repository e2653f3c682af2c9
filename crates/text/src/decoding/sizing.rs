//! Decides how many guesses a pass checks, and how long the draft goes on.
//!
//! Time has a price: the tokens that a second has lately been worth. Each choice takes the size
//! whose expected tokens exceed the price of its time by most.

use super::timings::Timings;

/// The guesses of a pass until one has been timed, and the most after that.
const FIRST_SIZE: usize = 15;
const MAX_SIZE: usize = 255;
/// Without timings, a step extends this part of the tree's size, if it gains so many tokens.
const STEP_DIVISOR: usize = 8;
const MIN_GAIN: f64 = 0.05;
/// The draft is paused if generating with it is slower than this share of the speed without it. The
/// margin is wide because runs of poor guesses are common, and a paused draft loses its place on
/// the device.
const MIN_SPEED: f64 = 0.75;
/// A resting draft is tried again after this many turns.
const RESTING_TURNS: usize = 32;
/// A draft is first judged after this many turns.
const TRIAL_TURNS: usize = 5;
/// The weight that the past keeps at each turn.
const MEMORY: f64 = 0.9;
/// The draft's own chances are trusted at first, with the weight of this many observed tokens.
const PRIOR_TOKENS: f64 = 1.0;

#[derive(Default)]
pub(super) struct Sizing {
    fixed: Option<usize>,
    passes: Timings,
    steps: Timings,
    /// Turns in a row without the draft.
    rested: usize,
    /// Fading means over recent turns with the draft: tokens a second, the guesses that were right,
    /// and those that were expected to be.
    rate: f64,
    accepted: f64,
    expected: f64,
    /// Turns with the draft. A rest sets this back, so that one more comes before the next verdict.
    turns: usize,
    /// Of recent turns with the draft.
    tokens: f64,
    seconds: f64,
}

impl Sizing {
    pub fn new(fixed: Option<usize>) -> Self {
        Self { fixed, ..Self::default() }
    }

    /// Whether the next turn should use the draft at all.
    pub fn is_worth_drafting(&self) -> bool {
        if self.fixed.is_some() || self.turns < TRIAL_TURNS || self.rested >= RESTING_TURNS {
            return true;
        }
        // A pass over one token can have kernels of its own, so it is timed and not estimated.
        let plain = self.passes.estimates().next().filter(|_| self.passes.has(1));
        plain.is_some_and(|(_, seconds)| self.tokens * seconds >= MIN_SPEED * self.seconds)
    }

    /// A turn without the draft took this long.
    pub fn note_rest(&mut self, seconds: f64) {
        self.passes.record(1, seconds);
        self.rested += 1;
    }

    /// How many of the guesses to check. Their `chances` are in falling order.
    pub fn tree_size(&self, chances: &[f64]) -> usize {
        // The text's last token is in the pass too.
        let sizes = self.passes.estimates().map(|(tokens, seconds)| (tokens - 1, seconds));
        let best = || self.best(chances, sizes.filter(|&(size, _)| size <= MAX_SIZE));
        self.fixed.or_else(best).unwrap_or(FIRST_SIZE).min(chances.len())
    }

    /// How many leaves the draft's next step extends, if any. Their `gains` are in falling order.
    pub fn step_size(&self, gains: &[f64]) -> usize {
        if self.fixed.is_none() && self.rate > 0.0 && self.steps.estimates().next().is_some() {
            return self.best(gains, self.steps.estimates().chain([(0, 0.0)])).unwrap_or(0);
        }
        let size = self.fixed.unwrap_or(FIRST_SIZE).div_ceil(STEP_DIVISOR).min(gains.len());
        if gains[..size].iter().sum::<f64>() < MIN_GAIN { 0 } else { size }
    }

    pub fn note_step(&mut self, leaves: usize, seconds: f64) {
        self.steps.record(leaves, seconds);
    }

    /// Records a pass that checked `guesses`, whose chances added up to `expected`, and gave
    /// `tokens`. It takes the seconds of the pass, and those of the whole turn with the drafting.
    pub fn note_pass(
        &mut self,
        guesses: usize,
        expected: f64,
        tokens: usize,
        [pass, turn]: [f64; 2],
    ) {
        [&mut self.passes, &mut self.steps].into_iter().for_each(Timings::end_turn);
        self.passes.record(guesses + 1, pass);
        // The first turn, and the first after a rest, pay for moving the draft in and do not count.
        let is_back = std::mem::take(&mut self.rested) >= RESTING_TURNS;
        self.turns = if is_back { TRIAL_TURNS - 1 } else { self.turns + 1 };
        if self.turns > 1 && !is_back {
            self.tokens = MEMORY * self.tokens + tokens as f64;
            self.seconds = MEMORY * self.seconds + turn;
        }
        self.accepted = MEMORY * self.accepted + (tokens - 1) as f64;
        self.expected = MEMORY * self.expected + expected;
        // A mean of rates, which one stalled turn cannot drag down for long.
        let rate = (1.0 + self.trust() * expected) / turn;
        self.rate = if self.rate > 0.0 { self.rate.midpoint(rate) } else { rate };
    }

    fn trust(&self) -> f64 {
        (self.accepted + PRIOR_TOKENS) / (self.expected + PRIOR_TOKENS)
    }

    fn best(&self, gains: &[f64], sizes: impl Iterator<Item = (usize, f64)>) -> Option<usize> {
        let surplus = |&(size, seconds): &(usize, f64)| {
            self.trust() * gains[..size].iter().sum::<f64>() - self.rate * seconds
        };
        let possible = sizes.filter(|&(size, _)| size <= gains.len());
        Some(possible.max_by(|a, b| surplus(a).total_cmp(&surplus(b)))?.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sizes of 60 passes. The chances fall as real ones do, and `right` of them come true.
    fn sizes(right: f64, seconds: impl Fn(usize, usize) -> f64) -> Vec<usize> {
        let chances = Vec::from_iter((0..1000).map(|rank| 1.5 / f64::from(rank + 2)));
        let mut sizing = Sizing::new(None);
        let turn = |turn| {
            let size = sizing.tree_size(&chances);
            let expected: f64 = chances[..size].iter().sum();
            let tokens = 1 + (right * expected).round() as usize;
            sizing.note_pass(size, expected, tokens, [seconds(turn, size + 1); 2]);
            size
        };
        (0..60).map(turn).collect()
    }

    fn usual(sizes: &[usize]) -> usize {
        let mut last = sizes[30..].to_vec();
        last.sort_unstable();
        last[last.len() / 2]
    }

    #[test]
    fn the_tree_is_as_large_as_the_link_hides() {
        assert_eq!(sizes(1.0, |_, _| 0.25)[..6], [15, 31, 63, 127, 255, 255]);
        assert_eq!(usual(&sizes(1.0, |_, tokens| 0.25f64.max(tokens as f64 / 256.0))), 63);
    }

    #[test]
    fn it_is_small_if_compute_is_dear_and_empty_if_guesses_are_wrong() {
        let seconds = |_, tokens| 1.0 + 0.1 * tokens as f64;
        assert_eq!(usual(&sizes(1.0, seconds)), 7);
        assert_eq!(usual(&sizes(0.0, |_, tokens| 1.0 + 0.3 * tokens as f64)), 0);
    }

    #[test]
    fn a_size_whose_first_pass_was_slow_is_tried_again() {
        assert_eq!(usual(&sizes(1.0, |turn, _| if turn == 1 { 60.0 } else { 0.25 })), 255);
    }

    #[test]
    fn a_draft_that_is_slower_than_none_mostly_rests() {
        let drafted_turns = |one_token_seconds| {
            let mut sizing = Sizing::new(None);
            let mut drafts = |_: &usize| {
                let drafts = sizing.is_worth_drafting();
                match drafts {
                    true => sizing.note_pass(15, 3.0, 4, [0.3, 0.7]),
                    false => sizing.note_rest(one_token_seconds),
                }
                drafts
            };
            (0..100).filter(&mut drafts).count()
        };
        assert!(drafted_turns(0.12) <= 11 && drafted_turns(0.25) > 90);
    }

    #[test]
    fn a_slow_start_and_a_few_poor_turns_do_not_put_a_good_draft_to_rest() {
        let (mut sizing, mut rests) = (Sizing::new(None), 0);
        sizing.note_pass(15, 1.0, 1, [5.0, 9.0]);
        for tokens in [1, 6, 5, 1, 1, 7, 4, 1, 1, 5] {
            while !sizing.is_worth_drafting() {
                sizing.note_rest(0.7);
                rests += 1;
            }
            sizing.note_pass(15, tokens as f64 - 1.0, tokens, [1.1, 1.6]);
        }
        assert_eq!(rests, 1);
    }

    #[test]
    fn a_draft_that_is_only_a_little_slower_for_a_while_does_not_rest() {
        let mut sizing = Sizing::new(None);
        sizing.note_rest(0.4);
        (0..2 * TRIAL_TURNS).for_each(|_| sizing.note_pass(7, 1.0, 2, [0.7, 0.9]));
        assert!(sizing.is_worth_drafting());
    }

    #[test]
    fn the_turn_that_brings_a_rested_draft_back_does_not_count_against_it() {
        let mut sizing = Sizing::new(None);
        (0..TRIAL_TURNS).for_each(|_| sizing.note_pass(7, 1.0, 2, [0.8, 1.2]));
        while !sizing.is_worth_drafting() {
            sizing.note_rest(0.4);
        }
        for (tokens, turn) in [(1, 5.0), (7, 1.2)] {
            sizing.note_pass(7, 3.0, tokens, [0.8, turn]);
            assert!(sizing.is_worth_drafting());
        }
    }

    #[test]
    fn the_draft_steps_only_while_that_pays() {
        let mut sizing = Sizing::new(None);
        sizing.note_pass(15, 3.0, 4, [1.0; 2]);
        [(1, 0.05), (2, 0.05), (4, 0.1)].into_iter().for_each(|(n, it)| sizing.note_step(n, it));
        let size = |gains: &[f64]| sizing.step_size(gains);
        assert_eq!([size(&[0.1]), size(&[0.3, 0.1, 0.05, 0.05]), size(&[0.3; 4])], [0, 2, 4]);
    }
}
