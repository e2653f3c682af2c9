//! Learns the order in which one stream uses groups.
//!
//! The prediction is a replay: find the earlier moment that best resembles now, and expect what
//! followed it. Unlike a table of successors, this copes with a group that a step uses twice.

use std::collections::{HashMap, VecDeque};

use crate::engine::GroupId;

/// How many earlier uses of a group are compared with the present after a wrong guess.
const CANDIDATES: usize = 32;
/// How far back they are compared.
const CONTEXT: usize = 64;
/// How often one turn of a loop may use a group and still be recognised.
const MAX_USES_IN_A_TURN: usize = 8;

#[derive(Clone, Copy)]
struct Use {
    group: GroupId,
    /// The position of the same group's use before this one.
    previous: Option<usize>,
}

/// How a use relates to those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::engine) enum Observed {
    /// The use was as predicted, or there is no prediction yet.
    Continued,
    /// The use was as predicted, and completes a cycle.
    StepEnded,
    /// The use was not as predicted, so the later predictions are void too.
    Diverged,
}

#[derive(Clone, Default)]
pub(in crate::engine) struct Order {
    history: VecDeque<Use>,
    /// How many uses have been dropped from the front of `history`. Positions count those too, and
    /// so never shift.
    forgotten: usize,
    last_use: HashMap<GroupId, usize>,
    /// The prediction is that the uses from this many positions ago repeat.
    period: Option<usize>,
    right_guesses: usize,
}

impl Order {
    /// Records a use, and keeps at most `memory` of them.
    pub fn observe(&mut self, group: GroupId, memory: usize) -> Observed {
        let expected = self.predict(0);
        let position = self.forgotten + self.history.len();
        let previous = self.last_use.insert(group, position);
        self.history.push_back(Use { group, previous });
        while self.history.len() > memory.max(self.period.unwrap_or(0) + 1) {
            self.history.pop_front();
            self.forgotten += 1;
        }

        if let Some(period) = self.period.filter(|_| expected == Some(group)) {
            self.right_guesses += 1;
            return match self.right_guesses % period {
                0 => Observed::StepEnded,
                _ => Observed::Continued,
            };
        }
        self.right_guesses = 0;
        self.period = self.likeliest_period(position, previous);
        match (expected, self.period) {
            (None, None) => Observed::Continued,
            _ => Observed::Diverged,
        }
    }

    /// The group expected after `skipped` more uses.
    pub fn predict(&self, skipped: usize) -> Option<GroupId> {
        let period = self.period?;
        Some(self.history[self.history.len() - period + skipped % period].group)
    }

    /// Whether the predicted cycle has the group.
    pub fn expects(&self, group: GroupId) -> bool {
        let start = self.forgotten + self.history.len() - self.period.unwrap_or(0);
        self.last_use.get(&group).is_some_and(|&position| position >= start)
    }

    pub fn last(&self) -> Option<GroupId> {
        self.history.back().map(|used| used.group)
    }

    pub fn period(&self) -> Option<usize> {
        self.period
    }

    /// One round of the predicted cycle. It is empty if there is no prediction.
    pub fn round(&self) -> impl Iterator<Item = GroupId> + '_ {
        let start = self.history.len() - self.period.unwrap_or(0);
        self.history.range(start..).map(|used| used.group)
    }

    /// Forgets the groups that `keep` rejects.
    pub fn retain(&mut self, keep: impl Fn(GroupId) -> bool) {
        if self.last_use.keys().all(|&group| keep(group)) {
            return;
        }
        let history = std::mem::take(self).history;
        for used in history.into_iter().filter(|used| keep(used.group)) {
            if self.last() != Some(used.group) {
                self.observe(used.group, usize::MAX);
            }
        }
    }

    fn at(&self, position: usize) -> Option<Use> {
        self.history.get(position.checked_sub(self.forgotten)?).copied()
    }

    /// Finds the earlier use whose preceding uses best match those before `now`, and returns the
    /// distance to it. Ties go to the latest.
    fn likeliest_period(&self, now: usize, previous: Option<usize>) -> Option<usize> {
        let earlier_uses = std::iter::successors(previous, |&use_| self.at(use_)?.previous)
            .take_while(|&position| position >= self.forgotten)
            .take(CANDIDATES);
        let mut best: Option<(usize, usize)> = None;
        for then in earlier_uses {
            let period = now - then;
            let group_at = |position: Option<usize>| Some(self.at(position?)?.group);
            let common = (0..CONTEXT)
                .take_while(|&back| group_at(then.checked_sub(back)) == group_at(Some(now - back)))
                .count();
            // A cycle that has just run twice beats any older resemblance.
            if common > period || common == CONTEXT {
                return Some(period);
            }
            if best.is_none_or(|(longest, _)| common > longest) {
                best = Some((common, period));
            }
        }
        best.map(|(_, period)| period)
    }
}

/// A pipeline that is run again looks like one long cycle. If most of that cycle is a loop, such as
/// denoising, this returns one round of the loop.
pub(super) fn main_loop(cycle: &[GroupId]) -> &[GroupId] {
    // The loop fills most of the cycle, so it covers the midpoint or the start. Look for a period
    // at both.
    let starts = [cycle.len() / 2, 0];
    let repeats = |&period: &usize| {
        let alike = cycle.iter().zip(&cycle[period..]).filter(|(a, b)| a == b).count();
        4 * alike >= 3 * cycle.len()
    };
    let turn_from = |start: usize| {
        let periods =
            (1..cycle.len() - start).filter(|period| cycle[start + period] == cycle[start]);
        Some(&cycle[start..][..periods.take(MAX_USES_IN_A_TURN).find(repeats)?])
    };
    starts.into_iter().find_map(turn_from).unwrap_or(cycle)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays `step` and counts the uses that were not foreseen.
    fn wrong_guesses(order: &mut Order, step: &[usize]) -> usize {
        let mut is_wrong = |group| {
            let guess = order.predict(0);
            order.observe(group, 256);
            guess != Some(group)
        };
        step.iter().filter(|&&group| is_wrong(GroupId(group))).count()
    }

    fn settled_on(order: &mut Order, step: &[usize]) -> bool {
        wrong_guesses(order, &step.repeat(4));
        wrong_guesses(order, &step.repeat(100)) == 0 && order.period() == Some(step.len())
    }

    #[test]
    fn a_loop_is_known_from_its_second_use() {
        let mut order = Order::default();
        wrong_guesses(&mut order, &[0, 1, 2, 3]);
        assert_eq!(wrong_guesses(&mut order, &[0, 1, 2, 3, 0, 1, 2, 3]), 1);
    }

    #[test]
    fn groups_used_twice_in_a_step_are_foreseen() {
        assert!(settled_on(&mut Order::default(), &[0, 1, 2, 0, 3, 4]));
        assert!(settled_on(&mut Order::default(), &[0, 1, 0, 1, 0, 1, 2]));
    }

    #[test]
    fn a_new_order_replaces_the_old_one() {
        let mut order = Order::default();
        assert!(settled_on(&mut order, &[0, 1, 2, 3, 4]));
        assert!(settled_on(&mut order, &[4, 2, 3, 0]));
        assert!(settled_on(&mut order, &[0, 1, 2, 3, 4]));
    }

    #[test]
    fn removed_groups_leave_the_cycle() {
        let mut order = Order::default();
        wrong_guesses(&mut order, &[0, 1, 2, 3].repeat(3));
        order.retain(|group| group.0 != 2);
        assert_eq!(order.round().map(|group| group.0).collect::<Vec<_>>(), [0, 1, 3]);
    }
}
