//! Decides how many guesses a pass checks, and how long the draft goes on.
//!
//! Time has a price: the tokens that a second has lately been worth. Each choice takes the size
//! whose expected tokens exceed the price of its time by most.
//!
//! The draft also has an account, in tokens' worth of time. It gains what it saves against plain
//! decoding, rests once it is in debt, and is tried again when it can pay for a failure. So a poor
//! draft costs little more than its advance and its allowance.

use std::collections::BTreeSet;

use super::timings::Timings;

/// The guesses of a pass until one has been timed, and the most after that.
const FIRST_SIZE: usize = 15;
const MAX_SIZE: usize = 255;
/// Without timings, a step extends this part of the tree's size, if it gains so many tokens.
const STEP_DIVISOR: usize = 8;
const MIN_GAIN: f64 = 0.05;
/// The draft starts with this much, and each token earns it the allowance.
const ADVANCE: f64 = 0.5;
const ALLOWANCE: f64 = 0.02;
/// A failed try costs about this many of the draft's steps. No more than the limit is asked, as
/// the steps may have been timed while kernels compiled.
const STEPS_OF_A_TRY: f64 = 4.0;
const MAX_STAKE: f64 = 4.0;
/// Savings beyond this are forgotten, so that a draft which has turned poor soon rests.
const MAX_CREDIT: f64 = 16.0;
/// The first pass of a size may compile kernels, which happens only once. It is charged at most this.
const MAX_FIRST_LOSS: f64 = 1.0;
/// The large model has its own speed only after this many turns without the draft. Until then it is
/// getting back the memory that the draft took.
const SETTLING_RESTS: usize = 6;
/// The weight that the past keeps at each turn.
const MEMORY: f64 = 0.9;
/// The draft's own chances are trusted at first, with the weight of this many observed tokens.
const PRIOR_TOKENS: f64 = 1.0;

#[derive(Default)]
pub(super) struct Sizing {
    fixed: Option<usize>,
    passes: Timings,
    steps: Timings,
    has_begun: bool,
    /// The turns since the draft last ran.
    rests: usize,
    /// The seconds that a turn would take if there were no draft.
    plain: Option<f64>,
    credit: f64,
    /// The powers of two that passes have reached.
    sizes_seen: BTreeSet<usize>,
    /// Fading means over recent turns with the draft: tokens a second, the guesses that were right,
    /// and those that were expected to be.
    rate: f64,
    accepted: f64,
    expected: f64,
}

impl Sizing {
    pub fn new(fixed: Option<usize>) -> Self {
        Self { fixed, credit: ADVANCE, ..Self::default() }
    }

    /// Whether this turn should use the draft at all. The first does, so that the draft reads the
    /// prompt when the large model does.
    pub fn begin_turn(&mut self) -> bool {
        if !std::mem::replace(&mut self.has_begun, true) || self.fixed.is_some() {
            return true;
        }
        let Some(plain) = self.plain else { return false };
        let step = self.steps.estimates().next().map_or(0.0, |(_, seconds)| seconds / plain);
        let stake = MAX_STAKE.min(STEPS_OF_A_TRY * step);
        let may_run = match self.rests {
            0 => self.credit >= 0.0,
            rests => rests >= SETTLING_RESTS && self.credit >= stake,
        };
        // Steps that seem too slow to take are forgotten in time, and then taken again.
        if may_run {
            self.steps.end_turn();
        }
        may_run
    }

    /// A turn in which the draft took no step lasted this long.
    pub fn note_rest(&mut self, seconds: f64) {
        self.passes.record(1, seconds);
        self.rests += 1;
        if self.rests >= SETTLING_RESTS {
            self.plain = self.passes.estimates().next().map(|(_, seconds)| seconds);
        } else if let Some(plain) = self.plain {
            self.credit -= (seconds / plain - 1.0).max(0.0);
        }
        self.rate = self.rate.max(self.plain.map_or(0.0, f64::recip));
        self.credit = MAX_CREDIT.min(self.credit + ALLOWANCE);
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
        self.passes.end_turn();
        self.passes.record(guesses + 1, pass);
        // One token takes no longer than several, so a plain turn that did was not typical.
        (self.rests, self.plain) = (0, self.plain.map(|plain| plain.min(pass)));
        let is_first = self.sizes_seen.insert((guesses + 1).next_power_of_two());
        let saved =
            self.plain.map_or(0.0, |plain| (1.0 + ALLOWANCE) * tokens as f64 - turn / plain);
        let saved = if is_first { saved.max(-MAX_FIRST_LOSS) } else { saved };
        self.credit = MAX_CREDIT.min(self.credit + saved);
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

    /// The time for 1,000 tokens, against that without a draft. `drafted` gives the tokens and the
    /// seconds of the draft's nth turn, where a plain turn takes one second.
    fn relative_time(drafted: impl Fn(usize) -> (usize, f64)) -> f64 {
        let (mut sizing, mut tokens, mut seconds, mut turns) = (Sizing::new(None), 0, 0.0, 0);
        sizing.begin_turn();
        while tokens < 1000 {
            let is_drafted = sizing.begin_turn();
            let (gained, took) = if is_drafted { drafted(turns) } else { (1, 1.0) };
            match is_drafted {
                true => sizing.note_pass(7, gained as f64 - 1.0, gained, [took; 2]),
                false => sizing.note_rest(took),
            }
            (tokens, seconds, turns) =
                (tokens + gained, seconds + took, turns + usize::from(is_drafted));
        }
        seconds / tokens as f64
    }

    #[test]
    fn a_poor_draft_costs_less_than_a_twentieth() {
        for turn in [(1, 1.1), (2, 2.3), (4, 6.5), (1, 10.0)] {
            let time = relative_time(|_| turn);
            assert!((1.0..1.05).contains(&time), "{time} for {turn:?}");
        }
    }

    #[test]
    fn the_dearer_its_steps_the_later_a_draft_is_tried() {
        let rests = |step| {
            let mut sizing = Sizing::new(None);
            sizing.begin_turn();
            sizing.note_step(2, step);
            std::iter::from_fn(|| (!sizing.begin_turn()).then(|| sizing.note_rest(1.0))).count()
        };
        let [cheap, dear, compiling] = [0.1, 0.4, 50.0].map(rests);
        assert!(cheap == SETTLING_RESTS && (50..60).contains(&dear) && compiling < 200);
    }

    #[test]
    fn slow_first_turns_of_the_large_model_are_not_taken_for_the_drafts_gain() {
        let mut sizing = Sizing::new(None);
        sizing.begin_turn();
        (0..SETTLING_RESTS).for_each(|_| sizing.note_rest(5.0));
        let mut turn = || sizing.begin_turn().then(|| sizing.note_pass(1, 0.5, 1, [1.0, 1.5]));
        assert_eq!(std::iter::from_fn(&mut turn).take(50).count(), 2);
    }

    #[test]
    fn a_slow_start_and_some_poor_turns_do_not_put_a_good_draft_to_rest() {
        let turn = |turn: usize| ([1, 6, 5, 1, 1, 7, 4, 1, 1, 5][turn % 10], 1.6);
        let time = relative_time(|it| if it == 0 { (1, 20.0) } else { turn(it) });
        assert!(time < 0.57, "{time}");
    }

    #[test]
    fn a_draft_that_turns_poor_rests_and_comes_back_when_it_is_good_again() {
        let time = relative_time(|turn| if (50..70).contains(&turn) { (1, 2.0) } else { (4, 2.0) });
        assert!(time < 0.7, "{time}");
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
